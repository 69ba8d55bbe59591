"""Each channel's mean and variance over a head's typical rows, measured by many programs at once.

Hidden keys, non-finite rows and a minority of far outliers do not count. Variances are in a *unit*, a power of two near
the size of the other rows, so that squares neither overflow nor vanish.

A work item is a *run* of RUN rows, which leaves a record of its moments. A head's records are merged in order, so the
result depends neither on the number of threads nor on the other sequences.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.common._sizes import ceil_div, largest, round_up
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import HIDING_BIAS, LARGEST_PEAK, LEAST_PEAK, OUTLIER
from tritonark.kernels.cpu._launch import next_item
from tritonark.kernels.cpu._rows import Rows, fill, load_padded, row_at, rows_of
from tritonark.kernels.cpu._vectors import align_up, any_lane, as_floats, as_words, finite_or, larger
from tritonark.kernels.cpu.attention._extras import is_kept_in_group
from tritonark.kernels.cpu.attention._problem import (
    DECODE_QUERIES,
    Mask,
    Problem,
    Sequence,
    Sequences,
    band_keys,
    band_queries,
    key_row,
    lanes_between,
    load_bias,
    locate,
)

CHUNK = tl.constexpr(32)  # channels are padded to a multiple of this, and rotated this many at a time
RUN = tl.constexpr(256)
_EXPONENT = tl.constexpr(0x7F800000)  # a float's bits that hold it

# A kernel's counters: one for each of its loops and waits, and then three for each key head.
_LOOP_COUNTERS = tl.constexpr(8)
_LOG_TOTAL, _NONZERO, _ARRIVALS, _HEAD_COUNTERS = map(tl.constexpr, range(4))
_HEADER = tl.constexpr(16)  # words of a record before its mean


class Survey(NamedTuple):
    sizes: Rows  # [batch, key head, key]: a row's largest magnitude, or -1 to leave it out
    records: Rows  # [batch, key head, run, words]


class Record(NamedTuple):
    """Pointers to a run's moments."""

    unit: tl.tensor
    kept: tl.tensor  # rows
    first_seen: tl.tensor  # counted from the run's start, or -1
    mean: tl.tensor
    variance: tl.tensor  # unnormalized, about that mean


class RowRun(NamedTuple):
    sequence: Sequence
    head: tl.tensor
    first: tl.tensor  # row
    rows: tl.tensor
    is_needed: tl.tensor  # a sequence's first run is, even if it is empty


def allocate_runs(plan: Plan, sequences: Sequences, x: Buffer, dim: int) -> Rows:
    """A record for each run of x [batch, head, row, ...]."""
    words = _HEADER.value + 2 * round_up(dim, CHUNK.value)
    return allocate_blocks(plan, sequences, x, RUN.value, words)


