"""The paged attention kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, largest, round_up, smallest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import PagedCall
from tritonark.kernels._pages import rotation_of, strided
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._config import ITEMS_PER_THREAD
from tritonark.kernels.cpu._launch import Kernel, Scratch, allocate_scratch, next_item, own_areas, program_count, tally
from tritonark.kernels.cpu._rows import PITCH, WIDE_PITCH, copy_as_floats, fill, is_null, load_lanes
from tritonark.kernels.cpu._vectors import NEG_INF, align_up, larger
from tritonark.kernels.cpu.attention._extras import NO_EXTRAS, Sinks, capped, with_sink
from tritonark.kernels.cpu.attention._gemv import Run, add_weighted_rows, dot_rows, row_of
from tritonark.kernels.cpu.attention._partials import Partials, advance, clear_rows, earlier_maxima, merge_splits
from tritonark.kernels.cpu.attention._problem import lanes_between, write_output
from tritonark.kernels.cpu.paged._integers import (
    add_values,
    decode_sums,
    dot_keys,
    encode_query,
    encode_weights,
    load_tile,
)
from tritonark.kernels.cpu.paged._problem import (
    PLACES,
    TILE,
    Areas,
    Block,
    K,
    Meta,
    Problem,
    Side,
    V,
    band_of,
    head_and_query,
    locate_block,
    place_keys,
)

_MOST_ROWS = 64  # that share one pass over the keys
_LEAST_SPLIT_KEYS = tl.constexpr(256)
_MOST_ITEMS_PER_THREAD = 32


@triton.jit
def _load_queries(problem: Problem, block: Block, areas: Areas, META: tl.constexpr) -> None:
    """Rows that fill up the last register tile repeat the block's last."""
    for row in range(align_up(block.rows, META.rows)):
        head, query = head_and_query(problem, block, tl.minimum(row, block.rows - 1))
        source = problem.q.data + (block.first_query + query) * problem.q.first + head * problem.q.second
        target, terms = areas.queries + row * WIDE_PITCH, areas.terms + 4 * row
        if META.k_bits:
            fill(areas.row + problem.k.dim // 32 * 32, 32, 0.0, META.lanes)
            copy_as_floats(areas.row, source, problem.k.dim, META.lanes)
            encode_query(target, terms, areas.row, problem, block.kv_head, META)
        else:
            copy_as_floats(target, source, problem.k.dim, META.lanes)
            tl.store(terms + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, problem.scale, 0.0))


@triton.jit
def _weigh(
    problem: Problem,
    block: Block,
    row: tl.tensor,
    first: tl.tensor,  # key
    keys: tl.tensor,
    weights: tl.tensor,
    terms: tl.tensor,
    state: tl.tensor,  # the end of the row's partials
    LANES: tl.constexpr,
) -> tl.tensor:
    """One step of online softmax on a row's products. Returns the factor that earlier tiles shrink by."""
    lane, mask = tl.arange(0, LANES), problem.key_mask
    start, end = band_of(problem, block, row, row)
    start, end, maxima = start - first, tl.minimum(end - first, keys), earlier_maxima(state, LANES)
    factor, shift = tl.load(terms), tl.load(terms + 1)
    for key in range(0, keys, LANES):
        scores = tl.load(weights + key + lane) * factor + shift
        if problem.softcap != 0:
            scores = capped(scores, problem.softcap)
        if (key < start) | (key + LANES > end) | ~is_null(mask.data):
            seen = lanes_between(start - key, end - key, LANES)
            if not is_null(mask.data):
                seen &= tl.load(mask.data + block.sequence * mask.first + first + key + lane, seen, 0) != 0
            scores = tl.where(seen, scores, NEG_INF)
        tl.store(weights + key + lane, scores)
        maxima = larger(scores, maxima)
    return advance(weights, keys, maxima, state)


@triton.jit
def _run_of(side: Side, places: tl.tensor, count: tl.tensor) -> Run:
    return Run(side.pages.data, places, count, side.width)


@triton.jit
def _gathered(target: tl.tensor, run: Run, stride: tl.tensor) -> Run:
    for row in range(run.rows):
        for channel in range(run.length):
            tl.store(target + row * run.length + channel, load_lanes(row_of(run, row) + channel * stride, None))
    return Run(target, run.length, run.rows, run.length)


