"""The GEMM of activations with 4-bit weights, for one matrix or for rows grouped by expert.

Weights are the left operand, which the matrix units take from registers, where they were unpacked. Each block's
products are exact, and are summed before its scales apply. Or weights are *prescaled*, to what `dequantize` gives in
x's dtype. That frees the registers of a second set of sums, and lets unpacking overlap the dots.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._arithmetic import multiply, side_by_side
from tritonark.kernels.gpu._launch import Kernel, admit_next_kernel, await_earlier_kernels
from tritonark.kernels.gpu._nibbles import WIDE_GAIN, less_zeros, weight_bytes, weight_floats
from tritonark.kernels.gpu._tiles import Matrix, Tiles, aligned, open_tiles
from tritonark.weights import _k_tiles, _panels

K_TILE = tl.constexpr(_k_tiles.K_TILE)
UNITS = tl.constexpr(_k_tiles.UNITS)
_PANEL = tl.constexpr(_panels.PANEL)
_TILE_GROUP = tl.constexpr(8)  # tiles of rows that run together, so that they share weights in the cache


class Meta(NamedTuple):
    block_m: int  # rows
    block_n: int  # outputs
    stages: int
    block: int  # slots that share a scale
    depth: int  # slots in one dot
    mxfp4: bool
    scaled: bool  # x has scales
    prescaled: bool  # weights are scaled first, and rounded to x's dtype
    totaled: bool  # x's scales come with its totals, through which zero points cost less for few rows
    overlapped: bool  # dots run on into the next K tile: see `_await_dots`
    routed: bool
    biased: bool
    even: bool  # the output's rows are whole multiples of 16 bytes
    x_described: bool  # see `open_tiles`
    units_described: bool
    nvidia: bool
    early: bool


class Weights(NamedTuple):
    units: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    outputs: tl.tensor
    k_tiles: tl.tensor


class Joined(NamedTuple):
    """One more matrix of the same format, whose outputs follow those before it."""

    weights: Weights
    bias: tl.tensor


class Activations(NamedTuple):
    data: tl.tensor
    pitch: tl.tensor
    scales: tl.tensor
    rows: tl.tensor


class _Sources(NamedTuple):
    """A program's operands at K tile 0: descriptors, or a pointer to each element of a tile."""

    x: Tiles
    x_scales: tl.tensor
    units: Tiles
    scales: tl.tensor
    zeros: tl.tensor
    rows: tl.tensor  # that the tile has
    first_output: tl.tensor
    padded_outputs: tl.tensor
    padded_rows: tl.tensor


@triton.jit
def padded_outputs(weights: Weights) -> tl.tensor:
    return tl.cdiv(weights.outputs.to(tl.int32), _PANEL) * _PANEL


