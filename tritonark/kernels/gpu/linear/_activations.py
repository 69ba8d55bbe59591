"""Lays activations out for `gemm`: in the weight's order of slots, padded with zeros, and rounded if that is wanted."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonark.kernels import _gating
from tritonark.kernels._recipe import nearest_integer
from tritonark.kernels.gpu._arithmetic import finite, largest_magnitude
from tritonark.kernels.gpu._launch import Kernel, admit_next_kernel, await_earlier_kernels
from tritonark.kernels.gpu._tiles import aligned
from tritonark.kernels.gpu.linear._operands import Activations
from tritonark.kernels.gpu.linear._routing import Routes, route_of

WIDTH = tl.constexpr(1024)
_LEAST_SCALE = tl.constexpr(2.0**-126)
_NORMAL, _SQUARED_RELU = tl.constexpr(_gating.NORMAL), tl.constexpr(_gating.SQUARED_RELU)
_FLOAT16_PEAK = tl.constexpr(2.0**15)


class Meta(NamedTuple):
    block: int  # slots that share a scale
    scaled: bool
    rounds: bool  # to integers of 8 bits, in whatever dtype
    ordered: bool
    routed: bool
    gated: bool
    even: bool  # the source's rows are contiguous, and whole multiples of 16 bytes
    early: bool


class Source(NamedTuple):
    data: tl.tensor
    inputs: tl.tensor
    row_stride: tl.tensor
    input_stride: tl.tensor
    splits: tl.tensor
    order: tl.tensor  # int32 [expert, slots], if ordered
    slots: tl.tensor
    gating: Any  # a Gating, or an empty tuple


@triton.jit
def _load(source: Source, offset: tl.tensor, inputs: tl.tensor, META: tl.constexpr) -> tl.tensor:
    if META.even:
        x = tl.load(
            source.data + aligned(offset, source.data) + inputs, inputs < aligned(source.inputs, source.data), 0.0
        )
    else:
        x = tl.load(source.data + offset + inputs * source.input_stride, (inputs >= 0) & (inputs < source.inputs), 0.0)
    return x.to(tl.float32)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, gating: _gating.Gating) -> tl.tensor:
    """kernels/_gating.py has the formulas."""
    gate = tl.where(gate > gating.limit, gating.limit, gate)
    up = tl.where(up > gating.limit, gating.limit, tl.where(up < -gating.limit, -gating.limit, up))
    if gating.kind == _SQUARED_RELU:
        result = tl.where(gate < 0, 0.0, gate * gate)
    elif gating.kind == _NORMAL:
        result = gate * (0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)) * up
    else:
        result = gate * tl.sigmoid(gate * (gating.slope + gating.cubic * gate * gate)) * (up + gating.offset)
    return result


@triton.jit
def _load_gated(source: Source, row: tl.tensor, rows: tl.tensor, inputs: tl.tensor, META: tl.constexpr) -> tl.tensor:
    gating = source.gating
    to_up = tl.where(gating.kind == _SQUARED_RELU, 0, tl.where(gating.step == 1, source.inputs, 1))
    gate, up = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    for split in range(source.splits):
        offset = (split * rows + row) * source.row_stride
        gate += _load(source, offset, inputs, META)
        up += _load(source, offset + to_up, inputs, META)
    return gated(gate, up, gating)


@Kernel
@triton.jit
def prepare_activations(
    source: Source, routes: Routes, target: Activations, padded_rows: tl.tensor, META: tl.constexpr
) -> None:
    """The GEMM's prologue: gather, an expert's gate and per-block absmax quantization, as far as each applies.

    A program takes WIDTH slots of one *choice*: a row of a linear layer, or one of a token's experts.

        source: [token, input] with any strides; or, if gated, float32 [split, row, gates and ups]
        target: [row, slot], with the scales that `gemm` describes
    """
    await_earlier_kernels(META.early)
    admit_next_kernel(META.early)
    pieces = tl.cdiv(target.pitch, WIDTH).to(tl.int32)
    choice, first = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * WIDTH
    token, expert, row = choice, 0, choice
    if META.routed:
        token = choice // routes.top
        expert, row = route_of(routes, choice)
        if row < 0:
            return

    slot = first + tl.arange(0, WIDTH)
    inputs = tl.load(source.order + expert * source.slots + slot, slot < source.slots, -1) if META.ordered else slot
    x = (
        _load_gated(source, row, target.rows, inputs, META)
        if META.gated
        else _load(source, token * source.row_stride, inputs, META)
    )
    if META.scaled:
        blocks = tl.reshape(x, [WIDTH // META.block, META.block])
        peaks = largest_magnitude(blocks, 1)
        scales = tl.maximum(peaks / (127.0 if META.rounds else _FLOAT16_PEAK), _LEAST_SCALE)
        blocks *= (1.0 / scales)[:, None]
        scales = tl.where(finite(peaks), scales, float("nan"))
        if META.rounds:
            blocks = nearest_integer(blocks)
        if target.scales.dtype.element_ty == tl.int64:
            scales = scales.to(tl.uint32, bitcast=True).to(tl.int64) | -tl.sum(blocks, 1).to(tl.int64) << 32
        block = first // META.block + tl.arange(0, WIDTH // META.block)
        tl.store(target.scales + block * padded_rows + row, scales, block * META.block < target.pitch)
        x = tl.reshape(blocks, [WIDTH])
    tl.store(target.data + row * target.pitch + slot, x, slot < target.pitch)
