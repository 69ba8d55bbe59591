"""The product of activations with 4-bit weights, for one matrix or for rows grouped by expert.

A program takes a tile of outputs by a tile of rows, over some of the spans of `weights/_spans.py`. Weights are the left
operand, which the matrix units take from registers, where they were unpacked. Each block's products are exact and are
summed before its scales apply.

    x: [row, slot], readable and in whole spans. Its scales, if it has any: float32 [block, row], in whole tiles
    tiles: for experts, int32 [tile, 2]: the expert and the number of rows
    out: [split, row, output]
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._launch import Kernel, await_earlier_kernels
from tritonark.kernels.gpu._nibbles import WIDE_GAIN, weight_floats, weight_integers
from tritonark.kernels.gpu._tiles import Matrix, Tiles, aligned, load_tile, multiply, open_tiles
from tritonark.weights import _spans
from tritonark.weights._panels import PANEL as _PANEL

SPAN = tl.constexpr(_spans.SPAN)
_UNITS = tl.constexpr(_spans.UNITS)
_OUTPUT_STEP = tl.constexpr(_PANEL)
_TILE_GROUP = tl.constexpr(8)  # tiles of rows that run together, so that they share weights in the cache


@dataclass(frozen=True)
class Plan:
    block_m: int  # rows
    block_n: int  # outputs
    block: int  # slots that share a scale
    depth: int  # slots in one dot
    scaled: bool  # x has scales
    routed: bool
    biased: bool
    even: bool  # the output's rows are whole multiples of 16 bytes
    described: bool  # see `open_tiles`
    nvidia: bool
    stages: int
    described_w: bool
    described_s: bool
    unroll: int = 1
    magic: int = 0
    pdl: int = 0


class Weights(NamedTuple):
    units: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    outputs: tl.tensor
    spans: tl.tensor


class Activations(NamedTuple):
    data: tl.tensor
    pitch: tl.tensor
    scales: tl.tensor
    rows: tl.tensor


@triton.jit
def _side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def _unpack(
    units: tl.tensor, zeros: tl.tensor, FIRST: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """[outputs, DEPTH]: the slots from FIRST in a span."""
    pieces = ()
    for nibble in tl.static_range(FIRST // _UNITS, (FIRST + DEPTH) // _UNITS):
        if DTYPE == tl.int8:
            pieces += (weight_integers(units, zeros, nibble, PTX),)
        else:
            pieces += (weight_floats(units, zeros, nibble, DTYPE, PTX),)
    if len(pieces) == 4:
        pieces = (_side_by_side(pieces[0], pieces[1]), _side_by_side(pieces[2], pieces[3]))
    if len(pieces) == 2:
        pieces = (_side_by_side(pieces[0], pieces[1]),)
    return pieces[0]


@triton.jit
def _block_products(
    units: tl.tensor, zeros: tl.tensor, x_tiles: Tiles, rows: tl.tensor, span: tl.tensor, PART: tl.constexpr, DTYPE: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """float32 [outputs, rows], for one block of a span."""
    products = tl.zeros([PLAN.block_n, PLAN.block_m], tl.int32 if DTYPE == tl.int8 else tl.float32)
    for first in tl.static_range(PART * PLAN.block, (PART + 1) * PLAN.block, PLAN.depth):
        if PLAN.described:
            x = tl.trans(tl.load_tensor_descriptor(x_tiles, [0, span * SPAN + first]))
        else:
            x = tl.trans(tl.load(x_tiles + (span * SPAN + first), tl.arange(0, PLAN.block_m)[:, None] < rows, 0.0))
        products = multiply(_unpack(units, zeros, first, PLAN.depth, DTYPE, PLAN.nvidia), x, products)
    if PLAN.magic:
        return (products + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        return products.to(tl.float32)


@triton.jit
def _own_tiles(row_tiles: tl.tensor, output_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's split, tile of rows and tile of outputs."""
    split, place = tl.program_id(0) // (row_tiles * output_tiles), tl.program_id(0) % (row_tiles * output_tiles)
    first = place // (_TILE_GROUP * output_tiles) * _TILE_GROUP
    size, place = tl.minimum(row_tiles - first, _TILE_GROUP), place - first * output_tiles
    return split, first + place % size, place // size


