"""Reads and writes rows of users' tensors, whatever their dtype, length and outer strides.

A uint8 row holds signed nibbles, element 2i in the low half of byte i. Columns and lengths count elements.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._instructions import effect
from tritonark.kernels.cpu._vectors import as_floats, as_words, even_and_odd

# Words between rows in scratch memory. It holds a row of 256, and an odd count of cache lines spreads rows
# over all cache sets.
PITCH = tl.constexpr(272)
WIDE_PITCH = tl.constexpr(592)  # the same for attention's widest heads


class Rows(NamedTuple):
    """A [batch, head, row, ...] tensor whose last axis, if it has a fourth, is contiguous."""

    data: tl.tensor
    batch_stride: tl.tensor
    head_stride: tl.tensor
    row_stride: tl.tensor


def rows_of(x: Buffer) -> Rows:
    """A batch axis of length 1 gets stride 0, so that packed sequences all find their rows in it."""
    return Rows(x, x.strides[0] * (x.shape[0] > 1), x.strides[1], x.strides[2])


def contiguous_rows(plan: Plan, x: Buffer) -> Rows:
    return rows_of(x if x.strides[-1] == 1 else plan.contiguous(x))


NO_ROWS = Rows(Buffer.null(torch.float32), 0, 0, 0)


@triton.jit
def is_null(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) == 0


@triton.jit
def row_at(rows: Rows, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    return rows.data + batch * rows.batch_stride + head * rows.head_stride + row * rows.row_stride


@triton.jit
def load_lanes(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`tl.load` that widens floats to float32 and fills masked lanes with 0. `mask` may be None."""
    OTHER: tl.constexpr = None if mask is None else 0
    if pointers.dtype.element_ty == tl.bfloat16:  # as integers: LLVM's bfloat16 code needs a recent libgcc
        x = as_floats(tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask, OTHER).to(tl.int32) << 16)
    else:
        x = tl.load(pointers, mask, OTHER)
    return x.to(tl.float32) if x.dtype == tl.float16 else x


@triton.jit
def bfloat16_bits(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest even, into the low half of an int32. The backend's own cast truncates on some CPUs."""
    bits = as_words(x)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return tl.where(x == x, rounded & 0xFFFF, 0x7FC0)  # noqa: PLR0124


@triton.jit
def _load(row: tl.tensor, column: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Elements from `column` on. With `length` None, all of them must exist."""
    PER_ITEM: tl.constexpr = 2 if row.dtype.element_ty == tl.uint8 else 1
    lane = tl.arange(0, WIDTH // PER_ITEM)
    if length is None:
        x = load_lanes(row + column // PER_ITEM + lane, None)
    else:
        x = load_lanes(row + column // PER_ITEM + lane, lane < ((length - column) // PER_ITEM).to(tl.int32))
    if PER_ITEM == 2:
        nibbles = tl.interleave(x & 15, x >> 4).to(tl.int8)
        x = (nibbles ^ 8) - 8
    return x


@triton.jit
def load_whole(row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH elements that lie inside the row, as float32 or int8."""
    return _load(row, column, None, WIDTH)


@triton.jit
def load_padded(row: tl.tensor, column: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH elements as float32 or int8, zero from `length` on. Masked loads are slow on AVX2, so only tails mask."""
    if column + WIDTH <= length:
        x = _load(row, column, None, WIDTH)
    else:
        x = _load(row, column, length, WIDTH)
    return x


@triton.jit
def _store(row: tl.tensor, column: tl.tensor, length: tl.tensor, x: tl.tensor) -> None:
    """Rounds or packs `x` to the row's dtype. With `length` None, all of it must fit."""
    ELEMENT: tl.constexpr = row.dtype.element_ty
    PER_ITEM: tl.constexpr = 2 if tl.uint8 == ELEMENT else 1
    if PER_ITEM == 2:
        low, high = even_and_odd(x)
        x = ((low & 15) | (high << 4)).to(tl.uint8)
    elif tl.bfloat16 == ELEMENT:
        x = bfloat16_bits(x).to(tl.uint16)
        row = row.to(tl.pointer_type(tl.uint16))
    else:
        x = x.to(ELEMENT)
    lane = tl.arange(0, x.shape[0])
    if length is None:
        tl.store(row + column // PER_ITEM + lane, x)
    else:
        tl.store(row + column // PER_ITEM + lane, x, lane < ((length - column) // PER_ITEM).to(tl.int32))


@triton.jit
def store_whole(row: tl.tensor, column: tl.tensor, x: tl.tensor) -> None:
    """Stores elements that lie inside the row."""
    _store(row, column, None, x)


@triton.jit
def store_clipped(row: tl.tensor, column: tl.tensor, length: tl.tensor, x: tl.tensor) -> None:
    """Stores the elements of `x` that fall before `length`."""
    if column + x.shape[0] <= length:
        _store(row, column, None, x)
    else:
        _store(row, column, length, x)


@triton.jit
def copy_as_floats(target: tl.tensor, row: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Copies a row to scratch memory, padded with zeros to a multiple of WIDTH."""
    for column in range(0, length, WIDTH):
        tl.store(target + column + tl.arange(0, WIDTH), load_padded(row, column, length, WIDTH).to(tl.float32))


@triton.jit
def fill(target: tl.tensor, count: tl.tensor, value: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Fills scratch memory, up to the next multiple of WIDTH."""
    for start in range(0, count, WIDTH):
        tl.store(target + start + tl.arange(0, WIDTH), value)


@triton.jit
def expand_scales(
    target: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    block: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    factor: tl.tensor,
) -> None:
    """Writes a scale, times `factor`, for each of `count` rows from `first` on, given one for each `block` rows."""
    source = scales + first // block * stride
    left = block - first % block
    for row in range(count):
        tl.store(target + row, tl.load(source) * factor)
        source += tl.where(left == 1, stride, 0)
        left = tl.where(left == 1, block, left - 1)


@triton.jit
def prefetch_row(row: tl.tensor, column: tl.tensor, count: tl.tensor) -> None:
    """Starts fetching `count` elements. A prefetch never faults, so they need not exist."""
    ELEMENT: tl.constexpr = row.dtype.element_ty
    BITS: tl.constexpr = 4 if tl.uint8 == ELEMENT else ELEMENT.primitive_bitwidth
    for offset in range(0, count * BITS // 8, 64):
        effect("prefetch", row.to(tl.pointer_type(tl.int8)) + column * BITS // 8 + offset)
