"""Reads and writes tiles of a row-major matrix, with zeros beyond its edges.

A descriptor gives 2D block reads on Intel GPUs and TMA on Hopper. Masked pointers are its portable twin, and start
sooner. For either, the matrix's start, width and pitch and each tile's first column are multiples of 16 bytes.

A block read also needs a matrix that is not empty, and no wider than its pitch. Triton moves its start down to a
multiple of 64 bytes and widens it by as much. So each row either starts at such a multiple, or has room for that.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import largest, round_up
from tritonark.kernels._buffers import ALIGNMENT, LINE, Buffer
from tritonark.kernels._plan import Plan

LEAST_WIDTH = tl.constexpr(LINE)  # of a block read's matrix, in bytes
_INTEL_LIMIT = 1 << 24  # of a block read's pitch in bytes, and of its height


class Matrix(NamedTuple):
    start: tl.tensor
    height: tl.tensor
    width: tl.tensor
    pitch: tl.tensor


Tiles: TypeAlias = tl.tensor  # really a descriptor or a Matrix, but Triton compiles annotations, and not unions


def padded_width(width: int, itemsize: int, gpu: Gpu) -> int:
    """The least width from `width` on that makes a contiguous tensor readable."""
    return round_up(width * itemsize, LINE if gpu.intel else ALIGNMENT) // itemsize


def describable(height: int, pitch_bytes: int, gpu: Gpu) -> bool:
    return not gpu.intel or bool(largest(height, pitch_bytes) <= _INTEL_LIMIT)


def is_readable(x: Buffer, gpu: Gpu) -> bool:
    """Whether each matrix in the last two axes of `x` can be read in tiles where it lies."""
    *strides, pitch, last = x.strides
    width, itemsize, steps = x.shape[-1], x.itemsize, functools.reduce(operator.or_, strides, pitch)
    if not (x.aligned and last == 1 and pitch >= width and (steps | width) % (ALIGNMENT // itemsize) == 0):
        return False
    if not gpu.intel:
        return True
    has_room = (steps % (LINE // itemsize) == 0) | ((pitch - width) * itemsize >= LINE - ALIGNMENT)
    return bool(width * itemsize >= LINE and has_room and describable(0, pitch * itemsize, gpu))


def readable(plan: Plan, x: Buffer, gpu: Gpu) -> Buffer:
    return x if is_readable(x, gpu) else padded_copy(plan, x, gpu)


def padded_copy(plan: Plan, x: Buffer, gpu: Gpu) -> Buffer:
    """Contiguous and readable, with zeros after each row."""
    copy = plan.empty(*x.shape[:-1], padded_width(x.shape[-1], x.itemsize, gpu), dtype=x.dtype)
    plan.in_torch(_copy_padded, copy, x)
    return copy


def _copy_padded(copy: torch.Tensor, x: torch.Tensor) -> None:
    copy.zero_()[..., : x.shape[-1]] = x


@triton.jit
def aligned(count: tl.tensor, data: tl.tensor) -> tl.tensor:
    """`count`, which is 16 bytes of `data` times a whole number. Intel's compiler must see the product to know it."""
    STEP: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth
    return count // STEP * STEP


@triton.jit
def never_empty(matrix: Matrix, spare: tl.tensor) -> Matrix:
    """A loop prefetches its first tiles even if it takes none. So an empty matrix becomes one row of `spare`."""
    empty, start = (matrix.height == 0) | (matrix.width == 0), matrix.start
    least_width: tl.constexpr = 8 * LEAST_WIDTH // start.dtype.element_ty.primitive_bitwidth
    return Matrix(
        tl.where(empty, spare.to(start.dtype), start),
        tl.where(empty, 1, matrix.height),
        tl.where(empty, least_width, matrix.width),
        matrix.pitch,
    )


@triton.jit
def open_tiles(matrix: Matrix, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DESCRIBED: tl.constexpr) -> Tiles:
    """What `load_tile` reads from, given the same constexprs."""
    start = matrix.start
    height, width, pitch = matrix.height.to(tl.int32), aligned(matrix.width.to(tl.int32), start), matrix.pitch
    if DESCRIBED:
        return tl.make_tensor_descriptor(start, [height, width], [pitch, 1], [HEIGHT, WIDTH])
    else:
        return Matrix(start, height, width, pitch)


@triton.jit
def _elements(
    matrix: Matrix, row: tl.tensor, column: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    rows, columns = tl.arange(0, HEIGHT)[:, None], tl.arange(0, WIDTH)[None, :]
    corner = matrix.start + (row * matrix.pitch + column)
    return corner + (rows * matrix.pitch + columns), (rows < matrix.height - row) & (columns < matrix.width - column)


@triton.jit
def load_tile(
    tiles: Tiles, row: tl.tensor, column: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DESCRIBED: tl.constexpr
) -> tl.tensor:
    if DESCRIBED:
        return tl.load_tensor_descriptor(tiles, [row, column])
    else:
        pointers, inside = _elements(tiles, row, column, HEIGHT, WIDTH)
        return tl.load(pointers, inside, 0.0)


@triton.jit
def store_tile(matrix: Matrix, row: tl.tensor, x: tl.tensor, DESCRIBED: tl.constexpr, column: tl.tensor = 0) -> None:
    """Writes the part of `x` that lies inside the matrix."""
    tiles = open_tiles(matrix, x.shape[0], x.shape[1], DESCRIBED)
    if DESCRIBED:
        tl.store_tensor_descriptor(tiles, [row, column], x)
    else:
        pointers, inside = _elements(tiles, row, column, x.shape[0], x.shape[1])
        tl.store(pointers, x, inside)
