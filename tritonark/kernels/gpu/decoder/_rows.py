"""Residual adds, norms, rotary embedding and the gate. Each is also the split-K reduction of the GEMM before it."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._decoder import Norm, Residual
from tritonark.kernels._gating import Gating
from tritonark.kernels._pages import Strided
from tritonark.kernels.gpu._launch import Kernel, admit_next_kernel, await_earlier_kernels
from tritonark.kernels.gpu.linear._activations import gated


class Meta(NamedTuple):
    channels: int  # of a row, or of a head
    width: int  # a power of two: that many, or a program's share of the gate's
    unrolled: int  # splits whose loads are issued together
    early: bool
    pitch: int  # between the rows of the first set of parts
    second_pitch: int = 0
    third_pitch: int = 0


class Parts(NamedTuple):
    data: tl.tensor  # [split, row, channel]
    splits: tl.tensor
    rows: tl.tensor


class Side(NamedTuple):
    """Q, K or V."""

    parts: Parts
    norm: Any  # a Norm, or an empty tuple
    target: Strided  # [slot, head, channel]
    slots: Any  # a tuple of one pointer, or of none
    heads: tl.tensor


class Angles(NamedTuple):
    cos: tl.tensor
    sin: tl.tensor
    stride: tl.tensor
    pairs: tl.tensor


@triton.jit
def _summed(
    parts: Parts, row: tl.tensor, column: tl.tensor, inside: tl.tensor, PITCH: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    total = tl.zeros(column.shape, tl.float32)
    for first in range(0, parts.splits, META.unrolled):
        for i in tl.static_range(META.unrolled):
            source = parts.data + ((first + i) * parts.rows + row) * PITCH + column
            total += tl.load(source, inside & (first + i < parts.splits), 0.0).to(tl.float32)
    return total


@triton.jit
def _normalized(x: tl.tensor, norm: Norm, channel: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """RMSNorm of a whole row, whose channels may come in any order."""
    if len(norm) > 0:
        gain = tl.load(norm.weight + channel, channel < META.channels, 0.0).to(tl.float32) + norm.offset
        x = x * tl.rsqrt(tl.sum(x * x) / META.channels + norm.epsilon) * gain
    return x


@Kernel
@triton.jit
def add_and_normalize(residual: Residual, META: tl.constexpr) -> None:
    """A residual add with the RMSNorms around it (Zhang and Sennrich, arXiv:1910.07467). A program takes a row.

    residual.branch: `Parts`; its stream and out: [row, channel]
    """
    await_earlier_kernels(META.early)
    admit_next_kernel(META.early)
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, META.width)
    at, inside = row * META.channels + channel, channel < META.channels
    stream = tl.load(residual.stream + at, inside & (residual.starts == 0), 0.0)
    branch = _summed(residual.branch, row, channel, inside, META.pitch, META)
    stream += residual.multiplier * _normalized(branch, residual.closing, channel, META)
    tl.store(residual.stream + at, stream, inside)
    tl.store(residual.out + at, _normalized(stream, residual.opening, channel, META), inside)


@triton.jit
def _place_head(
    side: Side, angles: Angles, row: tl.tensor, head: tl.tensor, PITCH: tl.constexpr, META: tl.constexpr
) -> None:
    """With an empty tuple for `angles`, nothing turns."""
    channel, first = tl.arange(0, META.width), head * META.channels
    inside = channel < META.channels
    x = _normalized(_summed(side.parts, row, first + channel, inside, PITCH, META), side.norm, channel, META)
    if len(angles) > 0:
        is_low, turns = channel < angles.pairs, channel < 2 * angles.pairs
        partner = tl.where(is_low, channel + angles.pairs, tl.where(turns, channel - angles.pairs, channel))
        other = _normalized(_summed(side.parts, row, first + partner, inside, PITCH, META), side.norm, partner, META)
        angle = row * angles.stride + tl.minimum(channel, partner)
        cos, sin = tl.load(angles.cos + angle, turns, 1.0), tl.load(angles.sin + angle, turns, 0.0)
        x = x * cos.to(tl.float32) + tl.where(is_low, -other, other) * sin.to(tl.float32)
    slot = row
    if len(side.slots) > 0:
        slot = tl.load(side.slots[0] + row)
    target = side.target.data + slot * side.target.first + head * side.target.second
    tl.store(target + channel, x, inside & (slot >= 0))


@Kernel
@triton.jit
def rotate_heads(q: Side, k: Side, v: Side, angles: Angles, META: tl.constexpr) -> None:
    """QK-norm and rotary embedding (Su et al., arXiv:2104.09864). A program takes one head of one row.

    From parts [split, row, head * channel], to [slot, head, channel].
    """
    await_earlier_kernels(META.early)
    admit_next_kernel(META.early)
    heads = q.heads + k.heads + v.heads
    row, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    if head < q.heads:
        _place_head(q, angles, row, head, META.pitch, META)
    elif head < q.heads + k.heads:
        _place_head(k, angles, row, head - q.heads, META.second_pitch, META)
    else:
        _place_head(v, (), row, head - q.heads - k.heads, META.third_pitch, META)


@Kernel
@triton.jit
def gate_rows(gates: Parts, ups: Parts, gating: Gating, out: tl.tensor, META: tl.constexpr) -> None:
    """A gated linear unit (Shazeer, arXiv:2002.05202), into out [row, channel]. A program takes `width` of a row."""
    await_earlier_kernels(META.early)
    admit_next_kernel(META.early)
    pieces = (META.channels + META.width - 1) // META.width
    row, piece = tl.program_id(0).to(tl.int64) // pieces, tl.program_id(0) % pieces
    column = piece * META.width + tl.arange(0, META.width)
    inside = column < META.channels
    gate = _summed(gates, row, column, inside, META.pitch, META)
    up = _summed(ups, row, column, inside, META.second_pitch, META)
    tl.store(out + row * META.channels + column, gated(gate, up, gating), inside)
