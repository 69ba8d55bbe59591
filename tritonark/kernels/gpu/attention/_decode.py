"""The decode kernel: attention for sequences of up to DECODE_QUERIES queries, which is bound by reading K and V."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest, smallest
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._config import MOST_DECODE_SPLITS, AttentionConfig
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._nibbles import raised_halves
from tritonark.kernels.gpu._tiles import LEAST_WIDTH, Matrix, load_tile, open_tiles, store_tile
from tritonark.kernels.gpu.attention._problem import DECODE_QUERIES, Rows, Sequences, load_rows, locate, query_offset
from tritonark.kernels.gpu.attention._scores import KEY_MASK, Meta, Operands, make_queries, open_keys
from tritonark.kernels.gpu.attention._softmax import attend, new_state
from tritonark.kernels.gpu.attention._split_k import Parts, combine_splits, new_parts, store_part, store_part_as_block

_LEAST_SPLIT_KEYS = 256


@triton.jit
def _as_block_read(x: tl.tensor, gathered: tl.tensor) -> tl.tensor:
    """`x`, by way of memory. Intel's compiler would fetch gathered rows from shared memory in every step, and spill."""
    ROWS: tl.constexpr = x.shape[0]
    PITCH: tl.constexpr = x.shape[1] + LEAST_WIDTH
    pitch, start = tl.full([], PITCH, tl.int64), gathered + tl.program_id(0).to(tl.int64) * (ROWS * PITCH)
    own = Matrix(start, tl.full([], ROWS, tl.int32), pitch, pitch)
    store_tile(own, 0, x, False)
    tl.debug_barrier()
    return load_tile(open_tiles(own, ROWS, x.shape[1], True), 0, 0, ROWS, x.shape[1], True)


@Kernel
@triton.jit
def _decode(sequences: Sequences, operands: Operands, parts: Parts, gathered: tl.tensor, META: tl.constexpr) -> None:
    """Flash-Decoding (Dao et al., 2023): online softmax with split-K over the keys.

        q: [batch, head, query, dim]; k, v: [batch, key head, key, dim or value dim]

    A program takes one split of a key head's keys. Its tile's rows are the queries of all the heads that share that
    head. It leaves its part of their softmax in `parts`, for `_combine_splits`.

        gathered: for Intel GPUs, room for each program's tile of queries
    """
    BLOCK_IO: tl.constexpr = META.described and not META.nvidia
    tiles, splits = tl.cdiv(parts.rows, META.block_m), parts.splits
    item, split, tile = (
        tl.program_id(0) // tiles // splits,
        tl.program_id(0) // tiles % splits,
        tl.program_id(0) % tiles,
    )
    sequence, kv_head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    if (sequence.queries > DECODE_QUERIES) | (tile * META.block_m >= sequences.group * sequence.queries):
        return

    row = (tile * META.block_m).to(tl.int32) + tl.arange(0, META.block_m)
    wanted = row < sequences.group * sequence.queries
    heads, positions = kv_head * sequences.group + tl.where(wanted, row // sequence.queries, 0), row % sequence.queries
    q, q_scales, mask = operands.q, operands.q_scales, operands.mask
    tile_of_q = load_rows(q, query_offset(q, sequence, heads) + positions * q.row_stride, wanted, META.width)
    if BLOCK_IO:
        tile_of_q = _as_block_read(tile_of_q, gathered)
    scales = tl.full([META.block_m], 1.0, tl.float32)
    if META.scaled:
        scales = tl.load(
            q_scales.data
            + query_offset(q_scales, sequence, heads)
            + positions // operands.scale_block * q_scales.row_stride
        )
    if META.mask == KEY_MASK:
        mask_offsets = query_offset(mask, sequence, 0)
    else:
        mask_offsets = query_offset(mask, sequence, heads) + positions * mask.row_stride
    low, high = raised_halves(tile_of_q, META.nvidia) if META.unpacks else (tile_of_q, tile_of_q)
    queries = make_queries(operands, low, high, scales, positions, mask_offsets, scales, META)
    keys = open_keys(operands, sequence, 0, kv_head, 0, 0, 0, META)

    state, steps = new_state(META), tl.cdiv(sequence.keys, META.block_n)
    for step in range((split * steps // splits).to(tl.int32), ((split + 1) * steps // splits).to(tl.int32)):
        state = attend(state, queries, keys, step * META.block_n, True, META)
    if BLOCK_IO:
        first = tile * META.block_m
        store_part_as_block(parts, item, first, split, sequences.group * sequence.queries - first, state)
    else:
        store_part(parts, item, row, split, wanted, state)


def decode_rows(sequences: Sequences) -> int:
    rows: int = sequences.group * smallest(sequences.max_queries, DECODE_QUERIES.value)
    return rows


def launch_decode(
    plan: Plan,
    sequences: Sequences,
    operands: Operands,
    meta: Meta,
    config: AttentionConfig,
    out: Rows,
    lse: Rows,
    gpu: Gpu,
) -> None:
    rows = decode_rows(sequences)
    tiles = sequences.total * sequences.kv_heads * ceil_div(rows, meta.block_m)
    keys = smallest(sequences.max_keys, sequences.left + sequences.right + DECODE_QUERIES.value)
    splits = smallest(config.programs * gpu.processors // tiles, keys // _LEAST_SPLIT_KEYS, MOST_DECODE_SPLITS)
    parts = new_parts(plan, sequences, rows, largest(splits, 1), meta)
    programs, gathered = tiles * parts.splits, operands.q.data
    if meta.described and not meta.nvidia:
        gathered = plan.empty(programs, meta.block_m, meta.width + LEAST_WIDTH.value, dtype=gathered.dtype)
    _decode.on(gpu, meta, config.options).launch(plan, programs, sequences, operands, parts, gathered)
    combine_splits(plan, sequences, parts, out, lse, meta, gpu, prefilled=False)
