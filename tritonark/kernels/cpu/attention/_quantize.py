"""Quantizes Q and K for `sageattn`: smooth, balance, rotate, then round with a scale for each row."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, round_up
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
    nearest_integer,
)
from tritonark.kernels.cpu._launch import Kernel, Scratch, allocate_scratch, next_item, own_areas, program_count
from tritonark.kernels.cpu._rows import Rows, load_padded, row_at, rows_of, store_clipped
from tritonark.kernels.cpu._vectors import (
    concatenate,
    even_and_odd,
    larger,
    largest_lane,
    log2,
)
from tritonark.kernels.cpu.attention._moments import CHUNK
from tritonark.kernels.cpu.attention._problem import (
    DECODE_QUERIES,
    NO_MASK,
    Problem,
    Sequence,
    key_row,
    locate,
    only_masks,
    query_row,
)
from tritonark.kernels.cpu.attention._smoothing import Statistics, query_mean


class _Quantized(NamedTuple):
    q: Rows
    k: Rows
    q_scales: Rows
    k_scales: Rows


class _Areas(NamedTuple):
    rotated: tl.tensor


@triton.jit
def _hadamard(x: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(log2(x.shape[0])):
        even, odd = even_and_odd(x)
        x = concatenate(even + odd, even - odd)
    return x


@triton.jit
def _centered(row: tl.tensor, center: tl.tensor, column: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """CHUNK channels of the row, less `center` unless that is None."""
    x = load_padded(row, column, dim, CHUNK)
    return x if center is None else x - tl.load(center + column + tl.arange(0, CHUNK))


@triton.jit
def _quantize_row(
    target: tl.tensor, row: tl.tensor, center: tl.tensor, factors: tl.tensor, dim: tl.tensor, rotated: tl.tensor
) -> tl.tensor:
    """Writes a row's integers and returns their scale, which is NaN if the row is not finite."""
    NIBBLES: tl.constexpr = target.dtype.element_ty == tl.uint8
    lane = tl.arange(0, CHUNK)
    highest, lowest = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for column in range(0, dim, CHUNK):
        x = _hadamard(_centered(row, center, column, dim) * (tl.load(factors + column + lane) * HEADROOM))
        tl.store(rotated + column + lane, x)
        highest, lowest = larger(x, highest), larger(-x, lowest)

    # Nibbles use all 16 values: the largest element, whatever its sign, becomes -8.
    peak = larger(largest_lane(larger(highest, lowest)), LEAST_PEAK)
    gain = tl.where(largest_lane(highest) == peak, -8.0, 8.0) / peak if NIBBLES else 127.0 / peak

    squares, products = tl.zeros([CHUNK], tl.float32), tl.zeros([CHUNK], tl.float32)
    for column in range(0, dim, CHUNK):
        exact = tl.load(rotated + column + lane) * gain
        rounded = tl.minimum(nearest_integer(exact), 7 if NIBBLES else 127)
        store_clipped(target, column, column + CHUNK, rounded)
        squares += exact * exact
        products += exact * rounded.to(tl.float32)

    # This scale leaves the rounding error at right angles to the row, so large scores are not biased.
    product = tl.sum(products)
    return tl.where(product == 0, 1.0, tl.sum(squares) / product) / gain * UNDO


@triton.jit
def _dot(row: tl.tensor, center: tl.tensor, other: tl.tensor, dim: tl.tensor) -> tl.tensor:
    total = tl.zeros([CHUNK], tl.float32)
    for column in range(0, dim, CHUNK):
        total += _centered(row, center, column, dim) * load_padded(other, column, dim, CHUNK)
    return tl.sum(total)


