"""Measures what the quantizer removes from Q and K before rounding.

With K's mean `u`, and `q = m + r` for the mean `m` of q's block of rows,

    q.k = r.(k - u)  +  m.k  +  r.u

Only the first term is quantized. The second is one exact value for each block and key. The third is the same for a
whole row, so it moves only the LSE. INT8 takes m = 0. Before rounding, r is multiplied by a factor per channel,
and k - u divided by it, so that both spread alike.

Any choice of u, m and factors is exact before rounding. So they are taken from typical rows alone: see _moments.py.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import round_up
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import KEY_FACTORS, KEY_MEAN, MEAN_BLOCK, QUERY_FACTORS, VARIANCE_FLOOR
from tritonark.kernels.cpu._launch import (
    Kernel,
    Scratch,
    allocate_scratch,
    next_item,
    own_areas,
    program_count,
    wait_for_all,
)
from tritonark.kernels.cpu._rows import NO_ROWS, Rows, fill, row_at, rows_of
from tritonark.kernels.cpu._vectors import FLOAT_MAX
from tritonark.kernels.cpu.attention._extras import NO_BLOCKS
from tritonark.kernels.cpu.attention._moments import (
    CHUNK,
    RUN,
    RowRun,
    Survey,
    add_scaled,
    allocate_blocks,
    allocate_runs,
    allocate_survey,
    channel_mean,
    keep_typical,
    key_items,
    measure,
    measure_peaks,
    measure_run,
    merge_runs,
    raise_unit,
    record_at,
    run_at,
    run_count,
    run_items,
    survey_keys,
    tallies_for,
)
from tritonark.kernels.cpu.attention._problem import NO_MASK, Problem, Sequence, only_masks, query_row

_QUERY_ITEMS, _SURVEYED, _KEY_ITEMS = map(tl.constexpr, range(1, 4))  # counters


class Statistics(NamedTuple):
    channels: Rows  # [sequence, key head, 3, padded dim]
    query_means: Rows  # INT4: see `query_mean`
    exact_keys: tl.tensor  # int64 [sequence, key head]: the first key that some query sees, or -1


class _Areas(NamedTuple):
    sizes: tl.tensor  # of a block of queries: see `Survey`
    key_variance: tl.tensor
    query_variance: tl.tensor


@triton.jit
def query_mean(statistics: Statistics, sequence: Sequence, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    """The mean of the block that holds `query`. Packed sequences are one block apart, so that none share one."""
    block = sequence.first_query // MEAN_BLOCK + query // MEAN_BLOCK
    return row_at(statistics.query_means, sequence.batch, head, block)


@triton.jit
def _measure_queries(
    problem: Problem, statistics: Statistics, records: Rows, run: RowRun, sizes: tl.tensor, CENTER_Q: tl.constexpr
) -> None:
    """Each block of the run has its own typical size, and for INT4 its own mean."""
    sequence, dim, stride = run.sequence, problem.dim, problem.q.row_stride
    record, unit = (
        record_at(records, sequence, run.head, sequence.first_query + run.first, dim),
        tl.zeros([], tl.float32),
    )
    fill(record.variance, dim, 0.0, CHUNK)
    for query in range(run.first, run.first + run.rows, MEAN_BLOCK):
        mean = query_mean(statistics, sequence, run.head, query) if CENTER_Q else record.mean
        rows, count = query_row(problem.q, sequence, run.head, query), tl.minimum(sequence.queries - query, MEAN_BLOCK)
        fill(sizes, count, 0.0, CHUNK)
        log_total, nonzero = measure_peaks(sizes, rows, stride, count, dim)
        unit = raise_unit(record.variance, unit, keep_typical(sizes, count, log_total, nonzero), dim)
        measure(mean, record.variance, unit, sizes, rows, stride, count, dim, CENTER_Q)
    tl.store(record.unit, unit)


@triton.jit
def _merge_queries(
    variance: tl.tensor, problem: Problem, records: Rows, sequence: Sequence, kv_head: tl.tensor
) -> None:
    """Adds up the variances of all the query heads that share a key head."""
    dim, unit = problem.dim, tl.zeros([], tl.float32)
    fill(variance, dim, 0.0, CHUNK)
    for head in range(kv_head * problem.group, (kv_head + 1) * problem.group):
        for query in range(0, sequence.queries, RUN):
            record = record_at(records, sequence, head, sequence.first_query + query, dim)
            unit = raise_unit(variance, unit, tl.load(record.unit), dim)
            shrink = tl.load(record.unit) / unit
            add_scaled(variance, record.variance, shrink * shrink, dim)


@triton.jit
def _balance(query_factors: tl.tensor, key_factors: tl.tensor, areas: _Areas, dim: tl.tensor) -> None:
    """Q's factor is the fourth root of K's variance over Q's. Where either is all zero, it is 1."""
    lane = tl.arange(0, CHUNK)
    key_average, query_average = channel_mean(areas.key_variance, dim), channel_mean(areas.query_variance, dim)
    for column in range(0, dim, CHUNK):
        of_keys = tl.load(areas.key_variance + column + lane) / key_average + VARIANCE_FLOOR
        of_queries = tl.load(areas.query_variance + column + lane) / query_average + VARIANCE_FLOOR
        factor = tl.sqrt(tl.sqrt(of_keys / of_queries))
        factor = tl.where((factor > 0) & (factor <= FLOAT_MAX), factor, 1.0)
        tl.store(query_factors + column + lane, factor)
        tl.store(key_factors + column + lane, 1.0 / factor)


