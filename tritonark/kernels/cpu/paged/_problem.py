"""A paged attention call as the kernel sees it, and where a tile's keys lie."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._pages import Strided
from tritonark.kernels.cpu._instructions import effect
from tritonark.kernels.cpu._rows import is_null
from tritonark.kernels.cpu.attention._extras import Sinks

TILE = tl.constexpr(128)  # keys, at most
K, V, K_SCALES, V_SCALES = (tl.constexpr(TILE.value * index) for index in range(4))  # where their places start
PLACES = tl.constexpr(4 * TILE.value)


class Meta(NamedTuple):
    lanes: int
    rows: int  # in a register tile
    tile: int  # keys
    k_bits: int  # 0 for floats
    v_bits: int
    k_rotation: int
    v_rotation: int
    gathers: bool  # a float row's channels do not lie together


class Side(NamedTuple):
    """K or V."""

    pages: Strided
    scales: Strided
    dim: tl.tensor
    width: tl.tensor  # of a stored row


class Problem(NamedTuple):
    q: Strided  # [row, head, channel]
    out: Strided
    lse: Strided  # [head, row]
    k: Side
    v: Side
    k_mean: tl.tensor  # or null
    table: Strided  # [sequence, page]
    seqlens: tl.tensor
    starts: tl.tensor  # cu_seqlens_q, or null
    key_mask: Strided  # or null
    sequences: tl.tensor
    tiles: tl.tensor  # of rows, in all the sequences
    page_size: tl.tensor
    kv_heads: tl.tensor
    group: tl.tensor  # query heads to a key head
    left: tl.tensor
    right: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor  # 0 for none
    sinks: Sinks


class Block(NamedTuple):
    """Some rows of one sequence and key head. Its row r is query `r // group`, of the group's head `r % group`."""

    sequence: tl.tensor
    kv_head: tl.tensor
    first_query: tl.tensor  # the sequence's, among q's rows
    diagonal: tl.tensor  # the key of that query
    keys: tl.tensor
    first: tl.tensor  # row
    rows: tl.tensor  # none for a tile that its sequence does not need


class Areas(NamedTuple):
    queries: tl.tensor  # [rows, WIDE_PITCH]: floats, or pairs of int16
    terms: tl.tensor  # [rows, 4]: a score is product * the first + the second. The third starts integer sums
    places: tl.tensor  # int64 [2, 4, TILE]: each key's offsets, in this tile and the next
    scales: tl.tensor  # [2, TILE]
    keys: tl.tensor  # K's words as [word, TILE]; or `dot_rows`' partial products
    gathered: tl.tensor  # rows of K and V, as float32
    weights: tl.tensor  # [META.rows, PITCH]: products, then scores, then weights
    factors: tl.tensor  # [3, META.rows]: earlier tiles' decay. For integers, a weight's unit and the zero's share
    row: tl.tensor


@triton.jit
def _start_of(problem: Problem, sequence: tl.tensor) -> tl.tensor:
    start = sequence
    if not is_null(problem.starts):
        start = tl.load(problem.starts + sequence).to(tl.int64)
    return start


@triton.jit
def locate_block(problem: Problem, tile: tl.tensor, kv_head: tl.tensor, height: tl.tensor) -> Block:
    """Sequence s has the tiles from `its first row // height + s` on."""
    sequence, end = tl.zeros([], tl.int64), problem.sequences
    while end - sequence > 1:
        middle = (sequence + end) // 2
        passed = _start_of(problem, middle) * problem.group // height + middle <= tile
        sequence, end = tl.where(passed, middle, sequence), tl.where(passed, end, middle)
    start, keys = _start_of(problem, sequence), tl.load(problem.seqlens + sequence).to(tl.int64)
    queries, first = (
        _start_of(problem, sequence + 1) - start,
        (tile - start * problem.group // height - sequence) * height,
    )
    rows = tl.where(first < 0, 0, tl.minimum(queries * problem.group - first, height))
    return Block(sequence, kv_head, start, keys - queries, keys, first, rows)


@triton.jit
def head_and_query(problem: Problem, block: Block, row: tl.tensor) -> tl.tuple:
    return block.kv_head * problem.group + (block.first + row) % problem.group, (block.first + row) // problem.group


@triton.jit
def band_of(problem: Problem, block: Block, first: tl.tensor, last: tl.tensor) -> tl.tuple:
    """The start and end of the keys that any row from `first` to `last` sees. It may be empty."""
    low, high = [block.diagonal + (block.first + row) // problem.group for row in (first, last)]
    return tl.maximum(low - problem.left, 0), tl.minimum(high + problem.right + 1, block.keys)


@triton.jit
def place_keys(
    places: tl.tensor, problem: Problem, block: Block, first: tl.tensor, count: tl.tensor, META: tl.constexpr
) -> None:
    """Looks `count` keys up in the block table. For integers, the last one's place is repeated to a whole tile."""
    tensors = (problem.k.pages, problem.v.pages, problem.k.scales, problem.v.scales)
    KINDS: tl.constexpr = 4 if META.k_bits else 2
    column, row, done = first // problem.page_size, first % problem.page_size, tl.zeros([], tl.int64)
    while done < count:
        page = tl.load(problem.table.data + block.sequence * problem.table.first + column * problem.table.second)
        run = tl.minimum(problem.page_size - row, count - done)
        for kind in tl.static_range(KINDS):
            x = tensors[kind]
            offset = page.to(tl.int64) * x.first + row * x.second + block.kv_head * x.third
            if kind >= 2:
                effect("prefetch", x.data + offset)
            offsets = offset + tl.arange(0, 8) * x.second
            for key in range(done, done + run, 8):
                tl.store(places + kind * TILE + key + tl.arange(0, 8), offsets, key + tl.arange(0, 8) < TILE)
                offsets += 8 * x.second
        column, row, done = column + 1, row * 0, done + run
    if META.k_bits:
        for key in range(tl.where(count > 0, count, TILE), TILE):
            for kind in tl.static_range(KINDS):
                tl.store(places + kind * TILE + key, tl.load(places + kind * TILE + count - 1))
