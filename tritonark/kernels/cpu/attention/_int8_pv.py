"""P.V in 8-bit integers.

V loses its mean, its channels are brought to one size, and each row is rounded to int8 with a scale of its own:

    v[key, channel] = mean[channel] + scale[key] * integer[key, channel] / factor[channel]

A key's scale goes into its weight. A query's scaled weights in a tile are then rounded to uint8, in units of the
largest. So a huge row of V coarsens the others only for the queries that attend to it, and only as much as they do.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import round_up
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import LEAST_PEAK, VARIANCE_FLOOR
from tritonark.kernels.cpu._launch import Kernel, Scratch, allocate_scratch, next_item, own_areas, program_count
from tritonark.kernels.cpu._products import integer_words, per_word
from tritonark.kernels.cpu._rows import Rows, fill, load_padded, row_at, rows_of, store_whole
from tritonark.kernels.cpu._vectors import as_floats, exp_nonpositive, finite_or, larger, nearest_integer
from tritonark.kernels.cpu.attention._extras import NO_BLOCKS
from tritonark.kernels.cpu.attention._layout import Areas, Block, load_panel, store_panel
from tritonark.kernels.cpu.attention._problem import (
    DECODE_QUERIES,
    NO_MASK,
    Problem,
    ValueScales,
    key_row,
    locate,
    only_masks,
)
from tritonark.kernels.cpu.attention._smoothing import CHUNK, channel_mean, mark_visible, measure

MEAN, FACTORS = map(tl.constexpr, range(2))  # rows of `ValueScales.channels`
_FULL_WEIGHT, _FULL_VALUE = tl.constexpr(255.0), tl.constexpr(127.0)


class _Areas(NamedTuple):
    sizes: tl.tensor  # see `_smoothing._Areas`
    row: tl.tensor


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    """For x >= 0. They compare as x does, with NaN above everything."""
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def _to_factors(variances: tl.tensor, dim: tl.tensor) -> None:
    """In place. No factor exceeds 1, so a finite row stays finite."""
    average = channel_mean(variances, dim)
    for column in range(0, dim, CHUNK):
        place = variances + column + tl.arange(0, CHUNK)
        tl.store(place, finite_or(tl.sqrt(VARIANCE_FLOOR / (tl.load(place) / average + VARIANCE_FLOOR)), 1.0))


@triton.jit
def _round_row(
    target: tl.tensor, row: tl.tensor, mean: tl.tensor, factors: tl.tensor, dim: tl.tensor, floats: tl.tensor
) -> tl.tensor:
    """Writes a row's integers and returns their scale, which is not finite if the row is not."""
    lane, peaks = tl.arange(0, CHUNK), tl.zeros([CHUNK], tl.uint32)
    for column in range(0, dim, CHUNK):
        x = (load_padded(row, column, dim, CHUNK) - tl.load(mean + column + lane)) * tl.load(factors + column + lane)
        tl.store(floats + column + lane, x)
        peaks = tl.maximum(peaks, _magnitude_bits(tl.abs(x)))
    peak = as_floats(tl.max(peaks))
    gain = _FULL_VALUE / larger(peak, LEAST_PEAK)
    for column in range(0, dim, CHUNK):
        store_whole(target, column, nearest_integer(tl.load(floats + column + lane) * gain))
    return tl.where(peak == 0, 0.0, larger(LEAST_PEAK, peak) / _FULL_VALUE)


