"""Reads `attn_mask` and `block_mask`: for single keys, and for whole tiles of them.

A tile of queries lies in one row of blocks, and a tile of keys is no longer than a block. But where the band cuts keys
off, tiles do not start where blocks do, so one may lie across two.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.kernels._calls import AttentionCall
from tritonark.kernels.gpu._tiles import aligned
from tritonark.kernels.gpu.attention._problem import Rows, Sequence

NO_MASK, KEY_MASK, ANY_MASK, READABLE_MASK = map(tl.constexpr, range(4))  # a KEY_MASK is the same for every query
HIDDEN = tl.constexpr(-math.inf)


class Blocks(NamedTuple):
    """A block mask: uint8 [sequence, head, block of queries, block of keys]."""

    data: tl.tensor
    sequence_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor
    queries: tl.tensor  # in a block
    keys: tl.tensor


def blocks_of(call: AttentionCall) -> Blocks:
    mask = call.block_mask.view(torch.uint8)
    sequence, head, row, column = mask.expand(*(1, 1, 1, 1, *mask.shape)[-4:]).strides
    return Blocks(mask, sequence, head, row, column, call.block_queries, call.block_keys)


@triton.jit
def block_row(blocks: Blocks, sequence: Sequence, head: tl.tensor, query: tl.tensor) -> tl.tensor:
    """The offset of a query's row of blocks."""
    row = query // blocks.queries.to(tl.int32)
    return sequence.number * blocks.sequence_stride + head * blocks.head_stride + row * blocks.row_stride


@triton.jit
def block_of(blocks: Blocks, sequence: Sequence, key: tl.tensor) -> tl.tensor:
    """The sequence must have keys. One past its end counts as the last."""
    return (sequence.cut + tl.minimum(key, sequence.keys - 1)) // blocks.keys.to(tl.int32)


@triton.jit
def ends_kept(
    blocks: Blocks, rows: tl.tensor, sequence: Sequence, first: tl.tensor, KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Whether these rows of blocks keep the first, and the last, of the KEYS keys from `first`."""
    early = tl.load(blocks.data + rows + block_of(blocks, sequence, first) * blocks.column_stride)
    late = tl.load(blocks.data + rows + block_of(blocks, sequence, first + (KEYS - 1)) * blocks.column_stride)
    return early != 0, late != 0


@triton.jit
def keys_kept(blocks: Blocks, rows: tl.tensor, sequence: Sequence, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The same for each key: [1, KEYS] for one row of blocks, or [rows, KEYS] for a column of them."""
    early, late = ends_kept(blocks, rows, sequence, first, KEYS)
    boundary = (block_of(blocks, sequence, first) + 1) * blocks.keys.to(tl.int32) - sequence.cut - first
    return tl.where(tl.arange(0, KEYS)[None, :] < boundary, early, late)


@triton.jit
def keys_shown(
    mask: Rows, row: tl.tensor, sequence: Sequence, key: tl.tensor, wanted: tl.tensor, MODE: tl.constexpr
) -> tl.tensor:
    """Which of the `wanted` keys the mask's row at that offset shows."""
    if MODE == READABLE_MASK:
        values = tl.load(mask.data + aligned(row, mask.data) + key, wanted & (key < aligned(mask.width, mask.data)), 0)
    else:
        columns = (sequence.first_key + key) * mask.channel_stride
        values = tl.load(mask.data + row + columns, wanted & (key < sequence.keys), 0)
    shown = values != 0 if values.dtype == tl.uint8 else values.to(tl.float32) != HIDDEN
    return shown & wanted & (key < sequence.keys)


@triton.jit
def any_of(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(x.to(tl.int32), AXIS) != 0
