"""Moves data between users' tensors and the scratch layouts that a panel computes on."""

import triton
import triton.language as tl

from tritonark.kernels._recipe import EXACT_SCORE, LSE_SHIFT, MEAN_BLOCK, SCALE
from tritonark.kernels.cpu._products import (
    BFLOATS,
    bfloat16_pairs,
    encode_row,
    integer_total,
    integer_words,
    multiply_add,
    per_word,
    unsigned_offset,
)
from tritonark.kernels.cpu._rows import (
    PITCH,
    Rows,
    copy_as_floats,
    expand_scales,
    fill,
    load_padded,
    row_at,
    store_clipped,
)
from tritonark.kernels.cpu._vectors import (
    BFLOAT16_MAX,
    FLOAT_MAX,
    NEG_INF,
    align_up,
    any_lane,
    as_floats,
    saturate,
    transpose_block,
)
from tritonark.kernels.cpu.attention._extras import with_sink
from tritonark.kernels.cpu.attention._gemv import dot_rows
from tritonark.kernels.cpu.attention._int8_pv import restore_channels
from tritonark.kernels.cpu.attention._layout import (
    MEAN_ROWS,
    Areas,
    Block,
    Exact,
    padded_channels,
    panel_of,
    panel_queries,
    row_words,
)
from tritonark.kernels.cpu.attention._problem import (
    Problem,
    key_row,
    key_run,
    lanes_between,
    load_bias,
    query_row,
    write_output,
)
from tritonark.kernels.cpu.attention._smoothing import query_mean


@triton.jit
def _load_query_field(
    target: tl.tensor, problem: Problem, block: Block, FIELD: tl.constexpr, META: tl.constexpr
) -> None:
    """One value per query from Q's scales, times the softmax scale."""
    scales = row_at(problem.q_scales, block.sequence.batch, block.head, 0) + FIELD
    first = block.sequence.first_query + block.first
    fill(target, align_up(block.queries, META.panel), 0.0, META.lanes)
    expand_scales(target, scales, problem.q_scales.row_stride, problem.scale_block, first, block.queries, problem.scale)


