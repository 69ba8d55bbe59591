"""Multiplies one slab of a batch by one slab of a panel, block by block, and adds the result to float32 sums.

A few rows stream: weights are unpacked in registers as they arrive from memory. More rows share a staged copy.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._linear.layout import CHUNK, PANEL, SLAB, Areas, is_integer, tile_shapes
from tritonark.kernels.cpu._linear.nibbles import HEADROOM, is_prescaled, operand, prefetch_words, stage_block
from tritonark.kernels.cpu._products import (
    AMX_BLOCK,
    AMX_WORDS,
    SMALL_BYTES,
    amx_product,
    integer_total,
    multiply_add,
    per_word,
    tile_product,
)
from tritonark.kernels.cpu._vectors import as_floats, as_words, log2

_AHEAD = tl.constexpr(32)  # rows of a panel between a prefetch and its use: 4 KB


class Slab(NamedTuple):
    sums: tl.tensor  # [rows, PANEL]
    operands: tl.tensor  # [rows, SLAB]
    factors: tl.tensor  # [rows, factor_pitch], from the slab's first block on
    factor_pitch: tl.tensor
    packed: tl.tensor  # [slots / 8, PANEL]
    following: tl.tensor  # the packed words that will be staged next
    rows: tl.tensor
    slots: tl.tensor
    block_shift: tl.tensor


@triton.jit
def _streamed_product(
    sums: tl.tuple,
    left: tl.tensor,
    packed: tl.tensor,
    zeros: tl.tuple,
    slots: tl.tensor,
    ROWS: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tuple:
    """`tile_product` straight from packed words. `sums` may hold several copies of the tile, which take turns."""
    VECTORS: tl.constexpr = len(zeros)
    LANES: tl.constexpr = zeros[0].shape[0]
    STEPS: tl.constexpr = 8 // per_word(ENCODING)
    TILE: tl.constexpr = ROWS * VECTORS
    for row in range(slots // 8):
        prefetch_words(packed + (row + _AHEAD) * PANEL, VECTORS * LANES)
        words = [tl.load(packed + row * PANEL + j * LANES + tl.arange(0, LANES)) for j in range(VECTORS)]
        for step in tl.static_range(STEPS):
            columns = [operand(words[j], zeros[j], step, ENCODING) for j in range(VECTORS)]
            rows = [tl.load(left + i * SLAB + row * STEPS + step) for i in range(ROWS)]
            tile = [
                multiply_add(sums[n], rows[n // VECTORS], columns[n % VECTORS], ENCODING, True) for n in range(TILE)
            ]
            sums = [sums[n] for n in range(TILE, len(sums))] + tile
    return sums


@triton.jit
def _product(
    sums: tl.tuple,
    left: tl.tensor,
    right: tl.tensor,
    zeros: tl.tuple,
    first: tl.tensor,
    slots: tl.tensor,
    ROWS: tl.constexpr,
    STAGED: tl.constexpr,
    ENCODING: tl.constexpr,
) -> tl.tuple:
    """Adds `slots` slots from `first` on. `right` holds operand words if STAGED, and else packed words."""
    PER_WORD: tl.constexpr = per_word(ENCODING)
    UNROLL: tl.constexpr = 8 if ENCODING == SMALL_BYTES else 4
    left += first >> log2(PER_WORD)
    if STAGED:
        right += first * (PANEL // PER_WORD)
        for start in range(0, slots >> log2(PER_WORD), UNROLL):
            for word in tl.static_range(UNROLL):
                sums = tile_product(
                    sums,
                    left + start + word,
                    right + (start + word) * PANEL,
                    1,
                    SLAB,
                    1,
                    len(zeros),
                    ENCODING,
                    True,
                    PANEL,
                )
    else:
        sums = _streamed_product(sums, left, right + first * (PANEL // 8), zeros, slots, ROWS, ENCODING)
    return sums


@triton.jit
def _block_product(
    left: tl.tensor,
    right: tl.tensor,
    scales: tl.tensor,
    first: tl.tensor,
    slots: tl.tensor,
    ROWS: tl.constexpr,
    VECTORS: tl.constexpr,
    STAGED: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """A tile of one block's unscaled sums, as float32."""
    ENCODING: tl.constexpr = PLAN.encoding
    TILE: tl.constexpr = ROWS * VECTORS
    COPIES: tl.constexpr = 2 if TILE < 4 and not STAGED else 1  # so small a tile would wait on its own additions
    nothing = [tl.zeros([PLAN.lanes], tl.float32) for _ in range(COPIES * TILE)]
    zeros = [tl.load(scales + PANEL + j * PLAN.lanes + tl.arange(0, PLAN.lanes)) for j in range(VECTORS)]
    if ENCODING == SMALL_BYTES:
        totals = nothing
        for chunk in range(first, first + slots, CHUNK):
            sums = _product(nothing, left, right, zeros, chunk, CHUNK, ROWS, STAGED, ENCODING)
            totals = [as_floats(as_words(totals[n]) + integer_total(sums[n], ENCODING)) for n in range(len(sums))]
    else:
        totals = _product(nothing, left, right, zeros, first, slots, ROWS, STAGED, ENCODING)
    totals = [_as_number(total, ENCODING) for total in totals]
    return totals if COPIES == 1 else [totals[n] + totals[TILE + n] for n in range(TILE)]


