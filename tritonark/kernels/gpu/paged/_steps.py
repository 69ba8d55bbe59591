"""The steps of a paged attention call.

1. `_check.py` checks its offsets, lengths and pages.
2. `_rows.py` rotates the queries, if the cache is quantized.
3. `_attend.py` attends, to a split of the keys in each program.
4. `_rows.py` combines the splits.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import torch

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest, power_of_two, smallest
from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._calls import PagedCall
from tritonark.kernels._pages import padded_dim, rotation_of, strided
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Options
from tritonark.kernels.gpu.attention._scores import ABSENT, LOG2_E, Sinks
from tritonark.kernels.gpu.attention._softcap import cap_of
from tritonark.kernels.gpu.attention._split_k import Parts
from tritonark.kernels.gpu.paged._attend import Meta, Operands, paged_attention
from tritonark.kernels.gpu.paged._check import Checked
from tritonark.kernels.gpu.paged._rows import Center, RowMeta, finish_rows, rotate_queries

_LEAST_SPLIT_KEYS, _MOST_SPLITS = 128, 256
_WIDEST_PART = 128


class _Config(NamedTuple):
    block_m: int
    block_n: int
    options: Options
    programs: int  # for each processor, by splitting the keys


def _config_of(call: PagedCall, rows: int, gpu: Gpu) -> _Config:
    """For `rows` in the longest sequence."""
    key_bytes = sum(power_of_two(x.shape[3], 16) * x.itemsize for x in (call.k_pages, call.v_pages))
    is_plain = max(call.q.shape[2], call.value_dim) <= _WIDEST_PART and call.k_pages.dtype != torch.float32
    is_tall = is_plain and bool(rows > 32)
    if gpu.intel:
        if is_tall:
            return _Config(64, 16 if call.k_bits else 32, Options(8, 2, 256), 8)
        return _Config(16, 16, Options(4, 2, 256), 8) if is_plain else _Config(8, 16, Options(8, 1, 256), 8)
    if not is_plain:
        return _Config(16, 32 if key_bytes <= 1024 else 16, Options(4, 3 if key_bytes <= 1024 else 1), 8)
    if call.k_bits:  # Triton 3.6 gave wrong sums of these parts with Hopper's own dots, which take four warps
        return _Config(32, 64, Options(2, 3), 8) if is_tall else _Config(16, 32, Options(1, 5), 8)
    return _Config(64, 64, Options(4, 3), 4) if is_tall else _Config(16, 128, Options(4, 3), 8)


def _row_meta(heads: int, dim: int, bits: int) -> RowMeta:
    stored = padded_dim(dim) if bits else dim
    return RowMeta(heads, dim, stored, power_of_two(stored), rotation_of(dim) if bits else 0)


def _units(pages: Buffer, bits: int) -> tuple[Buffer, tuple[int, int, int, int]]:
    """The pages as units, and `Meta`'s four numbers for them."""
    units, fields = (pages.view(torch.int16), 16 // bits) if bits else (pages, 1)
    width = min(power_of_two(units.shape[3], 16), _WIDEST_PART)
    return units, (fields, units.shape[3], width, fields * ceil_div(units.shape[3], width))


def _is_even(x: Buffer) -> bool:
    steps = functools.reduce(operator.or_, x.strides[:3], x.shape[3])
    return bool(x.aligned and x.strides[3] == 1 and steps * x.itemsize % ALIGNMENT == 0)


def _queries(plan: Plan, call: PagedCall, factor: float, gpu: Gpu) -> tuple[Buffer, Buffer]:
    """`Operands.q` and `terms`."""
    if not call.k_bits:
        return call.q, Buffer.null(torch.float32)
    rows, heads, dim = call.q.shape
    meta = _row_meta(heads, dim, call.k_bits)
    queries, terms = plan.empty(rows, heads, meta.stored_dim, dtype=torch.float16), plan.empty(rows, heads, 2)
    center = Center(strided(call.k_mean), dim * (call.k_mean is not None), heads // call.k_pages.shape[2])
    rotate_queries.on(gpu, meta, Options(1)).launch(plan, rows * heads, strided(call.q), center, factor, queries, terms)
    return queries, terms


def launch_paged(plan: Plan, call: PagedCall, checked: Checked, out: Buffer, lse: Buffer, gpu: Gpu) -> None:
    (rows, heads, _), (_, page_size, kv_heads, _) = call.q.shape, call.k_pages.shape
    (sequences, columns), group, factor = call.block_table.shape, heads // kv_heads, call.scale * LOG2_E.value
    (k, k_format), (v, v_format) = _units(call.k_pages, call.k_bits), _units(call.v_pages, call.v_bits)
    q, terms = _queries(plan, call, factor, gpu)
    mask = strided(None if call.key_mask is None else call.key_mask.view(torch.uint8), torch.uint8)
    cap = ABSENT if call.softcap is None else cap_of(call.softcap * LOG2_E.value)
    operands = Operands._make(
        [strided(q), terms, *map(strided, (k, v, call.k_scales, call.v_scales)), mask, factor, cap]
    )

    packed, longest = call.cu_seqlens_q is not None, smallest(call.max_queries, rows)
    config = _config_of(call, group * longest, gpu)
    tiles = rows * group // config.block_m + sequences if packed else sequences * ceil_div(group, config.block_m)
    keys = smallest(columns * page_size, call.left + longest)
    wanted = config.programs * gpu.processors // (tiles * kv_heads)
    splits = smallest(wanted, ceil_div(keys, _LEAST_SPLIT_KEYS), _MOST_SPLITS)
    splits, result = largest(splits, 1), _row_meta(heads, call.value_dim, call.v_bits)
    row_max, total, sums = (plan.empty(rows * heads * splits * width) for width in (1, 1, result.stored_dim))
    parts = Parts(row_max, total, sums, rows * heads, splits)

    early = gpu.launches_early
    traits = _is_even(k) and _is_even(v), packed, call.softcap is not None, call.key_mask is not None, gpu.nvidia
    meta = Meta(config.block_m, config.block_n, page_size, kv_heads, group, *k_format, *v_format, *traits, early)
    kernel = paged_attention.on(gpu, meta, config.options._replace(early=early))
    kernel.launch(plan, tiles * kv_heads * splits, checked, operands, parts)
    sinks = ABSENT if call.sinks is None else Sinks(call.sinks, call.sinks.strides[0])
    warps = max(result.width // 128, 1) * (4 if gpu.intel else 1)
    kernel = finish_rows.on(gpu, result._replace(early=early), Options(warps, early=early))
    kernel.launch(plan, rows * heads, parts, checked.states, sinks, out, strided(lse))
