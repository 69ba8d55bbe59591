"""The prefill kernel: attention for sequences of more than DECODE_QUERIES queries."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._recipe import EXACT_SCORE, LSE_SHIFT, MEAN_BLOCK, SCALE
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._tiles import Matrix, load_tile, open_tiles, store_tile
from tritonark.kernels.gpu.attention._int8_values import restored
from tritonark.kernels.gpu.attention._loops import attend_all
from tritonark.kernels.gpu.attention._masks import KEY_MASK, block_row
from tritonark.kernels.gpu.attention._order import among_kept, order_of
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
from tritonark.kernels.gpu.attention._scores import Operands, Queries, make_queries, open_keys
from tritonark.kernels.gpu.attention._softmax import State, log_sum_exp, normalized, with_sink
from tritonark.kernels.gpu.attention._split_k import Parts, of_slice, store_part
from tritonark.kernels.gpu.attention._tile_lists import TileLists
from tritonark.kernels.gpu.attention._values import fp8_scales


class Arguments(NamedTuple):
    """Of `prefill`."""

    sequences: Sequences
    operands: Operands
    first_query: int
    tiling: Tiling
    out: Rows
    lse: Rows
    parts: Parts
    split_keys: int
    lists: TileLists | tuple[()] = ()


@triton.jit
def _query_terms(
    operands: Operands, sequence: Sequence, head: tl.tensor, positions: tl.tensor, TERM: tl.constexpr
) -> tl.tensor:
    scales = operands.q_scales
    rows = positions // operands.scale_block.to(tl.int32)
    return tl.load(scales.data + query_offset(scales, sequence, head) + rows * scales.row_stride + TERM)


@triton.jit
def _lse_shifts(
    operands: Operands, sequence: Sequence, head: tl.tensor, queries: Queries, META: tl.constexpr
) -> tl.tensor:
    """For the epilogue. Intel's compiler would keep the prologue's addresses through all the loops, and spill."""
    if META.nvidia:
        return _query_terms(operands, sequence, head, queries.positions, LSE_SHIFT)
    else:
        terms, query = operands.q_scales, queries.positions
        start = terms.data + (query_offset(terms, sequence, head) + LSE_SHIFT)
        return tl.load(start + query * terms.row_stride, query < sequence.queries, 0.0)


@triton.jit
def _load_queries(
    operands: Operands, sequence: Sequence, head: tl.tensor, first: tl.tensor, META: tl.constexpr
) -> Queries:
    """Rows past the end take the last one's position."""
    q = query_matrix(operands.q, sequence, head)
    if META.pieces > 1:
        rest = Matrix(q.start + first * q.pitch, q.height - first, q.width, q.pitch)
        low = open_tiles(rest, META.block_m, META.width, META.described)
    else:
        DESCRIBED: tl.constexpr = META.described and not META.nvidia  # there, one tile does not repay a descriptor
        low = load_tile(
            open_tiles(q, META.block_m, META.width, DESCRIBED), first, 0, META.block_m, META.width, DESCRIBED
        )
    high = low
    if META.tail:
        high = load_tile(
            open_tiles(q, META.block_m, META.tail, False), first, META.width, META.block_m, META.tail, False
        )
    positions = tl.minimum(first + tl.arange(0, META.block_m), sequence.queries - 1)
    ones = tl.full([META.block_m], 1.0, tl.float32)
    scales = _query_terms(operands, sequence, head, positions, SCALE) if META.scaled else ones
    exact_scores = _query_terms(operands, sequence, head, positions, EXACT_SCORE) if META.corrected else ones
    shifts = _query_terms(operands, sequence, head, positions, LSE_SHIFT) if META.smoothed and META.capped else ones
    block_rows = block_row(operands.blocks, sequence, head, first) if META.blocks else 0
    mask_offsets = query_offset(operands.mask, sequence, head)
    if META.mask != KEY_MASK:
        mask_offsets = mask_offsets + positions * operands.mask.row_stride
    if not META.nvidia:  # the epilogue needs these too, and an Intel warp has no room for both
        positions = first + tl.arange(0, META.block_m)
    return make_queries(operands, low, high, scales, positions, mask_offsets, exact_scores, shifts, block_rows, META)


