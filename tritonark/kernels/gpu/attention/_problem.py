"""How the attention kernels see a call: where each sequence's rows lie, and which keys a query sees.

A dense call has a sequence for each batch entry. Packed sequences lie end to end in a batch of one. Keys that the band
hides from every query are cut off, so key 0 of a `Sequence` is the first one that matters.

In *padded* tensors, which the kernels make for each other, every sequence starts at a multiple of ROW_TILE rows and
owns whole tiles of that many.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.common._sizes import ceil_div, largest, round_up, smallest
from tritonark.kernels import _calls
from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._tiles import Matrix, aligned

DECODE_QUERIES = tl.constexpr(_calls.DECODE_QUERIES)
ROW_TILE = tl.constexpr(64)
MOST_ROWS = 1 << 29  # in one sequence, so that sums of positions fit in int32


class Rows(NamedTuple):
    """A [batch, head, row, channel] tensor. Either of the last two strides is 1."""

    data: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor
    channel_stride: tl.tensor
    pitch: tl.tensor  # the other of those two, if tiles can be read
    width: tl.tensor
    padded: tl.tensor


class Sequences(NamedTuple):
    offsets: tl.tensor  # if packed: int64 [2, total + 1], checked
    packed: tl.tensor
    total: tl.tensor
    max_queries: tl.tensor
    max_keys: tl.tensor
    left: tl.tensor
    right: tl.tensor
    bottom_right: tl.tensor
    kv_heads: tl.tensor
    group: tl.tensor  # query heads for each of those


class Sequence(NamedTuple):
    """Query i sees keys `i + lowest` to `i + highest`. Counts are int32."""

    number: tl.tensor
    batch: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    lowest: tl.tensor
    highest: tl.tensor
    first_query: tl.tensor
    first_key: tl.tensor
    padded_query: tl.tensor
    padded_key: tl.tensor
    cut: tl.tensor  # the keys before key 0


class Tiling(NamedTuple):
    """One head's tiles of queries or keys, over all sequences."""

    total: tl.tensor
    each: tl.tensor  # of a dense sequence


