"""The split-K GEMM of activations [row, slot] with 4-bit weights, for one matrix or for rows grouped by expert.

This file places a program's tile and writes its epilogue. `_k_loop.py` has the main loop, which dequantizes in
registers.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._launch import Kernel, admit_next_kernel, await_earlier_kernels
from tritonark.kernels.gpu._tiles import aligned
from tritonark.kernels.gpu.linear._k_loop import add_k_tile, open_sources
from tritonark.kernels.gpu.linear._operands import Activations, Weights

_TILE_GROUP = tl.constexpr(8)  # tiles of rows that run together, so that they share weights in the cache


class Meta(NamedTuple):
    block_m: int  # rows
    block_n: int  # outputs
    dot_m: int  # rows in one dot: an M sub-tile, or *strip*
    stages: int
    block: int  # slots that share a scale
    depth: int  # slots in one dot
    mxfp4: bool
    scaled: bool  # x has scales
    prescaled: bool  # weights are scaled first, and rounded to x's dtype
    totaled: bool  # x's scales come with its totals, through which zero points cost less for few rows
    overlapped: bool  # dots run on into the next K tile: see `_k_loop._await_dots`
    routed: bool
    biased: bool
    even: bool  # the output's rows are whole multiples of 16 bytes
    x_described: bool  # see `open_tiles`
    units_described: bool
    nvidia: bool
    early: bool


class Joined(NamedTuple):
    """One more matrix of the same format, whose outputs follow those before it."""

    weights: Weights
    bias: tl.tensor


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
    few rows that is a GEMV, and K is split so that there are programs enough to fill the GPU. A tall tile is
    multiplied in strips of rows, which share the unpacked weights and one set of registers for their products.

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
    sources = open_sources(x, weights, expert, first_row, rows, row_tiles * META.block_m, first_output, META)
    start = split * split_tiles.to(tl.int32)
    end = tl.minimum(start + split_tiles, weights.k_tiles).to(tl.int32)

    await_earlier_kernels(META.early and not WAITS_FIRST)
    admit_next_kernel(META.early and not META.scaled)  # each place measured best for its case
    sums = ()  # type: tuple[tl.tensor, ...]
    for _strip in tl.static_range(META.block_m // META.dot_m):
        sums += (tl.zeros([META.block_n, META.dot_m], tl.float32),)
    tl.assume(start < end)  # or NVIDIA's assembler waits after every matrix instruction
    for k_tile in tl.range(start, end, num_stages=META.stages):
        sums = add_k_tile(sums, sources, k_tile, x.data.dtype.element_ty, META)

    admit_next_kernel(META.early and META.scaled)
    output = first_output + tl.arange(0, META.block_n)
    if META.biased:
        biases = tl.load(bias + expert * outputs + output, (output < outputs) & (split == 0), 0.0).to(tl.float32)
    if META.even:
        outputs, width = aligned(outputs, out), aligned(width, out)
    for strip in tl.static_range(len(sums)):
        row = strip * META.dot_m + tl.arange(0, META.dot_m)
        targets = out + ((split * x.rows + first_row + row) * width)[None, :] + output[:, None]
        result = sums[strip] + biases[:, None] if META.biased else sums[strip]
        tl.store(targets, result, (output < outputs)[:, None] & (row < rows)[None, :])
