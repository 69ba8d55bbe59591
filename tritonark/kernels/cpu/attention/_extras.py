"""What some models add to attention: a soft cap on the scores, sinks, and a mask of whole blocks.

One compiled variant serves them all, and tells at run time which of them a call has.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.common._sizes import ceil_div
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels.cpu._rows import Rows, load_lanes, row_at, rows_of
from tritonark.kernels.cpu._vectors import FLOAT_MAX, exp_nonpositive, larger, tanh


class Sinks(NamedTuple):
    present: tl.tensor
    logits: tl.tensor  # [head]
    stride: tl.tensor


class BlockMask(NamedTuple):
    rows: Rows  # bool [sequence, head, block of queries, block of keys]
    key_stride: tl.tensor
    queries: tl.tensor  # in a block; 0 if there is no mask
    keys: tl.tensor


class Extras(NamedTuple):
    softcap: tl.tensor  # 0 for none
    sinks: Sinks
    blocks: BlockMask


NO_BLOCKS = BlockMask(Rows(Buffer.null(torch.bool), 0, 0, 0), 0, 0, 0)
NO_EXTRAS = Extras(0.0, Sinks(0, Buffer.null(torch.float32), 0), NO_BLOCKS)


def extras_of(call: AttentionCall, sequences: int) -> Extras:
    extras = NO_EXTRAS
    if call.softcap is not None:
        extras = extras._replace(softcap=call.softcap)
    if call.sinks is not None:
        extras = extras._replace(sinks=Sinks(1, call.sinks, call.sinks.strides[0]))
    if call.block_mask is not None:
        counts = ceil_div(call.max_queries, call.block_queries), ceil_div(call.max_keys, call.block_keys)
        kept = call.block_mask.expand(sequences, call.q.shape[1], *counts)
        extras = extras._replace(blocks=BlockMask(rows_of(kept), kept.strides[3], call.block_queries, call.block_keys))
    return extras


@triton.jit
def capped(scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Gemma 2's logit soft-capping (arXiv:2408.00118)."""
    return softcap * tanh(scores * (1.0 / softcap))


@triton.jit
def with_sink(sinks: Sinks, head: tl.tensor, total: tl.tensor, lse: tl.tensor) -> tl.tuple:
    """Rows' totals of weights and their LSEs, once the head's sink has joined their softmax. A total of 0 stays."""
    if sinks.present != 0:
        sink = load_lanes(sinks.logits + head * sinks.stride, None)
        top = larger(lse, larger(sink, -FLOAT_MAX))
        of_keys, of_sink = exp_nonpositive(lse - top, False), exp_nonpositive(sink - top, False)
        total = tl.where(total == 0, 0.0, total * ((of_keys + of_sink) / of_keys))
        lse = top + tl.log(of_keys + of_sink)
    return total, lse


@triton.jit
def keys_to_block_end(blocks: BlockMask, key: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Shortens a tile of `count` keys from `key` on, so that it lies in one block."""
    if blocks.queries != 0:
        count = tl.minimum(count, blocks.keys - key % blocks.keys)
    return count


@triton.jit
def is_kept(
    blocks: BlockMask, sequence: tl.tensor, head: tl.tensor, query: tl.tensor, end: tl.tensor, key: tl.tensor
) -> tl.tensor:
    """Whether the block mask shows `key` to any query from `query` to `end`. Without a mask, it does."""
    kept = blocks.queries == 0
    if (blocks.queries != 0) & (query < end):
        column = row_at(blocks.rows, sequence, head, 0) + key // blocks.keys * blocks.key_stride
        row = query // blocks.queries
        while ~kept & (row * blocks.queries < end):
            kept = tl.load(column + row * blocks.rows.row_stride) != 0
            row += 1
    return kept


@triton.jit
def is_kept_in_group(
    blocks: BlockMask,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    group: tl.tensor,
    query: tl.tensor,
    end: tl.tensor,
    key: tl.tensor,
) -> tl.tensor:
    """The same for any of the query heads that share a key head."""
    kept = blocks.queries == 0
    head = kv_head * group
    while ~kept & (head < (kv_head + 1) * group):
        kept = is_kept(blocks, sequence, head, query, end, key)
        head += 1
    return kept
