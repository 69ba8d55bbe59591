"""Lists the tiles of keys that the masks keep, so that prefill skips the rest, as in FlexAttention (arXiv:2412.05496).

Sequences, heads and queries that the masks treat alike share a list, so lists are smaller than the masks. A list of
up to T tiles is int32 [2 T + 3], and knows nothing of the band:

    whole: 2 tiles, the start and end of a run in which every kept tile hides nothing
    ranks: T + 1 counts, of the kept tiles that come before each tile
    kept: up to T tiles, in order
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu.attention._masks import (
    KEY_MASK,
    NO_MASK,
    Blocks,
    any_of,
    block_row,
    ends_kept,
    keys_shown,
)
from tritonark.kernels.gpu.attention._problem import DECODE_QUERIES, Rows, Sequence, Sequences, locate, query_offset

RANKS = tl.constexpr(2)  # where they start
_KEYS = 4096  # at a time
_UNROLLED = tl.constexpr(8)  # rows of a mask that are read together


class TileLists(NamedTuple):
    data: tl.tensor
    sequence_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor
    queries: tl.tensor  # that share a row
    tiles: tl.tensor  # T


class _Meta(NamedTuple):
    tile: int  # keys
    tiles: int  # at a time
    mask: int
    blocks: bool


@triton.jit
def list_at(lists: TileLists, sequence: Sequence, head: tl.tensor, query: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a list, and to its kept tiles."""
    row = query // lists.queries.to(tl.int32)
    start = lists.data + sequence.number * lists.sequence_stride + head * lists.head_stride + row * lists.row_stride
    return start, start + (RANKS + lists.tiles + 1)


@triton.jit
def _shown_to_any(
    mask: Rows,
    row: tl.tensor,
    queries: tl.tensor,
    sequence: Sequence,
    key: tl.tensor,
    wanted: tl.tensor,
    MODE: tl.constexpr,
) -> tl.tensor:
    """Which `wanted` tiles the mask shows to one of `queries` from `row`. The last settles most tiles that it does."""
    found = any_of(keys_shown(mask, row + (queries - 1) * mask.row_stride, sequence, key, wanted[:, None], MODE), 1)
    doubtful = wanted & ~found
    if any_of(doubtful, 0):
        shown = tl.zeros(key.shape, tl.int1)
        for first in range(0, queries, _UNROLLED):
            for step in tl.static_range(_UNROLLED):
                offset = row + tl.minimum(first + step, queries - 1) * mask.row_stride
                shown |= keys_shown(mask, offset, sequence, key, doubtful[:, None], MODE)
        found |= any_of(shown, 1)
    return found


@triton.jit
def _classify(
    mask: Rows,
    blocks: Blocks,
    sequence: Sequence,
    head: tl.tensor,
    query: tl.tensor,
    queries: tl.tensor,
    tile: tl.tensor,
    META: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Which tiles are kept for the `queries` from `query`, and which of those are known to hide nothing."""
    first = tile * META.tile
    kept, whole = first < sequence.keys, first < sequence.keys
    if META.blocks:
        early, late = ends_kept(blocks, block_row(blocks, sequence, head, query), sequence, first, META.tile)
        kept, whole = kept & (early | late), whole & early & late
    key = first[:, None] + tl.arange(0, META.tile)[None, :]
    row = query_offset(mask, sequence, head) + query * mask.row_stride
    if META.mask == KEY_MASK:
        shown = keys_shown(mask, row, sequence, key, kept[:, None], META.mask)
        kept, whole = any_of(shown, 1), whole & ~any_of(~shown, 1)
    elif (
        META.mask != NO_MASK
    ):  # such a list is one tile of queries' own, so what lies outside its band need not be read
        kept &= (first + META.tile > query + sequence.lowest) & (first < query + queries + sequence.highest)
        kept, whole = _shown_to_any(mask, row, queries, sequence, key, kept, META.mask), first < 0
    return kept, whole


@Kernel
@triton.jit
def _list_tiles(
    sequences: Sequences,
    mask: Rows,
    blocks: Blocks,
    lists: TileLists,
    heads: tl.tensor,
    rows: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Stream compaction by a prefix sum. A program writes one of the lists [sequence, `heads`, `rows`].

    The run of whole tiles goes from the first such tile to the next that is only partly shown, which suits padding.
    """
    sequence, head = locate(sequences, tl.program_id(0) // rows // heads), tl.program_id(0) // rows % heads
    query = (tl.program_id(0) % rows * lists.queries).to(tl.int32)
    if (sequence.queries <= tl.maximum(query, DECODE_QUERIES)) | (sequence.keys == 0):
        return
    queries, tiles = tl.minimum(sequence.queries - query, lists.queries.to(tl.int32)), tl.cdiv(sequence.keys, META.tile)
    own, kept_tiles = list_at(lists, sequence, head, query)

    count, run_start, run_end = tl.zeros([], tl.int32), tiles, tiles
    for start in range(0, tiles, META.tiles):
        tile = start + tl.arange(0, META.tiles)
        kept, whole = _classify(mask, blocks, sequence, head, query, queries, tile, META)
        ranks = count + tl.cumsum(kept.to(tl.int32), 0) - kept.to(tl.int32)
        tl.store(own + RANKS + tile, ranks, tile < tiles)
        tl.store(kept_tiles + ranks, tile, kept)
        count += tl.sum(kept.to(tl.int32))
        run_start = tl.minimum(run_start, tl.min(tl.where(whole, tile, tiles)))
        run_end = tl.minimum(run_end, tl.min(tl.where(kept & ~whole & (tile > run_start), tile, tiles)))
    tl.store(own, run_start)
    tl.store(own + 1, run_end)
    tl.store(own + RANKS + tiles, count)


def list_tiles(
    plan: Plan,
    sequences: Sequences,
    mask: Rows,
    mode: int,
    blocks: Blocks | tuple[()],
    tile: tuple[int, int],
    gpu: Gpu,
) -> TileLists:
    """For tiles of so many queries and keys. `mode` is NO_MASK if only `blocks` count."""
    varies = [sequences.packed, 0, 0]  # with the sequence, the head and the query
    queries = tile[0]
    if blocks:
        varies = [either | stride for either, stride in zip(varies, blocks[1:4], strict=True)]
        queries = blocks.queries if mode <= KEY_MASK.value else queries
    if mode != NO_MASK.value:
        varies = [either | stride for either, stride in zip(varies, mask[1:4], strict=True)]
    sizes = sequences.total, sequences.kv_heads * sequences.group, ceil_div(sequences.max_queries, queries)
    count, heads, rows = (largest(size * (stride != 0), 1) for size, stride in zip(sizes, varies, strict=True))
    tiles = ceil_div(sequences.max_keys, tile[1])
    data = plan.empty(count, heads, rows, 2 * tiles + RANKS.value + 1, dtype=torch.int32)
    sequence_stride, head_stride, row_stride, _ = data.expand(*data.shape).strides
    lists = TileLists(data, sequence_stride, head_stride, row_stride, queries, tiles)

    meta = _Meta(tile[1], _KEYS // tile[1], mode, bool(blocks))
    kernel = _list_tiles.on(gpu, meta, Options.for_tile(_KEYS * (mode != NO_MASK.value), 16, gpu))
    kernel.launch(plan, count * heads * rows, sequences, mask, blocks, lists, heads, rows)
    return lists
