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
from tritonark.kernels._recipe import LEAST_PEAK, VARIANCE_FLOOR, nearest_integer
from tritonark.kernels.cpu._launch import (
    Kernel,
    Scratch,
    allocate_scratch,
    next_item,
    own_areas,
    program_count,
    wait_for_all,
)
from tritonark.kernels.cpu._products import integer_words, per_word
from tritonark.kernels.cpu._rows import Rows, load_padded, row_at, rows_of, store_whole
from tritonark.kernels.cpu._vectors import as_floats, exp_nonpositive, finite_or, larger
from tritonark.kernels.cpu.attention._extras import NO_BLOCKS
from tritonark.kernels.cpu.attention._layout import Areas, Block, load_panel, store_panel
from tritonark.kernels.cpu.attention._moments import (
    CHUNK,
    RowRun,
    Survey,
    allocate_survey,
    channel_mean,
    key_items,
    measure_run,
    merge_runs,
    run_at,
    run_items,
    survey_keys,
    tallies_for,
)
from tritonark.kernels.cpu.attention._problem import NO_MASK, Problem, ValueScales, key_row, only_masks

MEAN, FACTORS = map(tl.constexpr, range(2))  # rows of `ValueScales.channels`
_FULL_WEIGHT, _FULL_VALUE = tl.constexpr(255.0), tl.constexpr(127.0)
_SURVEYED, _MEASURE_ITEMS, _MEASURED, _ROUND_ITEMS = map(tl.constexpr, range(1, 5))  # counters


class _Areas(NamedTuple):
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


@triton.jit
def _channels_of(scales: ValueScales, run: RowRun) -> tl.tuple:
    """The head's mean and factors."""
    mean = row_at(scales.channels, run.sequence.batch, run.head, MEAN)
    return mean, row_at(scales.channels, run.sequence.batch, run.head, FACTORS)


@Kernel
@triton.jit
def _quantize_values(
    counter: tl.tensor,
    problem: Problem,
    integers: Rows,
    scales: ValueScales,
    survey: Survey,
    scratch: Scratch,
    MASKED: tl.constexpr,
    SPARSE: tl.constexpr,
    ISA: tl.constexpr,
) -> None:
    """Per-token INT8 quantization of V, smoothed as in SageAttention2 (arXiv:2411.10958).

        v: [batch, key head, key, value dim]; integers: int8, the same with padded rows

    A work item is a run of one head's rows. The statistics come from the typical rows that some query sees.

    1. Programs survey the rows, to find their typical size.
    2. They measure the typical rows. The item that finishes a head merges its runs into a mean and factors.
    3. They round the rows.
    """
    areas, dim, items = _Areas(*own_areas(scratch)), problem.value_dim, key_items(problem)
    wait_for_all(counter + _SURVEYED, survey_keys(counter, problem, survey, dim, MASKED, SPARSE), items)

    item, finished = next_item(counter + _MEASURE_ITEMS), tl.zeros([], tl.int64)
    while item < items:
        run = run_at(problem.sequences, problem.kv_heads, items - 1 - item, True)  # the last are still in cache
        if run.is_needed:
            if measure_run(counter, problem, survey, run, dim, 1):
                mean, factors = _channels_of(scales, run)
                merge_runs(mean, factors, survey, run, dim)
                _to_factors(factors, dim)
        item, finished = next_item(counter + _MEASURE_ITEMS), finished + 1
    wait_for_all(counter + _MEASURED, finished, items)

    item = next_item(counter + _ROUND_ITEMS)
    while item < items:
        run = run_at(problem.sequences, problem.kv_heads, item, True)
        if run.is_needed:
            mean, factors = _channels_of(scales, run)
            for key in range(run.first, run.first + run.rows):
                target, row = [key_row(x, run.sequence, run.head, key) for x in (integers, problem.v)]
                scale = _round_row(target, row, mean, factors, dim, areas.row)
                tl.store(key_row(scales.keys, run.sequence, run.head, key), scale)
        item = next_item(counter + _ROUND_ITEMS)


def quantize_values(plan: Plan, problem: Problem, isa: Isa) -> Problem:
    """The same problem with integer v."""
    v, sequences, padded = problem.v.data, problem.sequences, round_up(problem.value_dim, CHUNK.value)
    integers = rows_of(plan.empty(*v.shape[:3], padded, dtype=torch.int8))
    channels = plan.empty(sequences.total, problem.kv_heads, 2, padded)
    scales = ValueScales(rows_of(plan.empty(*v.shape[:3])), rows_of(channels))
    programs = program_count(run_items(sequences, problem.kv_heads, sequences.max_keys), 2 * v.numel())
    variant = problem.mask is not NO_MASK, problem.extras.blocks is not NO_BLOCKS
    of_values = only_masks(problem)._replace(q=problem.v, k=problem.v)  # so that Q's dtype makes no variant
    with plan.temporary_scratch():
        survey = allocate_survey(plan, sequences, v, problem.value_dim)
        arguments = of_values, integers, scales, survey, allocate_scratch(plan, programs, _Areas(padded))
        _quantize_values.launch(plan, programs, arguments, variant, isa, tallies_for(problem))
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
