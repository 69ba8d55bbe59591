"""Attention for sequences of more than DECODE_QUERIES queries. One program takes a tile of queries of one head."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.kernels.gpu._attention.problem import (
    DECODE_QUERIES,
    Rows,
    Sequence,
    Sequences,
    key_offset,
    locate,
    query_matrix,
    query_offset,
    store_rows,
)
from tritonark.kernels.gpu._attention.quantize import LSE_SHIFT, SCALE, SINK_SCORE
from tritonark.kernels.gpu._attention.smoothing import MEAN_BLOCK
from tritonark.kernels.gpu._attention.softmax import (
    KEY_MASK,
    NO_MASK,
    Keys,
    Operands,
    Queries,
    State,
    attend,
    attend_quickly,
    log_sum_exp,
    make_queries,
    new_state,
    normalized,
    open_keys,
    scores_of,
)
from tritonark.kernels.gpu._attention.values import fp8_scales
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._tiles import finite, load_tile, open_tiles


@triton.jit
def _query_terms(operands: Operands, sequence: Sequence, head: tl.tensor, positions: tl.tensor, TERM: tl.constexpr) -> tl.tensor:
    scales = operands.q_scales
    rows = positions // operands.scale_block.to(tl.int32)
    return tl.load(scales.data + query_offset(scales, sequence, head) + rows * scales.row_stride + TERM)


@triton.jit
def _load_queries(operands: Operands, sequence: Sequence, head: tl.tensor, first: tl.tensor, PLAN: tl.constexpr) -> Queries:
    """Rows past the end take the last one's position."""
    DESCRIBED: tl.constexpr = PLAN.described and not PLAN.nvidia  # there, one tile does not repay a descriptor
    tiles = open_tiles(query_matrix(operands.q, sequence, head), PLAN.block_m, PLAN.width, DESCRIBED)
    tile = load_tile(tiles, first, 0, PLAN.block_m, PLAN.width, DESCRIBED)
    positions = tl.minimum(first + tl.arange(0, PLAN.block_m), sequence.queries - 1)
    ones = tl.full([PLAN.block_m], 1.0, tl.float32)
    scales = _query_terms(operands, sequence, head, positions, SCALE) if PLAN.scaled else ones
    sink_scores = _query_terms(operands, sequence, head, positions, SINK_SCORE) if PLAN.corrected else ones
    mask_offsets = query_offset(operands.mask, sequence, head)
    if PLAN.mask != KEY_MASK:
        mask_offsets = mask_offsets + positions * operands.mask.row_stride
    return make_queries(operands, tile, scales, positions, mask_offsets, sink_scores, PLAN)


