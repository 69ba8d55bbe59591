"""Split-K for attention. With few queries there are too few tiles to fill a GPU, so programs share out the keys.

A key head's rows are the queries of all the heads that share it.

    parts: float32 [slice, sequence, key head, row, split], for each field of `State`; `sums` has channels too
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel, Options, await_earlier_kernels
from tritonark.kernels.gpu._tiles import Matrix, store_tile
from tritonark.kernels.gpu.attention._config import MOST_DECODE_SPLITS, MOST_PREFILL_SPLITS
from tritonark.kernels.gpu.attention._masks import HIDDEN
from tritonark.kernels.gpu.attention._problem import DECODE_QUERIES, Rows, Sequences, locate, query_offset, store_rows
from tritonark.kernels.gpu.attention._scores import Meta, Sinks
from tritonark.kernels.gpu.attention._softmax import State, finite_max, log_sum_exp, normalized, power, with_sink


class Parts(NamedTuple):
    row_max: tl.tensor
    total: tl.tensor
    sums: tl.tensor
    rows: tl.tensor
    splits: tl.tensor


class _Meta(NamedTuple):
    value_dim: int
    slices: int
    sinks: bool
    additive: bool
    most_splits: int
    prefilled: bool  # which left in `lse` what must be added to it
    early: bool


def new_parts(plan: Plan, sequences: Sequences, rows: int, splits: int, meta: Meta) -> Parts:
    count = meta.slices * sequences.total * sequences.kv_heads * rows * splits
    row_max, total, sums = (plan.empty(count * width) for width in (1, 1, meta.value_dim))
    return Parts(row_max, total, sums, rows, splits)


@triton.jit
def of_slice(sequences: Sequences, item: tl.tensor, index: tl.tensor) -> tl.tensor:
    """What `store_part` calls the slice at `index` of a sequence's key head."""
    return item + index * sequences.total * sequences.kv_heads


@triton.jit
def _store_totals(parts: Parts, part: tl.tensor, wanted: tl.tensor, state: State) -> None:
    tl.store(parts.row_max + part, state.row_max, wanted)
    tl.store(parts.total + part, state.total, wanted)


@triton.jit
def store_part(
    parts: Parts, item: tl.tensor, row: tl.tensor, split: tl.tensor, wanted: tl.tensor, state: State
) -> None:
    DIM: tl.constexpr = state.sums.shape[1]
    part = (item * parts.rows + row) * parts.splits + split
    _store_totals(parts, part, wanted, state)
    tl.store(parts.sums + part[:, None] * DIM + tl.arange(0, DIM)[None, :], state.sums, wanted[:, None])


@triton.jit
def store_part_as_block(
    parts: Parts, item: tl.tensor, first: tl.tensor, split: tl.tensor, rows: tl.tensor, state: State
) -> None:
    """`store_part` for `rows` rows from `first`. A block write needs no register for each row's address and mask."""
    DIM: tl.constexpr = state.sums.shape[1]
    part, row = (item * parts.rows + first) * parts.splits + split, tl.arange(0, state.sums.shape[0])
    _store_totals(parts, part + row * parts.splits, row < rows.to(tl.int32), state)
    store_tile(
        Matrix(parts.sums + part * DIM, rows, tl.full([], DIM, tl.int32), parts.splits * DIM), 0, state.sums, True
    )


@triton.jit
def combined(
    parts: Parts,
    row: tl.tensor,
    splits: tl.tensor,
    AT_ONCE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    META: tl.constexpr,
) -> State:
    """Rescales the first `splits` parts of one row to their common maximum, and adds them in a fixed order.

    `row` counts those of all slices and heads. The result's DIM channels are padded with zeros to WIDTH.
    """
    channel = tl.arange(0, WIDTH)[None, :]
    row_max, total = tl.full([1], HIDDEN, tl.float32), tl.zeros([1], tl.float32)
    sums = tl.zeros(channel.shape, tl.float32)
    for first in range(0, splits, AT_ONCE):
        split = first + tl.arange(0, AT_ONCE)
        part, exists, earlier = row * parts.splits + split, split < splits, row_max
        maxima, totals = tl.load(parts.row_max + part, exists, HIDDEN), tl.load(parts.total + part, exists, 0.0)
        theirs = tl.load(parts.sums + part[:, None] * DIM + channel, exists[:, None] & (channel < DIM), 0.0)
        row_max = tl.maximum(earlier, tl.max(maxima))
        shares, decay = power(maxima - finite_max(row_max), META), power(earlier - finite_max(row_max), META)
        total = total * decay + tl.sum(totals * shares)
        sums = sums * decay[:, None] + tl.sum(theirs * shares[:, None], 0, keep_dims=True)
    return State(row_max, total, sums)


@Kernel
@triton.jit
def _combine_splits(sequences: Sequences, parts: Parts, sinks: Sinks, out: Rows, lse: Rows, META: tl.constexpr) -> None:
    """Flash-Decoding's reduction of the parts that split-K left.

    A program takes one row, and writes out[batch, head, query, :] and its LSE. The sink joins here, and so only once.
    """
    await_earlier_kernels(META.early)
    item, row = tl.program_id(0) // parts.rows, tl.program_id(0) % parts.rows
    sequence, kv_head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    if ((sequence.queries > DECODE_QUERIES) != META.prefilled) | (row >= sequences.group * sequence.queries):
        return

    head, query = kv_head * sequences.group + row // sequence.queries, row % sequence.queries + tl.arange(0, 1)
    target, lses = lse.data + query_offset(lse, sequence, head) + query, tl.zeros([1], tl.float32)
    for index in range(META.slices):
        own = tl.program_id(0) + index * tl.num_programs(0).to(tl.int64)
        state = combined(parts, own, parts.splits, META.most_splits, META.value_dim, META.value_dim, META)
        sums, lses = state.sums, log_sum_exp(state.row_max, state.total, META)
        if META.prefilled:
            lses = tl.where(state.total == 0, lses, lses + tl.load(target))
        if META.sinks:
            share, lses = with_sink(lses, sinks, head)
            sums *= share[:, None]
        result, offset = normalized(sums, state.total, out.data.dtype.element_ty), query_offset(out, sequence, head)
        store_rows(out, offset + query * out.row_stride, query >= 0, result, index * META.value_dim)
    tl.store(target, lses)


def combine_splits(
    plan: Plan,
    sequences: Sequences,
    parts: Parts,
    sinks: Sinks | tuple[()],
    out: Rows,
    lse: Rows,
    meta: Meta,
    gpu: Gpu,
    *,
    prefilled: bool,
) -> None:
    most = MOST_PREFILL_SPLITS if prefilled else MOST_DECODE_SPLITS
    options = Options.for_tile(most * meta.value_dim, 32, gpu)._replace(early=gpu.launches_early)
    if prefilled:  # there are thousands of rows, and every warp repeats their index arithmetic
        options = options._replace(warps=1)
    own = _Meta(meta.value_dim, meta.slices, meta.sinks, meta.additive, most, prefilled, options.early)
    kernel = _combine_splits.on(gpu, own, options)
    kernel.launch(plan, sequences.total * sequences.kv_heads * parts.rows, sequences, parts, sinks, out, lse)
