"""P.V in int8: how V is quantized, and how a step of softmax multiplies by it. docs/accuracy.md gives the recipe.

v[key, channel] = mean[channel] + integer[key, channel] * scale[key] / factor[channel]

integers: int8 [batch, key head, key, dim], padded, in the order and layout that the matrix units want
scales.keys: float32 [batch, key head, key], padded; NaN for a row that is not finite
scales.channels: float32 [sequence, key head, 2, padded dim], see _MEAN and _FACTORS
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, power_of_two
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import HEADROOM, LEAST_PEAK, ROUNDER, nearest_integer
from tritonark.kernels.gpu._arithmetic import finite, largest_magnitude, multiply
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu._tiles import padded_width
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    ROW_TILE,
    Rows,
    Sequences,
    Tiling,
    key_offset,
    load_rows,
    locate,
    locate_keys,
    padded_shape,
    rows_of,
    store_rows,
    tiling_of,
)
from tritonark.kernels.gpu.attention._scores import Keys, ValueScales, of_keys
from tritonark.kernels.gpu.attention._seen import is_masked
from tritonark.kernels.gpu.attention._smoothing import (
    mean_of,
    mean_square,
    relative,
    sample_keys,
    sample_rows,
    typical_rows,
)
from tritonark.kernels.gpu.attention._values import in_byte_order, store_transposed

_MEAN, _FACTORS = map(tl.constexpr, range(2))
_LEVELS = tl.constexpr(127.0)  # of weights too, since Triton's dots take no unsigned bytes
_LEAST_BITS = tl.constexpr(int(np.float32(LEAST_PEAK.value).view(np.uint32)))


class _Sample(NamedTuple):
    dim: int
    sample: int
    masked: bool


class _Meta(NamedTuple):
    value_dim: int  # channels at a time
    slices: int  # of those
    values_transposed: bool


@triton.jit
def _channels_at(
    scales: ValueScales, item: tl.tensor, WHICH: tl.constexpr, first: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return scales.channels + (item.to(tl.int64) * 2 + WHICH) * scales.dim + first + tl.arange(0, DIM)


@triton.jit
def _in_dpas_order(x: tl.tensor) -> tl.tensor:
    """As `in_byte_order`. An Intel lane holds scores j and j + 16, but bytes 2 j and 2 j + 1 of an operand."""
    ROWS: tl.constexpr = x.shape[0]
    KEYS: tl.constexpr = x.shape[1]
    return tl.reshape(tl.permute(tl.reshape(x, [ROWS, KEYS // 32, 2, 16]), [0, 1, 3, 2]), [ROWS, KEYS])


@triton.jit
def add_int8_products(
    sums: tl.tensor, weights: tl.tensor, v: tl.tensor, keys: Keys, first: tl.tensor, META: tl.constexpr
) -> tl.tensor:
    """Folds each key's scale into its weights, and rounds those with a scale for each row of this step."""
    folded = weights * of_keys(keys.value_scales, keys, first, META)
    bits = tl.max(folded.to(tl.uint32, bitcast=True), 1)  # as bits, NaN is the largest
    peak = tl.maximum(bits, _LEAST_BITS).to(tl.float32, bitcast=True)
    root = tl.rsqrt(peak)  # a division would also guard against divisors that cannot occur
    integers = tl.fma(folded, (root * root * _LEVELS)[:, None], ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    if META.values_transposed:
        products = multiply(in_byte_order(integers), tl.trans(v), None)
    else:
        products = multiply(_in_dpas_order(integers), v, None)
    return tl.fma(products.to(tl.float32), (peak * (1.0 / _LEVELS))[:, None], sums)


@triton.jit
def restored(sums: tl.tensor, total: tl.tensor, scales: ValueScales, item: tl.tensor, first: tl.tensor) -> tl.tensor:
    """The sums of the channels from `first`, as if of V itself."""
    mean = tl.load(_channels_at(scales, item, _MEAN, first, sums.shape[1]))
    factors = tl.load(_channels_at(scales, item, _FACTORS, first, sums.shape[1]))
    return tl.fma(sums, (1.0 / factors)[None, :], total[:, None] * mean[None, :])


@Kernel
@triton.jit
def _measure_values(sequences: Sequences, v: Rows, seen: Rows, scales: ValueScales, META: tl.constexpr) -> None:
    """SageAttention2's smoothing of V (arXiv:2411.10958), and factors that make its channels spread alike.

    A program takes a sample of the rows of one sequence's key head, as `_smoothing._measure` does.
    """
    item = tl.program_id(0)
    sequence, kv_head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    if sequence.queries > DECODE_QUERIES:
        x, wanted, _ = sample_keys(v, seen, sequence, kv_head, META)
        kept, gain = typical_rows(x, wanted)
        mean = mean_of(x, kept)
        factors = 1.0 / tl.sqrt(relative(mean_square(x - mean[None, :], kept, gain), v.width))
        tl.store(_channels_at(scales, item, _MEAN, 0, META.dim), mean)
        tl.store(_channels_at(scales, item, _FACTORS, 0, META.dim), tl.where(finite(factors), factors, 1.0) * HEADROOM)


@triton.jit
def _normalized(
    v: Rows,
    offsets: tl.tensor,
    wanted: tl.tensor,
    scales: ValueScales,
    item: tl.tensor,
    first: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    x = load_rows(v, offsets, wanted, DIM, first).to(tl.float32)
    x -= tl.load(_channels_at(scales, item, _MEAN, first, DIM))[None, :]
    return x * tl.load(_channels_at(scales, item, _FACTORS, first, DIM))[None, :]


@Kernel
@triton.jit
def _quantize_values(
    sequences: Sequences, tiling: Tiling, v: Rows, integers: Rows, scales: ValueScales, META: tl.constexpr
) -> None:
    """Per-token quantization of v [batch, key head, key, dim]. A program reads ROW_TILE keys of one head, twice."""
    DIM: tl.constexpr = META.value_dim
    sequence, kv_head, first = locate_keys(sequences, tiling, ROW_TILE)
    item = sequence.number * sequences.kv_heads + kv_head
    if (sequence.queries > DECODE_QUERIES) & (first < sequence.keys):
        row = tl.arange(0, ROW_TILE)
        key = first + row
        offsets, wanted = key_offset(v, sequence, kv_head) + key * v.row_stride, key < sequence.keys
        peaks = tl.full([ROW_TILE], LEAST_PEAK, tl.float32)
        for channel in range(0, META.slices * DIM, DIM):
            some = largest_magnitude(_normalized(v, offsets, wanted, scales, item, channel, DIM), 1)
            peaks = tl.maximum(peaks, tl.where(finite(some), some, float("inf")))
        own = scales.keys.data + key_offset(scales.keys, sequence, kv_head)
        tl.store(own + key, tl.where(finite(peaks), peaks / _LEVELS, float("nan")))

        target = key_offset(integers, sequence, kv_head)
        for channel in range(0, META.slices * DIM, DIM):
            x = _normalized(v, offsets, wanted, scales, item, channel, DIM) * tl.fdiv(_LEVELS, peaks)[:, None]
            rounded = nearest_integer(x).to(tl.int8)
            if META.values_transposed:
                store_transposed(integers, target, key, channel, rounded)
            else:  # see `_in_dpas_order`
                place = first + row // 32 * 32 + row % 16 * 2 + row // 16 % 2
                store_rows(integers, target + place * integers.row_stride, place >= 0, rounded, channel)


def quantize_values(
    plan: Plan, call: AttentionCall, sequences: Sequences, seen: Rows, dim: int, gpu: Gpu
) -> tuple[Rows, ValueScales]:
    """`dim` is the channels of a slice."""
    v, (batch, heads, keys) = rows_of(call.v), padded_shape(call.v, sequences)
    slices, padded = ceil_div(v.width, dim), power_of_two(v.width, dim)
    channels = plan.empty(sequences.total, heads, 2, padded)
    scales = ValueScales(rows_of(plan.empty(batch, heads, keys), padded=True), channels, padded)
    sample = _Sample(padded, sample_rows(padded), is_masked(call))
    measure = _measure_values.on(gpu, sample, Options.for_tile(sample.sample * padded, 32, gpu))
    measure.launch(plan, sequences.total * heads, sequences, v, seen, scales)

    if gpu.intel:
        integers = plan.empty(batch, heads, keys, padded_width(v.width, 1, gpu), dtype=torch.int8)
    else:
        integers = plan.empty(batch, heads, slices * dim, keys, dtype=torch.int8).mT
    rows, tiling = (
        rows_of(integers, padded=True),
        tiling_of(sequences, v.data.shape[2], sequences.max_keys, ROW_TILE.value),
    )
    kernel = _quantize_values.on(
        gpu, _Meta(dim, slices, not gpu.intel), Options.for_tile(ROW_TILE.value * dim, 32, gpu)
    )
    kernel.launch(plan, heads * tiling.total, sequences, tiling, v, rows, scales)
    return rows, scales