@triton.jit
def _turns(sequence: Sequence, first: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The turns that hold a key which some query sees, and among them the inner ones, where all queries see all keys."""
    TURN: tl.constexpr = PLAN.block_n * PLAN.steps
    last = tl.minimum(first + PLAN.block_m, sequence.queries) - 1
    start = tl.maximum(first + sequence.lowest, 0) // TURN
    end = tl.maximum(tl.cdiv(tl.maximum(tl.minimum(last + sequence.highest + 1, sequence.keys), 0), TURN), start)
    inner_start = tl.minimum(tl.cdiv(tl.maximum(last + sequence.lowest, 0), TURN), end)
    inner_end = tl.maximum(tl.minimum(first + sequence.highest + 1, sequence.keys), 0) // TURN
    return start, end, inner_start, tl.maximum(inner_end, inner_start)


@triton.jit
def _attend_outer(
    state: State, queries: Queries, keys: Keys, start: tl.tensor, end: tl.tensor, gap_start: tl.tensor, gap: tl.tensor, PLAN: tl.constexpr
) -> State:
    """The turns from `start` to `end`, less `gap` of them from `gap_start`."""
    for count in range(start * PLAN.steps, (end - gap) * PLAN.steps):
        step = count + tl.where(count < gap_start * PLAN.steps, 0, gap * PLAN.steps)
        state = attend(state, queries, keys, step * PLAN.block_n, True, PLAN)
    return state


@triton.jit
def _attend_inner(state: State, queries: Queries, keys: Keys, start: tl.tensor, end: tl.tensor, PLAN: tl.constexpr) -> State:
    for turn in range(start, end):
        for step in tl.static_range(PLAN.steps):
            first = (turn * PLAN.steps + step) * PLAN.block_n
            if PLAN.fast:
                state = attend_quickly(state, queries, keys, first, PLAN)
            else:
                state = attend(state, queries, keys, first, False, PLAN)
    return state


@triton.jit
def _attend_all(queries: Queries, keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> State:
    start, end, inner_start, inner_end = _turns(keys.sequence, first, PLAN)
    state = new_state(PLAN)
    if PLAN.mask != NO_MASK:
        state = _attend_outer(state, queries, keys, start, end, 0, 0, PLAN)
    else:
        inner_start = tl.maximum(inner_start, start + 1)
        inner = tl.maximum(inner_end - inner_start, 0)
        if PLAN.ws:
            again = inner >= 0
            while again:
                state = _attend_outer(new_state(PLAN), queries, keys, start, end, inner_start, inner, PLAN)
                state = _attend_inner(state, queries, keys, inner_start, inner_start + inner, PLAN)
                again = (inner > 0) & (tl.min(finite(tl.sum(tl.abs(state.sums), 1) + state.total).to(tl.int32)) == 0)
                inner *= 0
        else:
            state = _attend_outer(state, queries, keys, start, end, inner_start, inner, PLAN)
            state = _attend_inner(state, queries, keys, inner_start, inner_start + inner, PLAN)
            if PLAN.fast:
                if (inner > 0) & (tl.min(finite(tl.sum(tl.abs(state.sums), 1) + state.total).to(tl.int32)) == 0):
                    state = _attend_outer(new_state(PLAN), queries, keys, start, end, 0, 0, PLAN)
    return state


@Kernel
@triton.jit
def prefill(
    sequences: Sequences, operands: Operands, first_query: tl.tensor, tiles: tl.tensor, out: Rows, lse: Rows, PLAN: tl.constexpr
) -> None:
    """Takes `tiles` tiles of each sequence from `first_query`, last first, since causal ones are longest."""
    tiles, heads = tiles.to(tl.int32), (sequences.kv_heads * sequences.group).to(tl.int32)
    item, tile = tl.program_id(0) // tiles, tiles - 1 - tl.program_id(0) % tiles
    sequence, head = locate(sequences, item // heads), item % heads
    first, group = first_query.to(tl.int32) + tile * PLAN.block_m, sequences.group.to(tl.int32)
    if sequence.queries <= tl.maximum(first, DECODE_QUERIES):
        return

    queries = _load_queries(operands, sequence, head, first, PLAN)
    sink = tl.load(operands.sinks + item // group) if PLAN.corrected else 0
    keys = open_keys(operands, sequence, head, head // group, tile * PLAN.block_m // MEAN_BLOCK, sink, PLAN)
    state = _attend_all(queries, keys, first, PLAN)

    sums, lses = state.sums, log_sum_exp(state.level, state.total, PLAN)
    if PLAN.fp8:
        sums *= fp8_scales(operands.value_peaks, item // group, PLAN.value_dim)[None, :]
    if PLAN.smoothed:
        shifts = _query_terms(operands, sequence, head, queries.positions, LSE_SHIFT) * operands.scale
        lses = tl.where(state.total == 0, lses, lses + shifts)
    query = first + tl.arange(0, PLAN.block_m)
    result = normalized(sums, state.total, out.data.dtype.element_ty)
    store_rows(out, query_offset(out, sequence, head) + query * out.row_stride, query < sequence.queries, result)
    tl.store(lse.data + query_offset(lse, sequence, head) + query, lses, query < sequence.queries)
