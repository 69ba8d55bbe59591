"""Quantizes Q and K for `sageattn` in one pass: smooth, balance, rotate, then round with a scale for each row."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import power_of_two
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import (
    EXACT_SCORE,
    HEADROOM,
    KEY_FACTORS,
    KEY_MEAN,
    LEAST_PEAK,
    LSE_SHIFT,
    MEAN_BLOCK,
    QUERY_FACTORS,
    SCALE,
    UNDO,
    hadamard,
    nearest_integer,
)
from tritonark.kernels.gpu._arithmetic import finite, largest_magnitude
from tritonark.kernels.gpu._launch import Kernel, Options, await_earlier_kernels
from tritonark.kernels.gpu._nibbles import pack_pairs
from tritonark.kernels.gpu._tiles import aligned, padded_width
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    ROW_TILE,
    Rows,
    Sequence,
    Sequences,
    Tiling,
    key_offset,
    load_rows,
    locate_keys,
    locate_tile,
    padded_shape,
    query_offset,
    rows_of,
    tiling_of,
)
from tritonark.kernels.gpu.attention._smoothing import Statistics, channels_at, typical_rows

_TILE = 64 * 256  # the most elements at a time


class Quantized(NamedTuple):
    q: Rows
    k: Rows
    q_scales: Rows
    k_scales: Rows
    means: Rows


class _Meta(NamedTuple):
    dim: int  # padded to a power of two
    rows: int  # at a time: ROW_TILE, or fewer of a wide head
    nibbles: bool  # the integers have 4 bits
    packs: bool  # two to a byte
    transposes_keys: bool
    nvidia: bool
    early: bool


@triton.jit
def block_mean(means: Rows, sequence: Sequence, head: tl.tensor, block: tl.tensor) -> tl.tensor:
    """The offset of a block's mean."""
    row = sequence.padded_query // MEAN_BLOCK + block
    return sequence.batch * means.batch_stride + head * means.head_stride + row * means.row_stride