@triton.jit
def load_queries(problem: Problem, exact: Exact, block: Block, areas: Areas, META: tl.constexpr) -> None:
    """Unpacks and transposes the block's queries, and starts their running softmax."""
    LANES: tl.constexpr = META.lanes
    OFFSET: tl.constexpr = unsigned_offset(META.qk)
    lane = tl.arange(0, LANES)
    padded = align_up(block.queries, LANES if META.has_narrow else META.panel)
    words = row_words(problem.dim, META)
    for first in range(0, padded, LANES):
        for i in range(LANES):
            row = query_row(problem.q, block.sequence, block.head, block.first + first + i)
            length = tl.where(first + i < block.queries, problem.dim, 0)
            encode_row(areas.k_tile + i * META.pitch, align_up(words, LANES), row, length, 0, META.qk)
        panel, width = panel_of(block, first, META)
        columns = panel_queries(areas, panel, problem.dim, META) + (first - panel)
        for word in range(0, words, LANES):
            transpose_block(columns + word * width, width, areas.k_tile + word, META.pitch, LANES)
        if OFFSET != 0:
            offsets = as_floats(tl.full([], OFFSET * 0x01010101, tl.uint32))
            sums = tl.zeros([LANES], tl.float32)
            for word in range(words):
                sums = multiply_add(sums, offsets, tl.load(columns + word * width + lane), META.qk)
            tl.store(areas.query_offsets + first + lane, as_floats(integer_total(sums, META.qk)))

    if META.scaled:
        _load_query_field(areas.query_scales, problem, block, SCALE, META)
    else:
        fill(areas.query_scales, padded, problem.scale, LANES)
    if META.smoothed:
        _load_query_field(areas.lse_shifts, problem, block, LSE_SHIFT, META)
    if META.corrected:
        _load_query_field(areas.exact_scores, problem, block, EXACT_SCORE, META)
        for query in range(0, align_up(block.queries, MEAN_ROWS * MEAN_BLOCK), MEAN_BLOCK):
            mean = query_mean(
                exact.statistics, block.sequence, block.head, block.first + tl.minimum(query, block.queries - 1)
            )
            copy_as_floats(areas.means + query // MEAN_BLOCK * META.pitch, mean, exact.dim, LANES)

    fill(areas.maxima, padded, -FLOAT_MAX, LANES)
    fill(areas.totals, padded, 0.0, LANES)
    fill(areas.outputs, padded * padded_channels(problem.value_dim, META), 0.0, LANES)


@triton.jit
def load_keys(
    problem: Problem, block: Block, tile: tl.tensor, count: tl.tensor, areas: Areas, META: tl.constexpr
) -> None:
    """Unpacks `count` keys from `tile` on, padded with zeros to a whole step."""
    padded, words = align_up(count, META.key_step), row_words(problem.dim, META)
    for key in range(padded):
        row, length = (
            key_row(problem.k, block.sequence, block.kv_head, tile + key),
            tl.where(key < count, problem.dim, 0),
        )
        encode_row(areas.k_tile + key * META.pitch, words, row, length, unsigned_offset(META.qk), META.qk)
    if META.scaled:
        scales, first = (
            row_at(problem.k_scales, block.sequence.batch, block.kv_head, 0),
            block.sequence.first_key + tile,
        )
        fill(areas.key_scales, padded, 0.0, META.lanes)
        expand_scales(areas.key_scales, scales, problem.k_scales.row_stride, problem.scale_block, first, count, 1.0)


@triton.jit
def compute_corrections(
    exact: Exact, scale: tl.tensor, block: Block, tile: tl.tensor, count: tl.tensor, areas: Areas, META: tl.constexpr
) -> None:
    """Scores each mean of Q against the unquantized keys."""
    keys = key_run(exact.k, block.sequence, block.kv_head, tile, count, exact.dim)
    next_keys = key_run(exact.k, block.sequence, block.kv_head, tile + count, count, exact.dim)
    for mean in range(0, tl.cdiv(block.queries, MEAN_BLOCK), MEAN_ROWS):
        corrections, means = areas.corrections + mean * PITCH, areas.means + mean * META.pitch
        dot_rows(corrections, areas.scores, means, META.pitch, keys, next_keys, scale, MEAN_ROWS, META.lanes)


@triton.jit
def _load_value(
    v: Rows,
    first: tl.tensor,
    key: tl.tensor,
    count: tl.tensor,
    column: tl.tensor,
    length: tl.tensor,
    META: tl.constexpr,
) -> tl.tensor:
    x = load_padded(first + key * v.row_stride, column, tl.where(key < count, length, 0), META.lanes)
    x = x.to(tl.int32) if META.int8_pv else x
    return saturate(x, BFLOAT16_MAX) if META.pv == BFLOATS and first.dtype.element_ty == tl.float32 else x


@triton.jit
def load_values(
    problem: Problem, block: Block, tile: tl.tensor, count: tl.tensor, areas: Areas, META: tl.constexpr
) -> None:
    """Copies `count` rows of V, padded with zeros. A word holds one channel of as many neighbouring keys as fit."""
    LANES: tl.constexpr = META.lanes
    KEYS: tl.constexpr = per_word(META.pv)
    first = key_row(problem.v, block.sequence, block.kv_head, tile)
    words, channels = align_up(count, META.key_step) // KEYS, padded_channels(problem.value_dim, META)
    for word in range(words):
        for column in range(0, channels, LANES):
            x = [
                _load_value(problem.v, first, word * KEYS + i, count, column, problem.value_dim, META)
                for i in range(KEYS)
            ]
            encoded = integer_words(x, True) if META.int8_pv else bfloat16_pairs(x[0], x[1]) if KEYS == 2 else x[0]
            tl.store(areas.v_tile + word * META.pitch + column + tl.arange(0, LANES), encoded)
    if META.int8_pv:
        scales = key_row(problem.v_scales.keys, block.sequence, block.kv_head, tile)
        fill(areas.value_scales, words * KEYS, 0.0, LANES)
        copy_as_floats(areas.value_scales, scales, count, LANES)
    if META.amx_pv:
        for word in range(0, words, LANES):
            for column in range(0, channels, LANES):
                source = areas.v_tile + word * META.pitch + column
                transpose_block(areas.transposed + column * PITCH + word, PITCH, source, META.pitch, LANES)


@triton.jit
def load_panel_bias(
    problem: Problem,
    block: Block,
    panel: tl.tensor,
    tile: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    areas: Areas,
    META: tl.constexpr,
) -> tl.tuple:
    """Copies the mask of one panel, for the tile's keys from `start` to `end`; just one row if all rows are the same.

    Returns whether it lets any key through, and whether it changes any score.
    """
    LANES: tl.constexpr = META.lanes
    mask = problem.mask
    rows = tl.where(mask.rows.row_stride == 0, 1, tl.minimum(block.queries - panel, META.panel))
    passes, changes = tl.zeros([LANES], tl.int1), tl.zeros([LANES], tl.int1)
    for query in range(rows):
        row = row_at(mask.rows, block.sequence.batch, block.head, block.first + panel + query)
        for key in range(start, end, LANES):
            bias, real = load_bias(mask, row, tile + key, tile + end, LANES), lanes_between(0, end - key, LANES)
            tl.store(areas.bias + query * PITCH + key + tl.arange(0, LANES), bias)
            passes |= real & ~(bias == NEG_INF)
            changes |= real & ~(bias == 0)
    return any_lane(passes), any_lane(changes)


@triton.jit
def write_results(problem: Problem, block: Block, areas: Areas, META: tl.constexpr) -> None:
    """Transposes the block's outputs back into rows and normalizes them. A row that saw no key is zero."""
    LANES: tl.constexpr = META.lanes
    lane = tl.arange(0, LANES)
    channels = padded_channels(problem.value_dim, META)
    for first in range(0, block.queries, LANES):
        totals = tl.load(areas.totals + first + lane)
        panel, width = panel_of(block, first, META)
        columns = areas.outputs + panel * channels + (first - panel)
        if META.int8_pv:
            restore_channels(problem, block, columns, totals, META)

        lse = tl.load(areas.maxima + first + lane) + tl.log(totals)
        if META.smoothed:
            shifts = tl.load(areas.lse_shifts + first + lane)
            lse += tl.where(problem.extras.softcap == 0, shifts, 0.0) if META.extended else shifts  # see `_apply_cap`
        lse = tl.where(totals == 0, NEG_INF, lse)
        if META.extended:
            totals, lse = with_sink(problem.extras.sinks, block.head, totals, lse)
            tl.store(areas.totals + first + lane, totals)
        store_clipped(query_row(problem.lse, block.sequence, block.head, block.first), first, block.queries, lse)

        for column in range(0, problem.value_dim, LANES):
            transpose_block(areas.k_tile + column, META.pitch, columns + column * width, width, LANES)
        for i in range(tl.minimum(block.queries - first, LANES)):
            row, sums = (
                query_row(problem.out, block.sequence, block.head, block.first + first + i),
                areas.k_tile + i * META.pitch,
            )
            write_output(row, sums, tl.load(areas.totals + first + i), problem.value_dim, LANES)
