"""The microkernel: one register tile's sums over one block of slots, from packed or from unpacked weights."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._products import SMALL_BYTES, integer_total, multiply_add, per_word, tile_product
from tritonark.kernels.cpu._vectors import as_floats, as_words
from tritonark.kernels.cpu.linear._layout import CHUNK, K_TILE, PANEL, PLANES, is_centered, is_integer, word_of
from tritonark.kernels.cpu.linear._nibbles import Packed, operand, packed_at, prefetch_words

_AHEAD = tl.constexpr(8 * CHUNK.value)  # slots between a prefetch and its use: 1 KB in each plane


class Operands(NamedTuple):
    """Each pointer is to the tile's corner, at the K tile's first slot."""

    left: tl.tensor  # [rows, K_TILE]
    packed: Packed
    unpacked: tl.tensor  # [K_TILE, PANEL]
    factors: tl.tensor  # [rows, factor_pitch], at the block's
    factor_pitch: tl.tensor


@triton.jit
def _add_word(
    sums: tl.tuple,
    operands: Operands,
    zeros: tl.tuple,
    chunk: tl.tensor,
    plane: tl.tensor,
    TILE: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """Adds one plane's eight slots of a chunk. `sums` may hold several copies of the tile, which take turns."""
    ENCODING: tl.constexpr = META.encoding
    STEPS: tl.constexpr = 8 // per_word(ENCODING)
    VECTORS: tl.constexpr = TILE.vectors
    SIZE: tl.constexpr = TILE.rows * VECTORS
    left, lane = operands.left + word_of(chunk, ENCODING), tl.arange(0, META.lanes)
    prefetch_words(packed_at(operands.packed, chunk + _AHEAD, plane), VECTORS * META.lanes)
    words = [tl.load(packed_at(operands.packed, chunk, plane) + j * META.lanes + lane) for j in range(VECTORS)]
    for step in tl.static_range(STEPS):
        columns = [operand(words[j], zeros[j], step, META) for j in range(VECTORS)]
        rows = [tl.load(left + i * K_TILE + plane * STEPS + step) for i in range(TILE.rows)]
        turn = [multiply_add(sums[n], rows[n // VECTORS], columns[n % VECTORS], ENCODING, True) for n in range(SIZE)]
        sums = [sums[n] for n in range(SIZE, len(sums))] + turn
    return sums


@triton.jit
def _add_packed(
    sums: tl.tuple, operands: Operands, zeros: tl.tuple, chunk: tl.tensor, TILE: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """Adds the chunk that starts at slot `chunk`.

    Hardware prefetchers follow each load instruction's stride, so every plane gets its own where registers allow.
    """
    ROOMY: tl.constexpr = TILE.rows <= 4 if META.lanes == 16 else TILE.rows == 1 and is_integer(META.encoding)
    UNROLL: tl.constexpr = PLANES if ROOMY else 1
    for start in range(0, PLANES, UNROLL):
        for plane in tl.static_range(UNROLL):
            sums = _add_word(sums, operands, zeros, chunk, start + plane, TILE, META)
    return sums


@triton.jit
def _add_unpacked(
    sums: tl.tuple, operands: Operands, chunk: tl.tensor, TILE: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """Adds the chunk that starts at slot `chunk`."""
    ENCODING: tl.constexpr = META.encoding
    UNROLL: tl.constexpr = 8 if ENCODING == SMALL_BYTES else 4
    WORDS: tl.constexpr = CHUNK // per_word(ENCODING)
    ROWS: tl.constexpr = TILE.rows
    first = word_of(chunk, ENCODING)
    for row in tl.static_range(ROWS, 2 * ROWS):  # the next tile's rows are too short for the hardware to foresee
        prefetch_words(operands.left + row * K_TILE + first, WORDS)
    for start in range(0, WORDS, UNROLL):
        left, right = operands.left + first + start, operands.unpacked + (first + start) * PANEL
        for word in tl.static_range(UNROLL):
            sums = tile_product(sums, left + word, right + word * PANEL, 1, K_TILE, 1, TILE.vectors, ENCODING, True)
    return sums


@triton.jit
def as_number(total: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    return as_words(total).to(tl.float32) if is_integer(ENCODING) else total


@triton.jit
def block_product(
    operands: Operands,
    zero_points: tl.tensor,
    first: tl.tensor,
    slots: tl.tensor,
    TILE: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """The tile's sums over `slots` slots from `first` on, as float32, row by row."""
    SIZE: tl.constexpr = TILE.rows * TILE.vectors
    WAITS: tl.constexpr = SIZE < 4 and not (TILE.unpacked or is_centered(META))  # on its own additions
    COPIES: tl.constexpr = 2 if WAITS else 1
    nothing = [tl.zeros([META.lanes], tl.float32) for _ in range(COPIES * SIZE)]
    zeros = [tl.load(zero_points + j * META.lanes + tl.arange(0, META.lanes)) for j in range(TILE.vectors)]
    totals = nothing
    for chunk in range(first, first + slots, CHUNK):
        sums = nothing if META.encoding == SMALL_BYTES else totals
        if is_centered(META):
            shares = [tl.load(operands.factors + i * operands.factor_pitch + 1) for i in range(TILE.rows)]
            sums = [tl.broadcast_to(shares[n // TILE.vectors], [META.lanes]) for n in range(SIZE)]
        if TILE.unpacked:
            sums = _add_unpacked(sums, operands, chunk, TILE, META)
        else:
            sums = _add_packed(sums, operands, zeros, chunk, TILE, META)
        if META.encoding == SMALL_BYTES:  # its 16-bit sums are full after a chunk
            sums = [as_floats(as_words(totals[n]) + integer_total(sums[n], SMALL_BYTES)) for n in range(len(sums))]
        totals = sums
    totals = [as_number(total, META.encoding) for total in totals]
    return totals if COPIES == 1 else [totals[n] + totals[SIZE + n] for n in range(SIZE)]