@triton.jit
def _attend_tile(
    problem: Problem,
    block: Block,
    first: tl.tensor,  # key
    count: tl.tensor,
    places: tl.tensor,
    next_places: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    areas: Areas,
    META: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = META.rows
    keys, values = _run_of(problem.k, places + K, count), _run_of(problem.v, places + V, count)
    next_keys = _run_of(problem.k, next_places + K, count)
    if META.k_bits:
        load_tile(areas, problem, places, keys, next_keys, META)
    elif META.gathers:
        keys = _gathered(areas.gathered, keys, problem.k.pages.fourth)
        values = _gathered(areas.gathered + META.tile * problem.k.dim, values, problem.v.pages.fourth)

    for row in range(0, block.rows, ROWS):
        if META.k_bits:
            dot_keys(areas, row, keys, next_keys, META)
        else:
            queries = areas.queries + row * WIDE_PITCH
            dot_rows(areas.weights, areas.keys, queries, WIDE_PITCH, keys, values, 1.0, ROWS, META.lanes)
        for i in range(tl.minimum(block.rows - row, ROWS)):
            own = areas.weights + i * PITCH, areas.terms + 4 * (row + i), sums + (row + i + 1) * width
            tl.store(areas.factors + i, _weigh(problem, block, row + i, first, count, *own, META.lanes))
            if META.k_bits:
                encode_weights(areas, i, count, META)
        if META.k_bits:
            add_values(sums + row * width, width, areas, values, _run_of(problem.v, next_places + V, count), META)
        else:
            add_weighted_rows(
                sums + row * width, width, areas.factors, areas.weights, values, next_keys, ROWS, META.lanes
            )


@triton.jit
def _finish(
    problem: Problem, block: Block, first_split: tl.tensor, partials: Partials, areas: Areas, META: tl.constexpr
) -> None:
    for row in range(block.rows):
        sums = first_split + row * partials.width
        total, lse = merge_splits(sums, partials, partials.width - 16, META.lanes)
        head, query = head_and_query(problem, block, row)
        total, lse = with_sink(problem.sinks, head, total, lse)
        if META.v_bits:
            decode_sums(areas.row, sums, problem.v.width, total, META)
            sums, total = areas.row, tl.where(total == 0, 0.0, 1.0)
        target = problem.out.data + (block.first_query + query) * problem.out.first + head * problem.out.second
        write_output(target, sums, total, problem.v.dim, META.lanes)
        tl.store(problem.lse.data + head * problem.lse.first + block.first_query + query, lse)


@Kernel
@triton.jit
def _paged_attention(
    counter: tl.tensor, problem: Problem, partials: Partials, scratch: Scratch, META: tl.constexpr, ISA: tl.constexpr
) -> None:
    """PagedAttention (Kwon et al., arXiv:2309.06180), by online softmax with split-K over the keys.

        q: [row, head, dim]; pages: [page, row, key head, dim or words]; block table: [sequence, page]

    A work item is one split of the keys of a `Block`. While it attends to a tile, it prefetches the next. The item
    that finishes a block's last split combines them all, in a fixed order. A short block uses fewer splits.
    """
    areas, size = Areas(*own_areas(scratch)), partials.rows * partials.width
    item = next_item(counter)
    while item < problem.tiles * problem.kv_heads * partials.splits:
        unit, split = item // partials.splits, item % partials.splits
        tile = problem.tiles - 1 - unit // problem.kv_heads  # late rows have the most keys, so they go first
        block = locate_block(problem, tile, unit % problem.kv_heads, partials.rows)
        start, end = band_of(problem, block, 0, block.rows - 1)
        split_keys = align_up(tl.maximum(tl.cdiv(end - start, partials.splits), _LEAST_SPLIT_KEYS), TILE)
        used = tl.maximum(tl.cdiv(end - start, split_keys), 1)
        if (block.rows > 0) & (split < used):
            _load_queries(problem, block, areas, META)
            sums = partials.data + tl.where(partials.splits == 1, tl.program_id(0), item) * size
            clear_rows(sums, align_up(block.rows, META.rows), partials.width, META.lanes)

            start, end = start + split * split_keys, tl.minimum(start + (split + 1) * split_keys, end)
            places = areas.places.to(tl.pointer_type(tl.int64))
            next_places = places + PLACES
            for first in range(start - META.tile, end, META.tile):
                following = first + META.tile
                place_keys(next_places, problem, block, following, tl.minimum(end - following, META.tile), META)
                if first >= start:
                    count = tl.minimum(end - first, META.tile)
                    _attend_tile(problem, block, first, count, places, next_places, sums, partials.width, areas, META)
                places, next_places = next_places, places

            is_last = used == 1
            if used > 1:
                is_last = tally(counter, unit) == used - 1
            if is_last:
                filled = Partials(partials.data, used, partials.rows, partials.width)
                _finish(problem, block, sums - split * size, filled, areas, META)
        item = next_item(counter)


def _problem_of(plan: Plan, call: PagedCall, out: Buffer, lse: Buffer, height: int) -> Problem:
    (rows, heads, dim), (_, page_size, kv_heads, _) = call.q.shape, call.k_pages.shape
    sequences, group = call.seqlens.shape[0], heads // kv_heads

    def plain(x: Buffer | None, dtype: torch.dtype) -> Buffer:
        return Buffer.null(dtype) if x is None else plan.contiguous(x, dtype)

    table = call.block_table if call.block_table.dtype == torch.int32 else plain(call.block_table, torch.int32)
    return Problem(
        strided(call.q if call.q.strides[2] == 1 else plan.contiguous(call.q)),
        strided(out),
        strided(lse),
        Side(strided(call.k_pages), strided(call.k_scales), dim, call.k_pages.shape[3]),
        Side(strided(call.v_pages), strided(call.v_scales), call.value_dim, call.v_pages.shape[3]),
        plain(call.k_mean, torch.float32),
        strided(table),
        plain(call.seqlens, torch.int32),
        plain(call.cu_seqlens_q, torch.int32),
        strided(plain(call.key_mask, torch.bool)),
        *(sequences, rows * group // height + sequences, page_size, kv_heads, group, call.left, call.right),
        call.scale,
        call.softcap or 0.0,
        NO_EXTRAS.sinks if call.sinks is None else Sinks(1, plain(call.sinks, torch.float32), 1),
    )


def _meta_of(call: PagedCall, rows: int, isa: Isa) -> Meta:
    height = 1 if rows == 1 else 4
    if call.k_bits:
        rotations = rotation_of(call.q.shape[2]), rotation_of(call.value_dim)
        return Meta(isa.lanes, height, TILE.value, call.k_bits, call.v_bits, *rotations, False)
    gathers = any(x.shape[3] > 1 and x.strides[3] != 1 for x in (call.k_pages, call.v_pages))
    return Meta(isa.lanes, height, TILE.value // 2, 0, 0, 0, 0, gathers)


def _wanted_splits(units: int, longest_units: int) -> int:
    """Lengths are not known here, and one sequence may hold most of the keys. So each can occupy every thread."""
    threads = torch.get_num_threads()
    for_one = smallest(ceil_div(threads, longest_units), ceil_div(_MOST_ITEMS_PER_THREAD * threads, units))
    return largest(ceil_div(ITEMS_PER_THREAD * threads, units), for_one)


def launch_paged(plan: Plan, call: PagedCall, out: Buffer, lse: Buffer, isa: Isa) -> None:
    (total, heads, dim), (_, _, kv_heads, words) = call.q.shape, call.k_pages.shape
    rows = largest(heads // kv_heads * call.max_queries, 1)
    meta = _meta_of(call, rows, isa)
    height = smallest(round_up(rows, meta.rows), _MOST_ROWS)
    problem = _problem_of(plan, call, out, lse, height)

    units = largest(ceil_div(total * heads, height), smallest(total, problem.sequences) * kv_heads)
    most_splits = largest(1, call.max_keys // _LEAST_SPLIT_KEYS.value)
    programs = program_count(units * most_splits, total * heads * call.max_keys * dim)
    splits = smallest(most_splits, _wanted_splits(units, kv_heads * ceil_div(rows, height)))
    columns = round_up(2 * call.v_pages.shape[3], 16) * 16 // call.v_bits if call.v_bits else call.value_dim
    width, tallies = round_up(columns, 16) + 16, problem.tiles * kv_heads * smallest(splits - 1, 1)
    partials = Partials(plan.empty(largest(tallies * splits, programs) * height * width), splits, height, width)

    tile, wide = TILE.value, WIDE_PITCH.value
    keys = round_up(words, 16) * tile if call.k_bits else meta.tile * meta.rows * isa.lanes
    gathered = meta.gathers * meta.tile * (dim + call.value_dim)
    sizes = Areas(
        height * wide, 4 * height, 4 * PLACES.value, 2 * tile, keys, gathered, meta.rows * PITCH.value, 12, 2 * wide
    )
    _paged_attention.launch(
        plan, programs, (problem, partials, allocate_scratch(plan, programs, sizes)), (meta,), isa, tallies
    )