@Kernel
@triton.jit
def _quantize_values(
    counter: tl.tensor,
    problem: Problem,
    integers: Rows,
    scales: ValueScales,
    scratch: Scratch,
    MASKED: tl.constexpr,
    SPARSE: tl.constexpr,
    ISA: tl.constexpr,
) -> None:
    """Per-token INT8 quantization of V, smoothed as in SageAttention2 (arXiv:2411.10958).

        v: [batch, key head, key, value dim]; integers: int8, the same with padded rows

    A work item is one sequence's key head. Its statistics come from the typical rows that some query sees.
    """
    areas, dim = _Areas(*own_areas(scratch)), problem.value_dim
    item = next_item(counter)
    while item < problem.sequences.total * problem.kv_heads:
        sequence, head = locate(problem.sequences, item // problem.kv_heads), item % problem.kv_heads
        if sequence.queries > DECODE_QUERIES:
            mean = row_at(scales.channels, sequence.batch, head, MEAN)
            factors = row_at(scales.channels, sequence.batch, head, FACTORS)
            mark_visible(areas.sizes, problem, sequence, head, MASKED, SPARSE)
            fill(factors, dim, 0.0, CHUNK)
            rows, stride = key_row(problem.v, sequence, head, 0), problem.v.row_stride
            measure(mean, factors, 0.0, areas.sizes, rows, stride, sequence.keys, dim, 1)
            _to_factors(factors, dim)
            for key in range(sequence.keys):
                target = key_row(integers, sequence, head, key)
                scale = _round_row(target, rows + key * stride, mean, factors, dim, areas.row)
                tl.store(key_row(scales.keys, sequence, head, key), scale)
        item = next_item(counter)


def quantize_values(plan: Plan, problem: Problem, isa: Isa) -> Problem:
    """The same problem with integer v."""
    v, sequences, padded = problem.v.data, problem.sequences, round_up(problem.value_dim, CHUNK.value)
    integers = rows_of(plan.empty(*v.shape[:3], padded, dtype=torch.int8))
    channels = plan.empty(sequences.total, problem.kv_heads, 2, padded)
    scales = ValueScales(rows_of(plan.empty(*v.shape[:3])), rows_of(channels))
    programs = program_count(sequences.total * problem.kv_heads, v.numel())
    scratch = allocate_scratch(plan, programs, _Areas(sequences.max_keys + CHUNK.value, padded))
    variant = problem.mask is not NO_MASK, problem.extras.blocks is not NO_BLOCKS
    of_values = only_masks(problem)._replace(q=problem.v, k=problem.v)  # so that Q's dtype makes no variant
    _quantize_values.launch(plan, programs, (of_values, integers, scales, scratch), variant, isa)
    return problem._replace(v=integers, v_scales=scales)


@triton.jit
def round_weights(maxima: tl.tuple, start: tl.tensor, stop: tl.tensor, areas: Areas, META: tl.constexpr) -> tl.tuple:
    """Turns a panel's scores into integer weights. Returns the totals of e^(score - maximum), and the units."""
    VECTORS: tl.constexpr = META.vectors
    KEYS: tl.constexpr = per_word(META.pv)
    totals = (tl.zeros([META.lanes], tl.float32),) * VECTORS
    peaks = (_magnitude_bits(tl.full([META.lanes], 2 * LEAST_PEAK, tl.float32)),) * VECTORS
    for key in range(start, stop):
        scores, scale = load_panel(areas.scores + key * META.panel, META), tl.load(areas.value_scales + key)
        weights = [exp_nonpositive(scores[j] - maxima[j], True) for j in range(VECTORS)]
        totals = [totals[j] + weights[j] for j in range(VECTORS)]
        weights = [weight * scale for weight in weights]
        peaks = [tl.maximum(peaks[j], _magnitude_bits(weights[j])) for j in range(VECTORS)]
        store_panel(areas.scores + key * META.panel, weights, META)

    gains = [_FULL_WEIGHT / as_floats(peak) for peak in peaks]
    for word in range(start // KEYS, stop // KEYS):
        rows = [load_panel(areas.scores + (word * KEYS + i) * META.panel, META) for i in range(KEYS)]
        for j in tl.static_range(VECTORS):
            words = integer_words([nearest_integer(rows[i][j] * gains[j]) for i in range(KEYS)], False)
            tl.store(areas.scores + word * META.panel + j * META.lanes + tl.arange(0, META.lanes), words)
    return totals, [as_floats(peak) * (1 / _FULL_WEIGHT) for peak in peaks]


@triton.jit
def restore_channels(problem: Problem, block: Block, sums: tl.tensor, totals: tl.tensor, META: tl.constexpr) -> None:
    """Undoes V's factors and mean in one vector of queries' weighted sums, which are [channel, panel]."""
    mean = row_at(problem.v_scales.channels, block.sequence.batch, block.kv_head, MEAN)
    factors = row_at(problem.v_scales.channels, block.sequence.batch, block.kv_head, FACTORS)
    for channel in range(problem.value_dim):
        place = sums + channel * META.panel + tl.arange(0, META.lanes)
        tl.store(place, tl.load(place) / tl.load(factors + channel) + totals * tl.load(mean + channel))
