"""The epilogue of a split-K GEMM, and of a mixture of experts."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div
from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel, Options, admit_next_kernel, await_earlier_kernels
from tritonark.kernels.gpu._tiles import aligned
from tritonark.kernels.gpu.linear._config import MOST_SPLITS
from tritonark.kernels.gpu.linear._routing import Routes, route_of

_WIDTH = tl.constexpr(512)
_MOST_SPLITS = tl.constexpr(MOST_SPLITS)


class _Meta(NamedTuple):
    routed: bool  # `extra` is each choice's weight
    biased: bool  # `extra` is the bias
    even: bool  # rows are whole multiples of 16 bytes
    early: bool


@triton.jit
def _row_sum(
    parts: tl.tensor, splits: tl.tensor, rows: tl.tensor, outputs: tl.tensor, row: tl.tensor, output: tl.tensor
) -> tl.tensor:
    total = tl.zeros([_WIDTH], tl.float32)
    for split in tl.static_range(_MOST_SPLITS):
        total += tl.load(
            parts + (split * rows + row) * outputs + output, (split < splits) & (row >= 0) & (output < outputs), 0.0
        )
    return total


@Kernel
@triton.jit
def _reduce_splits(
    parts: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    routes: Routes,
    extra: tl.tensor,
    out: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Split-K reduction: adds float32 parts [split, row, output] in a fixed order, into out [token, output].

    A program takes _WIDTH outputs of one token. It adds the bias, or weighs and adds the rows of the token's experts.
    """
    await_earlier_kernels(META.early)
    admit_next_kernel(META.early)
    if META.even:
        outputs = aligned(outputs, out)
    pieces = tl.cdiv(outputs, _WIDTH).to(tl.int32)
    token, output = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * _WIDTH + tl.arange(0, _WIDTH)
    if META.routed:
        total = tl.zeros([_WIDTH], tl.float32)
        for choice in range(token * routes.top, (token + 1) * routes.top):
            _, row = route_of(routes, choice)
            weight = tl.load(extra + choice, row >= 0, 0.0).to(tl.float32)
            total = tl.fma(_row_sum(parts, splits, rows, outputs, row, output), weight, total)
    else:
        total = _row_sum(parts, splits, rows, outputs, token, output)
    if META.biased:
        total += tl.load(extra + output, output < outputs, 0.0).to(tl.float32)
    tl.store(out + token * outputs + output, total, output < outputs)


def launch_reduce(
    plan: Plan, parts: Buffer, routes: Routes, weights: Buffer | None, bias: Buffer | None, out: Buffer, gpu: Gpu
) -> None:
    """An MoE has `routes` and `weights`, and a linear layer may have a `bias`."""
    splits, rows, outputs = parts.shape
    meta = _Meta(weights is not None, bias is not None, outputs * out.itemsize % ALIGNMENT == 0, gpu.launches_early)
    programs = out.shape[0] * ceil_div(outputs, _WIDTH.value)
    kernel = _reduce_splits.on(gpu, meta, Options(early=meta.early))
    kernel.launch(plan, programs, parts, splits, rows, outputs, routes, weights or bias or out, out)
