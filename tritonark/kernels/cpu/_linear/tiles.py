"""Multiplies one slab of a batch by one slab of a panel, block by block, and adds the result to float32 sums.

A few rows stream: weights are unpacked in registers as they arrive from memory. More rows share a staged copy.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._linear.layout import CHUNK, PANEL, SLAB, Areas, is_integer, tile_heights
from tritonark.kernels.cpu._linear.nibbles import HEADROOM, operand, prefetch_after, stage_block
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
from tritonark.kernels.cpu._vectors import as_floats, as_words


class Slab(NamedTuple):
    sums: tl.tensor  # [rows, PANEL]
    operands: tl.tensor  # [rows, SLAB]
    factors: tl.tensor  # [rows, factor_pitch], from the slab's first block on
    factor_pitch: tl.tensor
    packed: tl.tensor  # [slots / 8, PANEL]
    rows: tl.tensor
    slots: tl.tensor
    block_shift: tl.tensor


@triton.jit
def _streamed_chunk(
    sums: tl.tuple, left: tl.tensor, packed: tl.tensor, zeros: tl.tuple, ROWS: tl.constexpr, ENCODING: tl.constexpr
) -> tl.tuple:
    """`tile_product` straight from packed words. `sums` may hold several tiles, which take turns."""
    VECTORS: tl.constexpr = len(zeros)
    LANES: tl.constexpr = PANEL // VECTORS
    STEPS: tl.constexpr = 8 // per_word(ENCODING)
    TILE: tl.constexpr = ROWS * VECTORS
    for row in range(CHUNK // 8):
        prefetch_after(packed + row * PANEL)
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
def _block_product(
    left: tl.tensor,
    right: tl.tensor,  # staged operand words, or packed words
    scales: tl.tensor,
    slots: tl.tensor,
    ROWS: tl.constexpr,
    STAGED: tl.constexpr,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """A tile of one block's unscaled sums, as float32."""
    ENCODING: tl.constexpr = PLAN.encoding
    VECTORS: tl.constexpr = PANEL // PLAN.lanes
    TILE: tl.constexpr = ROWS * VECTORS
    WORDS: tl.constexpr = CHUNK // per_word(ENCODING)
    COPIES: tl.constexpr = 2 if TILE < 4 and not STAGED else 1  # so small a tile would wait on its own additions
    nothing = [tl.zeros([PLAN.lanes], tl.float32) for _ in range(COPIES * TILE)]
    zeros = [tl.load(scales + PANEL + j * PLAN.lanes + tl.arange(0, PLAN.lanes)) for j in range(VECTORS)]
    totals = nothing
    for chunk in range(slots // CHUNK):
        sums = nothing if ENCODING == SMALL_BYTES else totals
        if STAGED:
            staged = right + chunk * WORDS * PANEL
            sums = tile_product(sums, left + chunk * WORDS, staged, WORDS, SLAB, 1, VECTORS, ENCODING, True)
        else:
            sums = _streamed_chunk(
                sums, left + chunk * WORDS, right + chunk * (CHUNK // 8 * PANEL), zeros, ROWS, ENCODING
            )
        if ENCODING == SMALL_BYTES:
            sums = [as_floats(as_words(totals[n]) + integer_total(sums[n], ENCODING)) for n in range(len(sums))]
        totals = sums
    totals = [_as_number(total, ENCODING) for total in totals]
    return totals if COPIES == 1 else [totals[n] + totals[TILE + n] for n in range(TILE)]


@triton.jit
def _as_number(total: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    return as_words(total).to(tl.float32) if is_integer(ENCODING) else total


@triton.jit
def _add_scaled(
    tile: tl.tuple, slab: Slab, row: tl.tensor, block: tl.tensor, scales: tl.tensor, PLAN: tl.constexpr
) -> None:
    """Integer sums stay below 2^24, so taking the zero point off in float32 is exact."""
    VECTORS: tl.constexpr = PANEL // PLAN.lanes
    for i in tl.static_range(len(tile) // VECTORS):
        if is_integer(PLAN.encoding):
            factors = slab.factors + (row + i) * slab.factor_pitch + 2 * block
            row_scale, row_total = tl.load(factors), tl.load(factors + 1)
        for j in tl.static_range(VECTORS):
            lane = j * PLAN.lanes + tl.arange(0, PLAN.lanes)
            total, scale = tile[i * VECTORS + j], tl.load(scales + lane)
            if is_integer(PLAN.encoding):
                product = (total - tl.load(scales + PANEL + lane) * row_total) * (scale * row_scale)
            else:
                product = total * scale * HEADROOM
            sums = slab.sums + (row + i) * PANEL + lane
            tl.store(sums, tl.load(sums) + product)


@triton.jit
def _block_slots(slab: Slab, first: tl.tensor) -> tl.tensor:
    return tl.minimum(1 << slab.block_shift, slab.slots - first)


@triton.jit
def _register_tiles(slab: Slab, areas: Areas, STAGED: tl.constexpr, PLAN: tl.constexpr) -> None:
    HEIGHTS: tl.constexpr = tile_heights(PLAN, STAGED)
    row = slab.rows * 0
    for n in tl.static_range(len(HEIGHTS)):
        while slab.rows - row >= (1 if n == len(HEIGHTS) - 1 else HEIGHTS[n]):
            for first in range(0, slab.slots, 1 << slab.block_shift):
                block, word = first >> slab.block_shift, first // per_word(PLAN.encoding)
                scales = areas.scales + 2 * block * PANEL
                right = areas.staged + word * PANEL if STAGED else slab.packed + first * (PANEL // 8)
                left = slab.operands + row * SLAB + word
                tile = _block_product(left, right, scales, _block_slots(slab, first), HEIGHTS[n], STAGED, PLAN)
                _add_scaled(tile, slab, row, block, scales, PLAN)
            row += HEIGHTS[n]


@triton.jit
def _matrix_tiles(slab: Slab, areas: Areas, PLAN: tl.constexpr) -> None:
    for row in range(0, slab.rows, AMX_BLOCK):
        for first in range(0, slab.slots, 1 << slab.block_shift):
            block, word = first >> slab.block_shift, first // per_word(PLAN.encoding)
            left, right = slab.operands + row * SLAB + word, areas.staged + word * PANEL
            words = _block_slots(slab, first) // per_word(PLAN.encoding)
            amx_product(areas.products, left, right, AMX_BLOCK, words, PANEL, False, PLAN.encoding, SLAB, True)
            for i in range(tl.minimum(AMX_BLOCK, slab.rows - row)):
                products = areas.products + i * PANEL + tl.arange(0, PLAN.lanes)
                tile = [_as_number(tl.load(products + j), PLAN.encoding) for j in range(0, PANEL, PLAN.lanes)]
                _add_scaled(tile, slab, row + i, block, areas.scales + 2 * block * PANEL, PLAN)


@triton.jit
def multiply_slab(slab: Slab, areas: Areas, streams: tl.tensor, PLAN: tl.constexpr) -> None:
    PER_WORD: tl.constexpr = per_word(PLAN.encoding)
    if streams:
        _register_tiles(slab, areas, False, PLAN)
    else:
        for first in range(0, slab.slots, 1 << slab.block_shift):
            target, scales = (
                areas.staged + first // PER_WORD * PANEL,
                areas.scales + 2 * (first >> slab.block_shift) * PANEL,
            )
            stage_block(target, slab.packed + first * (PANEL // 8), scales, _block_slots(slab, first), PLAN)
        if not PLAN.amx:
            _register_tiles(slab, areas, True, PLAN)
        elif (slab.slots | 1 << slab.block_shift) % (AMX_WORDS * PER_WORD) == 0:
            _matrix_tiles(slab, areas, PLAN)
        else:
            _register_tiles(slab, areas, True, PLAN)
