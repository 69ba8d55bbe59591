"""Attention for sequences of more than DECODE_QUERIES queries. One program takes a tile of queries of one head."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._recipe import LSE_SHIFT, MEAN_BLOCK, SCALE, SINK_SCORE
from tritonark.kernels.gpu._attention.corrections import SLAB_QUERIES
from tritonark.kernels.gpu._attention.problem import (
    DECODE_QUERIES,
    Rows,
    Sequence,
    Sequences,
    Tiling,
    locate_tile,
    query_matrix,
    query_offset,
)
from tritonark.kernels.gpu._attention.scores import KEY_MASK, NO_MASK, Keys, Operands, Queries, make_queries, open_keys
from tritonark.kernels.gpu._attention.softmax import (
    State,
    attend,
    attend_quickly,
    is_sound,
    log_sum_exp,
    new_state,
    normalized,
)
from tritonark.kernels.gpu._attention.values import fp8_scales
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._nibbles import signed_halves
from tritonark.kernels.gpu._tiles import Matrix, load_tile, open_tiles, store_tile


@triton.jit
def _query_terms(
    operands: Operands, sequence: Sequence, head: tl.tensor, positions: tl.tensor, TERM: tl.constexpr
) -> tl.tensor:
    scales = operands.q_scales
    rows = positions // operands.scale_block.to(tl.int32)
    return tl.load(scales.data + query_offset(scales, sequence, head) + rows * scales.row_stride + TERM)


@triton.jit
def _load_own(matrix: Matrix, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    DESCRIBED: tl.constexpr = PLAN.described and not PLAN.nvidia  # there, one tile does not repay a descriptor
    return load_tile(
        open_tiles(matrix, PLAN.block_m, PLAN.width, DESCRIBED), first, 0, PLAN.block_m, PLAN.width, DESCRIBED
    )


@triton.jit
def _reloaded(x: tl.tensor, scratch: Matrix, column: tl.constexpr, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """`x`, by way of memory. Hopper overlaps one dot with the last only if its left operand was loaded."""
    place = Matrix(scratch.start + column, scratch.height, tl.full([], PLAN.width, tl.int32), scratch.pitch)
    store_tile(place, first, x, False)
    tl.debug_barrier()
    return _load_own(place, first, PLAN)


@triton.jit
def _load_queries(
    operands: Operands, scratch: Rows, sequence: Sequence, head: tl.tensor, first: tl.tensor, PLAN: tl.constexpr
) -> Queries:
    """Rows past the end take the last one's position."""
    low = _load_own(query_matrix(operands.q, sequence, head), first, PLAN)
    high = low
    if PLAN.nibbles:
        low, high = signed_halves(low, PLAN.nvidia)
        if PLAN.nvidia:
            own = query_matrix(scratch, sequence, head)
            low, high = _reloaded(low, own, 0, first, PLAN), _reloaded(high, own, PLAN.width, first, PLAN)
    positions = tl.minimum(first + tl.arange(0, PLAN.block_m), sequence.queries - 1)
    ones = tl.full([PLAN.block_m], 1.0, tl.float32)
    scales = _query_terms(operands, sequence, head, positions, SCALE) if PLAN.scaled else ones
    sink_scores = _query_terms(operands, sequence, head, positions, SINK_SCORE) if PLAN.corrected else ones
    mask_offsets = query_offset(operands.mask, sequence, head)
    if PLAN.mask != KEY_MASK:
        mask_offsets = mask_offsets + positions * operands.mask.row_stride
    return make_queries(operands, low, high, scales, positions, mask_offsets, sink_scores, PLAN)


class _Order(NamedTuple):
    """The turns of the loop that hold a key which some query sees.

    The outer ones come first: those in which some query misses some key, and the one with INT4's sink. Before quick
    steps, one inner turn joins them to find a level. With float16 weights, which have the least range, that is the
    diagonal's, or if that is an outer one already, the first: the largest scores are mostly in one of the two.
    """

    start: tl.tensor
    total: tl.tensor
    outer: tl.tensor
    leading: tl.tensor  # outer turns before the inner ones
    trailing: tl.tensor
    diagonal: tl.tensor  # counted from the first inner turn, with which it swaps