@Kernel
@triton.jit
def product(
    x: Activations,
    weights: Weights,
    tiles: tl.tensor,
    row_tiles: tl.tensor,
    splits: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = x.data.dtype.element_ty
    BLOCKS: tl.constexpr = SPAN // PLAN.block
    outputs, spans, splits = weights.outputs.to(tl.int32), weights.spans.to(tl.int32), splits.to(tl.int32)
    split, row_tile, output_tile = _own_tiles(row_tiles.to(tl.int32), tl.cdiv(outputs, PLAN.block_n))
    await_earlier_kernels(PLAN.pdl)
    first_row, first_output = row_tile.to(tl.int64) * PLAN.block_m, output_tile * PLAN.block_n
    if PLAN.routed:
        expert, rows = tl.load(tiles + 2 * row_tile).to(tl.int64), tl.load(tiles + 2 * row_tile + 1)
        if rows <= 0:
            return
    else:
        expert, rows = 0, tl.minimum(x.rows - first_row, PLAN.block_m).to(tl.int32)
    padded = tl.cdiv(outputs, _OUTPUT_STEP) * _OUTPUT_STEP
    row, output = tl.arange(0, PLAN.block_m), first_output + tl.arange(0, PLAN.block_n)
    places = tl.max_contiguous(tl.multiple_of(output % padded, _OUTPUT_STEP), _OUTPUT_STEP)
    first_span, pitch = expert * weights.spans, tl.full([], _UNITS, tl.int64)

    x_matrix = Matrix(x.data + first_row * x.pitch, rows, spans * SPAN, x.pitch)
    if PLAN.described:
        x_tiles = open_tiles(x_matrix, PLAN.block_m, PLAN.depth, True)
    else:
        x_tiles = x_matrix.start + row[:, None] * x.pitch + tl.arange(0, PLAN.depth)[None, :]
    if PLAN.described_w:
        unit_tiles = open_tiles(Matrix(weights.units + first_span * padded * _UNITS, spans * padded, pitch, pitch), PLAN.block_n, _UNITS, True)
    else:
        unit_tiles = weights.units + places[:, None] * _UNITS + tl.arange(0, _UNITS)[None, :]
    scale_pitch = row_tiles * PLAN.block_m
    if PLAN.described_s:
        scale_tiles = open_tiles(Matrix(x.scales, spans * BLOCKS, scale_pitch, scale_pitch), 1, PLAN.block_m, True)

    sums = tl.zeros([PLAN.block_n, PLAN.block_m], tl.float32)
    for span in tl.range(split * spans // splits, (split + 1) * spans // splits, num_stages=PLAN.stages, loop_unroll_factor=PLAN.unroll):
        if PLAN.described_w:
            units = tl.load_tensor_descriptor(unit_tiles, [span * padded + first_output, 0])
        else:
            units = tl.load(unit_tiles + (first_span + span) * padded * _UNITS)
        for part in tl.static_range(BLOCKS):
            line = ((first_span + span) * BLOCKS + part) * padded
            terms = tl.load(weights.zeros + line + places)
            if weights.scales.dtype.element_ty == tl.float32:
                scales = tl.load(weights.scales + line + places)
            else:
                scales = (terms & ~15).to(tl.float32, bitcast=True)
            products = _block_products(units, terms & 15, x_tiles, rows, span, part, DTYPE, PLAN)
            if DTYPE == tl.bfloat16 or DTYPE == tl.float32:
                scales *= 1.0 / WIDE_GAIN
            if PLAN.scaled:
                if PLAN.described_s:
                    x_scales = tl.load_tensor_descriptor(scale_tiles, [span * BLOCKS + part, row_tile * PLAN.block_m])
                else:
                    x_scales = tl.load(x.scales + (span * BLOCKS + part) * scale_pitch + first_row + row)[None, :]
                sums = tl.fma(products * scales[:, None], x_scales, sums)
            else:
                sums = tl.fma(products, scales[:, None], sums)

    if PLAN.biased:
        sums += tl.load(bias + output, output < outputs, 0.0).to(tl.float32)[:, None]
    if PLAN.even:
        outputs = aligned(outputs, out)
    targets = out + ((split * x.rows + first_row + row) * outputs)[None, :] + output[:, None]
    tl.store(targets, sums, (output < outputs)[:, None] & (row < rows)[None, :])
