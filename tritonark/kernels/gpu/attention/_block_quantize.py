"""Plain conversions to and from the integer layouts of `sage_s8` and `sage_s4`: block quantizing and nibble packing."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, power_of_two
from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import nearest_integer
from tritonark.kernels.gpu._arithmetic import finite, largest_magnitude
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu._nibbles import pack_pairs, signed_halves
from tritonark.kernels.gpu._tiles import aligned, readable
from tritonark.kernels.gpu.attention._problem import Rows, load_rows, rows_of

_TILE = 4096  # elements
_PAIRS = tl.constexpr(2048)


class _Meta(NamedTuple):
    rows: int
    width: int


class _Direction(NamedTuple):
    packs: bool
    even: bool  # the pairs are a whole multiple of 16 bytes


@Kernel
@triton.jit
def _quantize_blocks(
    x: Rows,
    integers: Rows,  # int8, or nibbles
    scales: tl.tensor,  # [batch, heads, blocks], contiguous; a program fills one
    heads: tl.tensor,
    rows: tl.tensor,
    block_size: tl.tensor,
    META: tl.constexpr,
) -> None:
    """SageAttention's per-block quantization (arXiv:2410.02367): symmetric, to nearest, by the largest magnitude.

    A program takes `block_size` rows of one head of x [batch, head, row, dim], and reads them twice.
    """
    NIBBLES: tl.constexpr = integers.data.dtype.element_ty == tl.uint8
    TOP: tl.constexpr = 7.0 if NIBBLES else 127.0
    item, blocks = tl.program_id(0), tl.cdiv(rows, block_size)
    batch, head, start = item // blocks // heads, item // blocks % heads, item % blocks * block_size
    end, source = tl.minimum(start + block_size, rows), batch * x.batch_stride + head * x.head_stride

    peaks = tl.zeros([META.rows], tl.float32)
    for first in range(start, end, META.rows):
        row = first + tl.arange(0, META.rows)
        for column in range(0, x.width, META.width):
            some = largest_magnitude(
                load_rows(x, source + row * x.row_stride, row < end, META.width, column).to(tl.float32), 1
            )
            peaks = tl.maximum(peaks, tl.where(finite(some), some, float("inf")))
    peak = tl.max(peaks)
    scale = tl.where(finite(peak), tl.div_rn(peak, TOP), float("nan"))
    tl.store(scales + item, scale)

    for first in range(start, end, META.rows):
        row = first + tl.arange(0, META.rows)
        targets = (
            integers.data + batch * integers.batch_stride + head * integers.head_stride + row * integers.row_stride
        )
        for column in range(0, x.width, META.width):
            tile = load_rows(x, source + row * x.row_stride, row < end, META.width, column).to(tl.float32)
            rounded = nearest_integer(tl.clamp(tl.where(scale > 0, tl.div_rn(tile, scale), 0.0), -TOP, TOP))
            stored = pack_pairs(rounded) if NIBBLES else rounded.to(tl.int8)
            place = column // (2 if NIBBLES else 1) + tl.arange(0, stored.shape[1])[None, :]
            tl.store(targets[:, None] + place, stored, (row < end)[:, None] & (place < integers.width))


@Kernel
@triton.jit
def _convert(integers: tl.tensor, packed: tl.tensor, pairs: tl.tensor, META: tl.constexpr) -> None:
    """Nibble packing or unpacking, between int8 [2 * pairs] and uint8 [pairs]. A program takes _PAIRS pairs."""
    if META.even:
        pairs = aligned(pairs, packed)
    pair = tl.program_id(0).to(tl.int64) * _PAIRS + tl.arange(0, _PAIRS)[None, :]
    element = tl.program_id(0).to(tl.int64) * 2 * _PAIRS + tl.arange(0, 2 * _PAIRS)[None, :]
    if META.packs:
        tl.store(
            packed + pair, pack_pairs(tl.load(integers + element, element < 2 * pairs, 0).to(tl.int32)), pair < pairs
        )
    else:
        low, high = signed_halves(tl.load(packed + pair, pair < pairs, 0))
        tl.store(integers + element, tl.reshape(tl.join(low, high), element.shape), element < 2 * pairs)


def launch_quantize_blocks(plan: Plan, x: Buffer, block_size: int, integers: Buffer, scales: Buffer, gpu: Gpu) -> None:
    source, width = rows_of(readable(plan, x, gpu)), min(power_of_two(x.shape[3], 64), 256)
    kernel = _quantize_blocks.on(gpu, _Meta(_TILE // width, width), Options.for_tile(_TILE, 16, gpu))
    kernel.launch(plan, scales.numel(), source, rows_of(integers), scales, *x.shape[1:3], block_size)


def launch_convert(plan: Plan, source: Buffer, target: Buffer, gpu: Gpu) -> None:
    """Both are contiguous."""
    packs = target.dtype == torch.uint8
    integers, packed = (source, target) if packs else (target, source)
    meta = _Direction(packs, bool(packed.shape[-1] % ALIGNMENT == 0))
    kernel = _convert.on(gpu, meta, Options.for_tile(2 * _PAIRS.value, 32, gpu))
    kernel.launch(plan, ceil_div(packed.numel(), _PAIRS.value), integers, packed, packed.numel())