@Kernel
@triton.jit
def prefill(
    sequences: Sequences,
    operands: Operands,
    first_query: tl.tensor,
    tiling: Tiling,
    out: Rows,
    lse: Rows,
    parts: Parts,
    split_keys: tl.tensor,
    lists: TileLists,
    META: tl.constexpr,
) -> None:
    """FlashAttention-2's forward pass (Dao, arXiv:2307.08691), with SageAttention's integer Q.K (arXiv:2410.02367).

        q: [batch, head, query, dim]; k: [batch, key head, key, dim], floats or integers with scales
        v: [batch, key head, key, value dim]
        out: [batch, head, query, value dim]; lse: float32 [batch, head, query]

    A program takes `block_m` queries of one head through one split of the keys, for one slice of V. Tiles go last
    first, since causal ones are longest. With INT4, a launch takes only the chunk of queries from `first_query`. The
    epilogue adds the sink and normalizes the output, or with split-K leaves both to `_combine_splits`.

    With one split, `parts` holds stand-ins.
    """
    tiles, group, chunk = tiling.total.to(tl.int32), sequences.group.to(tl.int32), first_query.to(tl.int32)
    splits, size = parts.splits.to(tl.int32), split_keys.to(tl.int32)
    program, own_slice = tl.program_id(0) // META.slices, tl.program_id(0) % META.slices if META.slices > 1 else 0
    share, index = program // group // tiles, tiles - 1 - program // group % tiles
    kv_head, split = share // splits, share % splits
    sequence, first = locate_tile(sequences, tiling, index, META.block_m, False)
    head, item = kv_head * group + program % group, sequence.number * sequences.kv_heads + kv_head
    first += tl.where(sequences.packed != 0, 0, chunk)
    elsewhere = ((first < chunk) | (first - chunk >= META.chunk)) & META.corrected
    if elsewhere | (sequence.queries <= tl.maximum(first, DECODE_QUERIES)):
        return

    queries = _load_queries(operands, sequence, head, first, META)
    exact_key = tl.load(operands.exact_keys + item) if META.corrected else 0
    blocks = tl.cdiv(sequence.queries - first, MEAN_BLOCK)
    channel = own_slice * META.value_dim
    keys = open_keys(operands, sequence, head, kv_head, channel, (first - chunk) // MEAN_BLOCK, blocks, exact_key, META)
    order = order_of(sequence, first, split * size, size, META)
    if META.listed:
        state = attend_all(queries, keys, among_kept(order, lists, sequence, head, first, exact_key, META), META)
    else:
        state = attend_all(queries, keys, order, META)

    sums, lses = state.sums, tl.zeros([META.block_m], tl.float32)
    if META.fp8:
        sums *= fp8_scales(operands.value_peaks, item * META.slices + own_slice, META.value_dim)[None, :]
    if META.int8_pv:
        sums = restored(sums, state.total, operands.value_scales, item, channel)
    if META.smoothed and not META.capped:
        lses = _lse_shifts(operands, sequence, head, queries, META) * operands.scale
    query = first + tl.arange(0, META.block_m)
    if splits > 1 if META.may_split else False:
        row = head % group * sequence.queries + query
        part = State(state.row_max, state.total, sums)
        store_part(parts, of_slice(sequences, item, own_slice), row, split, query < sequence.queries, part)
    else:
        lses = tl.where(state.total == 0, 0.0, lses) + log_sum_exp(state.row_max, state.total, META)
        if META.sinks:
            of_keys, lses = with_sink(lses, operands.sinks, head)
            sums *= of_keys[:, None]
        result = normalized(sums, state.total, out.data.dtype.element_ty)
        store_tile(query_matrix(out, sequence, head), first, result, META.described and not META.nvidia, channel)
    is_first = (split == 0) & (own_slice == 0)
    tl.store(lse.data + query_offset(lse, sequence, head) + query, lses, (query < sequence.queries) & is_first)
