"""The main loop of `_gemm.py`, whose `Meta` it takes: read, unpack, multiply, scale.

Weights are the left operand, which the matrix units take from registers, where they were unpacked. Each block's
products are exact, and are summed before its scales apply. Or weights are *prescaled*, to what `dequantize` gives in
x's dtype. That frees the registers of a second set of sums, and lets unpacking overlap the dots.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._arithmetic import multiply, side_by_side
from tritonark.kernels.gpu._nibbles import WIDE_GAIN, less_zeros, weight_bytes, weight_floats
from tritonark.kernels.gpu._tiles import Matrix, Tiles, open_tiles
from tritonark.kernels.gpu.linear._operands import (
    K_TILE,
    PANEL,
    UNITS,
    Activations,
    Weights,
    block_terms,
    padded_outputs,
)


class _Sources(NamedTuple):
    """A program's operands at strip 0 and K tile 0: descriptors, or a pointer to each element of a tile."""

    x: Tiles
    x_pitch: tl.tensor
    x_scales: tl.tensor
    units: Tiles
    scales: tl.tensor
    zeros: tl.tensor
    rows: tl.tensor  # that the tile has
    first_output: tl.tensor
    padded_outputs: tl.tensor
    padded_rows: tl.tensor


@triton.jit
def open_sources(
    x: Activations,
    weights: Weights,
    expert: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    first_output: tl.tensor,
    META: tl.constexpr,
) -> _Sources:
    BLOCKS: tl.constexpr = K_TILE // META.block
    k_tiles, padded = weights.k_tiles.to(tl.int32), padded_outputs(weights)
    row = tl.arange(0, META.dot_m)
    wrapped = (first_output + tl.arange(0, META.block_n)) % padded  # outputs past the end are computed and dropped
    output = tl.max_contiguous(tl.multiple_of(wrapped, PANEL), PANEL)
    first_k_tile, x_start = expert * weights.k_tiles, x.data + first_row * x.pitch

    if META.x_described:
        x_tiles = open_tiles(Matrix(x_start, rows, k_tiles * K_TILE, x.pitch), META.dot_m, META.depth, True)
    else:
        x_tiles = x_start + (row[:, None] * x.pitch + tl.arange(0, META.depth)[None, :])
    units = weights.units + first_k_tile * padded * UNITS
    if META.units_described:
        pitch = tl.full([], UNITS, tl.int64)
        units = open_tiles(Matrix(units, k_tiles * padded, pitch, pitch), META.block_n, UNITS, True)
    else:
        units += output.to(tl.int64)[:, None] * UNITS + tl.arange(0, UNITS)[None, :]
    terms = first_k_tile * BLOCKS * padded + output
    x_scales = x.scales + (first_row + row)
    scales, zeros = weights.scales + terms, weights.zeros + terms
    return _Sources(x_tiles, x.pitch, x_scales, units, scales, zeros, rows, first_output, padded, padded_rows)


@triton.jit
def _load_x(sources: _Sources, STRIP: tl.constexpr, slot: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """[depth, rows]."""
    FIRST_ROW: tl.constexpr = STRIP * META.dot_m
    if META.x_described:
        return tl.trans(tl.load_tensor_descriptor(sources.x, [FIRST_ROW, slot]))
    else:
        inside = FIRST_ROW + tl.arange(0, META.dot_m)[:, None] < sources.rows
        return tl.trans(tl.load(sources.x + (FIRST_ROW * sources.x_pitch + slot), inside, 0.0))


@triton.jit
def _unpack(
    units: tl.tensor, zeros: tl.tensor, FIRST: tl.constexpr, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """[outputs, depth]: the slots from FIRST in a K tile."""
    pieces = ()  # type: tuple[tl.tensor, ...]
    for nibble in tl.static_range(FIRST // UNITS, (FIRST + META.depth) // UNITS):
        if DTYPE == tl.int8:
            values = weight_bytes(units, nibble, META.mxfp4, META.nvidia)
            pieces += (values if META.totaled else less_zeros(values, zeros, META.nvidia),)
        else:
            pieces += (
                weight_floats(
                    units, zeros, nibble, tl.float16 if DTYPE == tl.float16 else tl.bfloat16, META.mxfp4, META.nvidia
                ),
            )
    if len(pieces) == 4:
        pieces = (side_by_side(pieces[0], pieces[1]), side_by_side(pieces[2], pieces[3]))
    if len(pieces) == 2:
        pieces = (side_by_side(pieces[0], pieces[1]),)
    return pieces[0]


@triton.jit
def _await_dots(META: tl.constexpr) -> None:
    """Hopper's dots go on reading their weights from registers, and the next ones would be unpacked over them."""
    if META.overlapped:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def _add_products(
    sums: tl.tensor, products: tl.tensor, zeros: tl.tensor, scales: tl.tensor, x_scales: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """Scales a block's exact products into a strip's sums. `x_scales` is where the strip has its own, if it has any."""
    if META.scaled:
        x_scales = tl.load(x_scales)[None, :]
        if META.totaled:
            products += (zeros & 15) * (x_scales >> 32).to(tl.int32)
            x_scales = x_scales.to(tl.int32).to(tl.float32, bitcast=True)
        return tl.fma(products.to(tl.float32) * scales, x_scales, sums)
    else:
        return tl.fma(products, scales, sums)


@triton.jit
def _add_block(
    sums: tl.tuple,
    sources: _Sources,
    units: tl.tensor,
    k_tile: tl.tensor,
    FIRST: tl.constexpr,
    DTYPE: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """The block from slot FIRST in a K tile. Its weights are unpacked for the first strip, and kept for the others."""
    block = k_tile.to(tl.int64) * (K_TILE // META.block) + FIRST // META.block
    terms = block * sources.padded_outputs
    zeros, scales = block_terms(sources.zeros + terms, sources.scales + terms)
    if DTYPE == tl.bfloat16 or DTYPE == tl.float32:
        scales *= 1.0 / WIDE_GAIN

    weights, new_sums = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
    for strip in tl.static_range(len(sums)):
        products = sums[strip] if META.prescaled else None
        for step in tl.static_range(META.block // META.depth):
            x = _load_x(sources, strip, k_tile * K_TILE + (FIRST + step * META.depth), META)
            if strip == 0:
                _await_dots(META)
                unpacked = _unpack(units, zeros & 15, FIRST + step * META.depth, DTYPE, META)
                weights += (unpacked * scales.to(DTYPE) if META.prescaled else unpacked,)
            products = multiply(weights[step], x, products)
        if META.prescaled:
            new_sums += (products,)
        else:
            x_scales = sources.x_scales + (block * sources.padded_rows + strip * META.dot_m)
            new_sums += (_add_products(sums[strip], products, zeros, scales, x_scales, META),)
    return new_sums


@triton.jit
def add_k_tile(
    sums: tl.tuple, sources: _Sources, k_tile: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """`sums` has float32 [block_n, dot_m] for each strip of rows."""
    if META.units_described:
        units = tl.load_tensor_descriptor(sources.units, [k_tile * sources.padded_outputs + sources.first_output, 0])
    else:
        units = tl.load(sources.units + k_tile.to(tl.int64) * sources.padded_outputs * UNITS)
    for first in tl.static_range(0, K_TILE, META.block):
        sums = _add_block(sums, sources, units, k_tile, first, DTYPE, META)
    return sums
