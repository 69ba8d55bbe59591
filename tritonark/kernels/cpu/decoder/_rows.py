"""Residual adds, norms, rotary embedding and the gate. A work item is a row, or part of one. Inputs have one split."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._decoder import Norm, Residual
from tritonark.kernels._gating import Gating
from tritonark.kernels._pages import Strided
from tritonark.kernels.cpu._launch import Kernel, next_item
from tritonark.kernels.cpu._rows import is_null, load_padded, store_clipped
from tritonark.kernels.cpu.linear._gate import gated

GATE_COLUMNS = tl.constexpr(4096)  # in a work item


class Side(NamedTuple):
    """Q, K or V."""

    source: Strided  # [1, row, head * channel]
    norm: Norm
    target: Strided  # [slot, head, channel]
    slots: tl.tensor  # or null
    heads: tl.tensor
    pairs: tl.tensor  # of channels that turn


class Angles(NamedTuple):
    cos: tl.tensor
    sin: tl.tensor
    pitch: tl.tensor


@triton.jit
def _normalize(target: tl.tensor, row: tl.tensor, length: tl.tensor, norm: Norm, LANES: tl.constexpr) -> None:
    """RMSNorm, or a copy if the norm's weight is null. `target` may be `row`."""
    factor = 1.0
    if not is_null(norm.weight):
        squares = tl.zeros([LANES], tl.float32)
        for column in range(0, length, LANES):
            x = load_padded(row, column, length, LANES)
            squares += x * x
        factor = 1.0 / tl.sqrt(tl.sum(squares) / length + norm.epsilon)
    for column in range(0, length, LANES):
        x = load_padded(row, column, length, LANES) * factor
        if not is_null(norm.weight):
            x *= load_padded(norm.weight, column, length, LANES) + norm.offset
        store_clipped(target, column, length, x)


@Kernel
@triton.jit
def add_and_normalize(
    counter: tl.tensor, residual: Residual, rows: tl.tensor, width: tl.tensor, ISA: tl.constexpr
) -> None:
    """A residual add with the RMSNorms around it (Zhang and Sennrich, arXiv:1910.07467). All are [row, width]."""
    row = next_item(counter)
    while row < rows:
        branch, stream = residual.branch + row * width, residual.stream + row * width
        if not is_null(residual.closing.weight):
            _normalize(branch, branch, width, residual.closing, ISA.lanes)
        for column in range(0, width, ISA.lanes):
            x = load_padded(branch, column, width, ISA.lanes) * residual.multiplier
            if residual.starts == 0:
                x += load_padded(stream, column, width, ISA.lanes)
            store_clipped(stream, column, width, x)
        _normalize(residual.out + row * width, stream, width, residual.opening, ISA.lanes)
        row = next_item(counter)


@triton.jit
def _rotate(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, pairs: tl.tensor, LANES: tl.constexpr) -> None:
    for column in range(0, pairs, LANES):
        first, second, along, across = [load_padded(each, column, pairs, LANES) for each in (x, x + pairs, cos, sin)]
        store_clipped(x, column, pairs, first * along - second * across)
        store_clipped(x + pairs, column, pairs, second * along + first * across)


@triton.jit
def _place_heads(side: Side, angles: Angles, row: tl.tensor, dim: tl.tensor, LANES: tl.constexpr) -> None:
    slot = row
    if not is_null(side.slots):
        slot = tl.load(side.slots + row)
    for head in range(tl.where(slot < 0, 0, side.heads)):
        x = side.source.data + row * side.source.second + head * dim
        if not is_null(side.norm.weight):
            _normalize(x, x, dim, side.norm, LANES)
        _rotate(x, angles.cos + row * angles.pitch, angles.sin + row * angles.pitch, side.pairs, LANES)
        target = side.target.data + slot * side.target.first + head * side.target.second
        for column in range(0, dim, LANES):
            store_clipped(target, column, dim, load_padded(x, column, dim, LANES))


@Kernel
@triton.jit
def rotate_heads(
    counter: tl.tensor, q: Side, k: Side, v: Side, angles: Angles, rows: tl.tensor, dim: tl.tensor, ISA: tl.constexpr
) -> None:
    """QK-norm and rotary embedding (Su et al., arXiv:2104.09864), from [row, head * dim] to [slot, head, dim]."""
    row = next_item(counter)
    while row < rows:
        _place_heads(q, angles, row, dim, ISA.lanes)
        _place_heads(k, angles, row, dim, ISA.lanes)
        _place_heads(v, angles, row, dim, ISA.lanes)
        row = next_item(counter)


@Kernel
@triton.jit
def gate_rows(
    counter: tl.tensor,
    gates: Strided,
    ups: Strided,
    gating: Gating,
    out: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ISA: tl.constexpr,
) -> None:
    """A gated linear unit (Shazeer, arXiv:2002.05202): out[row, :] from gates[0, row, :] and ups[0, row, :]."""
    item, runs = next_item(counter), tl.cdiv(width, GATE_COLUMNS)
    while item < rows * runs:
        row, first = item // runs, item % runs * GATE_COLUMNS
        for column in range(first, tl.minimum(first + GATE_COLUMNS, width), ISA.lanes):
            gate, up = [load_padded(x.data + row * x.second, column, width, ISA.lanes) for x in (gates, ups)]
            store_clipped(out + row * width, column, width, gated(gate, up, gating))
        item = next_item(counter)
