"""Measures what the quantizer removes from Q and K before rounding.

With K's mean `u`, and `q = m + r` for the mean `m` of q's block of rows,

    q.k = r.(k - u)  +  m.k  +  r.u

Only the first term is quantized. The second is one exact value for each block and key. The third is the same for a
whole row, so it moves only the LSE. INT8 takes m = 0. Before rounding, r is multiplied by a factor per channel,
and k - u divided by it, so that both spread alike.

Any choice of u, m and factors is exact before rounding. So they are taken from typical rows alone: hidden keys,
non-finite rows and a minority of far outliers do not count. Variances are in a *unit*, a power of two near the size
of those rows, so that squares neither overflow nor vanish.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import round_up
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import (
    HIDING_BIAS,
    KEY_FACTORS,
    KEY_MEAN,
    LARGEST_PEAK,
    LEAST_PEAK,
    MEAN_BLOCK,
    OUTLIER,
    QUERY_FACTORS,
    VARIANCE_FLOOR,
)
from tritonark.kernels.cpu._launch import Kernel, Scratch, allocate_scratch, next_item, own_areas, program_count
from tritonark.kernels.cpu._rows import NO_ROWS, Rows, fill, load_padded, row_at, rows_of
from tritonark.kernels.cpu._vectors import FLOAT_MAX, any_lane, as_floats, as_words, finite_or, larger
from tritonark.kernels.cpu.attention._extras import NO_BLOCKS, is_kept_in_group
from tritonark.kernels.cpu.attention._problem import (
    DECODE_QUERIES,
    NO_MASK,
    Mask,
    Problem,
    Sequence,
    band_keys,
    band_queries,
    key_row,
    lanes_between,
    load_bias,
    locate,
    only_masks,
    query_row,
)

CHUNK = tl.constexpr(32)  # channels are padded to a multiple of this, and rotated this many at a time
_EXPONENT = tl.constexpr(0x7F800000)  # a float's bits that hold it


class Statistics(NamedTuple):
    channels: Rows  # [sequence, key head, 3, padded dim]
    query_means: Rows  # INT4: see `query_mean`
    exact_keys: tl.tensor  # int64 [sequence, key head]: the first key that some query sees, or -1


class _Areas(NamedTuple):
    sizes: tl.tensor  # for each row, its largest magnitude, or -1 to leave it out
    key_variance: tl.tensor
    query_variance: tl.tensor
    zero_mean: tl.tensor  # INT8's stand-in for a block's mean


@triton.jit
def query_mean(statistics: Statistics, sequence: Sequence, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    """The mean of the block that holds `query`. Packed sequences are one block apart, so that none share one."""
    block = sequence.first_query // MEAN_BLOCK + query // MEAN_BLOCK
    return row_at(statistics.query_means, sequence.batch, head, block)


@triton.jit
def _seen_keys(mask: Mask, sequence: Sequence, kv_head: tl.tensor, group: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Which of CHUNK keys some query sees.

    Only queries whose band holds one are searched, starting at the diagonal, where most masks end the search at once.
    """
    first, stop = band_queries(sequence, key, CHUNK)
    heads, count = tl.where(mask.rows.head_stride == 0, 1, group), tl.maximum(stop - first, 0)
    rows = tl.where(mask.rows.row_stride == 0, tl.minimum(count, 1), count)
    queries = count - rows + 1  # queries that one row of the mask stands for
    diagonal = tl.maximum(key + sequence.queries - sequence.keys - first, 0)
    unseen = lanes_between(0, sequence.keys - key, CHUNK)
    step = tl.zeros([], tl.int64)
    while (step < heads * rows) & any_lane(unseen):
        query = first + (diagonal + step) % rows
        row = row_at(mask.rows, sequence.batch, kv_head * group + step // rows, query)
        start, end = band_keys(sequence, query, queries)
        bias = load_bias(mask, row, key, sequence.keys, CHUNK)
        unseen &= ~((bias > HIDING_BIAS) & lanes_between(start - key, end - key, CHUNK))
        step += 1
    return ~unseen


@triton.jit
def _peak(row: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """The largest magnitude. As integers, NaN compares above everything else."""
    peaks = tl.zeros([CHUNK], tl.int32)
    for column in range(0, dim, CHUNK):
        peaks = tl.maximum(peaks, as_words(tl.abs(load_padded(row, column, dim, CHUNK))))
    return as_floats(tl.max(peaks))


@triton.jit
def _keep_typical(sizes: tl.tensor, rows: tl.tensor, stride: tl.tensor, count: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """Marks non-finite rows and outliers as left out. Returns a unit for the others."""
    log_total, nonzero = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for row in range(count):
        if tl.load(sizes + row) >= 0:
            size = finite_or(_peak(rows + row * stride, dim), -1.0)
            tl.store(sizes + row, size)
            log_total += tl.where(size > 0, as_words(size), 0)  # a float's bits are about its logarithm
            nonzero += (size > 0).to(tl.int64)
    typical = as_floats((log_total // tl.maximum(nonzero, 1)).to(tl.int32))
    limit = tl.minimum(typical * OUTLIER, LARGEST_PEAK)
    for start in range(0, count, 16):
        some = tl.load(sizes + start + tl.arange(0, 16))
        tl.store(sizes + start + tl.arange(0, 16), tl.where(some <= limit, some, -1.0))
    return as_floats(as_words(larger(typical, LEAST_PEAK)) & _EXPONENT)


@triton.jit
def _add_rows(
    total: tl.tensor,
    center: tl.tensor,  # None to add the rows; else their squared distances from it are added
    unit: tl.tensor,  # of those distances
    sizes: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
) -> tl.tensor:
    """Adds to `total`, channel by channel, for the rows not left out. Returns how many those are."""
    lane = tl.arange(0, CHUNK)
    kept = tl.zeros([], tl.int64)
    for row in range(count):
        if tl.load(sizes + row) >= 0:
            kept += 1
            for column in range(0, dim, CHUNK):
                x = load_padded(rows + row * stride, column, dim, CHUNK)
                if center is not None:
                    x = (x - tl.load(center + column + lane)) * (1.0 / unit)
                    x *= x
                tl.store(total + column + lane, tl.load(total + column + lane) + x)
    return kept


@triton.jit
def measure(
    mean: tl.tensor,
    variance: tl.tensor,  # added to, unnormalized
    old_unit: tl.tensor,  # of what that holds
    sizes: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    centered: tl.tensor,  # 0 to take the mean as zero
) -> tl.tensor:
    """Returns the variance's new unit. Like online softmax's maximum, that only rises."""
    lane = tl.arange(0, CHUNK)
    unit = larger(_keep_typical(sizes, rows, stride, count, dim), old_unit)
    shrink = old_unit / unit
    fill(mean, dim, 0.0, CHUNK)
    kept = _add_rows(mean, None, None, sizes, rows, stride, count * centered, dim)
    for column in range(0, dim, CHUNK):
        tl.store(mean + column + lane, tl.load(mean + column + lane) / tl.maximum(kept, 1).to(tl.float32))
        tl.store(variance + column + lane, tl.load(variance + column + lane) * (shrink * shrink))
    _add_rows(variance, mean, unit, sizes, rows, stride, count, dim)
    return unit


@triton.jit
def channel_mean(values: tl.tensor, dim: tl.tensor) -> tl.tensor:
    total = tl.zeros([CHUNK], tl.float32)
    for column in range(0, dim, CHUNK):
        total += tl.load(values + column + tl.arange(0, CHUNK))
    return tl.sum(total) / dim.to(tl.float32)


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
def mark_visible(
    sizes: tl.tensor,
    problem: Problem,
    sequence: Sequence,
    kv_head: tl.tensor,
    MASKED: tl.constexpr,
    SPARSE: tl.constexpr,
) -> tl.tensor:
    """Leaves out the keys that no query sees. Returns the first of the others, or -1."""
    start, end = band_keys(sequence, 0, sequence.queries)
    for key in range(0, sequence.keys, CHUNK):
        seen = lanes_between(start - key, end - key, CHUNK)
        if SPARSE:
            first_query, end_query = band_queries(sequence, key, CHUNK)
            blocks = problem.extras.blocks
            seen &= is_kept_in_group(blocks, sequence.batch, kv_head, problem.group, first_query, end_query, key)
        if MASKED:
            seen &= _seen_keys(problem.mask, sequence, kv_head, problem.group, key)
        tl.store(sizes + key + tl.arange(0, CHUNK), tl.where(seen, 0.0, -1.0))
    first = tl.zeros([], tl.int64)
    while (first < sequence.keys) & (tl.load(sizes + first) < 0):
        first += 1
    return tl.where(first < sequence.keys, first, -1)


@Kernel
@triton.jit
def _smoothing(
    counter: tl.tensor,
    problem: Problem,
    statistics: Statistics,
    smooth_k: tl.tensor,
    scratch: Scratch,
    CENTER_Q: tl.constexpr,
    MASKED: tl.constexpr,
    SPARSE: tl.constexpr,
    ISA: tl.constexpr,
) -> None:
    """SageAttention2's smoothing (arXiv:2411.10958), and SmoothQuant's channel balance (arXiv:2211.10438).

    Reads q [batch, head, query, dim] and k [batch, key head, key, dim], and fills `statistics`. A work item is one
    sequence's key head, with the query heads that share it.
    """
    areas = _Areas(*own_areas(scratch))
    dim = problem.dim
    item = next_item(counter)
    while item < problem.sequences.total * problem.kv_heads:
        sequence, kv_head = locate(problem.sequences, item // problem.kv_heads), item % problem.kv_heads
        if sequence.queries > DECODE_QUERIES:
            key_mean = row_at(statistics.channels, sequence.batch, kv_head, KEY_MEAN)
            fill(areas.key_variance, dim, 0.0, CHUNK)
            fill(areas.query_variance, dim, 0.0, CHUNK)

            first_seen = mark_visible(areas.sizes, problem, sequence, kv_head, MASKED, SPARSE)
            tl.store(statistics.exact_keys + item, first_seen)
            keys, stride = key_row(problem.k, sequence, kv_head, 0), problem.k.row_stride
            measure(key_mean, areas.key_variance, 0.0, areas.sizes, keys, stride, sequence.keys, dim, smooth_k)

            unit, stride = tl.zeros([], tl.float32), problem.q.row_stride
            for head in range(kv_head * problem.group, (kv_head + 1) * problem.group):
                for query in range(0, sequence.queries, MEAN_BLOCK):
                    mean = query_mean(statistics, sequence, head, query) if CENTER_Q else areas.zero_mean
                    rows = query_row(problem.q, sequence, head, query)
                    count = tl.minimum(sequence.queries - query, MEAN_BLOCK)
                    fill(areas.sizes, count, 0.0, CHUNK)
                    unit = measure(mean, areas.query_variance, unit, areas.sizes, rows, stride, count, dim, CENTER_Q)

            query_factors = row_at(statistics.channels, sequence.batch, kv_head, QUERY_FACTORS)
            _balance(query_factors, row_at(statistics.channels, sequence.batch, kv_head, KEY_FACTORS), areas, dim)
        item = next_item(counter)


def measure_statistics(plan: Plan, problem: Problem, bits: int, smooth_k: bool, isa: Isa) -> Statistics:
    sequences = problem.sequences
    batch, heads, queries, _ = problem.q.data.shape
    padded = round_up(problem.dim, CHUNK.value)
    query_means = NO_ROWS
    if bits == 4:
        blocks = queries // MEAN_BLOCK.value + (sequences.total if sequences.packed else 1)
        query_means = rows_of(plan.empty(batch, heads, blocks, padded))
        if sequences.packed:
            query_means = query_means._replace(batch_stride=padded)
    statistics = Statistics(
        rows_of(plan.empty(sequences.total, problem.kv_heads, 3, padded)),
        query_means,
        plan.empty(sequences.total, problem.kv_heads, dtype=torch.int64),
    )
    programs = program_count(sequences.total * problem.kv_heads, problem.q.data.numel() + problem.k.data.numel())
    scratch = allocate_scratch(plan, programs, _Areas(sequences.max_keys + MEAN_BLOCK.value, *[padded] * 3))
    variant = int(bits == 4), problem.mask is not NO_MASK, problem.extras.blocks is not NO_BLOCKS
    _smoothing.launch(plan, programs, (only_masks(problem), statistics, int(smooth_k), scratch), variant, isa)
    return statistics
