"""The decode kernel: attention for sequences of up to DECODE_QUERIES queries, which is bound by reading K and V."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest, smallest
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu._nibbles import raised_halves
from tritonark.kernels.gpu._tiles import LEAST_WIDTH, Matrix, Tiles, load_tile, open_tiles, store_tile
from tritonark.kernels.gpu.attention._config import MOST_DECODE_SPLITS, AttentionConfig
from tritonark.kernels.gpu.attention._masks import KEY_MASK, any_of, block_row, ends_kept, keys_shown
from tritonark.kernels.gpu.attention._problem import DECODE_QUERIES, Rows, Sequences, load_rows, locate, query_offset
from tritonark.kernels.gpu.attention._scores import Keys, Meta, Operands, Queries, make_queries, open_keys
from tritonark.kernels.gpu.attention._softmax import State, attend, new_state
from tritonark.kernels.gpu.attention._split_k import (
    Parts,
    combine_splits,
    new_parts,
    of_slice,
    store_part,
    store_part_as_block,
)

_LEAST_SPLIT_KEYS = 256
_WORD = tl.constexpr(32)


@triton.jit
def _gathered(q: Rows, offsets: tl.tensor, wanted: tl.tensor, room: tl.tensor, META: tl.constexpr) -> Tiles:
    """Copies rows of Q into a matrix of the program's own."""
    PITCH: tl.constexpr = META.pieces * META.width + LEAST_WIDTH
    pitch, start = tl.full([], PITCH, tl.int64), room + tl.program_id(0).to(tl.int64) * (META.block_m * PITCH)
    own = Matrix(start, tl.full([], META.block_m, tl.int32), pitch, pitch)
    for piece in range(META.pieces):
        store_tile(own, 0, load_rows(q, offsets, wanted, META.width, piece * META.width), False, piece * META.width)
    tl.debug_barrier()
    return open_tiles(own, META.block_m, META.width, META.described)


@triton.jit
def _load_queries(
    q: Rows, offsets: tl.tensor, wanted: tl.tensor, room: tl.tensor, META: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`Queries.low` and `high`."""
    if META.pieces > 1:
        tiles = _gathered(q, offsets, wanted, room, META)
        return tiles, tiles
    elif META.tail:
        return load_rows(q, offsets, wanted, META.width), load_rows(q, offsets, wanted, META.tail, META.width)
    else:
        if (
            META.described and not META.nvidia
        ):  # Intel would fetch gathered rows from shared memory each step, and spill
            x = load_tile(_gathered(q, offsets, wanted, room, META), 0, 0, META.block_m, META.width, True)
        else:
            x = load_rows(q, offsets, wanted, META.width)
        low, high = raised_halves(x, META.nvidia) if META.unpacks else (x, x)
        return low, high


@triton.jit
def _kept_steps(queries: Queries, keys: Keys, step: tl.tensor, end: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Which steps before `end` the block mask keeps for some row, and a mask of keys does not hide wholly."""
    kept, first = step < end, step * META.block_n
    if META.blocks:
        early, late = ends_kept(keys.blocks, queries.block_rows, keys.sequence, first[None, :], META.block_n)
        kept &= any_of(early | late, 0)
    if META.mask == KEY_MASK:
        key = first[:, None] + tl.arange(0, META.block_n)[None, :]
        kept = any_of(keys_shown(keys.mask, queries.mask_offsets, keys.sequence, key, kept[:, None], KEY_MASK), 1)
    return kept


@triton.jit
def _attend_kept(
    state: State, queries: Queries, keys: Keys, start: tl.tensor, end: tl.tensor, META: tl.constexpr
) -> State:
    """Skips hidden steps by walking the set bits of a word, so that the loop has no branch and stays pipelined."""
    for base in range(start, end, _WORD):
        kept = _kept_steps(queries, keys, base + tl.arange(0, _WORD), end, META).to(tl.int32)
        bits = tl.sum(kept << tl.arange(0, _WORD))
        for _ in range(tl.sum(kept)):
            lowest = ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127  # by its exponent
            state = attend(state, queries, keys, (base + lowest) * META.block_n, True, META)
            bits &= bits - 1
    return state


@Kernel
@triton.jit
def _decode(sequences: Sequences, operands: Operands, parts: Parts, gathered: tl.tensor, META: tl.constexpr) -> None:
    """Flash-Decoding (Dao et al., 2023): online softmax with split-K over the keys.

        q: [batch, head, query, dim]; k, v: [batch, key head, key, dim or value dim]

    A program takes one split of a key head's keys, for one slice of V. Its tile's rows are the queries of all the
    heads that share that head. It leaves its part of their softmax in `parts`, for `_combine_splits`.

        gathered: for Intel GPUs and for pieces, room for each program's tile of queries
    """
    BLOCK_IO: tl.constexpr = META.described and not META.nvidia
    tiles, splits = tl.cdiv(parts.rows, META.block_m), parts.splits
    program, own_slice = tl.program_id(0) // META.slices, tl.program_id(0) % META.slices if META.slices > 1 else 0
    item, split, tile = program // tiles // splits, program // tiles % splits, program % tiles
    sequence, kv_head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    if (sequence.queries > DECODE_QUERIES) | (tile * META.block_m >= sequences.group * sequence.queries):
        return

    row = (tile * META.block_m).to(tl.int32) + tl.arange(0, META.block_m)
    wanted = row < sequences.group * sequence.queries
    heads, positions = kv_head * sequences.group + tl.where(wanted, row // sequence.queries, 0), row % sequence.queries
    q, q_scales, mask = operands.q, operands.q_scales, operands.mask
    low, high = _load_queries(q, query_offset(q, sequence, heads) + positions * q.row_stride, wanted, gathered, META)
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
    block_rows = block_row(operands.blocks, sequence, heads, 0)[:, None] if META.blocks else 0
    queries = make_queries(operands, low, high, scales, positions, mask_offsets, scales, scales, block_rows, META)
    keys = open_keys(operands, sequence, 0, kv_head, own_slice * META.value_dim, 0, 0, 0, META)

    state, steps = new_state(META), tl.cdiv(sequence.keys, META.block_n)
    start, end = (split * steps // splits).to(tl.int32), ((split + 1) * steps // splits).to(tl.int32)
    if META.listed:
        state = _attend_kept(state, queries, keys, start, end, META)
    else:
        for step in range(start, end):
            state = attend(state, queries, keys, step * META.block_n, True, META)
    item = of_slice(sequences, item, own_slice)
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
    tiles = sequences.total * sequences.kv_heads * ceil_div(rows, meta.block_m) * meta.slices
    keys = smallest(sequences.max_keys, sequences.left + sequences.right + DECODE_QUERIES.value)
    splits = smallest(config.programs * gpu.processors // tiles, keys // _LEAST_SPLIT_KEYS, MOST_DECODE_SPLITS)
    parts = new_parts(plan, sequences, rows, largest(splits, 1), meta)
    programs, gathered = tiles * parts.splits, operands.q.data
    if meta.pieces > 1 or (meta.described and not meta.nvidia):
        pitch = meta.pieces * meta.width + LEAST_WIDTH.value
        gathered = plan.empty(programs, meta.block_m, pitch, dtype=gathered.dtype)
    _decode.on(gpu, meta, config.options).launch(plan, programs, sequences, operands, parts, gathered)
    combine_splits(plan, sequences, parts, operands.sinks, out, lse, meta, gpu, prefilled=False)
