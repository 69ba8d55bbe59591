"""P.V in 16-bit integers, for CPUs with no bfloat16 instructions.

A query's weights are counted in units of its largest weight in the tile. V has a scale for each channel of the tile,
as fine as lets the int32 sums hold whatever the weights are. The keys of a tile thus share scales, so only a tile
that every query of a panel sees whole, and whose rows of V are alike in size, is multiplied this way.
"""

import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.kernels._recipe import nearest_integer
from tritonark.kernels.cpu._vectors import as_floats, as_words, larger, largest_magnitude
from tritonark.kernels.cpu.attention._layout import Areas, padded_channels

_FULL_WEIGHT = tl.constexpr(2.0**13)
_CHANNEL_TOTAL = tl.constexpr(2.0**18 - 256)  # of the magnitudes; rounding 256 keys adds at most 128
_CHANNEL_PEAK = tl.constexpr(32766.0)
_SPREAD = tl.constexpr(8.0)  # the most that one row's largest element may exceed another's
_SMALLEST, _LARGEST = tl.constexpr(2.0**-60), tl.constexpr(2.0**60)  # keep the scales and their products normal


def is_int16_faster(isa: Isa) -> bool:
    """Without VNNI each product needs an addition, for which AVX2 has a spare port and AVX-512 has none."""
    return not isa.bf16 and (isa.vnni or (isa.pair_products and isa.lanes == 8))


@triton.jit
def _pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Rounds two float32 vectors into one vector of SHORTS words, lane by lane."""
    return as_floats(nearest_integer(first) & 0xFFFF | nearest_integer(second) << 16)


@triton.jit
def short_weights(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Two keys' weights, from 0 to 1."""
    return _pairs(first * _FULL_WEIGHT, second * _FULL_WEIGHT)


@triton.jit
def _rows_are_alike(v_tile: tl.tensor, keys: tl.tensor, channels: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Magnitudes are compared as integers, where NaN lies above everything else."""
    least, most = tl.full([], 0x7FFFFFFF, tl.int32), tl.zeros([], tl.int32)
    for key in range(keys):
        peak = as_words(largest_magnitude(v_tile + key * META.pitch, channels, META.lanes))
        least, most = tl.minimum(least, peak), tl.maximum(most, peak)
    low, high = as_floats(least), as_floats(most)
    return (high <= low * _SPREAD) & (low >= _SMALLEST) & (high <= _LARGEST)


@triton.jit
def round_to_shorts(keys: tl.tensor, value_dim: tl.tensor, areas: Areas, META: tl.constexpr) -> tl.tensor:
    """Rounds the float32 `v_tile` into `v_shorts` and `channel_scales`. Returns whether the tile allows it."""
    LANES: tl.constexpr = META.lanes
    channels = padded_channels(value_dim, META)
    alike = _rows_are_alike(areas.v_tile, keys, channels, META)
    if alike:
        for column in range(0, channels, LANES):
            lane = column + tl.arange(0, LANES)
            total, peak = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32) + _SMALLEST * 2.0**-20
            for key in range(keys):
                size = tl.abs(tl.load(areas.v_tile + key * META.pitch + lane))
                total, peak = total + size, larger(size, peak)
            scale = larger(total * (1 / _CHANNEL_TOTAL), peak * (1 / _CHANNEL_PEAK))
            tl.store(areas.channel_scales + lane, scale * (1 / _FULL_WEIGHT))
            inverse = 1.0 / scale
            for word in range(keys // 2):
                x = [tl.load(areas.v_tile + (2 * word + i) * META.pitch + lane) * inverse for i in range(2)]
                tl.store(areas.v_shorts + word * META.pitch + lane, _pairs(x[0], x[1]))
    return alike
