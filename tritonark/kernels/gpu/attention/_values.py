"""Narrows V for a faster P.V, to bfloat16 or FP8. Results are padded.

FP8 has a scale for each channel, from a first pass over the keys that some query sees. The matrix units want it
transposed, and each 16 keys lie in the order in which a thread holds their scores: see `in_byte_order`.

    peaks: the bits of float32 [sequence, key head, slice, dim], the largest finite magnitudes
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._arithmetic import finite
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu._tiles import aligned, padded_width
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    ROW_TILE,
    Rows,
    Sequences,
    Tiling,
    key_offset,
    load_rows,
    locate_keys,
    padded_shape,
    rows_of,
    store_rows,
    tiling_of,
)
from tritonark.kernels.gpu.attention._seen import is_masked, is_seen

FP8_MAX = tl.constexpr(448.0)
_BFLOAT16_MAX = tl.constexpr(torch.finfo(torch.bfloat16).max)
_TINY = tl.constexpr(1e-35)  # the least peak whose reciprocal, times FP8_MAX, is finite
_PEAK_TILES = tl.constexpr(2)


class _Meta(NamedTuple):
    dim: int  # channels at a time
    slices: int  # of those
    masked: bool


@triton.jit
def in_byte_order(x: tl.tensor) -> tl.tensor:
    """Reorders the keys of [rows, keys]. On NVIDIA, this is how scores become an 8-bit operand without moving."""
    ROWS: tl.constexpr = x.shape[0]
    KEYS: tl.constexpr = x.shape[1]
    return tl.reshape(tl.permute(tl.reshape(x, [ROWS, KEYS // 16, 2, 4, 2]), [0, 1, 3, 2, 4]), [ROWS, KEYS])


@triton.jit
def store_transposed(result: Rows, offset: tl.tensor, key: tl.tensor, first_channel: tl.tensor, x: tl.tensor) -> None:
    """Writes bytes [key, channel] to the head at `offset`, as [channel, key] and `in_byte_order`."""
    channels = (tl.arange(0, x.shape[1]) + first_channel)[:, None] * aligned(result.channel_stride, result.data)
    tl.store(result.data + aligned(offset, result.data) + channels + key[None, :], in_byte_order(tl.trans(x)))


@triton.jit
def fp8_scales(peaks: tl.tensor, item: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """`item` counts the slices of all heads."""
    peak = tl.load(peaks + item.to(tl.int64) * DIM + tl.arange(0, DIM)).to(tl.float32, bitcast=True)
    return tl.maximum(peak, _TINY) / FP8_MAX


@Kernel
@triton.jit
def _find_peaks(
    sequences: Sequences, tiling: Tiling, v: Rows, seen: Rows, peaks: tl.tensor, META: tl.constexpr
) -> None:
    """Per-channel absmax of v [batch, key head, key, dim], into `peaks`, which start as zeros.

    A program takes _PEAK_TILES tiles of one head's keys, and adds its result with an atomic maximum.
    """
    sequence, kv_head, start = locate_keys(sequences, tiling, _PEAK_TILES * ROW_TILE)
    item = sequence.number * sequences.kv_heads + kv_head
    for part in range(META.slices):
        largest = tl.zeros([ROW_TILE, META.dim], tl.float32)
        for first in range(start, tl.minimum(start + _PEAK_TILES * ROW_TILE, sequence.keys), ROW_TILE):
            key = first + tl.arange(0, ROW_TILE)
            wanted = is_seen(seen, sequence, kv_head, key, META.masked)
            offsets = key_offset(v, sequence, kv_head) + key * v.row_stride
            x = load_rows(v, offsets, wanted, META.dim, part * META.dim).to(tl.float32)
            largest = tl.where(finite(x), tl.maximum(largest, tl.abs(x)), largest)
        bits = tl.max(largest, 0).to(tl.int32, bitcast=True)
        tl.atomic_max(peaks + (item * META.slices + part) * META.dim + tl.arange(0, META.dim), bits, sem="relaxed")


@Kernel
@triton.jit
def _narrow(sequences: Sequences, tiling: Tiling, v: Rows, peaks: tl.tensor, result: Rows, META: tl.constexpr) -> None:
    """Rounds V to bfloat16, or to FP8 with SageAttention2's scale for each channel (arXiv:2411.10958).

    A program takes ROW_TILE keys of one head of v [batch, key head, key, dim]. FP8 is stored [..., dim, key].
    """
    sequence, kv_head, first = locate_keys(sequences, tiling, ROW_TILE)
    item = sequence.number * sequences.kv_heads + kv_head
    if (sequence.queries > DECODE_QUERIES) & (first < sequence.keys):
        key = first + tl.arange(0, ROW_TILE)
        wanted = key < sequence.keys
        for part in range(META.slices):
            offsets = key_offset(v, sequence, kv_head) + key * v.row_stride
            x = load_rows(v, offsets, wanted, META.dim, part * META.dim).to(tl.float32)
            target = key_offset(result, sequence, kv_head)
            if result.data.dtype.element_ty == tl.bfloat16:
                x = tl.where(finite(x), tl.clamp(x, -_BFLOAT16_MAX, _BFLOAT16_MAX), x)
                store_rows(result, target + key * result.row_stride, wanted, x, part * META.dim)
            else:
                gains = 1.0 / fp8_scales(peaks, item * META.slices + part, META.dim)
                scaled = tl.clamp(x * gains[None, :], -FP8_MAX, FP8_MAX)
                narrow = tl.where(finite(x), scaled, float("nan")).to(tl.float8e4nv)
                store_transposed(result, target, key, part * META.dim, narrow)


def narrow_values(
    plan: Plan, call: AttentionCall, sequences: Sequences, seen: Rows, dtype: torch.dtype, dim: int, gpu: Gpu
) -> tuple[Rows, Buffer]:
    """V in `dtype`, and the peaks. `dim` is the channels of a slice."""
    v, (batch, heads, keys) = rows_of(call.v), padded_shape(call.v, sequences)
    options, slices = Options.for_tile(ROW_TILE.value * dim, 64, gpu), ceil_div(v.width, dim)
    if dtype == torch.bfloat16:
        peaks = plan.empty(1, dtype=torch.int32)
        result = plan.empty(batch, heads, keys, padded_width(v.width, 2, gpu), dtype=dtype)
    else:
        peaks = plan.empty(sequences.total, heads, slices * dim, dtype=torch.int32)
        plan.in_torch(torch.Tensor.zero_, peaks)
        result = plan.empty(batch, heads, slices * dim, keys, dtype=dtype).mT
        tiling = tiling_of(sequences, call.v.shape[2], sequences.max_keys, _PEAK_TILES.value * ROW_TILE.value)
        find = _find_peaks.on(gpu, _Meta(dim, slices, is_masked(call)), options)
        find.launch(plan, heads * tiling.total, sequences, tiling, v, seen, peaks)
    rows = rows_of(result, padded=True)
    tiling = tiling_of(sequences, call.v.shape[2], sequences.max_keys, ROW_TILE.value)
    narrow = _narrow.on(gpu, _Meta(dim, slices, False), options)
    narrow.launch(plan, heads * tiling.total, sequences, tiling, v, peaks, rows)
    return rows, peaks