@triton.jit
def _quantize_queries(
    problem: Problem,
    statistics: Statistics,
    result: _Quantized,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    areas: _Areas,
) -> None:
    NIBBLES: tl.constexpr = result.q.data.dtype.element_ty == tl.uint8
    kv_head, dim = head // problem.group, problem.dim
    key_mean = row_at(statistics.channels, sequence.batch, kv_head, KEY_MEAN)
    factors = row_at(statistics.channels, sequence.batch, kv_head, QUERY_FACTORS)
    center = query_mean(statistics, sequence, head, first) if NIBBLES else None
    exact_key = tl.load(statistics.exact_keys + sequence.batch * problem.kv_heads + kv_head)
    for query in range(first, tl.minimum(first + MEAN_BLOCK, sequence.queries)):
        row, target = query_row(problem.q, sequence, head, query), query_row(result.q, sequence, head, query)
        scales = query_row(result.q_scales, sequence, head, query)
        tl.store(scales + SCALE, _quantize_row(target, row, center, factors, dim, areas.rotated))
        shift = _dot(row, center, key_mean, dim)
        tl.store(scales + LSE_SHIFT, shift)
        if NIBBLES:
            exact_row = key_row(problem.k, sequence, kv_head, exact_key)
            tl.store(scales + EXACT_SCORE, _dot(row, None, exact_row, tl.where(exact_key < 0, 0, dim)) - shift)


@triton.jit
def _quantize_keys(
    problem: Problem,
    statistics: Statistics,
    result: _Quantized,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    areas: _Areas,
) -> None:
    mean = row_at(statistics.channels, sequence.batch, head, KEY_MEAN)
    factors = row_at(statistics.channels, sequence.batch, head, KEY_FACTORS)
    for key in range(first, tl.minimum(first + MEAN_BLOCK, sequence.keys)):
        row, target = key_row(problem.k, sequence, head, key), key_row(result.k, sequence, head, key)
        scale = _quantize_row(target, row, mean, factors, problem.dim, areas.rotated)
        tl.store(key_row(result.k_scales, sequence, head, key), scale)


@Kernel
@triton.jit
def _quantize(
    counter: tl.tensor,
    problem: Problem,
    statistics: Statistics,
    result: _Quantized,
    scratch: Scratch,
    ISA: tl.constexpr,
) -> None:
    """Per-token quantization after a Hadamard rotation of every 32 channels, as in QuaRot (arXiv:2404.00456).

    The rotation keeps dot products and spreads an outlier channel over its neighbours. A work item is 64 rows of one
    head of Q or K. The result is:

        q: int8 [batch, head, query, padded dim], or nibbles in uint8 [..., padded dim / 2]; k likewise
        q_scales: float32 [batch, head, query, 3], see SCALE, LSE_SHIFT and EXACT_SCORE; k_scales: [batch, head, key]
    """
    areas = _Areas(*own_areas(scratch))
    query_blocks = tl.cdiv(problem.sequences.max_queries, MEAN_BLOCK)
    key_blocks = tl.cdiv(problem.sequences.max_keys, MEAN_BLOCK)
    query_items = problem.kv_heads * problem.group * query_blocks
    items = query_items + problem.kv_heads * key_blocks  # of one sequence
    item = next_item(counter)
    while item < problem.sequences.total * items:
        sequence, index = locate(problem.sequences, item // items), item % items
        if sequence.queries > DECODE_QUERIES:
            if index < query_items:
                head, first = index // query_blocks, index % query_blocks * MEAN_BLOCK
                _quantize_queries(problem, statistics, result, sequence, head, first, areas)
            else:
                head, first = (index - query_items) // key_blocks, (index - query_items) % key_blocks * MEAN_BLOCK
                _quantize_keys(problem, statistics, result, sequence, head, first, areas)
        item = next_item(counter)


def quantize_problem(plan: Plan, problem: Problem, statistics: Statistics, bits: int, isa: Isa) -> Problem:
    """The same problem with integer q and k."""
    q, k = problem.q.data, problem.k.data
    padded = round_up(problem.dim, CHUNK.value)
    width, dtype = (padded // 2, torch.uint8) if bits == 4 else (padded, torch.int8)
    result = _Quantized(
        rows_of(plan.empty(*q.shape[:3], width, dtype=dtype)),
        rows_of(plan.empty(*k.shape[:3], width, dtype=dtype)),
        rows_of(plan.empty(*q.shape[:3], 3)),
        rows_of(plan.empty(*k.shape[:3])),
    )
    elements = q.numel() + k.numel()
    programs = program_count(ceil_div(elements, MEAN_BLOCK.value * problem.dim), elements)
    scratch = allocate_scratch(plan, programs, _Areas(padded))
    _quantize.launch(plan, programs, (only_masks(problem)._replace(mask=NO_MASK), statistics, result, scratch), (), isa)
    return problem._replace(**result._asdict(), dim=padded, scale_block=1)