def allocate_blocks(plan: Plan, sequences: Sequences, x: Buffer, height: int, words: int) -> Rows:
    """`words` for every `height` rows of x. Packed sequences are one block apart, so that none share one."""
    batch, heads, rows, _ = x.shape
    blocks = rows_of(plan.empty(batch, heads, rows // height + (sequences.total if sequences.packed else 1), words))
    return blocks._replace(batch_stride=words) if sequences.packed else blocks


def allocate_survey(plan: Plan, sequences: Sequences, x: Buffer, dim: int) -> Survey:
    sizes = allocate_blocks(plan, sequences, x, CHUNK.value, CHUNK.value)._replace(row_stride=1)
    return Survey(sizes, allocate_runs(plan, sequences, x, dim))


def run_items(sequences: Sequences, heads: int, longest: int) -> int:
    items: int = sequences.total * heads * largest(ceil_div(longest, RUN.value), 1)
    return items


def tallies_for(problem: Problem) -> int:
    tallies: int = _LOOP_COUNTERS.value + _HEAD_COUNTERS.value * problem.sequences.total * problem.kv_heads
    return tallies


@triton.jit
def run_count(rows: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(rows, RUN), 1)


@triton.jit
def run_at(sequences: Sequences, heads: tl.tensor, item: tl.tensor, OF_KEYS: tl.constexpr) -> RowRun:
    runs = run_count(sequences.max_keys if OF_KEYS else sequences.max_queries)
    sequence, first = locate(sequences, item // (heads * runs)), item % runs * RUN
    rows = tl.minimum((sequence.keys if OF_KEYS else sequence.queries) - first, RUN)
    is_needed = (sequence.queries > DECODE_QUERIES) & ((rows > 0) | (first == 0))
    return RowRun(sequence, item // runs % heads, first, rows, is_needed)


@triton.jit
def key_items(problem: Problem) -> tl.tensor:
    return problem.sequences.total * problem.kv_heads * run_count(problem.sequences.max_keys)


@triton.jit
def record_at(records: Rows, sequence: Sequence, head: tl.tensor, row: tl.tensor, dim: tl.tensor) -> Record:
    """`row` counts from the start of the tensor, not of the sequence."""
    start = row_at(records, sequence.batch, head, row // RUN)
    return Record(start, start + 1, start + 2, start + _HEADER, start + _HEADER + align_up(dim, CHUNK))


@triton.jit
def _key_record(survey: Survey, run: RowRun, key: tl.tensor, dim: tl.tensor) -> Record:
    record: Record = record_at(survey.records, run.sequence, run.head, run.sequence.first_key + key, dim)
    return record


@triton.jit
def _key_sizes(survey: Survey, run: RowRun) -> tl.tensor:
    return row_at(survey.sizes, run.sequence.batch, run.head, run.sequence.first_key // CHUNK * CHUNK + run.first)


@triton.jit
def _head_counters(counter: tl.tensor, problem: Problem, run: RowRun) -> tl.tensor:
    return counter + _LOOP_COUNTERS + _HEAD_COUNTERS * (run.sequence.batch * problem.kv_heads + run.head)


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
def _mark_visible(
    sizes: tl.tensor, problem: Problem, run: RowRun, MASKED: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tensor:
    """Leaves out the run's keys that no query sees. Returns the place of the first of the others, or -1."""
    sequence = run.sequence
    start, end = band_keys(sequence, 0, sequence.queries)
    first = run.rows
    for row in range(0, run.rows, CHUNK):
        key = run.first + row
        seen = lanes_between(start - key, end - key, CHUNK)
        if SPARSE:
            first_query, end_query = band_queries(sequence, key, CHUNK)
            blocks = problem.extras.blocks
            seen &= is_kept_in_group(blocks, sequence.batch, run.head, problem.group, first_query, end_query, key)
        if MASKED:
            seen &= _seen_keys(problem.mask, sequence, run.head, problem.group, key)
        tl.store(sizes + row + tl.arange(0, CHUNK), tl.where(seen, 0.0, -1.0))
        first = tl.minimum(first, row + tl.min(tl.where(seen, tl.arange(0, CHUNK), RUN)))
    return tl.where(first < run.rows, first, -1)


@triton.jit
def measure_peaks(sizes: tl.tensor, rows: tl.tensor, stride: tl.tensor, count: tl.tensor, dim: tl.tensor) -> tl.tuple:
    """Leaves out non-finite rows. Returns the sum of the logarithms of the others' non-zero peaks, and their number."""
    log_total, nonzero = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    for row in range(count):
        if tl.load(sizes + row) >= 0:
            size = finite_or(_peak(rows + row * stride, dim), -1.0)
            tl.store(sizes + row, size)
            log_total += tl.where(size > 0, as_words(size), 0)  # a float's bits are about its logarithm
            nonzero += (size > 0).to(tl.int64)
    return log_total, nonzero


@triton.jit
def keep_typical(sizes: tl.tensor, count: tl.tensor, log_total: tl.tensor, nonzero: tl.tensor) -> tl.tensor:
    """Leaves out outliers. Returns a unit for the others."""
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
    unit: tl.tensor,
    sizes: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    centered: tl.tensor,  # 0 to take the mean as zero
) -> tl.tensor:
    """Returns the number of rows that count."""
    lane = tl.arange(0, CHUNK)
    fill(mean, dim, 0.0, CHUNK)
    kept = _add_rows(mean, None, None, sizes, rows, stride, count * centered, dim)
    for column in range(0, dim, CHUNK):
        tl.store(mean + column + lane, tl.load(mean + column + lane) / tl.maximum(kept, 1).to(tl.float32))
    return _add_rows(variance, mean, unit, sizes, rows, stride, count, dim)


@triton.jit
def raise_unit(variance: tl.tensor, old_unit: tl.tensor, least: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """Restates `variance` in a unit of at least `least`, which it returns. Like softmax's maximum, that only rises."""
    unit = larger(least, old_unit)
    shrink = old_unit / unit
    for column in range(0, dim, CHUNK):
        place = variance + column + tl.arange(0, CHUNK)
        tl.store(place, tl.load(place) * (shrink * shrink))
    return unit


@triton.jit
def add_scaled(total: tl.tensor, values: tl.tensor, factor: tl.tensor, dim: tl.tensor) -> None:
    for column in range(0, dim, CHUNK):
        lane = column + tl.arange(0, CHUNK)
        tl.store(total + lane, tl.load(total + lane) + tl.load(values + lane) * factor)


@triton.jit
def channel_mean(values: tl.tensor, dim: tl.tensor) -> tl.tensor:
    total = tl.zeros([CHUNK], tl.float32)
    for column in range(0, dim, CHUNK):
        total += tl.load(values + column + tl.arange(0, CHUNK))
    return tl.sum(total) / dim.to(tl.float32)


@triton.jit
def survey_keys(
    counter: tl.tensor, problem: Problem, survey: Survey, dim: tl.tensor, MASKED: tl.constexpr, SPARSE: tl.constexpr
) -> tl.tensor:
    """Takes runs of `problem.k` from the first counter, and finds their rows' sizes. Returns how many it took."""
    item, finished = next_item(counter), tl.zeros([], tl.int64)
    while item < key_items(problem):
        run = run_at(problem.sequences, problem.kv_heads, item, True)
        if run.is_needed:
            sizes, rows = _key_sizes(survey, run), key_row(problem.k, run.sequence, run.head, run.first)
            first_seen = _mark_visible(sizes, problem, run, MASKED, SPARSE)
            tl.store(_key_record(survey, run, run.first, dim).first_seen, first_seen.to(tl.float32))
            log_total, nonzero = measure_peaks(sizes, rows, problem.k.row_stride, run.rows, dim)
            tl.atomic_add(_head_counters(counter, problem, run) + _LOG_TOTAL, log_total, sem="relaxed")
            tl.atomic_add(_head_counters(counter, problem, run) + _NONZERO, nonzero, sem="relaxed")
        item, finished = next_item(counter), finished + 1
    return finished


@triton.jit
def measure_run(
    counter: tl.tensor, problem: Problem, survey: Survey, run: RowRun, dim: tl.tensor, centered: tl.tensor
) -> tl.tensor:
    """Fills the record of a run of keys, once all are surveyed. Returns whether its head's others are filled too."""
    totals, sizes = _head_counters(counter, problem, run), _key_sizes(survey, run)
    record, rows = _key_record(survey, run, run.first, dim), key_row(problem.k, run.sequence, run.head, run.first)
    unit = keep_typical(sizes, run.rows, tl.load(totals + _LOG_TOTAL), tl.load(totals + _NONZERO))
    fill(record.variance, dim, 0.0, CHUNK)
    kept = measure(record.mean, record.variance, unit, sizes, rows, problem.k.row_stride, run.rows, dim, centered)
    tl.store(record.unit, unit)
    tl.store(record.kept, kept.to(tl.float32))
    return tl.atomic_add(totals + _ARRIVALS, 1, sem="acq_rel") == run_count(run.sequence.keys) - 1


@triton.jit
def merge_runs(mean: tl.tensor, variance: tl.tensor, survey: Survey, run: RowRun, dim: tl.tensor) -> tl.tensor:
    """Writes the moments of `run`'s whole head. Returns the first key that some query sees, or -1.

    The variance is the sum of the runs' own, and of their means' about the head's.
    """
    keys, kept, first_seen = run.sequence.keys, tl.zeros([], tl.float32), tl.full([], -1, tl.int64)
    for key in range(0, keys, RUN):
        record = _key_record(survey, run, key, dim)
        kept += tl.load(record.kept)
        place = tl.load(record.first_seen).to(tl.int64)
        first_seen = tl.where((first_seen < 0) & (place >= 0), key + place, first_seen)

    fill(mean, dim, 0.0, CHUNK)
    for key in range(0, keys, RUN):
        record = _key_record(survey, run, key, dim)
        add_scaled(mean, record.mean, tl.load(record.kept) / larger(kept, 1.0), dim)

    fill(variance, dim, 0.0, CHUNK)
    for key in range(0, keys, RUN):
        record = _key_record(survey, run, key, dim)
        for column in range(0, dim, CHUNK):
            lane = column + tl.arange(0, CHUNK)
            distance = (tl.load(record.mean + lane) - tl.load(mean + lane)) * (1.0 / tl.load(record.unit))
            spread = tl.load(record.variance + lane) + distance * distance * tl.load(record.kept)
            tl.store(variance + lane, tl.load(variance + lane) + spread)
    return first_seen
