"""Measures what the quantizer removes from Q and K before rounding.

The recipe is the CPU's, in docs/accuracy.md. Any mean and any factors are exact before rounding, so they come from a
sample of rows, which spares a pass over Q and K. Hidden keys, non-finite rows and a minority of far outliers do not
count.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import (
    KEY_FACTORS,
    KEY_MEAN,
    LARGEST_PEAK,
    MEAN_BLOCK,
    OUTLIER,
    QUERY_FACTORS,
    VARIANCE_FLOOR,
)
from tritonark.kernels.gpu._arithmetic import finite, largest_magnitude
from tritonark.kernels.gpu._launch import Kernel, Options, admit_next_kernel
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    Rows,
    Sequence,
    Sequences,
    key_offset,
    load_rows,
    locate,
    query_offset,
)
from tritonark.kernels.gpu.attention._seen import is_masked, is_seen

_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 128, 128 * 256  # the most
_SCAN = tl.constexpr(2048)


class Statistics(NamedTuple):
    channels: tl.tensor
    exact_keys: tl.tensor


class _Meta(NamedTuple):
    dim: int
    sample: int  # rows
    centers_queries: bool
    masked: bool
    early: bool  # the quantizer starts


def sample_rows(dim: int) -> int:
    return min(_SAMPLE_ROWS, _SAMPLE_ELEMENTS // dim)


@triton.jit
def channels_at(statistics: Statistics, item: tl.tensor, WHICH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return statistics.channels + (item.to(tl.int64) * 3 + WHICH) * DIM + tl.arange(0, DIM)


@triton.jit
def typical_rows(x: tl.tensor, wanted: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Those of the wanted rows that are finite and no outliers, and a power of two that brings them near 1."""
    peaks = largest_magnitude(x, 1)
    usable = wanted & (peaks <= LARGEST_PEAK)
    counted = usable & (peaks > 0)
    logarithm = tl.sum(tl.where(counted, tl.log2(peaks), 0.0)) / tl.maximum(tl.sum(counted.to(tl.float32)), 1.0)
    return usable & (peaks <= tl.exp2(logarithm) * OUTLIER), tl.exp2(-tl.floor(logarithm))


@triton.jit
def mean_of(x: tl.tensor, kept: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(kept[:, None], x, 0.0), 0) / tl.maximum(tl.sum(kept.to(tl.float32)), 1.0)


