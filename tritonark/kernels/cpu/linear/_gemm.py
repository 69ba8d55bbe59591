"""The kernel of linear layers and experts. `_k_loop.py` and `_microkernel.py` have its inner loops."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.kernels.cpu._launch import Kernel, claim, wait_for_all
from tritonark.kernels.cpu._products import amx_begin, amx_end, per_word
from tritonark.kernels.cpu._rows import fill, is_null, store_clipped, store_whole
from tritonark.kernels.cpu.linear._activations import load_row, prepare_row
from tritonark.kernels.cpu.linear._k_loop import KTile, multiply_k_tile
from tritonark.kernels.cpu.linear._layout import (
    CHUNK,
    FLOAT16,
    FLOAT32,
    K_TILE,
    PANEL,
    PLANES,
    Areas,
    Result,
    Routing,
    Sizes,
    Source,
    Weights,
    amx_depth,
    areas_of,
    block_count,
)
from tritonark.kernels.cpu.linear._nibbles import Packed, load_scales, packed_at


@triton.jit
def _store_rows(
    out: tl.tensor, pitch: tl.tensor, sums: tl.tensor, bias: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    WIDTH: tl.constexpr = 8  # masked stores compile slowly, so keep them narrow
    if columns == PANEL:
        whole = tl.arange(0, PANEL)
        for row in range(rows):
            store_whole(out + row * pitch, 0, tl.load(sums + row * PANEL + whole) + tl.load(bias + whole))
    else:
        for row in range(rows):
            for column in range(0, columns, WIDTH):
                lane = column + tl.arange(0, WIDTH)
                x = tl.load(sums + row * PANEL + lane) + tl.load(bias + lane)
                store_clipped(out + row * pitch, column, columns, x)


@triton.jit
def _epilogue(
    result: Result,
    outputs: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    panel: tl.tensor,
) -> None:
    """`bias` is scratch memory for the panel's biases."""
    columns, corner = tl.minimum(PANEL, outputs - panel * PANEL), first_row * outputs + panel * PANEL
    if is_null(result.bias):
        fill(bias, PANEL, 0.0, PANEL)
    else:
        load_row(bias, result.bias, result.bias_dtype_code, expert * outputs + panel * PANEL, columns)
    if result.dtype_code == FLOAT32:
        _store_rows(result.data.to(tl.pointer_type(tl.float32)) + corner, outputs, sums, bias, rows, columns)
    elif result.dtype_code == FLOAT16:
        _store_rows(result.data.to(tl.pointer_type(tl.float16)) + corner, outputs, sums, bias, rows, columns)
    else:
        _store_rows(result.data.to(tl.pointer_type(tl.bfloat16)) + corner, outputs, sums, bias, rows, columns)


@triton.jit
def _batch(index: tl.tensor, routing: Routing, sizes: Sizes) -> tl.tuple:
    """A batch's expert, first row and number of rows."""
    expert, first_row = index * 0, index * sizes.batch_rows
    rows = tl.minimum(sizes.batch_rows, sizes.rows - first_row)
    if not is_null(routing.totals):
        expert, first_row, rows = [tl.load(routing.batches + 3 * index + field) for field in range(3)]
    return expert, first_row, rows


