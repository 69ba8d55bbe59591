"""Attention for sequences of more than DECODE_QUERIES queries. One program takes a tile of queries of one head."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.kernels._recipe import LSE_SHIFT, MEAN_BLOCK, SCALE, SINK_SCORE
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._nibbles import signed_halves
from tritonark.kernels.gpu._tiles import Matrix, load_tile, open_tiles, store_tile
from tritonark.kernels.gpu.attention._corrections import SLAB_QUERIES
from tritonark.kernels.gpu.attention._loops import attend_all
from tritonark.kernels.gpu.attention._order import order_of
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    Rows,
    Sequence,
    Sequences,
    Tiling,
    locate_tile,
    query_matrix,
    query_offset,
)
from tritonark.kernels.gpu.attention._scores import (
    KEY_MASK,
    Operands,
    Queries,
    make_queries,
    open_keys,
)
from tritonark.kernels.gpu.attention._softmax import (
    State,
    log_sum_exp,
    normalized,
)
from tritonark.kernels.gpu.attention._split_k import Parts, store_part
from tritonark.kernels.gpu.attention._values import fp8_scales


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
    parts: Parts,
    split_keys: tl.tensor,
    PLAN: tl.constexpr,
) -> None:
    """Takes tiles last first, since causal ones are longest. With INT4, only those of the slab from `first_query`.

    `scratch` has room for each query's nibbles as int8. It may be the same memory as `out`. With one split, `parts`
    holds stand-ins.
    """
    tiles, group, slab = tiling.total.to(tl.int32), sequences.group.to(tl.int32), first_query.to(tl.int32)
    splits, size = parts.splits.to(tl.int32), split_keys.to(tl.int32)
    share, index = tl.program_id(0) // group // tiles, tiles - 1 - tl.program_id(0) // group % tiles
    kv_head, split = share // splits, share % splits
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
    state = attend_all(queries, keys, order_of(sequence, first, split * size, size, PLAN), PLAN)

    sums, lses = state.sums, tl.zeros([PLAN.block_m], tl.float32)
    if PLAN.fp8:
        sums *= fp8_scales(operands.value_peaks, item, PLAN.value_dim)[None, :]
    if PLAN.smoothed:
        lses = _query_terms(operands, sequence, head, queries.positions, LSE_SHIFT) * operands.scale
    query = first + tl.arange(0, PLAN.block_m)
    if splits > 1 if PLAN.may_split else False:
        row = head % group * sequence.queries + query
        store_part(parts, item, row, split, query < sequence.queries, State(state.level, state.total, sums))
    else:
        lses = tl.where(state.total == 0, 0.0, lses) + log_sum_exp(state.level, state.total, PLAN)
        result = normalized(sums, state.total, out.data.dtype.element_ty)
        store_tile(query_matrix(out, sequence, head), first, result, PLAN.described and not PLAN.nvidia)
    tl.store(lse.data + query_offset(lse, sequence, head) + query, lses, (query < sequence.queries) & (split == 0))