def tiling_of(sequences: Sequences, rows: int, longest: int, size: int) -> Tiling:
    """For a tensor of `rows` rows. Packed sequences get their own tiles and at most one more, whatever is longest."""
    each = largest(ceil_div(longest, size), 1)
    return Tiling(rows // size + sequences.total if sequences.packed else sequences.total * each, each)


def rows_of(x: Buffer, padded: bool = False) -> Rows:
    """`x` has four axes, or three for one channel. An axis of size 1 is broadcast."""
    (batches, heads, _, width), (batch, head, row, channel) = (*x.shape, 1)[:4], (*x.strides, 1)[:4]
    pitch = round_up(largest(row, channel), ALIGNMENT // x.itemsize)
    return Rows(x, batch * (batches > 1), head * (heads > 1), row, channel, pitch, width, int(padded))


def sequences_of(plan: Plan, call: AttentionCall) -> Sequences:
    batch, heads, queries, _ = call.q.shape
    _, kv_heads, keys, _ = call.k.shape
    queries, keys = smallest(queries, call.max_queries), smallest(keys, call.max_keys)
    packed = call.offsets is not None
    offsets = plan.contiguous(call.offsets) if packed else Buffer.null(torch.int64)
    total = offsets.shape[1] - 1 if packed else batch
    left, right = smallest(call.left, queries + keys), smallest(call.right, queries + keys)
    return Sequences(
        offsets, int(packed), total, queries, keys, left, right, int(call.bottom_right), kv_heads, heads // kv_heads
    )


def padded_shape(x: Buffer, sequences: Sequences) -> tuple[int, int, int]:
    """The batch, heads and rows of a padded tensor for the rows of `x`."""
    batch, heads, rows = x.shape[:3]
    return (
        batch,
        heads,
        round_up(largest(rows, 1), ROW_TILE.value) + (ROW_TILE.value * sequences.total if sequences.packed else 0),
    )


@triton.jit
def locate(sequences: Sequences, number: tl.tensor) -> Sequence:
    packed, number = sequences.packed != 0, number.to(tl.int64)
    starts, key_starts = sequences.offsets + number, sequences.offsets + sequences.total + 1 + number
    first_query, first_key = tl.load(starts, packed, 0), tl.load(key_starts, packed, 0)
    queries = tl.where(packed, tl.load(starts + 1, packed, 0) - first_query, sequences.max_queries)
    keys = tl.where(packed, tl.load(key_starts + 1, packed, 0) - first_key, sequences.max_keys)

    diagonal = (keys - queries) * sequences.bottom_right
    cut = tl.minimum(tl.maximum(diagonal - sequences.left, 0), keys)
    keys = tl.maximum(tl.minimum(queries + diagonal + sequences.right, keys) - cut, 0)
    lowest = tl.maximum(diagonal - sequences.left - cut, -queries)
    highest = tl.minimum(diagonal + sequences.right - cut, keys)
    gap = number * sequences.packed
    return Sequence(
        number,
        number - gap,
        queries.to(tl.int32),
        keys.to(tl.int32),
        lowest.to(tl.int32),
        highest.to(tl.int32),
        first_query,
        first_key + cut,
        (first_query // ROW_TILE + gap) * ROW_TILE,
        (first_key // ROW_TILE + gap) * ROW_TILE,
        cut.to(tl.int32),
    )


@triton.jit
def locate_tile(
    sequences: Sequences, tiling: Tiling, index: tl.tensor, SIZE: tl.constexpr, KEYS: tl.constexpr
) -> tuple[Sequence, tl.tensor]:
    """A tile's sequence and its first row there, which may be past the end.

    The tiles of packed sequence s start at index `offsets[s] // SIZE + s`.
    """
    number, tile = index // tiling.each.to(tl.int32), index % tiling.each.to(tl.int32)
    if sequences.packed != 0:
        starts = sequences.offsets + (sequences.total + 1) * (1 if KEYS else 0)
        number, end = tl.zeros([], tl.int32), sequences.total.to(tl.int32)
        while end - number > 1:
            middle = (number + end) // 2
            passed = tl.load(starts + middle) // SIZE + middle <= index
            number, end = tl.where(passed, middle, number), tl.where(passed, end, middle)
        place = index - tl.load(starts + number) // SIZE - number
        tile = tl.where(place < 0, tiling.each, tl.minimum(place, tiling.each)).to(tl.int32)
    return locate(sequences, number), tile * SIZE


@triton.jit
def locate_keys(sequences: Sequences, tiling: Tiling, SIZE: tl.constexpr) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """For a kernel with a program for each head and tile of keys: the sequence, the head and the first key."""
    total = tiling.total.to(tl.int32)
    sequence, first = locate_tile(sequences, tiling, tl.program_id(0) % total, SIZE, True)
    return sequence, tl.program_id(0) // total, first


@triton.jit
def query_offset(rows: Rows, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    """Where the sequence's first query is."""
    first = tl.where(rows.padded != 0, sequence.padded_query, sequence.first_query)
    return sequence.batch * rows.batch_stride + head * rows.head_stride + first * rows.row_stride


@triton.jit
def key_offset(rows: Rows, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    first = tl.where(rows.padded != 0, sequence.padded_key, sequence.first_key)
    return sequence.batch * rows.batch_stride + head * rows.head_stride + first * rows.row_stride


@triton.jit
def query_matrix(rows: Rows, sequence: Sequence, head: tl.tensor) -> Matrix:
    start = rows.data + aligned(query_offset(rows, sequence, head), rows.data)
    return Matrix(start, sequence.queries, rows.width, rows.pitch)


@triton.jit
def key_matrix(
    rows: Rows, sequence: Sequence, head: tl.tensor, TRANSPOSED: tl.constexpr, REORDERED: tl.constexpr = False
) -> Matrix:
    """[key, channel], or [channel, key] for a padded tensor that lies that way. REORDERED keys fill their last tile."""
    start = rows.data + aligned(key_offset(rows, sequence, head), rows.data)
    if TRANSPOSED:
        return Matrix(start, rows.width, tl.cdiv(sequence.keys, ROW_TILE) * ROW_TILE, rows.pitch)
    elif REORDERED:
        return Matrix(start, tl.cdiv(sequence.keys, ROW_TILE) * ROW_TILE, rows.width, rows.pitch)
    else:
        return Matrix(start, sequence.keys, rows.width, rows.pitch)


@triton.jit
def load_rows(
    rows: Rows, offsets: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr, first: tl.tensor = 0
) -> tl.tensor:
    """WIDTH channels from `first` of any rows of a readable tensor, given where each starts. The rest is zero."""
    channel = first + tl.arange(0, WIDTH)[None, :]
    inside = wanted[:, None] & (channel < aligned(rows.width, rows.data))
    return tl.load(rows.data + aligned(offsets, rows.data)[:, None] + channel, inside, 0.0)


@triton.jit
def store_rows(rows: Rows, offsets: tl.tensor, wanted: tl.tensor, x: tl.tensor, first: tl.tensor = 0) -> None:
    channel = first + tl.arange(0, x.shape[1])[None, :]
    inside = wanted[:, None] & (channel < aligned(rows.width, rows.data))
    tl.store(rows.data + aligned(offsets, rows.data)[:, None] + channel, x, inside)
