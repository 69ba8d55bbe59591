"""Q.K and P.V on quantized pages. Both multiply pairs of int16, which the stored fields become in registers.

A *unit* is 16 bits of a row: two fields of 8 bits, or four of 4. So one shift and one mask of a word give a pair.
Queries and weights are rounded to 15 and 16 bits, which loses hundreds of times less than the cache has.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.kernels._page_rounding import peak_of, rotated
from tritonark.kernels._recipe import HEADROOM, LEAST_PEAK, nearest_integer
from tritonark.kernels.cpu._products import SHORTS, multiply_add
from tritonark.kernels.cpu._rows import PITCH, WIDE_PITCH, is_null, load_padded, prefetch_row
from tritonark.kernels.cpu._vectors import (
    FLOAT_MAX,
    align_up,
    as_floats,
    as_words,
    larger,
    largest_magnitude,
    transpose,
)
from tritonark.kernels.cpu.attention._gemv import Run, row_of
from tritonark.kernels.cpu.paged._problem import K_SCALES, TILE, V_SCALES, Areas, Problem

_QUERY_STEPS = tl.constexpr(16383.0)  # so that 576 products with bytes fit an int32
_WEIGHT_STEPS = tl.constexpr(32767.0)


@triton.jit
def _pairs(words: tl.tensor, field: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return as_floats((words >> field * BITS) & (((1 << BITS) - 1) * 0x10001))


@triton.jit
def _add_pairs(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if sums.shape[0] == 4:  # the portable twin
        a, b = as_words(left), as_words(right)
        return as_floats(as_words(sums) + (a << 16 >> 16) * (b & 0xFFFF) + (a >> 16) * (b >> 16))
    else:
        return multiply_add(sums, left, right, SHORTS)


@triton.jit
def rotate_row(row: tl.tensor, length: tl.tensor, factor: tl.tensor, RUN: tl.constexpr) -> None:
    for start in range(0, length, RUN):
        place = row + start + tl.arange(0, RUN)
        tl.store(place, rotated(tl.load(place) * factor, RUN))


@triton.jit
def encode_query(
    target: tl.tensor, terms: tl.tensor, row: tl.tensor, problem: Problem, kv_head: tl.tensor, META: tl.constexpr
) -> None:
    """Rotates and rounds the floats in `row`, and lays them out as K's fields will meet them."""
    FIELDS: tl.constexpr = 16 // META.k_bits
    dim, lane, shifts = problem.k.dim, tl.arange(0, 32), tl.zeros([32], tl.float32)
    if not is_null(problem.k_mean):
        for start in range(0, dim, 32):
            shifts += tl.load(row + start + lane) * load_padded(problem.k_mean + kv_head * dim, start, dim, 32)
    rotate_row(row, dim, HEADROOM, META.k_rotation)
    peak, totals = larger(LEAST_PEAK * _QUERY_STEPS, largest_magnitude(row, dim, 32)), tl.zeros([32], tl.int32)
    for start in range(0, dim, 32):
        x = nearest_integer(tl.load(row + start + lane) * (_QUERY_STEPS / peak))
        totals += x
        x = tl.permute(tl.reshape(x.to(tl.int16), [16 // FIELDS, 2, FIELDS]), (0, 2, 1))
        tl.store(target.to(tl.pointer_type(tl.int16)) + start + lane, tl.reshape(x, [32]))
    unit = tl.where(peak <= FLOAT_MAX, peak * (1 / _QUERY_STEPS / HEADROOM), float("nan"))
    tl.store(terms, unit * problem.scale)
    tl.store(terms + 1, tl.sum(shifts) * problem.scale)
    tl.store(terms + 2, as_floats(-tl.sum(totals) << (META.k_bits - 1)))


@triton.jit
def load_tile(areas: Areas, problem: Problem, places: tl.tensor, keys: Run, upcoming: Run, META: tl.constexpr) -> None:
    """Gathers the tile's scales, and K's words, still packed, with the keys along the lanes."""
    LANES: tl.constexpr = META.lanes
    for key in range(align_up(keys.rows, LANES)):
        tl.store(areas.scales + key, tl.load(problem.k.scales.data + tl.load(places + K_SCALES + key)))
        tl.store(areas.scales + TILE + key, tl.load(problem.v.scales.data + tl.load(places + V_SCALES + key)))
    for key in range(0, keys.rows, LANES):
        for word in range(0, keys.length, LANES):
            inside = tl.arange(0, LANES) < (keys.length - word).to(tl.int32)
            rows = [tl.load(row_of(keys, key + i) + word + tl.arange(0, LANES), inside, 0) for i in range(LANES)]
            columns = transpose(rows)
            for i in tl.static_range(LANES):
                tl.store(areas.keys + (word + i) * TILE + key + tl.arange(0, LANES), as_floats(columns[i]))
                if i % 2 == 0:  # `dot_keys` fetches the others
                    prefetch_row(row_of(upcoming, key + i), word, LANES)


@triton.jit
def dot_keys(areas: Areas, row: tl.tensor, keys: Run, upcoming: Run, META: tl.constexpr) -> None:
    """weights[i, key] = queries[row + i] . keys[key], for a register tile of rows."""
    LANES: tl.constexpr = META.lanes
    FIELDS: tl.constexpr = 16 // META.k_bits
    VECTORS: tl.constexpr = 4 if LANES == 16 or META.rows == 1 else 2
    SIZE: tl.constexpr = META.rows * VECTORS
    lane, queries = tl.arange(0, LANES), areas.queries + row * WIDE_PITCH
    for key in range(0, keys.rows, VECTORS * LANES):
        sums = [tl.broadcast_to(tl.load(areas.terms + 4 * (row + n // VECTORS) + 2), [LANES]) for n in range(SIZE)]
        share, fetched = 2 * tl.cdiv(VECTORS * LANES // 2, keys.length), key
        for word in range(keys.length):
            for other in range(fetched + 1, tl.minimum(fetched + share, key + VECTORS * LANES), 2):
                prefetch_row(row_of(upcoming, other), 0, upcoming.length)
            fetched += share
            packed = [as_words(tl.load(areas.keys + word * TILE + key + j * LANES + lane)) for j in range(VECTORS)]
            for field in tl.static_range(FIELDS):
                ours = [tl.load(queries + i * WIDE_PITCH + word * FIELDS + field) for i in range(META.rows)]
                theirs = [_pairs(words, field, META.k_bits) for words in packed]
                sums = [_add_pairs(sums[n], ours[n // VECTORS], theirs[n % VECTORS]) for n in range(SIZE)]
        for m in tl.static_range(SIZE):
            place = m % VECTORS * LANES + key + lane
            products = as_words(sums[m]).to(tl.float32) * tl.load(areas.scales + place)
            tl.store(areas.weights + m // VECTORS * PITCH + place, products)


@triton.jit
def encode_weights(areas: Areas, i: tl.tensor, keys: tl.tensor, META: tl.constexpr) -> None:
    """Row i's weights times V's scales, as int16 in units of the largest."""
    LANES: tl.constexpr = META.lanes
    weights, lane = areas.weights + i * PITCH, tl.arange(0, LANES)
    peaks, totals = tl.zeros([LANES], tl.int32), tl.zeros([LANES], tl.int32)
    for key in range(0, keys, LANES):
        x = tl.load(weights + key + lane)
        x = tl.where(x == 0, 0.0, x * tl.load(areas.scales + TILE + key + lane))  # a hidden key's scale may be NaN
        tl.store(weights + key + lane, x)
        peaks = tl.maximum(peaks, as_words(x) & 0x7FFFFFFF)
    unit = larger(LEAST_PEAK, peak_of(as_floats(peaks)) * (1 / _WEIGHT_STEPS))
    for key in range(0, keys, LANES):
        x = nearest_integer(tl.load(weights + key + lane) * (1.0 / unit))
        totals += x
        tl.store((weights + TILE).to(tl.pointer_type(tl.int16)) + key + lane, x.to(tl.int16))
    tl.store(areas.factors + META.rows + i, unit)
    tl.store(areas.factors + 2 * META.rows + i, as_floats(-tl.sum(totals) << (META.v_bits - 1)))


@triton.jit
def _load_units(values: Run, key: tl.tensor, unit: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    row = row_of(values, key).to(tl.pointer_type(tl.uint16)) + unit + tl.arange(0, LANES)
    if LANES == 16:
        return tl.load(row, tl.arange(0, LANES) < (2 * values.length - unit).to(tl.int32), 0).to(tl.int32)
    else:  # a row has a multiple of eight units
        return tl.load(row).to(tl.int32)


@triton.jit
def add_values(sums: tl.tensor, width: tl.tensor, areas: Areas, values: Run, upcoming: Run, META: tl.constexpr) -> None:
    """sums = sums * factors + weights values, where a row of sums is [field, unit]. A pair is of two keys."""
    LANES: tl.constexpr = META.lanes
    ROWS: tl.constexpr = META.rows
    FIELDS: tl.constexpr = 16 // META.v_bits
    AT_ONCE: tl.constexpr = FIELDS if LANES == 16 or ROWS == 1 else 2
    units = align_up(2 * values.length, 16)
    for unit in range(0, 2 * values.length, LANES):
        for first in range(0, FIELDS, AT_ONCE):
            shares = [tl.load(areas.factors + 2 * ROWS + n // AT_ONCE) for n in range(ROWS * AT_ONCE)]
            new = [tl.broadcast_to(share, [LANES]) for share in shares]
            for pair in range(tl.cdiv(values.rows, 2)):
                prefetch_row(row_of(upcoming, 2 * pair + unit // LANES % 2), unit // (2 * LANES) * LANES, 1)
                words = (
                    _load_units(values, 2 * pair, unit, LANES) | _load_units(values, 2 * pair + 1, unit, LANES) << 16
                )
                ours = [tl.load(areas.weights + i * PITCH + TILE + pair) for i in range(ROWS)]
                theirs = [_pairs(words, first + j, META.v_bits) for j in range(AT_ONCE)]
                new = [_add_pairs(new[n], ours[n // AT_ONCE], theirs[n % AT_ONCE]) for n in range(ROWS * AT_ONCE)]
            for m in tl.static_range(ROWS * AT_ONCE):
                place = sums + m // AT_ONCE * width + (first + m % AT_ONCE) * units + unit + tl.arange(0, LANES)
                added = as_words(new[m]).to(tl.float32) * tl.load(areas.factors + ROWS + m // AT_ONCE)
                tl.store(place, tl.load(place) * tl.load(areas.factors + m // AT_ONCE) + added)


@triton.jit
def decode_sums(row: tl.tensor, sums: tl.tensor, words: tl.tensor, total: tl.tensor, META: tl.constexpr) -> None:
    """A row of `add_values`' sums over its total, in the order of V's channels and rotated back."""
    FIELDS: tl.constexpr = 16 // META.v_bits
    for unit in range(2 * words):
        for field in tl.static_range(FIELDS):
            tl.store(row + unit * FIELDS + field, tl.load(sums + field * align_up(2 * words, 16) + unit))
    rotate_row(row, 2 * words * FIELDS, 1.0 / total, META.v_rotation)
