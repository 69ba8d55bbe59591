"""One row of activations times 4-bit weights, on the vector units.

The matrix units take 8 or 16 rows at a time, and want the weights converted and arranged for them. For one row, that
costs an Intel GPU more than the products do.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._nibbles import WIDE_EXPONENT, nibble_less_zero
from tritonark.kernels.gpu.linear._operands import K_TILE, UNITS, Activations, Weights, block_terms, padded_outputs


class Meta(NamedTuple):
    block_n: int  # outputs
    block: int  # slots that share a scale
    mxfp4: bool
    scaled: bool  # x is int8, with scales
    biased: bool


@triton.jit
def _add_k_tile(
    sums: tl.tensor, x: Activations, weights: Weights, output: tl.tensor, k_tile: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """`sums` is [output, unit]: each lane keeps its own, until the epilogue adds them up."""
    BLOCKS: tl.constexpr = K_TILE // META.block
    DTYPE: tl.constexpr = x.data.dtype.element_ty
    EXPONENT: tl.constexpr = WIDE_EXPONENT if DTYPE == tl.bfloat16 or DTYPE == tl.float32 else 0
    outputs, unit = padded_outputs(weights), tl.arange(0, UNITS)
    units = tl.load(weights.units + k_tile * outputs * UNITS + (output[:, None] * UNITS + unit[None, :]))
    for part in tl.static_range(BLOCKS):
        block = k_tile * BLOCKS + part
        zeros, scales = block_terms(weights.zeros + block * outputs + output, weights.scales + block * outputs + output)
        products = tl.full(sums.shape, -0.0, tl.float32)
        for nibble in tl.static_range(part * META.block // UNITS, (part + 1) * META.block // UNITS):
            inputs = tl.load(x.data + (k_tile * K_TILE + nibble * UNITS) + unit).to(tl.float32)
            values = nibble_less_zero(units, zeros & 15, nibble, EXPONENT, META.mxfp4)
            products = tl.fma(values, inputs[None, :], products)
        if META.scaled:
            sums = tl.fma(products * scales, tl.load(x.scales + block), sums)
        else:
            sums = tl.fma(products, scales * 2.0**-EXPONENT, sums)
    return sums


@Kernel
@triton.jit
def gemv(
    x: Activations, weights: Weights, split_tiles: tl.tensor, bias: tl.tensor, out: tl.tensor, META: tl.constexpr
) -> None:
    """Split-K GEMV that dequantizes in registers: W[N, K] @ x[K].

    A program takes `block_n` outputs, over `split_tiles` of the K tiles of weights/_k_tiles.py. Products are exact
    unless x is float32, and are summed in float32.

        x: [slot], aligned and in whole K tiles. Its scales, if it has any: float32 [block]
        out: [split, output]. With one split, the epilogue adds the bias and rounds to its dtype
    """
    output_tiles = tl.cdiv(weights.outputs.to(tl.int32), META.block_n)
    split = tl.program_id(0) // output_tiles
    output = tl.program_id(0) % output_tiles * META.block_n + tl.arange(0, META.block_n)
    read = tl.minimum(output, weights.outputs.to(tl.int32) - 1)  # outputs past the end are computed and dropped

    sums = tl.zeros([META.block_n, UNITS], tl.float32)
    for k_tile in range(split * split_tiles, tl.minimum((split + 1) * split_tiles, weights.k_tiles)):
        sums = _add_k_tile(sums, x, weights, read, k_tile, META)

    totals = tl.sum(sums, 1)
    if META.biased:
        totals += tl.load(bias + read).to(tl.float32)
    tl.store(out + split * weights.outputs + output, totals, output < weights.outputs)
