"""Plain conversions to and from the integer layouts of `sage_s8` and `sage_s4`: block quantizing and nibble packing."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import nearest_integer
from tritonark.kernels.cpu._launch import Kernel, next_item, program_count
from tritonark.kernels.cpu._rows import Rows, contiguous_rows, load_padded, row_at, rows_of, store_clipped
from tritonark.kernels.cpu._vectors import FLOAT_MAX, larger, largest_lane

_WIDTH = tl.constexpr(32)
_RUN = tl.constexpr(1 << 14)  # elements in one work item of `_convert`
_NAN = tl.constexpr(float("nan"))


@Kernel
@triton.jit
def _quantize_blocks(
    counter: tl.tensor,
    x: Rows,  # [batch, heads, rows, dim]
    integers: Rows,  # the same shape: int8, or nibbles
    scales: tl.tensor,  # [batch, heads, blocks], contiguous; a work item fills one
    items: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    dim: tl.tensor,
    block_size: tl.tensor,
    ISA: tl.constexpr,
) -> None:
    """SageAttention's per-block quantization (arXiv:2410.02367): symmetric, to nearest, by the largest magnitude.

    A work item takes `block_size` rows of one head of x [batch, head, row, dim], and reads them twice.
    """
    TOP: tl.constexpr = 7 if integers.data.dtype.element_ty == tl.uint8 else 127
    blocks = tl.cdiv(rows, block_size)
    item = next_item(counter)
    while item < items:
        batch, head, first = item // (heads * blocks), item // blocks % heads, item % blocks * block_size
        end = tl.minimum(first + block_size, rows)

        maxima = tl.zeros([_WIDTH], tl.float32)
        for row in range(first, end):
            for column in range(0, dim, _WIDTH):
                size = tl.abs(load_padded(row_at(x, batch, head, row), column, dim, _WIDTH))
                maxima = larger(tl.where(size <= FLOAT_MAX, size, float("inf")), maxima)
        peak = largest_lane(maxima)
        scale = tl.where(peak <= FLOAT_MAX, tl.div_rn(peak, TOP), _NAN)
        tl.store(scales + item, scale)

        for row in range(first, end):
            for column in range(0, dim, _WIDTH):
                exact = tl.div_rn(load_padded(row_at(x, batch, head, row), column, dim, _WIDTH), scale)
                rounded = tl.minimum(tl.maximum(nearest_integer(tl.where(scale > 0, exact, 0.0)), -TOP), TOP)
                store_clipped(row_at(integers, batch, head, row), column, dim, rounded)
        item = next_item(counter)


@Kernel
@triton.jit
def _convert(counter: tl.tensor, source: tl.tensor, target: tl.tensor, length: tl.tensor, ISA: tl.constexpr) -> None:
    """Nibble packing or unpacking, between int8 [length] and uint8 [length / 2]. A work item is _RUN elements."""
    item = next_item(counter)
    while item * _RUN < length:
        for column in range(item * _RUN, tl.minimum((item + 1) * _RUN, length), 2 * _WIDTH):
            store_clipped(target, column, length, load_padded(source, column, length, 2 * _WIDTH))
        item = next_item(counter)


def launch_quantize_blocks(plan: Plan, x: Buffer, integers: Buffer, scales: Buffer, block_size: int, isa: Isa) -> None:
    arguments = (contiguous_rows(plan, x), rows_of(integers), scales, scales.numel(), *x.shape[1:], block_size)
    _quantize_blocks.launch(plan, program_count(scales.numel(), x.numel()), arguments, (), isa)


def launch_convert(plan: Plan, source: Buffer, target: Buffer, isa: Isa) -> None:
    """Both are contiguous."""
    length = (target if source.dtype == torch.uint8 else source).numel()
    programs = program_count(ceil_div(length, _RUN.value), length // 4)
    _convert.launch(plan, programs, (source, target, length), (), isa)
