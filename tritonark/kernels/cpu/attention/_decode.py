"""The decode kernel: attention for a few queries against many keys, in float32, reading K and V once as they lie."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, largest, round_up, smallest
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._config import ITEMS_PER_THREAD
from tritonark.kernels.cpu._launch import (
    Kernel,
    Scratch,
    allocate_scratch,
    next_item,
    own_areas,
    program_count,
    tally,
)
from tritonark.kernels.cpu._rows import PITCH, WIDE_PITCH, copy_as_floats, expand_scales, fill, row_at
from tritonark.kernels.cpu._vectors import NEG_INF, align_up, larger
from tritonark.kernels.cpu.attention._extras import (
    NO_EXTRAS,
    capped,
    is_kept,
    is_kept_in_group,
    keys_to_block_end,
    with_sink,
)
from tritonark.kernels.cpu.attention._gemv import add_weighted_rows, dot_rows
from tritonark.kernels.cpu.attention._partials import Partials, advance, clear_rows, earlier_maxima, merge_splits
from tritonark.kernels.cpu.attention._problem import (
    DECODE_QUERIES,
    NO_MASK,
    Problem,
    Sequence,
    add_bias,
    band_keys,
    key_run,
    lanes_between,
    load_bias,
    locate,
    query_row,
    shows_any,
    write_output,
)

_TILE = tl.constexpr(64)  # keys
_LEAST_SPLIT_KEYS = tl.constexpr(256)  # keys


class _Areas(NamedTuple):
    queries: tl.tensor  # [rows, WIDE_PITCH]
    query_scales: tl.tensor  # [rows], times the softmax scale
    key_scales: tl.tensor  # [tile]
    products: tl.tensor  # [tile, ROWS, lanes]: dot products before their lanes are summed
    weights: tl.tensor  # [ROWS, PITCH]: dot products, then scores, then weights
    factors: tl.tensor  # [ROWS]: what earlier tiles shrink by


class _Tile(NamedTuple):
    sequence: Sequence
    kv_head: tl.tensor
    first: tl.tensor  # key
    keys: tl.tensor


@triton.jit
def _load_queries(
    problem: Problem, sequence: Sequence, kv_head: tl.tensor, areas: _Areas, ROWS: tl.constexpr, LANES: tl.constexpr
) -> None:
    rows = problem.group * sequence.queries
    for row in range(rows, align_up(rows, ROWS)):
        fill(areas.queries + row * WIDE_PITCH, problem.dim, 0.0, LANES)
    for row in range(rows):
        head, query = kv_head * problem.group + row // sequence.queries, row % sequence.queries
        source = query_row(problem.q, sequence, head, query)
        copy_as_floats(areas.queries + row * WIDE_PITCH, source, problem.dim, LANES)
        scale = problem.scale
        if problem.q.data.dtype.element_ty.is_int():
            scale *= tl.load(row_at(problem.q_scales, sequence.batch, head, query // problem.scale_block))
        tl.store(areas.query_scales + row, scale)


@triton.jit
def _weigh(
    problem: Problem,
    tile: _Tile,
    row: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,  # the end of the row's partials
    areas: _Areas,
    MASKED: tl.constexpr,
    EXTRAS: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """One step of online softmax on a row's dot products. Returns the factor that earlier tiles shrink by."""
    lane, sequence = tl.arange(0, LANES), tile.sequence
    head, query = tile.kv_head * problem.group + row // sequence.queries, row % sequence.queries
    start, end = band_keys(sequence, query, 1)
    start, end = start - tile.first, tl.minimum(end - tile.first, tile.keys)
    if EXTRAS:
        end = tl.where(is_kept(problem.extras.blocks, sequence.batch, head, query, query + 1, tile.first), end, start)
    maxima = earlier_maxima(state, LANES)
    for key in range(0, tile.keys, LANES):
        scale = tl.load(areas.query_scales + row)
        if problem.k.data.dtype.element_ty.is_int():
            scale *= tl.load(areas.key_scales + key + lane)
        scores = tl.load(weights + key + lane) * scale
        if EXTRAS:
            if problem.extras.softcap != 0:
                scores = capped(scores, problem.extras.softcap)
        if MASKED:
            mask_row = row_at(problem.mask.rows, sequence.batch, head, query)
            scores = add_bias(scores, load_bias(problem.mask, mask_row, tile.first + key, sequence.keys, LANES))
        scores = tl.where(lanes_between(start - key, end - key, LANES), scores, NEG_INF)
        tl.store(weights + key + lane, scores)
        maxima = larger(scores, maxima)
    return advance(weights, tile.keys, maxima, state)


