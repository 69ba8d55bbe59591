"""An attention call as kernels see it: its tensors, where each sequence lies, and which keys a query sees."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.kernels import _calls
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import AttentionCall, head_dim
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._rows import (
    NO_ROWS,
    Rows,
    contiguous_rows,
    load_lanes,
    load_padded,
    row_at,
    rows_of,
    store_clipped,
)
from tritonark.kernels.cpu._vectors import BFLOAT16_MAX, FLOAT16_MAX, NEG_INF, any_lane, saturate
from tritonark.kernels.cpu.attention._extras import NO_EXTRAS, Extras, extras_of
from tritonark.kernels.cpu.attention._gemv import Run

# A sequence with at most this many queries goes to the decode kernel, and the other kernels pass it by.
DECODE_QUERIES = tl.constexpr(_calls.DECODE_QUERIES)


class Sequences(NamedTuple):
    total: tl.tensor
    packed: tl.tensor  # 1 if `offsets` says where they lie, 0 if each has a batch index to itself
    offsets: tl.tensor
    max_queries: tl.tensor
    max_keys: tl.tensor
    left: tl.tensor
    right: tl.tensor
    bottom_right: tl.tensor


class Sequence(NamedTuple):
    batch: tl.tensor
    first_query: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor
    keys: tl.tensor
    low: tl.tensor  # query i sees keys i + low to i + high, both counted from the sequence's start
    high: tl.tensor


class Mask(NamedTuple):
    rows: Rows
    key_stride: tl.tensor


class ValueScales(NamedTuple):
    """Of integer v: see _int8_pv.py."""

    keys: Rows
    channels: Rows  # [sequence, key head, 2, padded value dim]


class Problem(NamedTuple):
    q: Rows
    k: Rows
    v: Rows
    q_scales: Rows  # one for each `scale_block` rows of integer q and k
    k_scales: Rows
    out: Rows
    lse: Rows
    mask: Mask
    sequences: Sequences
    kv_heads: tl.tensor
    group: tl.tensor  # query heads to a key head
    dim: tl.tensor
    value_dim: tl.tensor
    scale_block: tl.tensor
    scale: tl.tensor
    extras: Extras
    v_scales: ValueScales


NO_MASK = Mask(NO_ROWS, 0)
NO_INDICES = Buffer.null(torch.int64)


def problem_of(plan: Plan, call: AttentionCall, out: Buffer, lse: Buffer) -> Problem:
    batch, heads, queries, _ = call.q.shape
    _, kv_heads, keys, value_dim = call.v.shape
    mask = NO_MASK
    if call.mask is not None:
        expanded = call.mask.expand(batch, heads, queries, keys)
        mask = Mask(rows_of(expanded), expanded.strides[3])
    where = (
        (batch, 0, NO_INDICES)
        if call.offsets is None
        else (call.offsets.shape[1] - 1, 1, plan.contiguous(call.offsets))
    )
    return Problem(
        contiguous_rows(plan, call.q),
        contiguous_rows(plan, call.k),
        contiguous_rows(plan, call.v),
        NO_ROWS if call.q_scale is None else rows_of(call.q_scale),
        NO_ROWS if call.k_scale is None else rows_of(call.k_scale),
        rows_of(out),
        rows_of(lse),
        mask,
        Sequences(*where, call.max_queries, call.max_keys, call.left, call.right, int(call.bottom_right)),
        kv_heads,
        heads // kv_heads,
        head_dim(call.q),
        value_dim,
        call.block_size,
        call.scale,
        extras_of(call, where[0]),
        ValueScales(NO_ROWS, NO_ROWS),
    )


def only_masks(problem: Problem) -> Problem:
    """For kernels that need no sinks, whose dtype would make another variant."""
    return problem._replace(extras=NO_EXTRAS._replace(blocks=problem.extras.blocks))


@triton.jit
def locate(sequences: Sequences, index: tl.tensor) -> Sequence:
    first_query, first_key = tl.zeros([], tl.int64), tl.zeros([], tl.int64)
    queries, keys = sequences.max_queries, sequences.max_keys
    if sequences.packed != 0:
        query_offsets, key_offsets = sequences.offsets + index, sequences.offsets + sequences.total + 1 + index
        first_query, first_key = tl.load(query_offsets), tl.load(key_offsets)
        queries, keys = tl.load(query_offsets + 1) - first_query, tl.load(key_offsets + 1) - first_key
    shift = sequences.bottom_right * (keys - queries)
    return Sequence(index, first_query, queries, first_key, keys, shift - sequences.left, shift + sequences.right)


@triton.jit
def query_row(rows: Rows, sequence: Sequence, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    return row_at(rows, sequence.batch, head, sequence.first_query + query)


@triton.jit
def key_row(rows: Rows, sequence: Sequence, head: tl.tensor, key: tl.tensor) -> tl.tensor:
    return row_at(rows, sequence.batch, head, sequence.first_key + key)


@triton.jit
def key_run(
    rows: Rows, sequence: Sequence, head: tl.tensor, key: tl.tensor, count: tl.tensor, length: tl.tensor
) -> Run:
    return Run(key_row(rows, sequence, head, key), rows.row_stride, count, length)


@triton.jit
def band_keys(sequence: Sequence, query: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """The start and end of the keys in the band of any of `queries` rows from `query` on. It may be empty."""
    return tl.maximum(query + sequence.low, 0), tl.minimum(query + queries + sequence.high, sequence.keys)


@triton.jit
def band_queries(sequence: Sequence, key: tl.tensor, keys: tl.tensor) -> tl.tuple:
    """The start and end of the queries whose band holds any of `keys` keys from `key` on. It may be empty."""
    return tl.maximum(key - sequence.high, 0), tl.minimum(key + keys - sequence.low, sequence.queries)


@triton.jit
def lanes_between(start: tl.tensor, end: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Whether start <= lane < end, for 64-bit bounds."""
    lane = tl.arange(0, LANES)
    start, end = tl.minimum(tl.maximum(start, 0), LANES), tl.minimum(tl.maximum(end, 0), LANES)
    return (lane >= start.to(tl.int32)) & (lane < end.to(tl.int32))


