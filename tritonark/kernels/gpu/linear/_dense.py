"""The GEMM for many rows on an Intel GPU: weights are unpacked once into scratch, and then multiplied as they lie.

Unpacking in the GEMM's own loop is repeated for every tile of rows, and there takes more instructions than the matrix
units take cycles. The scratch holds the integers less their zero points, exactly, so the products are `gemm`'s.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._arithmetic import multiply
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._nibbles import WIDE_GAIN, weight_bytes, weight_floats
from tritonark.kernels.gpu._tiles import Matrix, load_tile, open_tiles
from tritonark.kernels.gpu.linear._gemm import own_tiles
from tritonark.kernels.gpu.linear._operands import K_TILE, UNITS, Activations, Weights, block_terms, padded_outputs

UNPACKED_OUTPUTS = tl.constexpr(64)  # by one program


class Unpacked(NamedTuple):
    """A run of a weight's outputs."""

    integers: tl.tensor  # [slot, output], in x's dtype. In bfloat16 they are times WIDE_GAIN
    pitch: tl.tensor  # of those and of the scales: whole tiles of outputs
    scales: tl.tensor  # float32 [block, output]
    first_output: tl.tensor
    outputs: tl.tensor


class UnpackMeta(NamedTuple):
    block: int  # slots that share a scale
    mxfp4: bool


class Meta(NamedTuple):
    block_m: int  # rows
    block_n: int  # outputs
    stages: int
    block: int
    scaled: bool  # x is int8, with scales
    biased: bool
    described: bool  # see `open_tiles`


@Kernel
@triton.jit
def unpack_weights(weights: Weights, target: Unpacked, META: tl.constexpr) -> None:
    """Nibble unpacking, from the K tiles of weights/_k_tiles.py. A program takes UNPACKED_OUTPUTS of one K tile."""
    DTYPE: tl.constexpr = target.integers.dtype.element_ty
    pieces, outputs = (target.pitch // UNPACKED_OUTPUTS).to(tl.int32), padded_outputs(weights)
    k_tile, unit = (tl.program_id(0) // pieces).to(tl.int64), tl.arange(0, UNITS)
    column = tl.program_id(0) % pieces * UNPACKED_OUTPUTS + tl.arange(0, UNPACKED_OUTPUTS)
    output = tl.minimum(target.first_output + column, weights.outputs - 1)
    units = tl.load(weights.units + (k_tile * outputs + output)[:, None] * UNITS + unit[None, :])
    for nibble in tl.static_range(K_TILE // UNITS):
        slot = k_tile * K_TILE + nibble * UNITS
        block = slot // META.block
        zeros, scales = block_terms(weights.zeros + block * outputs + output, weights.scales + block * outputs + output)
        if DTYPE == tl.int8:
            integers = weight_bytes(units, nibble, META.mxfp4, False) - (zeros & 15).to(tl.int8)
        else:
            integers = weight_floats(units, zeros & 15, nibble, DTYPE, META.mxfp4, False)
        tl.store(target.integers + (slot + unit)[None, :] * target.pitch + column[:, None], integers)
        if nibble * UNITS % META.block == 0:
            scales *= 1.0 / WIDE_GAIN if DTYPE == tl.bfloat16 else 1.0
            tl.store(target.scales + block * target.pitch + column[:, None], scales)


@Kernel
@triton.jit
def dense_gemm(
    x: Activations,
    weights: Unpacked,
    slots: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_pitch: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Block-scaled GEMM: x[M, K] @ W[K, N], where each block's products are summed before its scales apply.

    A program takes `block_m` rows by `block_n` outputs. The epilogue adds the bias and rounds to the output's dtype.

        x: [row, slot], readable. Its scales, if it has any: float32 [block, row], in whole tiles
        out: [row, output], of which this fills the run that `weights` has
    """
    if slots == 0:  # never; see `gemm`
        return
    row_tiles = tl.cdiv(x.rows, META.block_m).to(tl.int32)
    _, row_tile, output_tile = own_tiles(row_tiles, tl.cdiv(weights.outputs, META.block_n).to(tl.int32))
    first_row, first_column = row_tile.to(tl.int64) * META.block_m, output_tile * META.block_n
    rows = Matrix(x.data + first_row * x.pitch, tl.minimum(x.rows - first_row, META.block_m), slots, x.pitch)
    columns = Matrix(weights.integers, slots, weights.pitch, weights.pitch)
    x_tiles = open_tiles(rows, META.block_m, META.block, META.described)
    weight_tiles = open_tiles(columns, META.block, META.block_n, META.described)
    row, column = tl.arange(0, META.block_m), tl.arange(0, META.block_n)

    sums = tl.zeros([META.block_m, META.block_n], tl.float32)
    for block in tl.range(0, slots.to(tl.int32) // META.block, num_stages=META.stages):
        left = load_tile(x_tiles, 0, block * META.block, META.block_m, META.block, META.described)
        right = load_tile(weight_tiles, block * META.block, first_column, META.block, META.block_n, META.described)
        products = multiply(left, right, None).to(tl.float32)
        scales = tl.load(weights.scales + (block * weights.pitch + first_column) + column)[None, :]
        if META.scaled:
            x_scales = tl.load(x.scales + (block.to(tl.int64) * row_tiles * META.block_m + first_row) + row)
            sums = tl.fma(products * scales, x_scales[:, None], sums)
        else:
            sums = tl.fma(products, scales, sums)

    first_output, inside = weights.first_output + first_column, first_column + column < weights.outputs
    if META.biased:
        sums += tl.load(bias + first_output + column, inside, 0.0).to(tl.float32)[None, :]
    targets = out + (first_row * out_pitch + first_output) + (row[:, None] * out_pitch + column[None, :])
    tl.store(targets, sums, (row < rows.height)[:, None] & inside[None, :])
