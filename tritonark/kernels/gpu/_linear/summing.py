"""Adds up float32 parts [split, row, output] in a fixed order. One program takes WIDTH outputs of one token."""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from tritonark.kernels.gpu._launch import Kernel, await_earlier_kernels
from tritonark.kernels.gpu._linear.routing import Routes, route_of

WIDTH = tl.constexpr(256)
MOST_SPLITS = tl.constexpr(8)


@dataclass(frozen=True)
class Plan:
    routed: bool  # `extra` is each choice's weight
    biased: bool  # `extra` is the bias
    pdl: int = 0


@triton.jit
def _row_sum(parts: tl.tensor, splits: tl.tensor, rows: tl.tensor, outputs: tl.tensor, row: tl.tensor, output: tl.tensor) -> tl.tensor:
    total = tl.zeros([WIDTH], tl.float32)
    for split in tl.static_range(MOST_SPLITS):
        total += tl.load(parts + (split * rows + row) * outputs + output, (split < splits) & (row >= 0) & (output < outputs), 0.0)
    return total


@Kernel
@triton.jit
def add_parts(
    parts: tl.tensor,
    splits: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    routes: Routes,
    extra: tl.tensor,
    out: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    await_earlier_kernels(PLAN.pdl)
    pieces = tl.cdiv(outputs, WIDTH).to(tl.int32)
    token, output = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * WIDTH + tl.arange(0, WIDTH)
    if PLAN.routed:
        total = tl.zeros([WIDTH], tl.float32)
        for choice in range(token * routes.top, (token + 1) * routes.top):
            _, row = route_of(routes, choice)
            weight = tl.load(extra + choice, row >= 0, 0.0).to(tl.float32)
            total = tl.fma(_row_sum(parts, splits, rows, outputs, row, output), weight, total)
    else:
        total = _row_sum(parts, splits, rows, outputs, token, output)
    if PLAN.biased:
        total += tl.load(extra + output, output < outputs, 0.0).to(tl.float32)
    tl.store(out + token * outputs + output, total, output < outputs)
