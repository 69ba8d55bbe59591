"""Rounds rows for a paged cache, on CPUs and GPUs alike. _pages.py describes the result. Imports Triton."""

import triton
import triton.language as tl

from tritonark.kernels import _pages
from tritonark.kernels._recipe import HEADROOM, LEAST_PEAK, hadamard, nearest_integer

_FIRST_LEVEL, _LEVEL_STEP, _LEVELS = map(tl.constexpr, (_pages.FIRST_LEVEL, _pages.LEVEL_STEP, _pages.LEVELS))


@triton.jit
def rotated(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The orthonormal rotation of a vector, which is its own inverse."""
    return tl.reshape(hadamard(x[None, :] * RUN**-0.5, 5 if RUN == 32 else 6), x.shape)


@triton.jit
def peak_of(x: tl.tensor) -> tl.tensor:
    """The largest magnitude, or NaN if there is one. It is never too small to divide by."""
    peak = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)
    return tl.where(peak < LEAST_PEAK, LEAST_PEAK, peak)


@triton.jit
def _nearest(x: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(nearest_integer(x), -HALF), HALF - 1)


@triton.jit
def _fit(unit: tl.tensor, integers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scale with the least squared error, and how much of the row's squared norm it then explains."""
    levels = integers.to(tl.float32)
    product = tl.sum(unit * levels)
    scale = product / tl.maximum(tl.sum(levels * levels), 1.0)
    return scale, scale * product


@triton.jit
def rounded_row(x: tl.tensor, BITS: tl.constexpr, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Symmetric per-token quantization after a Hadamard rotation, with the scale fitted by least squares.

    From float32 [padded dim] to int32 words [padded dim * BITS / 32] and one scale, which is NaN if x is not finite.
    """
    HALF: tl.constexpr = 2 ** (BITS - 1)
    FIELDS: tl.constexpr = 32 // BITS
    x = rotated(x * HEADROOM, RUN)
    peak = peak_of(x)
    peak = tl.where(tl.max((x == peak).to(tl.int32)) != 0, -peak, peak)  # the lowest level has no positive twin
    unit = x * (1.0 / peak)

    level = tl.full([], HALF, tl.float32)
    if BITS == 4:
        most = tl.zeros([], tl.float32)
        for trial in range(_LEVELS):
            candidate = _FIRST_LEVEL + _LEVEL_STEP * trial
            _scale, explained = _fit(unit, _nearest(unit * candidate, HALF))
            level, most = tl.where(explained > most, candidate, level), tl.maximum(explained, most)
    integers = _nearest(unit * level, HALF)
    scale, _explained = _fit(unit, integers)

    fields = tl.reshape(integers + HALF, [x.shape[0] // FIELDS, FIELDS])
    return tl.sum(fields << (tl.arange(0, FIELDS) * BITS)[None, :], 1), scale * peak * (1.0 / HEADROOM)
