"""Products, and small numeric helpers that several kernels share."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

_FLOAT_MAX = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def _parts(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 values that add up to a float32 exactly, largest first."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    middle = ((x - high).to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (x - high - middle).to(tl.bfloat16)


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """`a @ b + sums` in int32 or float32, on the matrix units. `sums` may be None.

    A float32 `b` keeps its precision by going in parts, and so does `a` unless it is bfloat16. Triton has options for
    this, but Intel's backend takes them off the matrix units.
    """
    if sums is None:
        sums = tl.zeros([a.shape[0], b.shape[1]], tl.int32 if a.dtype == tl.int8 else tl.float32)
    if b.dtype == tl.float32:
        b_high, b_middle, b_low = _parts(b)
        if a.dtype == tl.float32:
            a, a_middle, a_low = _parts(a)
            small = tl.dot(a_middle, b_high, tl.dot(a_middle, b_middle, tl.dot(a_low, b_high)))
        else:
            small = tl.zeros(sums.shape, tl.float32)
        # The matrix units truncate as they add, so long sums stay out of them.
        return tl.fma(tl.dot(a, b_high, tl.dot(a, b_middle, tl.dot(a, b_low, small))), 1.0, sums)
    elif a.dtype == tl.int8:
        return tl.dot(a, b, sums, out_dtype=tl.int32)
    else:
        return tl.dot(a, b, sums)


@triton.jit
def finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x) <= _FLOAT_MAX


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def largest_magnitude(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """NaN if there is one, unlike `tl.max`."""
    return tl.reduce(tl.abs(x), AXIS, _larger)