@triton.jit
def mean_square(x: tl.tensor, kept: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """Of `x * gain`, whose squares neither overflow nor vanish."""
    x *= gain
    return mean_of(x * x, kept)


@triton.jit
def _spread(count: tl.tensor, RUNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Cuts `count` rows into runs, and gives each one's start and end. Runs of fewer rows may be empty."""
    run = tl.arange(0, RUNS).to(tl.int64)
    return run * count // RUNS, (run + 1) * count // RUNS


@triton.jit
def _scattered(start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """A row of each run. Even steps would sample one column of an image, or one phase of a rotary embedding."""
    return start + (tl.arange(0, start.shape[0]) * 40503 % 65536) * (end - start) // 65536


@triton.jit
def _sample_seen_keys(
    seen: Rows, sequence: Sequence, kv_head: tl.tensor, RUNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first seen key of each run between the first and last seen keys; whether there is one; the very first."""
    lowest, highest = tl.zeros([_SCAN], tl.int32) + sequence.keys, tl.zeros([_SCAN], tl.int32)
    for first in range(0, sequence.keys, _SCAN):
        key = first + tl.arange(0, _SCAN)
        shown = is_seen(seen, sequence, kv_head, key, True)
        lowest, highest = tl.minimum(lowest, tl.where(shown, key, lowest)), tl.where(shown, key + 1, highest)
    exact_key = tl.min(lowest)
    count = tl.maximum(tl.max(highest) - exact_key, 0)
    start, end = _spread(count, RUNS)
    chosen = end
    for step in range(tl.cdiv(count, RUNS)):
        shown = is_seen(seen, sequence, kv_head, exact_key + start + step, True)
        chosen = tl.minimum(chosen, tl.where(shown, start + step, end))
    return exact_key + chosen, chosen < end, exact_key


@triton.jit
def sample_keys(
    x: Rows, seen: Rows, sequence: Sequence, kv_head: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """float32 [sample, dim] of K or V; which of its rows are seen keys; and the first seen key of all."""
    if META.masked:
        key, wanted, first_seen = _sample_seen_keys(seen, sequence, kv_head, META.sample)
    else:
        start, end = _spread(sequence.keys, META.sample)
        key, wanted, first_seen = _scattered(start, end), start < end, 0
    rows = load_rows(x, key_offset(x, sequence, kv_head) + key * x.row_stride, wanted, META.dim)
    return rows.to(tl.float32), wanted, first_seen


@triton.jit
def _query_variance(q: Rows, sequence: Sequence, kv_head: tl.tensor, group: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Up to a factor. The variance within blocks is half the mean square of the differences of their rows."""
    start, end = _spread(group * sequence.queries, META.sample)
    row = _scattered(start, end)
    offset, query = query_offset(q, sequence, kv_head * group + row // sequence.queries), row % sequence.queries
    x = load_rows(q, offset + query * q.row_stride, start < end, META.dim).to(tl.float32)
    if META.centers_queries:
        first = query // MEAN_BLOCK * MEAN_BLOCK
        size = tl.minimum(sequence.queries - first, MEAN_BLOCK)
        other = first + (query - first + size // 3 + 1) % size
        x -= load_rows(q, offset + other * q.row_stride, start < end, META.dim).to(tl.float32)
    kept, gain = typical_rows(x, start < end)
    return mean_square(x, kept, gain)


@triton.jit
def relative(variance: tl.tensor, dim: tl.tensor) -> tl.tensor:
    return variance / (tl.sum(variance) / dim) + VARIANCE_FLOOR


@Kernel
@triton.jit
def _measure(
    sequences: Sequences, q: Rows, k: Rows, seen: Rows, smooth_k: tl.tensor, statistics: Statistics, META: tl.constexpr
) -> None:
    """SageAttention2's smoothing (arXiv:2411.10958), and SmoothQuant's channel balance (arXiv:2211.10438).

    A program takes a sample of the rows of one sequence's key head, and as many of the query heads that share it.

        seen: bool [batch, key head, key], whether the masks show a key to some query
        statistics.channels: float32 [sequence, key head, 3, dim], see KEY_MEAN, QUERY_FACTORS and KEY_FACTORS
        statistics.exact_keys: int32 [sequence, key head], the first key that some query sees
    """
    admit_next_kernel(META.early)
    item = tl.program_id(0)
    sequence, kv_head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    if sequence.queries > DECODE_QUERIES:
        keys, wanted, exact_key = sample_keys(k, seen, sequence, kv_head, META)
        kept, gain = typical_rows(keys, wanted)
        mean = tl.where(smooth_k != 0, mean_of(keys, kept), 0.0)
        keys -= mean[None, :]

        # Q's factor is the fourth root of K's variance over Q's. Where either is all zero, it is 1.
        of_keys = relative(mean_square(keys, kept, gain), k.width)
        of_queries = relative(_query_variance(q, sequence, kv_head, sequences.group, META), k.width)
        factors = tl.sqrt(tl.sqrt(of_keys / of_queries))
        factors = tl.where((factors > 0) & finite(factors), factors, 1.0)

        tl.store(statistics.exact_keys + item, exact_key)
        tl.store(channels_at(statistics, item, KEY_MEAN, META.dim), mean)
        tl.store(channels_at(statistics, item, QUERY_FACTORS, META.dim), factors)
        tl.store(channels_at(statistics, item, KEY_FACTORS, META.dim), 1.0 / factors)


def measure_statistics(
    plan: Plan, call: AttentionCall, sequences: Sequences, q: Rows, k: Rows, seen: Rows, dim: int, gpu: Gpu
) -> Statistics:
    shape = (sequences.total, sequences.kv_heads)
    statistics = Statistics(plan.empty(*shape, 3, dim), plan.empty(*shape, dtype=torch.int32))
    meta = _Meta(dim, sample_rows(dim), call.bits == 4, is_masked(call), gpu.launches_early)
    kernel = _measure.on(gpu, meta, Options.for_tile(meta.sample * dim, 32, gpu))
    kernel.launch(plan, shape[0] * shape[1], sequences, q, k, seen, int(call.smooth_k), statistics)
    return statistics
