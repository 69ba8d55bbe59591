"""Multiplies one K tile of a batch by one of a panel, block by block, and adds the scaled result to float32 sums.

A few rows take the GEMV, which unpacks weights in registers as they arrive from memory. More rows take the GEMM, and
share an unpacked copy of the tile.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._products import AMX_BLOCK, amx_product
from tritonark.kernels.cpu._vectors import log2
from tritonark.kernels.cpu.linear._layout import (
    CHUNK,
    K_TILE,
    PANEL,
    PLANES,
    Areas,
    Sizes,
    amx_depth,
    has_signed_weights,
    is_centered,
    is_integer,
    tiles_for,
    word_of,
)
from tritonark.kernels.cpu.linear._microkernel import Operands, as_number, block_product
from tritonark.kernels.cpu.linear._nibbles import (
    HEADROOM,
    Packed,
    is_prescaled,
    packed_at,
    prefetch_words,
    unpack_block,
)


class KTile(NamedTuple):
    sums: tl.tensor  # [rows, PANEL]
    operands: tl.tensor  # [rows, K_TILE]
    factors: tl.tensor  # [rows, factor_pitch], from the K tile's first block on
    factor_pitch: tl.tensor
    packed: Packed
    following: tl.tensor  # slots from this K tile to the one that will be unpacked next
    rows: tl.tensor
    slots: tl.tensor
    block_shift: tl.tensor


class Block(NamedTuple):
    first: tl.tensor  # slot
    slots: tl.tensor
    scales: tl.tensor  # [2, PANEL]: scales and zero points
    factors: tl.tensor  # the first row's


@triton.jit
def _block_at(k_tile: KTile, areas: Areas, first: tl.tensor, shift: tl.tensor) -> Block:
    index = first >> shift
    slots = tl.minimum(1 << shift, k_tile.slots - first)
    return Block(first, slots, areas.scales + 2 * index * PANEL, k_tile.factors + 2 * index)


@triton.jit
def _add_scaled(
    tile: tl.tuple,
    k_tile: KTile,
    block: Block,
    row: tl.tensor,
    column: tl.tensor,
    VECTORS: tl.constexpr,
    UNPACKED: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """Integer sums stay below 2^24, so the zero point comes off exactly."""
    sums, scales, factors = (
        k_tile.sums + row * PANEL + column,
        block.scales + column,
        block.factors + row * k_tile.factor_pitch,
    )
    for i in tl.static_range(len(tile) // VECTORS):
        if is_integer(META.encoding):
            row_scale, row_total = [tl.load(factors + i * k_tile.factor_pitch + field) for field in range(2)]
        for j in tl.static_range(VECTORS):
            lane = j * META.lanes + tl.arange(0, META.lanes)
            total = tile[i * VECTORS + j]
            if is_centered(META) or has_signed_weights(META, UNPACKED):
                total = total * tl.load(scales + lane) * row_scale
            elif is_integer(META.encoding):
                total = (total - tl.load(scales + PANEL + lane) * row_total) * tl.load(scales + lane) * row_scale
            elif not is_prescaled(META.encoding, UNPACKED):
                total = total * tl.load(scales + lane) * HEADROOM
            tl.store(sums + i * PANEL + lane, tl.load(sums + i * PANEL + lane) + total)


@triton.jit
def _prefetch_share(k_tile: KTile, block: Block, row: tl.tensor, ROWS: tl.constexpr) -> None:
    """The first four tiles or so each fetch a part of the following K tile, so that reading overlaps the products."""
    if row < 4 * ROWS:
        for chunk in range(
            block.first + row // ROWS * CHUNK, block.first + block.slots, tl.cdiv(k_tile.rows, ROWS) * CHUNK
        ):
            for plane in tl.static_range(PLANES):
                prefetch_words(packed_at(k_tile.packed, k_tile.following + chunk, plane), PANEL)


@triton.jit
def _tile_row(k_tile: KTile, areas: Areas, row: tl.tensor, TILE: tl.constexpr, META: tl.constexpr) -> None:
    """Tiles of one shape, from `row` down, across the panel."""
    shift = log2(K_TILE) if is_prescaled(META.encoding, TILE.unpacked) else k_tile.block_shift
    for first in range(0, k_tile.slots, 1 << shift):
        block = _block_at(k_tile, areas, first, shift)
        if TILE.unpacked:
            _prefetch_share(k_tile, block, row, tiles_for(META, True)[0].rows)
        for column in range(0, PANEL, TILE.vectors * META.lanes):
            packed = Packed(k_tile.packed.words + column, k_tile.packed.plane_pitch)
            left, factors = k_tile.operands + row * K_TILE, block.factors + row * k_tile.factor_pitch
            operands = Operands(left, packed, areas.unpacked + column, factors, k_tile.factor_pitch)
            tile = block_product(operands, block.scales + PANEL + column, first, block.slots, TILE, META)
            _add_scaled(tile, k_tile, block, row, column, TILE.vectors, TILE.unpacked, META)


@triton.jit
def _register_tiles(k_tile: KTile, areas: Areas, TILES: tl.constexpr, META: tl.constexpr) -> None:
    row = k_tile.rows * 0
    for n in tl.static_range(len(TILES)):
        while k_tile.rows - row >= (1 if n == len(TILES) - 1 else TILES[n].rows):
            _tile_row(k_tile, areas, row, TILES[n], META)
            row += TILES[n].rows


@triton.jit
def _matrix_tiles(k_tile: KTile, areas: Areas, depth: tl.tensor, META: tl.constexpr) -> None:
    ENCODING: tl.constexpr = META.encoding
    VECTORS: tl.constexpr = PANEL // META.lanes
    for top in range(0, k_tile.rows, AMX_BLOCK):
        for first in range(0, k_tile.slots, 1 << k_tile.block_shift):
            block, word = _block_at(k_tile, areas, first, k_tile.block_shift), word_of(first, ENCODING)
            _prefetch_share(k_tile, block, top, AMX_BLOCK)
            left, right, words = (
                k_tile.operands + top * K_TILE + word,
                areas.unpacked + word * PANEL,
                word_of(block.slots, ENCODING),
            )
            amx_product(areas.products, left, right, AMX_BLOCK, words, PANEL, False, ENCODING, K_TILE, "ss", depth)
            for row in range(top, tl.minimum(top + AMX_BLOCK, k_tile.rows)):
                products = areas.products + (row - top) * PANEL + tl.arange(0, META.lanes)
                tile = [as_number(tl.load(products + j * META.lanes), ENCODING) for j in range(VECTORS)]
                _add_scaled(tile, k_tile, block, row, 0, VECTORS, True, META)


@triton.jit
def multiply_k_tile(k_tile: KTile, sizes: Sizes, areas: Areas, is_gemv: tl.tensor, META: tl.constexpr) -> None:
    if is_gemv:
        _register_tiles(k_tile, areas, tiles_for(META, False), META)
    else:
        for first in range(0, k_tile.slots, 1 << k_tile.block_shift):
            block = _block_at(k_tile, areas, first, k_tile.block_shift)
            unpack_block(areas.unpacked, k_tile.packed, block.scales, first, block.slots, META)
        if META.amx:
            _matrix_tiles(k_tile, areas, amx_depth(sizes, META.encoding), META)
        else:
            _register_tiles(k_tile, areas, tiles_for(META, True), META)
