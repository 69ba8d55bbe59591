"""Which keys the masks show to some query. The others are left out of every statistic.

seen: bool [batch, key head, key]
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import HIDING_BIAS
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu.attention._masks import Blocks, any_of, block_of, block_row, blocks_of
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    ROW_TILE,
    Rows,
    Sequence,
    Sequences,
    Tiling,
    key_offset,
    locate_keys,
    rows_of,
    tiling_of,
)

_KEYS = tl.constexpr(1024)
_COLUMNS = tl.constexpr(2 * _KEYS.value // ROW_TILE.value)  # more blocks than those keys can lie in
_ROWS = tl.constexpr(64)


class _Meta(NamedTuple):
    masked: bool


def is_masked(call: AttentionCall) -> bool:
    return call.mask is not None or call.block_mask is not None


@triton.jit
def is_seen(seen: Rows, sequence: Sequence, kv_head: tl.tensor, key: tl.tensor, MASKED: tl.constexpr) -> tl.tensor:
    shown = key < sequence.keys
    if MASKED:
        shown &= tl.load(seen.data + key_offset(seen, sequence, kv_head) + key * seen.row_stride, shown, 0) != 0
    return shown


@Kernel
@triton.jit
def _see_through_blocks(
    sequences: Sequences, tiling: Tiling, blocks: Blocks, shown: Rows, seen: Rows, META: tl.constexpr
) -> None:
    """Reduces the block mask over the queries and heads of a key head, and spreads the result over each block's keys.

    A program takes _KEYS keys. `shown` is what `attn_mask` leaves of them.
    """
    sequence, kv_head, first = locate_keys(sequences, tiling, _KEYS)
    if (sequence.queries > DECODE_QUERIES) & (first < sequence.keys):
        size = blocks.queries.to(tl.int32)
        each = tl.cdiv(sequence.queries, size)
        columns, rows = block_of(blocks, sequence, first) + tl.arange(0, _COLUMNS), sequences.group.to(tl.int32) * each
        needed = columns <= block_of(blocks, sequence, first + (_KEYS - 1))
        kept = tl.zeros([_ROWS, _COLUMNS], tl.uint8)
        for start in range(0, rows, _ROWS):
            row = start + tl.arange(0, _ROWS)
            offsets = block_row(blocks, sequence, kv_head * sequences.group + row // each, row % each * size)
            pointers = blocks.data + offsets[:, None] + columns[None, :] * blocks.column_stride
            kept |= tl.load(pointers, (row < rows)[:, None] & needed[None, :], 0)

        bits = tl.sum(any_of(kept, 0).to(tl.int32) << tl.arange(0, _COLUMNS))
        key = first + tl.arange(0, _KEYS)
        in_kept = (bits >> (block_of(blocks, sequence, key) - block_of(blocks, sequence, first))) & 1
        result = is_seen(shown, sequence, kv_head, key, META.masked) & (in_kept != 0)
        tl.store(seen.data + key_offset(seen, sequence, kv_head) + key, result, key < sequence.keys)


def _find_shown(mask: torch.Tensor, shown: torch.Tensor) -> None:
    groups = mask.unflatten(1, (shown.shape[1], -1))
    if mask.dtype == torch.bool:
        torch.any(groups, (2, 3), out=shown)
    else:
        torch.le(groups.amax((2, 3)), HIDING_BIAS.value, out=shown).logical_not_()


def _shown_keys(plan: Plan, call: AttentionCall) -> Rows:
    """By `attn_mask`. Axes that it is the same along are reduced once."""
    (batch, kv_heads, keys, _), mask = call.k.shape, call.mask.expand(*call.q.shape[:3], call.k.shape[2])
    for axis in (axis for axis in range(4) if not mask.strides[axis]):
        mask = mask.narrow(axis, 0, 1)
    if mask.dtype == torch.bool and not (mask.strides[1] or mask.strides[2]):
        shown = replace(mask, shape=(mask.shape[0], 1, mask.shape[3]), strides=(mask.strides[0], 0, mask.strides[3]))
    else:
        shown = plan.empty(mask.shape[0], kv_heads if mask.strides[1] else 1, mask.shape[3], dtype=torch.bool)
        plan.in_torch(_find_shown, mask, shown)
    return rows_of(shown.expand(batch, kv_heads, keys))


def seen_keys(plan: Plan, call: AttentionCall, sequences: Sequences, gpu: Gpu) -> Rows:
    """For a call that `is_masked`."""
    if call.block_mask is None:
        return _shown_keys(plan, call)
    seen = rows_of(plan.empty(*call.k.shape[:3], dtype=torch.bool))
    shown = seen if call.mask is None else _shown_keys(plan, call)
    tiling = tiling_of(sequences, call.k.shape[2], sequences.max_keys, _KEYS.value)
    kernel = _see_through_blocks.on(gpu, _Meta(call.mask is not None), Options.for_tile(2 * _KEYS.value, 16, gpu))
    kernel.launch(plan, sequences.kv_heads * tiling.total, sequences, tiling, blocks_of(call), shown, seen)
    return seen
