"""Multiplies one slab of a batch by one slab of a panel, block by block, and adds the scaled result to float32 sums.

A few rows stream: weights are unpacked in registers as they arrive from memory. More rows share a staged copy.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._products import AMX_BLOCK, AMX_WORDS, amx_product, per_word
from tritonark.kernels.cpu._vectors import log2
from tritonark.kernels.cpu.linear._layout import CHUNK, PANEL, PLANES, SLAB, Areas, is_integer, tiles_for, word_of
from tritonark.kernels.cpu.linear._microkernel import Operands, as_number, block_product
from tritonark.kernels.cpu.linear._nibbles import HEADROOM, Packed, is_prescaled, packed_at, prefetch_words, stage_block


class Slab(NamedTuple):
    sums: tl.tensor  # [rows, PANEL]
    operands: tl.tensor  # [rows, SLAB]
    factors: tl.tensor  # [rows, factor_pitch], from the slab's first block on
    factor_pitch: tl.tensor
    packed: Packed
    following: tl.tensor  # slots from this slab to the one that will be staged next
    rows: tl.tensor
    slots: tl.tensor
    block_shift: tl.tensor


class Block(NamedTuple):
    first: tl.tensor  # slot
    slots: tl.tensor
    scales: tl.tensor  # [2, PANEL]: scales and zero points
    factors: tl.tensor  # the first row's


@triton.jit
def _block_at(slab: Slab, areas: Areas, first: tl.tensor, shift: tl.tensor) -> Block:
    index = first >> shift
    slots = tl.minimum(1 << shift, slab.slots - first)
    return Block(first, slots, areas.scales + 2 * index * PANEL, slab.factors + 2 * index)


@triton.jit
def _add_scaled(
    tile: tl.tuple,
    slab: Slab,
    block: Block,
    row: tl.tensor,
    column: tl.tensor,
    VECTORS: tl.constexpr,
    STAGED: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """Integer sums stay below 2^24, so the zero point comes off exactly."""
    sums, scales, factors = (
        slab.sums + row * PANEL + column,
        block.scales + column,
        block.factors + row * slab.factor_pitch,
    )
    for i in tl.static_range(len(tile) // VECTORS):
        if is_integer(PLAN.encoding):
            row_scale, row_total = [tl.load(factors + i * slab.factor_pitch + field) for field in range(2)]
        for j in tl.static_range(VECTORS):
            lane = j * PLAN.lanes + tl.arange(0, PLAN.lanes)
            total = tile[i * VECTORS + j]
            if is_integer(PLAN.encoding):
                total = (total - tl.load(scales + PANEL + lane) * row_total) * tl.load(scales + lane) * row_scale
            elif not is_prescaled(PLAN.encoding, STAGED):
                total = total * tl.load(scales + lane) * HEADROOM
            tl.store(sums + i * PANEL + lane, tl.load(sums + i * PANEL + lane) + total)


@triton.jit
def _prefetch_share(slab: Slab, block: Block, row: tl.tensor, ROWS: tl.constexpr) -> None:
    """The first four tiles or so each fetch a part of the following slab, so that reading overlaps the products."""
    if row < 4 * ROWS:
        for chunk in range(
            block.first + row // ROWS * CHUNK, block.first + block.slots, tl.cdiv(slab.rows, ROWS) * CHUNK
        ):
            for plane in tl.static_range(PLANES):
                prefetch_words(packed_at(slab.packed, slab.following + chunk, plane), PANEL)


@triton.jit
def _tile_row(slab: Slab, areas: Areas, row: tl.tensor, TILE: tl.constexpr, PLAN: tl.constexpr) -> None:
    """Tiles of one shape, from `row` down, across the panel."""
    shift = log2(SLAB) if is_prescaled(PLAN.encoding, TILE.staged) else slab.block_shift
    for first in range(0, slab.slots, 1 << shift):
        block = _block_at(slab, areas, first, shift)
        if TILE.staged:
            _prefetch_share(slab, block, row, tiles_for(PLAN, True)[0].rows)
        for column in range(0, PANEL, TILE.vectors * PLAN.lanes):
            packed = Packed(slab.packed.words + column, slab.packed.plane_pitch)
            operands = Operands(slab.operands + row * SLAB, packed, areas.staged + column)
            tile = block_product(operands, block.scales + PANEL + column, first, block.slots, TILE, PLAN)
            _add_scaled(tile, slab, block, row, column, TILE.vectors, TILE.staged, PLAN)


@triton.jit
def _register_tiles(slab: Slab, areas: Areas, TILES: tl.constexpr, PLAN: tl.constexpr) -> None:
    row = slab.rows * 0
    for n in tl.static_range(len(TILES)):
        while slab.rows - row >= (1 if n == len(TILES) - 1 else TILES[n].rows):
            _tile_row(slab, areas, row, TILES[n], PLAN)
            row += TILES[n].rows


@triton.jit
def _matrix_tiles(slab: Slab, areas: Areas, PLAN: tl.constexpr) -> None:
    ENCODING: tl.constexpr = PLAN.encoding
    VECTORS: tl.constexpr = PANEL // PLAN.lanes
    for top in range(0, slab.rows, AMX_BLOCK):
        for first in range(0, slab.slots, 1 << slab.block_shift):
            block, word = _block_at(slab, areas, first, slab.block_shift), word_of(first, ENCODING)
            _prefetch_share(slab, block, top, AMX_BLOCK)
            left, right, words = (
                slab.operands + top * SLAB + word,
                areas.staged + word * PANEL,
                word_of(block.slots, ENCODING),
            )
            amx_product(areas.products, left, right, AMX_BLOCK, words, PANEL, False, ENCODING, SLAB, True)
            for row in range(top, tl.minimum(top + AMX_BLOCK, slab.rows)):
                products = areas.products + (row - top) * PANEL + tl.arange(0, PLAN.lanes)
                tile = [as_number(tl.load(products + j * PLAN.lanes), ENCODING) for j in range(VECTORS)]
                _add_scaled(tile, slab, block, row, 0, VECTORS, True, PLAN)


@triton.jit
def multiply_slab(slab: Slab, areas: Areas, streams: tl.tensor, PLAN: tl.constexpr) -> None:
    if streams:
        _register_tiles(slab, areas, tiles_for(PLAN, False), PLAN)
    else:
        for first in range(0, slab.slots, 1 << slab.block_shift):
            block = _block_at(slab, areas, first, slab.block_shift)
            stage_block(areas.staged, slab.packed, block.scales, first, block.slots, PLAN)
        if PLAN.amx and (slab.slots | 1 << slab.block_shift) % (AMX_WORDS * per_word(PLAN.encoding)) == 0:
            _matrix_tiles(slab, areas, PLAN)
        else:
            _register_tiles(slab, areas, tiles_for(PLAN, True), PLAN)