@triton.jit
def _load_tile(rows: Rows, offset: tl.tensor, count: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """float32 [rows, dim]. NVIDIA's shape puts 32 channels in one thread, where they rotate with no shuffle."""
    row = tl.arange(0, META.rows)
    if META.nvidia:
        runs = 32 * tl.arange(0, META.dim // 32)[:, None, None, None] + 8 * tl.arange(0, 4)[None, None, :, None]
        row, channel = row[None, :, None, None], runs + tl.arange(0, 8)[None, None, None, :]
        inside = (row < count) & (channel < aligned(rows.width.to(tl.int32), rows.data))
        x = tl.load(rows.data + aligned(offset, rows.data) + row * rows.pitch + channel, inside, 0.0)
        x = tl.reshape(tl.permute(x, [1, 0, 2, 3]), [META.rows, META.dim])
    else:
        x = load_rows(rows, offset + row * rows.pitch, row < count, META.dim)
    return x.to(tl.float32)


@triton.jit
def _round(centered: tl.tensor, factors: tl.tensor, META: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's integers, as stored, and their scale, which is NaN if the row is not finite."""
    x = hadamard(centered * (factors * HEADROOM)[None, :], 5, META.nvidia)
    peak = largest_magnitude(x, 1)
    peak = tl.where(peak < LEAST_PEAK, LEAST_PEAK, peak)
    if META.nibbles:
        # All 16 values are used: the largest element, whatever its sign, becomes -8.
        gain = tl.where(tl.max(x, 1) == peak, -8.0, 8.0) / peak
        exact = x * gain[:, None]
        integers = nearest_integer(tl.minimum(exact, 7.0))
        # This scale leaves the rounding error at right angles to the row, so large scores are not biased.
        product = tl.sum(exact * integers.to(tl.float32), 1)
        stored = pack_pairs(integers) if META.packs else integers.to(tl.int8)
        scales = tl.where(product == 0, 1.0, tl.sum(exact * exact, 1) / product) / gain
    else:
        stored, scales = nearest_integer(x * (127.0 / peak)[:, None]).to(tl.int8), peak / 127.0
    return stored, tl.where(finite(peak), scales * UNDO, float("nan"))


@triton.jit
def _store_tile(rows: Rows, offset: tl.tensor, x: tl.tensor, TRANSPOSED: tl.constexpr) -> None:
    """A wide head is stored without most of its padding."""
    row, channel = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
    corner = rows.data + aligned(offset, rows.data)
    inside = channel < aligned(rows.width, rows.data) if x.shape[0] < ROW_TILE else None
    if TRANSPOSED:
        tl.store(corner + row + channel * aligned(rows.channel_stride, rows.data), x, inside)
    else:
        tl.store(corner + row * aligned(rows.row_stride, rows.data) + channel, x, inside)


@triton.jit
def _quantize_keys(
    k: Rows,
    statistics: Statistics,
    result: Quantized,
    sequence: Sequence,
    item: tl.tensor,
    head: tl.tensor,
    first: tl.tensor,
    META: tl.constexpr,
) -> None:
    x = _load_tile(k, key_offset(k, sequence, head) + first * k.row_stride, sequence.keys - first, META)
    await_earlier_kernels(META.early)
    x -= tl.load(channels_at(statistics, item, KEY_MEAN, META.dim))[None, :]
    integers, scales = _round(x, tl.load(channels_at(statistics, item, KEY_FACTORS, META.dim)), META)
    _store_tile(
        result.k, key_offset(result.k, sequence, head) + first * result.k.row_stride, integers, META.transposes_keys
    )
    tl.store(
        result.k_scales.data + key_offset(result.k_scales, sequence, head) + first + tl.arange(0, META.rows), scales
    )


@triton.jit
def _mean_at(means: Rows, sequence: Sequence, head: tl.tensor, query: tl.tensor, META: tl.constexpr) -> tl.tensor:
    offset = aligned(block_mean(means, sequence, head, query // MEAN_BLOCK), means.data)
    return means.data + offset + tl.arange(0, META.dim)


@triton.jit
def _store_mean(
    q: Rows, means: Rows, sequence: Sequence, head: tl.tensor, first: tl.tensor, META: tl.constexpr
) -> None:
    """Of a block of queries, in their dtype: any mean serves, and with this one the correction is a plain dot.

    `_load_tile` puts each row in another thread, which is slow to sum. So this reads the rows by itself, and hands the
    mean over through memory, or Triton would move the sum back to that layout.
    """
    sums, count = tl.zeros([META.dim], tl.float32), tl.zeros([], tl.float32)
    for start in range(0, MEAN_BLOCK, META.rows):
        query = first + start + tl.arange(0, META.rows)
        offsets, wanted = query_offset(q, sequence, head) + query * q.pitch, query < sequence.queries
        x = load_rows(q, offsets, wanted, META.dim).to(tl.float32)
        kept, _ = typical_rows(x, wanted)
        sums, count = sums + tl.sum(tl.where(kept[:, None], x, 0.0), 0), count + tl.sum(kept.to(tl.float32))
    tl.store(_mean_at(means, sequence, head, first, META), sums / tl.maximum(count, 1.0))
    tl.debug_barrier()


@triton.jit
def _exact_row(
    k: Rows, statistics: Statistics, sequence: Sequence, item: tl.tensor, kv_head: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """float32 [dim] of the key that INT4 scores exactly. As a tile of one row, it would impose its layout on Q's."""
    key, channel = tl.load(statistics.exact_keys + item), tl.arange(0, META.dim)
    row = k.data + aligned(key_offset(k, sequence, kv_head) + key * k.row_stride, k.data)
    return tl.load(row + channel, (key < sequence.keys) & (channel < aligned(k.width, k.data)), 0.0).to(tl.float32)


@triton.jit
def _quantize_queries(
    q: Rows,
    k: Rows,
    statistics: Statistics,
    result: Quantized,
    sequence: Sequence,
    item: tl.tensor,
    head: tl.tensor,
    kv_head: tl.tensor,
    first: tl.tensor,
    META: tl.constexpr,
) -> None:
    query, q_scales = first + tl.arange(0, META.rows), result.q_scales
    terms = q_scales.data + query_offset(q_scales, sequence, head) + query * q_scales.row_stride
    x = _load_tile(q, query_offset(q, sequence, head) + first * q.row_stride, sequence.queries - first, META)
    await_earlier_kernels(META.early)
    if META.nibbles:
        exact_scores = tl.sum(x * _exact_row(k, statistics, sequence, item, kv_head, META)[None, :], 1)
        x -= tl.load(_mean_at(result.means, sequence, head, first, META)).to(tl.float32)[None, :]
    shifts = tl.sum(x * tl.load(channels_at(statistics, item, KEY_MEAN, META.dim))[None, :], 1)
    tl.store(terms + LSE_SHIFT, shifts)
    if META.nibbles:
        tl.store(terms + EXACT_SCORE, exact_scores - shifts)
    integers, scales = _round(x, tl.load(channels_at(statistics, item, QUERY_FACTORS, META.dim)), META)
    _store_tile(result.q, query_offset(result.q, sequence, head) + first * result.q.row_stride, integers, False)
    tl.store(terms + SCALE, scales)


@Kernel
@triton.jit
def _quantize(
    sequences: Sequences,
    of_queries: Tiling,
    of_keys: Tiling,
    q: Rows,
    k: Rows,
    statistics: Statistics,
    result: Quantized,
    META: tl.constexpr,
) -> None:
    """Per-token quantization after a Hadamard rotation of every 32 channels, as in QuaRot (arXiv:2404.00456).

    A program takes ROW_TILE rows of one head. The first programs take K, and the rest Q. All results are padded.
    Started early, it reads its rows while the statistics are still being measured.

        q: int8 [batch, head, query, dim], or nibbles in uint8 [..., dim / 2]; k likewise, and transposed on Intel GPUs
        q_scales: float32 [batch, head, query, 3], see SCALE, LSE_SHIFT and EXACT_SCORE; k_scales: [batch, head, key]
        means, for INT4: [batch, head, query / MEAN_BLOCK, dim], in Q's dtype
    """
    index = tl.program_id(0) - (sequences.kv_heads * of_keys.total).to(tl.int32)
    if index < 0:
        sequence, head, first = locate_keys(sequences, of_keys, ROW_TILE)
        if (sequence.queries > DECODE_QUERIES) & (first < sequence.keys):
            for part in range(0, ROW_TILE, META.rows):
                item = sequence.number * sequences.kv_heads + head
                _quantize_keys(k, statistics, result, sequence, item, head, first + part, META)
    else:
        tiles = of_queries.total.to(tl.int32)
        sequence, first = locate_tile(sequences, of_queries, index % tiles, ROW_TILE, False)
        head = index // tiles
        if sequence.queries > tl.maximum(first, DECODE_QUERIES):
            kv_head = head // sequences.group.to(tl.int32)
            item = sequence.number * sequences.kv_heads + kv_head
            if META.nibbles:
                _store_mean(q, result.means, sequence, head, first, META)
            for part in range(0, ROW_TILE, META.rows):
                _quantize_queries(q, k, statistics, result, sequence, item, head, kv_head, first + part, META)


def quantize(
    plan: Plan, call: AttentionCall, sequences: Sequences, statistics: Statistics, dim: int, packs: bool, gpu: Gpu
) -> Quantized:
    """Q and K get `dim` channels."""
    nibbles, new = call.bits == 4, plan.empty
    width, dtype = (dim // 2, torch.uint8) if packs else (dim, torch.int8)
    padded = power_of_two(dim)
    meta = _Meta(
        padded, min(_TILE // padded, ROW_TILE.value), nibbles, packs, gpu.intel, gpu.nvidia, gpu.launches_early
    )
    queries, keys = padded_shape(call.q, sequences), padded_shape(call.k, sequences)
    tensors = (
        new(*queries, padded_width(width, 1, gpu), dtype=dtype),
        new(*keys[:2], width, keys[2], dtype=dtype).mT if gpu.intel else new(*keys, width, dtype=dtype),
        new(*queries, 3),
        new(*keys),
        new(*queries[:2], queries[2] // MEAN_BLOCK.value if nibbles else 1, padded, dtype=call.q.dtype).narrow(
            3, 0, dim
        ),
    )
    result = Quantized(*(rows_of(x, padded=True) for x in tensors))
    of_queries = tiling_of(sequences, call.q.shape[2], sequences.max_queries, ROW_TILE.value)
    of_keys = tiling_of(sequences, call.k.shape[2], sequences.max_keys, ROW_TILE.value)
    programs = queries[1] * of_queries.total + keys[1] * of_keys.total
    options = Options.for_tile(meta.rows * padded, 64, gpu)._replace(early=meta.early)
    kernel = _quantize.on(gpu, meta, options)
    kernel.launch(plan, programs, sequences, of_queries, of_keys, rows_of(call.q), rows_of(call.k), statistics, result)
    return result