@triton.jit
def _order_of(sequence: Sequence, first: tl.tensor, PLAN: tl.constexpr) -> _Order:
    TURN: tl.constexpr = PLAN.block_n * PLAN.steps
    last = tl.minimum(first + PLAN.block_m, sequence.queries) - 1
    start = tl.maximum(first + sequence.lowest, 0) // TURN
    total = tl.maximum(tl.cdiv(tl.maximum(tl.minimum(last + sequence.highest + 1, sequence.keys), 0), TURN) - start, 0)
    leading = tl.cdiv(tl.maximum(last + sequence.lowest, 0), TURN) - start
    leading = tl.minimum(tl.maximum(leading, 1 if PLAN.corrected else 0), total)
    inner = tl.maximum(tl.minimum(first + sequence.highest + 1, sequence.keys) // TURN - start - leading, 0)
    diagonal = (first + sequence.keys - sequence.queries) // TURN - start - leading
    diagonal = tl.where((diagonal >= 0) & (diagonal < inner) & (PLAN.quick and PLAN.narrow), diagonal, 0)
    outer = total - tl.maximum(inner - (1 if PLAN.quick else 0), 0)
    return _Order(start, total, outer, leading, total - inner - leading, diagonal)


@triton.jit
def _turn(order: _Order, count: tl.tensor) -> tl.tensor:
    inner = count - order.leading - order.trailing
    swapped = tl.where(inner == 0, order.diagonal, tl.where(inner == order.diagonal, 0, inner))
    return order.start + tl.where(
        inner >= 0, order.leading + swapped, tl.where(count < order.leading, count, order.total + inner)
    )


@triton.jit
def _attend_turns(queries: Queries, keys: Keys, order: _Order, outer: tl.tensor, PLAN: tl.constexpr) -> State:
    """Takes the first `outer` turns with care, and the rest as inner ones."""
    state = new_state(PLAN)
    for count in range(outer * PLAN.steps):
        first = (_turn(order, count // PLAN.steps) * PLAN.steps + count % PLAN.steps) * PLAN.block_n
        if PLAN.quick and PLAN.nvidia:
            state = attend(state, queries, keys, first, count < (order.leading + order.trailing) * PLAN.steps, PLAN)
        else:
            state = attend(state, queries, keys, first, True, PLAN)
    if PLAN.mask == NO_MASK:
        for count in range(outer, order.total):
            inner = count - order.leading - order.trailing
            turn = order.start + order.leading + (tl.where(inner == order.diagonal, 0, inner) if PLAN.narrow else inner)
            for step in tl.static_range(PLAN.steps):
                first = (turn * PLAN.steps + step) * PLAN.block_n
                if PLAN.quick:
                    state = attend_quickly(state, queries, keys, first, PLAN)
                else:
                    state = attend(state, queries, keys, first, False, PLAN)
    return state


@triton.jit
def _attend_all(queries: Queries, keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> State:
    order = _order_of(keys.sequence, first, PLAN)
    if PLAN.quick:  # a second try takes every turn with care
        state, outer, again = new_state(PLAN), order.outer, order.total > 0
        while again:
            state = _attend_turns(queries, keys, order, outer, PLAN)
            again, outer = (outer < order.total) & ~is_sound(state, queries, PLAN), order.total
    else:
        state = _attend_turns(queries, keys, order, order.outer if PLAN.mask == NO_MASK else order.total, PLAN)
    return state


@Kernel
@triton.jit
def prefill(
    sequences: Sequences,
    operands: Operands,
    first_query: tl.tensor,
    tiling: Tiling,
    out: Rows,
    scratch: Rows,
    lse: Rows,
    PLAN: tl.constexpr,
) -> None:
    """Takes tiles last first, since causal ones are longest. With INT4, only those of the slab from `first_query`.

    `scratch` has room for each query's nibbles as int8. It may be the same memory as `out`.
    """
    tiles, group, slab = tiling.total.to(tl.int32), sequences.group.to(tl.int32), first_query.to(tl.int32)
    kv_head, index = tl.program_id(0) // group // tiles, tiles - 1 - tl.program_id(0) // group % tiles
    sequence, first = locate_tile(sequences, tiling, index, PLAN.block_m, False)
    head, item = kv_head * group + tl.program_id(0) % group, sequence.number * sequences.kv_heads + kv_head
    first += tl.where(sequences.packed != 0, 0, slab)
    elsewhere = ((first < slab) | (first - slab >= SLAB_QUERIES)) & PLAN.corrected
    if elsewhere | (sequence.queries <= tl.maximum(first, DECODE_QUERIES)):
        return

    queries = _load_queries(operands, scratch, sequence, head, first, PLAN)
    sink = tl.load(operands.sinks + item) if PLAN.corrected else 0
    blocks = tl.cdiv(sequence.queries - first, MEAN_BLOCK)
    keys = open_keys(operands, sequence, head, kv_head, (first - slab) // MEAN_BLOCK, blocks, sink, PLAN)
    state = _attend_all(queries, keys, first, PLAN)

    sums, lses = state.sums, log_sum_exp(state.level, state.total, PLAN)
    if PLAN.fp8:
        sums *= fp8_scales(operands.value_peaks, item, PLAN.value_dim)[None, :]
    if PLAN.smoothed:
        shifts = _query_terms(operands, sequence, head, queries.positions, LSE_SHIFT) * operands.scale
        lses = tl.where(state.total == 0, lses, lses + shifts)
    query = first + tl.arange(0, PLAN.block_m)
    result = normalized(sums, state.total, out.data.dtype.element_ty)
    store_tile(query_matrix(out, sequence, head), first, result, PLAN.described and not PLAN.nvidia)
    tl.store(lse.data + query_offset(lse, sequence, head) + query, lses, query < sequence.queries)
