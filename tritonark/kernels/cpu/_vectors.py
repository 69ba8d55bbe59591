"""Register-level helpers: shuffles, comparisons that say what happens to NaN, rounding and exp."""

import triton
import triton.language as tl

from tritonark.kernels._recipe import ROUNDER

FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
BFLOAT16_MAX = tl.constexpr(3.3895313892515355e38)
FLOAT16_MAX = tl.constexpr(65504.0)
NEG_INF = tl.constexpr(float("-inf"))

_LOG2_E = tl.constexpr(1.4426950408889634)
# Minimax fits of (2^f - 1) / f on [-1/2, 1/2], highest power first. Relative errors of 2^f: 1.0e-4 and 9e-8.
_EXP2_COARSE = tl.constexpr((0.0550089309, 0.242210969, 0.693282928))
_EXP2_FINE = tl.constexpr((0.00132647272, 0.00967151281, 0.0555073374, 0.240222421, 0.693146978))


@triton.jit
def align_up(value: tl.tensor, step: tl.tensor) -> tl.tensor:
    return tl.cdiv(value, step) * step


@triton.jit
def as_words(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def as_floats(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def larger(x: tl.tensor, fallback: tl.tensor) -> tl.tensor:
    """The maximum, or `fallback` where either is NaN. One instruction, unlike `tl.maximum`."""
    return tl.where(x > fallback, x, fallback)


@triton.jit
def finite_or(x: tl.tensor, fallback: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) <= FLOAT_MAX, x, fallback)


@triton.jit
def saturate(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Clamps finite values to +-LIMIT, so that rounding them to a narrower type cannot overflow."""
    too_large = (tl.abs(x) > LIMIT) & (tl.abs(x) <= FLOAT_MAX)
    return tl.where(too_large, tl.where(x > 0, LIMIT, -LIMIT), x)


@triton.jit
def concatenate(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.trans(tl.join(low, high)), [2 * low.shape[0]])


@triton.jit
def even_and_odd(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, [x.shape[0] // 2, 2]))


@triton.constexpr_function
def log2(power_of_two: int) -> int:
    return power_of_two.bit_length() - 1


@triton.jit
def transpose(vectors: tl.tuple) -> tl.tuple:
    """Transposes N vectors of N lanes, in far fewer shuffles than `tl.trans` takes."""
    N: tl.constexpr = len(vectors)
    for _ in tl.static_range(log2(N)):
        pairs = [even_and_odd(concatenate(vectors[2 * i], vectors[2 * i + 1])) for i in range(N // 2)]
        vectors = [pair[0] for pair in pairs] + [pair[1] for pair in pairs]
    return vectors


@triton.jit
def transpose_block(
    target: tl.tensor, target_pitch: tl.tensor, source: tl.tensor, pitch: tl.tensor, N: tl.constexpr
) -> None:
    """Copies an N x N block of words, transposed."""
    lane = tl.arange(0, N)
    columns = transpose([tl.load(source + row * pitch + lane) for row in range(N)])
    for i in tl.static_range(N):
        tl.store(target + i * target_pitch + lane, columns[i])


@triton.jit
def sum_each(vectors: tl.tuple) -> tl.tensor:
    """Lane i of the result is the sum of `vectors[i]`, for N vectors of N lanes."""
    for _ in tl.static_range(log2(len(vectors))):
        pairs = [even_and_odd(concatenate(vectors[2 * i], vectors[2 * i + 1])) for i in range(len(vectors) // 2)]
        vectors = [pair[0] + pair[1] for pair in pairs]
    return vectors[0]


@triton.jit
def largest_lane(x: tl.tensor) -> tl.tensor:
    """`tl.max` for floats without NaN. It compares them as integers, which the backend vectorizes."""
    bits = as_words(x)
    top = tl.max(bits ^ ((bits >> 31) & 0x7FFFFFFF))
    return as_floats(top ^ ((top >> 31) & 0x7FFFFFFF))


@triton.jit
def largest_magnitude(values: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Of `count` floats in memory, read WIDTH at a time. As integers, NaN compares above everything else."""
    peaks = tl.zeros([WIDTH], tl.int32)
    for start in range(0, count, WIDTH):
        peaks = tl.maximum(peaks, as_words(tl.load(values + start + tl.arange(0, WIDTH))) & 0x7FFFFFFF)
    return as_floats(tl.max(peaks))


@triton.jit
def any_lane(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _exp_parts(x: tl.tensor, COARSE: tl.constexpr) -> tl.tuple:
    """e^x = (1 + excess) * power, where that is a power of two."""
    COEFFICIENTS: tl.constexpr = _EXP2_COARSE if COARSE else _EXP2_FINE
    x = larger(-88.0, x) * _LOG2_E
    biased = x + (ROUNDER + 127.0)  # the low bits are now a float's exponent field
    fraction = x - (biased - (ROUNDER + 127.0))
    series = COEFFICIENTS[0]
    for i in tl.static_range(1, len(COEFFICIENTS)):
        series = series * fraction + COEFFICIENTS[i]
    return series * fraction, as_floats(as_words(biased) << 23)


@triton.jit
def exp_nonpositive(x: tl.tensor, COARSE: tl.constexpr) -> tl.tensor:
    """e^x for x <= 0: exactly 1 at 0, exactly 0 from -88 down, NaN for NaN. COARSE is enough for bfloat16."""
    excess, power = _exp_parts(x, COARSE)
    return (excess + 1.0) * power


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """By way of e^(-2|x|) - 1, which keeps its relative precision near 0."""
    excess, power = _exp_parts(-2.0 * tl.abs(x), False)
    below_one = excess * power + (power - 1.0)
    return tl.where(x < 0, below_one, -below_one) / (2.0 + below_one)