@triton.jit
def load_bias(mask: Mask, row: tl.tensor, key: tl.tensor, end: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """What a row of the mask adds to the scores of LANES keys. Lanes from `end` on read nothing and mean nothing."""
    if mask.key_stride == 1:
        x = load_padded(row, key, end, LANES)
    else:
        x = load_lanes(row + (key + tl.arange(0, LANES)) * mask.key_stride, lanes_between(0, end - key, LANES))
    return tl.where(x != 0, 0.0, NEG_INF) if x.dtype == tl.int8 else x


@triton.jit
def shows_any(mask: Mask, row: tl.tensor, key: tl.tensor, count: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Whether a row of the mask lets any of `count` keys from `key` on through."""
    shown, end = count < 0, key + count
    while ~shown & (key < end):
        shown = any_lane(lanes_between(0, end - key, LANES) & ~(load_bias(mask, row, key, end, LANES) == NEG_INF))
        key += LANES
    return shown


@triton.jit
def add_bias(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """A hidden key stays hidden even if its score overflowed."""
    return tl.where(bias == NEG_INF, NEG_INF, scores + bias)


@triton.jit
def write_output(row: tl.tensor, sums: tl.tensor, total: tl.tensor, length: tl.tensor, LANES: tl.constexpr) -> None:
    """Divides a query's weighted sums of V by the total of its weights. A query that saw no key gets zeros."""
    ELEMENT: tl.constexpr = row.dtype.element_ty
    reciprocal = 1.0 / total
    for column in range(0, length, LANES):
        x = tl.where(total == 0, 0.0, tl.load(sums + column + tl.arange(0, LANES)) * reciprocal)
        if tl.float32 != ELEMENT:
            x = saturate(x, FLOAT16_MAX if tl.float16 == ELEMENT else BFLOAT16_MAX)
        store_clipped(row, column, length, x)