@triton.jit
def _finish_head(
    problem: Problem, statistics: Statistics, survey: Survey, query_records: Rows, run: RowRun, areas: _Areas
) -> None:
    batch, kv_head, channels = run.sequence.batch, run.head, statistics.channels
    first_seen = merge_runs(row_at(channels, batch, kv_head, KEY_MEAN), areas.key_variance, survey, run, problem.dim)
    tl.store(statistics.exact_keys + batch * problem.kv_heads + kv_head, first_seen)
    _merge_queries(areas.query_variance, problem, query_records, run.sequence, kv_head)
    query_factors = row_at(channels, batch, kv_head, QUERY_FACTORS)
    _balance(query_factors, row_at(channels, batch, kv_head, KEY_FACTORS), areas, problem.dim)


@Kernel
@triton.jit
def _smoothing(
    counter: tl.tensor,
    problem: Problem,
    statistics: Statistics,
    survey: Survey,
    query_records: Rows,
    smooth_k: tl.tensor,
    scratch: Scratch,
    CENTER_Q: tl.constexpr,
    MASKED: tl.constexpr,
    SPARSE: tl.constexpr,
    ISA: tl.constexpr,
) -> None:
    """SageAttention2's smoothing (arXiv:2411.10958), and SmoothQuant's channel balance (arXiv:2211.10438).

    Reads q [batch, head, query, dim] and k [batch, key head, key, dim], and fills `statistics`. A work item is a run of
    one head's rows.

    1. Programs measure the queries, and survey the keys to find their typical size.
    2. They measure the typical keys. The item that finishes a key head merges its runs, and those of its queries.
    """
    areas, sequences, heads = _Areas(*own_areas(scratch)), problem.sequences, problem.kv_heads * problem.group
    query_items = sequences.total * heads * run_count(sequences.max_queries)
    item, finished = next_item(counter + _QUERY_ITEMS), tl.zeros([], tl.int64)
    while item < query_items:
        run = run_at(sequences, heads, item, False)
        if run.is_needed:
            _measure_queries(problem, statistics, query_records, run, areas.sizes, CENTER_Q)
        item, finished = next_item(counter + _QUERY_ITEMS), finished + 1
    finished += survey_keys(counter, problem, survey, problem.dim, MASKED, SPARSE)
    wait_for_all(counter + _SURVEYED, finished, query_items + key_items(problem))

    item = next_item(counter + _KEY_ITEMS)
    while item < key_items(problem):
        run = run_at(sequences, problem.kv_heads, key_items(problem) - 1 - item, True)  # the last are still in cache
        if run.is_needed:
            if measure_run(counter, problem, survey, run, problem.dim, smooth_k):
                _finish_head(problem, statistics, survey, query_records, run, areas)
        item = next_item(counter + _KEY_ITEMS)


def measure_statistics(plan: Plan, problem: Problem, bits: int, smooth_k: bool, isa: Isa) -> Statistics:
    sequences, q, k, padded = problem.sequences, problem.q.data, problem.k.data, round_up(problem.dim, CHUNK.value)
    statistics = Statistics(
        rows_of(plan.empty(sequences.total, problem.kv_heads, 3, padded)),
        allocate_blocks(plan, sequences, q, MEAN_BLOCK.value, padded) if bits == 4 else NO_ROWS,
        plan.empty(sequences.total, problem.kv_heads, dtype=torch.int64),
    )
    items = run_items(sequences, q.shape[1], sequences.max_queries) + run_items(
        sequences, k.shape[1], sequences.max_keys
    )
    programs = program_count(items, q.numel() + k.numel())
    variant = int(bits == 4), problem.mask is not NO_MASK, problem.extras.blocks is not NO_BLOCKS
    with plan.temporary_scratch():
        runs = allocate_survey(plan, sequences, k, problem.dim), allocate_runs(plan, sequences, q, problem.dim)
        scratch = allocate_scratch(plan, programs, _Areas(MEAN_BLOCK.value, padded, padded))
        arguments = only_masks(problem), statistics, *runs, int(smooth_k), scratch
        _smoothing.launch(plan, programs, arguments, variant, isa, tallies_for(problem))
    return statistics