@triton.jit
def block_terms(zeros: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads a column of each: words with the zero point in their lowest four bits, and float32 scales."""
    words = tl.load(zeros)[:, None]
    if scales.dtype.element_ty == tl.float32:
        return words, tl.load(scales)[:, None]
    else:
        return words, (words & ~15).to(tl.float32, bitcast=True)


@triton.jit
def _open(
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
    row = tl.arange(0, META.block_m)
    wrapped = (first_output + tl.arange(0, META.block_n)) % padded  # outputs past the end are computed and dropped
    output = tl.max_contiguous(tl.multiple_of(wrapped, _PANEL), _PANEL)
    first_k_tile, x_start = expert * weights.k_tiles, x.data + first_row * x.pitch

    if META.x_described:
        x_tiles = open_tiles(Matrix(x_start, rows, k_tiles * K_TILE, x.pitch), META.block_m, META.depth, True)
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
    return _Sources(
        x_tiles, x_scales, units, weights.scales + terms, weights.zeros + terms, rows, first_output, padded, padded_rows
    )


@triton.jit
def _load_x(sources: _Sources, slot: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """[depth, rows]."""
    if META.x_described:
        return tl.trans(tl.load_tensor_descriptor(sources.x, [0, slot]))
    else:
        return tl.trans(tl.load(sources.x + slot, tl.arange(0, META.block_m)[:, None] < sources.rows, 0.0))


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
def _add_k_tile(
    sums: tl.tensor, sources: _Sources, k_tile: tl.tensor, DTYPE: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    BLOCKS: tl.constexpr = K_TILE // META.block
    outputs = sources.padded_outputs
    if META.units_described:
        units = tl.load_tensor_descriptor(sources.units, [k_tile * outputs + sources.first_output, 0])
    else:
        units = tl.load(sources.units + k_tile.to(tl.int64) * outputs * UNITS)

    for part in tl.static_range(BLOCKS):
        block = k_tile.to(tl.int64) * BLOCKS + part
        zeros, scales = block_terms(sources.zeros + block * outputs, sources.scales + block * outputs)
        if DTYPE == tl.bfloat16 or DTYPE == tl.float32:
            scales *= 1.0 / WIDE_GAIN

        products = sums if META.prescaled else tl.zeros(sums.shape, tl.int32 if DTYPE == tl.int8 else tl.float32)
        for first in tl.static_range(part * META.block, (part + 1) * META.block, META.depth):
            x = _load_x(sources, k_tile * K_TILE + first, META)
            _await_dots(META)
            weights = _unpack(units, zeros & 15, first, DTYPE, META)
            if META.prescaled:
                weights *= scales.to(DTYPE)
            products = multiply(weights, x, products)

        if META.prescaled:
            sums = products
        elif META.scaled:
            x_scales = tl.load(sources.x_scales + block * sources.padded_rows)[None, :]
            if META.totaled:
                products += (zeros & 15) * (x_scales >> 32).to(tl.int32)
                x_scales = x_scales.to(tl.int32).to(tl.float32, bitcast=True)
            sums = tl.fma(products.to(tl.float32) * scales, x_scales, sums)
        else:
            sums = tl.fma(products, scales, sums)
    return sums


@triton.jit
def own_tiles(row_tiles: tl.tensor, output_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's split, tile of rows and tile of outputs."""
    split, place = tl.program_id(0) // (row_tiles * output_tiles), tl.program_id(0) % (row_tiles * output_tiles)
    first = place // (_TILE_GROUP * output_tiles) * _TILE_GROUP
    size, place = tl.minimum(row_tiles - first, _TILE_GROUP), place - first * output_tiles
    return split, first + place % size, place // size


@triton.jit
def _owner(
    weights: Weights, bias: tl.tensor, joined: tl.tuple, output_tile: tl.tensor, META: tl.constexpr
) -> tuple[Weights, tl.tensor, tl.tensor, tl.tensor]:
    """The matrix that has a tile of the joined outputs, its bias, its number for that tile, and its first output."""
    before = tl.zeros([], tl.int32)
    for i in tl.static_range(len(joined)):
        outputs, other = weights.outputs.to(tl.int32), joined[i].weights
        passed = output_tile >= tl.cdiv(outputs, META.block_n)
        output_tile -= tl.where(passed, tl.cdiv(outputs, META.block_n), 0)
        before += tl.where(passed, outputs, 0)
        bias = tl.where(passed, joined[i].bias, bias)
        weights = Weights(
            tl.where(passed, other.units, weights.units),
            tl.where(passed, other.scales, weights.scales),
            tl.where(passed, other.zeros, weights.zeros),
            tl.where(passed, other.outputs, weights.outputs),
            weights.k_tiles,
        )
    return weights, bias, output_tile, before


@Kernel
@triton.jit
def gemm(
    x: Activations,
    weights: Weights,
    tiles: tl.tensor,
    row_tiles: tl.tensor,
    split_tiles: tl.tensor,
    bias: tl.tensor,
    joined: tl.tuple,
    out: tl.tensor,
    META: tl.constexpr,
) -> None:
    """Grouped split-K GEMM that dequantizes in registers, as Marlin does (arXiv:2408.11743): x[M, K] @ W[N, K].T.

    A program takes `block_n` outputs by `block_m` rows, over `split_tiles` of the K tiles of weights/_k_tiles.py. With
    few rows that is a GEMV, and K is split so that there are programs enough to fill the GPU.

        x: [row, slot], readable and in whole K tiles. Its scales, if it has any: float32 [block, row], in whole tiles.
           If totaled they are int64, with the negated sum of the block's integers in the high half
        tiles: for experts, int32 [tile, 2]: the expert and the number of rows
        bias: [expert, output], which the first split's epilogue adds
        joined: any number of `Joined`, as for Q, K and V
        out: [split, row, output], float32 unless there is one split
    """
    if weights.k_tiles == 0:  # never; but triton-xpu 3.3 cannot pipeline with values from a kernel's first basic block
        return
    outputs = weights.outputs.to(tl.int32)
    width, output_tiles = outputs, tl.cdiv(outputs, META.block_n)
    for i in tl.static_range(len(joined)):
        width += joined[i].weights.outputs.to(tl.int32)
        output_tiles += tl.cdiv(joined[i].weights.outputs.to(tl.int32), META.block_n)
    split, row_tile, output_tile = own_tiles(row_tiles.to(tl.int32), output_tiles)
    if len(joined) > 0:
        weights, bias, output_tile, before = _owner(weights, bias, joined, output_tile, META)
        outputs = weights.outputs.to(tl.int32)
        out += aligned(before, out) if META.even else before
    first_row, first_output = row_tile.to(tl.int64) * META.block_m, output_tile * META.block_n
    WAITS_FIRST: tl.constexpr = META.routed or META.x_described
    await_earlier_kernels(META.early and WAITS_FIRST)
    if META.routed:
        expert, rows = tl.load(tiles + 2 * row_tile).to(tl.int64), tl.load(tiles + 2 * row_tile + 1)
    else:
        expert, rows = 0, tl.minimum(x.rows - first_row, META.block_m).to(tl.int32)
    if rows <= 0:
        return
    sources = _open(x, weights, expert, first_row, rows, row_tiles * META.block_m, first_output, META)
    start = split * split_tiles.to(tl.int32)
    end = tl.minimum(start + split_tiles, weights.k_tiles).to(tl.int32)

    await_earlier_kernels(META.early and not WAITS_FIRST)
    admit_next_kernel(META.early and not META.scaled)  # each place measured best for its case
    sums = tl.zeros([META.block_n, META.block_m], tl.float32)
    tl.assume(start < end)  # or NVIDIA's assembler waits after every matrix instruction
    for k_tile in tl.range(start, end, num_stages=META.stages):
        sums = _add_k_tile(sums, sources, k_tile, x.data.dtype.element_ty, META)

    admit_next_kernel(META.early and META.scaled)
    row, output = tl.arange(0, META.block_m), first_output + tl.arange(0, META.block_n)
    if META.biased:
        sums += tl.load(bias + expert * outputs + output, (output < outputs) & (split == 0), 0.0).to(tl.float32)[
            :, None
        ]
    if META.even:
        outputs, width = aligned(outputs, out), aligned(width, out)
    targets = out + ((split * x.rows + first_row + row) * width)[None, :] + output[:, None]
    tl.store(targets, sums, (output < outputs)[:, None] & (row < rows)[None, :])