@triton.jit
def _is_seen(
    problem: Problem, tile: _Tile, MASKED: tl.constexpr, EXTRAS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """False for a tile that the block mask, or padding, hides from every row."""
    sequence, head = tile.sequence, tile.kv_head * problem.group
    seen = tile.keys > 0
    if EXTRAS:
        seen = is_kept_in_group(problem.extras.blocks, sequence.batch, tile.kv_head, problem.group, 0, 1, tile.first)
    if MASKED:
        rows = problem.mask.rows
        if ((rows.row_stride == 0) | (sequence.queries == 1)) & ((rows.head_stride == 0) | (problem.group == 1)):
            seen &= shows_any(problem.mask, row_at(rows, sequence.batch, head, 0), tile.first, tile.keys, LANES)
    return seen


@triton.jit
def _attend_tile(
    problem: Problem,
    tile: _Tile,
    sums: tl.tensor,
    width: tl.tensor,
    areas: _Areas,
    MASKED: tl.constexpr,
    EXTRAS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    if problem.k.data.dtype.element_ty.is_int():
        scales, stride = row_at(problem.k_scales, tile.sequence.batch, tile.kv_head, 0), problem.k_scales.row_stride
        expand_scales(areas.key_scales, scales, stride, problem.scale_block, tile.first, tile.keys, 1.0)
    rows = problem.group * tile.sequence.queries
    keys = key_run(problem.k, tile.sequence, tile.kv_head, tile.first, tile.keys, problem.dim)
    values = key_run(problem.v, tile.sequence, tile.kv_head, tile.first, tile.keys, problem.value_dim)
    next_keys = key_run(problem.k, tile.sequence, tile.kv_head, tile.first + _TILE, tile.keys, problem.dim)
    for row in range(0, rows, ROWS):
        dot_rows(
            areas.weights, areas.products, areas.queries + row * WIDE_PITCH, WIDE_PITCH, keys, values, 1.0, ROWS, LANES
        )
        fill(areas.factors, ROWS, 0.0, ROWS)
        for i in range(tl.minimum(rows - row, ROWS)):
            weights, state = areas.weights + i * PITCH, sums + (row + i + 1) * width
            tl.store(areas.factors + i, _weigh(problem, tile, row + i, weights, state, areas, MASKED, EXTRAS, LANES))
        add_weighted_rows(sums + row * width, width, areas.factors, areas.weights, values, next_keys, ROWS, LANES)


@triton.jit
def _combine_splits(
    problem: Problem,
    sequence: Sequence,
    kv_head: tl.tensor,
    first_split: tl.tensor,
    partials: Partials,
    EXTRAS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Adds every split into the first, at a common maximum, and writes the results."""
    for row in range(problem.group * sequence.queries):
        sums = first_split + row * partials.width
        total, lse = merge_splits(sums, partials, problem.value_dim, LANES)
        head, query = kv_head * problem.group + row // sequence.queries, row % sequence.queries
        if EXTRAS:
            total, lse = with_sink(problem.extras.sinks, head, total, lse)
        write_output(query_row(problem.out, sequence, head, query), sums, total, problem.value_dim, LANES)
        tl.store(query_row(problem.lse, sequence, head, query), lse)


@Kernel
@triton.jit
def _decode(
    counter: tl.tensor,
    problem: Problem,
    partials: Partials,
    scratch: Scratch,
    MASKED: tl.constexpr,
    EXTRAS: tl.constexpr,
    ROWS: tl.constexpr,  # of queries in a register tile
    ISA: tl.constexpr,
) -> None:
    """Flash-Decoding (Dao et al., 2023): online softmax with split-K over the keys.

        q: [batch, head, query, dim]; k, v: [batch, key head, key, dim or value dim]
        partials: float32 [sequence, key head, split, row, padded value dim + 16]: sums of V, the maximum, the total

    A work item is one split of a key head's keys, against the rows of all the query heads that share it. Row r is
    query `r % queries` of the group's head `r // queries`. The item that finishes a head's last split combines them
    all, in a fixed order.
    """
    LANES: tl.constexpr = ISA.lanes
    areas = _Areas(*own_areas(scratch))
    item = next_item(counter)
    while item < problem.sequences.total * problem.kv_heads * partials.splits:
        unit, split = item // partials.splits, item % partials.splits
        sequence, kv_head = locate(problem.sequences, unit // problem.kv_heads), unit % problem.kv_heads
        if (sequence.queries > 0) & (sequence.queries <= DECODE_QUERIES):
            _load_queries(problem, sequence, kv_head, areas, ROWS, LANES)
            size = partials.rows * partials.width
            sums = partials.data + item * size
            clear_rows(sums, align_up(problem.group * sequence.queries, ROWS), partials.width, LANES)

            start, end = band_keys(sequence, 0, sequence.queries)
            split_keys = align_up(tl.maximum(tl.cdiv(end - start, partials.splits), _LEAST_SPLIT_KEYS), _TILE)
            end = tl.minimum(start + (split + 1) * split_keys, end)
            first = start + split * split_keys
            while first < end:
                count = tl.minimum(end - first, _TILE)
                if EXTRAS:
                    count = keys_to_block_end(problem.extras.blocks, first, count)
                tile = _Tile(sequence, kv_head, first, count)
                if _is_seen(problem, tile, MASKED, EXTRAS, LANES):
                    _attend_tile(problem, tile, sums, partials.width, areas, MASKED, EXTRAS, ROWS, LANES)
                first += count

            if tally(counter, unit) == partials.splits - 1:
                _combine_splits(problem, sequence, kv_head, sums - split * size, partials, EXTRAS, LANES)
        item = next_item(counter)


def launch_decode(plan: Plan, problem: Problem, queries: int, isa: Isa) -> None:
    """Serves the sequences with few queries, of which the longest has `queries`."""
    sequences = problem.sequences
    units = sequences.total * problem.kv_heads
    tile_rows = 1 if problem.group == 1 and queries == 1 else 4
    rows = round_up(problem.group * queries, tile_rows)
    most_splits = largest(1, ceil_div(sequences.max_keys, _LEAST_SPLIT_KEYS.value))
    programs = program_count(units * most_splits, units * rows * sequences.max_keys * problem.dim)
    splits = smallest(most_splits, ceil_div(ITEMS_PER_THREAD * torch.get_num_threads(), units))
    width = round_up(problem.value_dim, 16) + 16
    partials = Partials(plan.empty(units * splits * rows * width), splits, rows, width)
    tile, pitch = _TILE.value, PITCH.value
    sizes = _Areas(rows * WIDE_PITCH.value, rows, tile, tile * tile_rows * isa.lanes, tile_rows * pitch, tile_rows)
    arguments = (problem, partials, allocate_scratch(plan, programs, sizes))
    variant = problem.mask is not NO_MASK, problem.extras is not NO_EXTRAS, tile_rows
    _decode.launch(plan, programs, arguments, variant, isa, units)
