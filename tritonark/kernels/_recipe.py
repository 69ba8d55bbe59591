"""The constants with which every backend quantizes Q and K, and reads MXFP4. See docs/accuracy.md. Imports Triton."""

import triton
import triton.language as tl

MEAN_BLOCK = tl.constexpr(64)  # INT4: queries that share a mean

# Smoothing and balancing.
KEY_MEAN, QUERY_FACTORS, KEY_FACTORS = map(tl.constexpr, range(3))  # rows of a backend's `Statistics.channels`
HIDING_BIAS = tl.constexpr(-1000.0)  # an additive mask this low is meant to hide its key
OUTLIER = tl.constexpr(8.0)  # times the geometric mean of the rows' peaks, which are their largest magnitudes
LARGEST_PEAK = tl.constexpr(
    2.0**102
)  # of a row that counts: taking a mean of such rows from any float leaves it finite
VARIANCE_FLOOR = tl.constexpr(1e-4)  # of the mean over channels; it bounds the factors

# Rotating, 32 channels at a time, and rounding.
HEADROOM = tl.constexpr(2.0**-12)  # keeps the rotation's sums finite
UNDO = tl.constexpr(2.0**12 / 32**0.5)  # that, and the rotation's gain
LEAST_PEAK = tl.constexpr(1e-36)  # whose reciprocal, times 127, is finite
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding this leaves the nearest integer in a float32's low bits
_ROUNDER_BITS = tl.constexpr(0x4B400000)

# Where each query's three terms lie in Q's scales.
SCALE = tl.constexpr(0)
LSE_SHIFT = tl.constexpr(1)  # what smoothing K took from each of the row's scores
EXACT_SCORE = tl.constexpr(2)  # INT4: the exact score of the first visible key, less LSE_SHIFT


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """Rounds to int32, with ties to even, for magnitudes below 2 ** 22."""
    return (x + ROUNDER).to(tl.int32, bitcast=True) - _ROUNDER_BITS


@triton.jit
def doubled_mxfp4(codes: tl.tensor) -> tl.tensor:
    """Twice the numbers that int32 codes from 0 to 15 stand for: 0, 1, 2, 3, 4, 6, 8, 12, and then their negatives."""
    low = codes & 7
    sizes = tl.where(low < 2, low, (2 + (low & 1)) << (low >> 1) >> 1)
    return tl.where(codes < 8, sizes, -sizes)


@triton.jit
def hadamard(x: tl.tensor, STEPS: tl.constexpr, IN_THREAD: tl.constexpr = False) -> tl.tensor:
    """The Walsh-Hadamard transform of every 2 ** STEPS channels of [rows, channels]. It spreads an outlier channel.

    If those channels are IN_THREAD, choosing among them costs nothing, and spares the first of each pair a product.
    """
    ROWS: tl.constexpr = x.shape[0]
    DIM: tl.constexpr = x.shape[1]
    is_second = tl.arange(0, 2)[None, None, :, None] == 1
    for step in tl.static_range(STEPS):
        pairs = tl.reshape(x, [ROWS, DIM >> (step + 1), 2, 1 << step])
        sums = tl.sum(pairs, 2, keep_dims=True)
        if IN_THREAD:
            pairs = tl.where(is_second, tl.fma(pairs, -2.0, sums), sums)
        else:
            pairs = tl.fma(pairs, tl.where(is_second, -2.0, -0.0), sums)
        x = tl.reshape(pairs, [ROWS, DIM])
    return x