@triton.jit
def _multiply_units(
    unit: tl.tensor,
    end: tl.tensor,
    weights: Weights,
    result: Result,
    routing: Routing,
    sizes: Sizes,
    areas: Areas,
    META: tl.constexpr,
) -> tl.tensor:
    """Computes neighbouring panels of one slice, from `unit` on and before `end`. Returns how many."""
    TILE_SLOTS: tl.constexpr = K_TILE * per_word(META.encoding)
    panels, blocks = tl.cdiv(sizes.outputs, PANEL), block_count(sizes.slots, sizes)
    slices = tl.cdiv(sizes.batch_rows, sizes.slice_rows)
    expert, first_row, rows = _batch(unit // panels // slices, routing, sizes)
    is_gemv, skipped = rows <= sizes.stream_rows, tl.minimum(unit // panels % slices * sizes.slice_rows, rows)
    first_row, rows = first_row + skipped, tl.minimum(rows - skipped, sizes.slice_rows)
    first_panel = unit % panels
    block_panels = tl.where(is_gemv, 1, tl.minimum(sizes.block_panels, tl.minimum(end - unit, panels - first_panel)))
    pitch = (rows + 1) * PANEL  # the last tile may be one row too tall
    plane_pitch = panels * sizes.slots * (PANEL // CHUNK)
    matrix = Packed(weights.words + expert * PLANES * plane_pitch, plane_pitch)

    fill(areas.sums, block_panels * pitch, 0.0, PANEL)
    for first_slot in range(0, tl.where(rows > 0, sizes.slots, 0), TILE_SLOTS):
        slots, first_block = tl.minimum(TILE_SLOTS, sizes.slots - first_slot), first_slot >> sizes.block_shift
        operands = areas.operands + (first_slot // TILE_SLOTS * sizes.rows + first_row) * K_TILE
        factors = areas.factors + 2 * (first_row * blocks + first_block)
        for i in range(block_panels):
            panel = first_panel + i
            load_scales(
                areas.scales, weights, (expert * panels + panel) * blocks + first_block, block_count(slots, sizes)
            )
            packed = Packed(packed_at(matrix, panel * sizes.slots + first_slot, 0), matrix.plane_pitch)
            back_to_first = tl.where(first_slot + slots < sizes.slots, i * sizes.slots, 0)
            following = tl.where(i + 1 < block_panels, sizes.slots, slots - back_to_first)
            sums = areas.sums + i * pitch
            k_tile = KTile(sums, operands, factors, 2 * blocks, packed, following, rows, slots, sizes.block_shift)
            multiply_k_tile(k_tile, sizes, areas, is_gemv, META)
    for i in range(block_panels):
        _epilogue(result, sizes.outputs, areas.sums + i * pitch, areas.scales, expert, first_row, rows, first_panel + i)
    return block_panels


@Kernel
@triton.jit
def gemm(
    counter: tl.tensor,
    source: Source,
    weights: Weights,
    result: Result,
    routing: Routing,
    sizes: Sizes,
    META: tl.constexpr,
    ISA: tl.constexpr,
) -> None:
    """Grouped GEMM on 4-bit weights: result[M, N] = source[M, K] @ weights[expert, N, K].T + bias[expert, N].

    It is blocked for the caches as in Goto and van de Geijn, "Anatomy of high-performance matrix multiplication".

    1. Prologue: programs share out the rows, and encode each once.
    2. They share out units: one slice of a batch of rows by one panel of outputs, over all of K. A batch of a few
       rows takes a GEMV.
    3. Epilogue: each unit's float32 sums get the bias, and are rounded to the result's dtype.

    Neither the slicing nor who takes a unit ever changes a result.
    """
    areas = areas_of(result.memory, sizes)
    rows, batches = sizes.rows, tl.cdiv(sizes.rows, sizes.batch_rows)
    if not is_null(routing.totals):
        rows, batches = tl.load(routing.totals), tl.load(routing.totals + 1)

    rows *= sizes.encodes
    first, end = claim(counter, rows)
    prepared = rows * 0
    while first < end:
        for row in range(first, end):
            prepare_row(row, source, weights, routing, sizes, areas, META)
        prepared += end - first
        first, end = claim(counter, rows)
    wait_for_all(counter + 1, prepared, rows)

    if META.amx:
        amx_begin(areas.products, amx_depth(sizes, META.encoding))
    units = batches * tl.cdiv(sizes.batch_rows, sizes.slice_rows) * tl.cdiv(sizes.outputs, PANEL)
    unit, end = claim(counter + 2, units)
    while unit < end:
        unit += _multiply_units(unit, end, weights, result, routing, sizes, areas, META)
        if unit == end:
            unit, end = claim(counter + 2, units)
    if META.amx:
        amx_end(areas.products)