@triton.jit
def _as_number(total: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    return as_words(total).to(tl.float32) if is_integer(ENCODING) else total


@triton.jit
def _add_scaled(
    sums: tl.tensor,
    tile: tl.tuple,
    scales: tl.tensor,
    factors: tl.tensor,
    factor_pitch: tl.tensor,
    VECTORS: tl.constexpr,
    STAGED: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """The pointers are to the tile's corner. Integer sums stay below 2^24, so the zero point comes off exactly."""
    for i in tl.static_range(len(tile) // VECTORS):
        if is_integer(PLAN.encoding):
            row_scale, row_total = tl.load(factors + i * factor_pitch), tl.load(factors + i * factor_pitch + 1)
        for j in tl.static_range(VECTORS):
            lane = j * PLAN.lanes + tl.arange(0, PLAN.lanes)
            total, scale = tile[i * VECTORS + j], tl.load(scales + lane)
            if is_integer(PLAN.encoding):
                product = (total - tl.load(scales + PANEL + lane) * row_total) * (scale * row_scale)
            elif is_prescaled(PLAN.encoding, STAGED):
                product = total
            else:
                product = total * scale * HEADROOM
            tl.store(sums + i * PANEL + lane, tl.load(sums + i * PANEL + lane) + product)


@triton.jit
def _block_at(slab: Slab, first: tl.tensor, shift: tl.tensor, areas: Areas) -> tl.tuple:
    """For the block that starts at slot `first`: its number of slots, its scales, and the first row's factors."""
    block = first >> shift
    slots = tl.minimum(1 << shift, slab.slots - first)
    return slots, areas.scales + 2 * block * PANEL, slab.factors + 2 * block


@triton.jit
def _prefetch_share(slab: Slab, first: tl.tensor, slots: tl.tensor, row: tl.tensor, ROWS: tl.constexpr) -> None:
    """Each tile fetches its share of the following slab, so that reading memory overlaps the products."""
    per_row = tl.where(slab.rows >= 16, 1, tl.where(slab.rows >= 8, 2, 4))
    for index in range(row * per_row, tl.minimum((row + ROWS) * per_row, slots // 8)):
        prefetch_words(slab.following + (first // 8 + index) * PANEL, PANEL)


@triton.jit
def _register_tiles(slab: Slab, areas: Areas, STAGED: tl.constexpr, PLAN: tl.constexpr) -> None:
    SHAPES: tl.constexpr = tile_shapes(PLAN, STAGED)
    right = areas.staged if STAGED else slab.packed
    shift = log2(SLAB) if is_prescaled(PLAN.encoding, STAGED) else slab.block_shift
    row = slab.rows * 0
    for n in tl.static_range(len(SHAPES)):
        while slab.rows - row >= (1 if n == len(SHAPES) - 1 else SHAPES[n][0]):
            left = slab.operands + row * SLAB
            for first in range(0, slab.slots, 1 << shift):
                slots, scales, factors = _block_at(slab, first, shift, areas)
                factors += row * slab.factor_pitch
                if STAGED:
                    _prefetch_share(slab, first, slots, row, SHAPES[n][0])
                for column in range(0, PANEL, SHAPES[n][1] * PLAN.lanes):
                    tile = _block_product(
                        left, right + column, scales + column, first, slots, SHAPES[n][0], SHAPES[n][1], STAGED, PLAN
                    )
                    sums = slab.sums + row * PANEL + column
                    _add_scaled(sums, tile, scales + column, factors, slab.factor_pitch, SHAPES[n][1], STAGED, PLAN)
            row += SHAPES[n][0]


@triton.jit
def _matrix_tiles(slab: Slab, areas: Areas, PLAN: tl.constexpr) -> None:
    PER_WORD: tl.constexpr = per_word(PLAN.encoding)
    VECTORS: tl.constexpr = PANEL // PLAN.lanes
    for top in range(0, slab.rows, AMX_BLOCK):
        for first in range(0, slab.slots, 1 << slab.block_shift):
            slots, scales, factors = _block_at(slab, first, slab.block_shift, areas)
            _prefetch_share(slab, first, slots, top, AMX_BLOCK)
            left, right = (
                slab.operands + top * SLAB + (first >> log2(PER_WORD)),
                areas.staged + (first >> log2(PER_WORD)) * PANEL,
            )
            amx_product(
                areas.products, left, right, AMX_BLOCK, slots >> log2(PER_WORD), PANEL, False, PLAN.encoding, SLAB, True
            )
            for row in range(top, tl.minimum(top + AMX_BLOCK, slab.rows)):
                products = areas.products + (row - top) * PANEL + tl.arange(0, PLAN.lanes)
                tile = [_as_number(tl.load(products + j * PLAN.lanes), PLAN.encoding) for j in range(VECTORS)]
                _add_scaled(
                    slab.sums + row * PANEL, tile, scales, factors + row * slab.factor_pitch, 0, VECTORS, True, PLAN
                )


@triton.jit
def multiply_slab(slab: Slab, areas: Areas, streams: tl.tensor, PLAN: tl.constexpr) -> None:
    PER_WORD: tl.constexpr = per_word(PLAN.encoding)
    if streams:
        _register_tiles(slab, areas, False, PLAN)
    else:
        for first in range(0, slab.slots, 1 << slab.block_shift):
            slots, scales, _ = _block_at(slab, first, slab.block_shift, areas)
            stage_block(
                areas.staged + (first >> log2(PER_WORD)) * PANEL, slab.packed + first // 8 * PANEL, scales, slots, PLAN
            )
        if PLAN.amx and (slab.slots | 1 << slab.block_shift) % (AMX_WORDS * PER_WORD) == 0:
            _matrix_tiles(slab, areas, PLAN)
        else:
            _register_tiles(slab, areas, True, PLAN)
