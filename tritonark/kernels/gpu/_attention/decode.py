"""Attention for sequences of up to DECODE_QUERIES queries, which is bound by reading K and V.

A tile's rows are the queries of all the heads that share a key head. The keys are split among programs, and a second
kernel joins the parts in a fixed order.

    parts: float32 [sequence, key head, row, split], for each field of `State`; `sums` has a last axis of channels
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark._gpus import Gpu
from tritonark._sizes import ceil_div
from tritonark.kernels.gpu._attention.problem import (
    DECODE_QUERIES,
    Rows,
    Sequences,
    load_rows,
    locate,
    query_offset,
    store_rows,
)
from tritonark.kernels.gpu._attention.scores import HIDDEN, KEY_MASK, Operands, Plan, make_queries, open_keys
from tritonark.kernels.gpu._attention.softmax import (
    State,
    attend,
    finite_level,
    log_sum_exp,
    new_state,
    normalized,
    power,
)
from tritonark.kernels.gpu._config import AttentionConfig
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu._nibbles import signed_halves

_MOST_SPLITS = tl.constexpr(64)
_LEAST_SPLIT_KEYS = 256


class _JoinPlan(NamedTuple):
    value_dim: int
    additive: bool


@Kernel
@triton.jit
def _decode(
    sequences: Sequences, operands: Operands, rows: tl.tensor, splits: tl.tensor, parts: State, PLAN: tl.constexpr
) -> None:
    tiles = tl.cdiv(rows, PLAN.block_m)
    item, split, tile = (
        tl.program_id(0) // tiles // splits,
        tl.program_id(0) // tiles % splits,
        tl.program_id(0) % tiles,
    )
    sequence, kv_head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    if (sequence.queries > DECODE_QUERIES) | (tile * PLAN.block_m >= sequences.group * sequence.queries):
        return

    row = (tile * PLAN.block_m).to(tl.int32) + tl.arange(0, PLAN.block_m)
    wanted = row < sequences.group * sequence.queries
    heads, positions = kv_head * sequences.group + tl.where(wanted, row // sequence.queries, 0), row % sequence.queries
    q, q_scales, mask = operands.q, operands.q_scales, operands.mask
    tile_of_q = load_rows(q, query_offset(q, sequence, heads) + positions * q.row_stride, wanted, PLAN.width)
    scales = tl.full([PLAN.block_m], 1.0, tl.float32)
    if PLAN.scaled:
        scales = tl.load(
            q_scales.data
            + query_offset(q_scales, sequence, heads)
            + positions // operands.scale_block * q_scales.row_stride
        )
    if PLAN.mask == KEY_MASK:
        mask_offsets = query_offset(mask, sequence, 0)
    else:
        mask_offsets = query_offset(mask, sequence, heads) + positions * mask.row_stride
    low, high = signed_halves(tile_of_q, PLAN.nvidia) if PLAN.nibbles else (tile_of_q, tile_of_q)
    queries = make_queries(operands, low, high, scales, positions, mask_offsets, scales, PLAN)
    keys = open_keys(operands, sequence, 0, kv_head, 0, 0, 0, PLAN)

    state, steps = new_state(PLAN), tl.cdiv(sequence.keys, PLAN.block_n)
    for step in range((split * steps // splits).to(tl.int32), ((split + 1) * steps // splits).to(tl.int32)):
        state = attend(state, queries, keys, step * PLAN.block_n, True, PLAN)

    part = (item * rows + row) * splits + split
    tl.store(parts.level + part, state.level, wanted)
    tl.store(parts.total + part, state.total, wanted)
    tl.store(
        parts.sums + part[:, None] * PLAN.value_dim + tl.arange(0, PLAN.value_dim)[None, :], state.sums, wanted[:, None]
    )


@Kernel
@triton.jit
def _join(
    sequences: Sequences, rows: tl.tensor, splits: tl.tensor, parts: State, out: Rows, lse: Rows, PLAN: tl.constexpr
) -> None:
    item, row = tl.program_id(0) // rows, tl.program_id(0) % rows
    sequence, kv_head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    if (sequence.queries > DECODE_QUERIES) | (row >= sequences.group * sequence.queries):
        return

    split = tl.arange(0, _MOST_SPLITS)
    part, exists = tl.program_id(0) * splits + split, split < splits
    levels = tl.load(parts.level + part, exists, HIDDEN)
    level = tl.max(levels, 0, keep_dims=True)
    shares = power(levels - finite_level(level), PLAN)
    total = tl.sum(tl.load(parts.total + part, exists, 0.0) * shares, 0, keep_dims=True)
    sums = tl.load(
        parts.sums + part[:, None] * PLAN.value_dim + tl.arange(0, PLAN.value_dim)[None, :], exists[:, None], 0.0
    )
    result = normalized(tl.sum(sums * shares[:, None], 0, keep_dims=True), total, out.data.dtype.element_ty)

    head, query = kv_head * sequences.group + row // sequence.queries, row % sequence.queries + tl.arange(0, 1)
    store_rows(out, query_offset(out, sequence, head) + query * out.row_stride, query >= 0, result)
    tl.store(lse.data + query_offset(lse, sequence, head) + query, log_sum_exp(level, total, PLAN))


def decode_rows(sequences: Sequences) -> int:
    rows: int = sequences.group * min(sequences.max_queries, DECODE_QUERIES.value)
    return rows


def launch_decode(
    sequences: Sequences, operands: Operands, plan: Plan, config: AttentionConfig, out: Rows, lse: Rows, gpu: Gpu
) -> None:
    items, rows = sequences.total * sequences.kv_heads, decode_rows(sequences)
    programs = items * ceil_div(rows, plan.block_m)
    keys = min(sequences.max_keys, sequences.left + sequences.right + DECODE_QUERIES.value)
    splits = min(config.programs * gpu.processors // programs, keys // _LEAST_SPLIT_KEYS, _MOST_SPLITS.value) or 1
    parts = State(
        *(lse.data.new_empty(items * rows * splits * width, dtype=torch.float32) for width in (1, 1, plan.value_dim))
    )
    _decode.on(gpu, plan, config.options)(programs * splits, sequences, operands, rows, splits, parts)
    join = _join.on(
        gpu, _JoinPlan(plan.value_dim, plan.additive), Options.for_tile(_MOST_SPLITS.value * plan.value_dim, 32, gpu)
    )
    join(items * rows, sequences, rows, splits, parts, out, lse)
