"""An expert's activation, on one row of its first product. kernels/_gating.py has the formulas."""

import triton
import triton.language as tl

from tritonark.kernels import _gating
from tritonark.kernels._gating import Gating
from tritonark.kernels.cpu._rows import load_padded
from tritonark.kernels.cpu._vectors import exp_nonpositive

UNGATED = tl.constexpr(_gating.NONE)
_NORMAL, _SQUARED_RELU = tl.constexpr(_gating.NORMAL), tl.constexpr(_gating.SQUARED_RELU)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    decay = exp_nonpositive(-tl.abs(x), False)
    return tl.where(x < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def _normal_distribution(x: tl.tensor) -> tl.tensor:
    """Within 1e-7, by formula 26.2.17 of Abramowitz and Stegun."""
    t = 1.0 / (1.0 + 0.2316419 * tl.abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = series * 0.3989422804 * exp_nonpositive(-0.5 * x * x, False)
    return tl.where(x < 0, tail, 1.0 - tail)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, gating: Gating) -> tl.tensor:
    gate = tl.where(gate > gating.limit, gating.limit, gate)
    up = tl.where(up > gating.limit, gating.limit, tl.where(up < -gating.limit, -gating.limit, up))
    if gating.kind == _SQUARED_RELU:
        result = tl.where(gate < 0, 0.0, gate * gate)
    elif gating.kind == _NORMAL:
        result = gate * _normal_distribution(gate) * up
    else:
        argument = gate * gating.slope
        if gating.cubic != 0:
            argument += gating.cubic * gate * gate * gate
        result = gate * _sigmoid(argument) * (up + gating.offset)
    return result


@triton.jit
def gate_row(target: tl.tensor, both: tl.tensor, length: tl.tensor, gating: Gating, LANES: tl.constexpr) -> None:
    """Writes `length` values, and zeros up to a whole vector."""
    lane, ups = tl.arange(0, LANES), both + tl.where(gating.kind == _SQUARED_RELU, 0, length)
    for column in range(0, length, LANES):
        if gating.step == 1:
            gate, up = load_padded(both, column, length, LANES), load_padded(ups, column, length, LANES)
        else:
            gate, up = tl.split(tl.reshape(load_padded(both, 2 * column, 2 * length, 2 * LANES), [LANES, 2]))
        tl.store(target + column + lane, gated(gate, up, gating))
