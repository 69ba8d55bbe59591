"""Attention of a tile of queries over a tile of keys, which the prefill and decode kernels both repeat.

Scores are in powers of two, except beside an additive mask, whose lowest finite value must stay finite.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._attention.problem import STAGE, Rows, Sequence, key_matrix, key_offset
from tritonark.kernels.gpu._attention.smoothing import MEAN_BLOCK
from tritonark.kernels.gpu._attention.values import in_fp8_order
from tritonark.kernels.gpu._nibbles import PTX_GAIN, signed_halves
from tritonark.kernels.gpu._tiles import Matrix, Tiles, aligned, finite, load_tile, multiply, open_tiles

NO_MASK, KEY_MASK, ANY_MASK, READABLE_MASK = map(tl.constexpr, range(4))  # a KEY_MASK is the same for every query
LOG2_E = tl.constexpr(math.log2(math.e))
HIDDEN = tl.constexpr(-math.inf)
_TINY = tl.constexpr(2.0**-100)
_FP8_GAIN = tl.constexpr(8.0)  # FP8 weights are times 2 ** this, to use its whole range


@dataclass(frozen=True)
class Plan:
    block_m: int  # queries
    block_n: int  # keys in one step of softmax
    steps: int  # of those in one turn of the loop
    width: int  # of q and k as stored, padded to a power of two
    value_dim: int  # likewise
    scaled: bool  # q and k are integers
    nibbles: bool
    smoothed: bool  # they come from `quantize`
    corrected: bool  # and are INT4
    fp8: bool
    mask: int
    additive: bool
    described: bool  # see `open_tiles`
    keys_transposed: bool
    nvidia: bool
    quick: bool  # see `attend_quickly`
    narrow: bool  # weights are float16


class Operands(NamedTuple):
    """Those that the plan has no use for are stand-ins."""

    q: Rows
    k: Rows
    v: Rows
    q_scales: Rows
    scale_block: tl.tensor  # queries that share one of those
    k_scales: Rows  # one for each key, staged
    mask: Rows
    corrections: Rows
    sinks: tl.tensor
    value_peaks: tl.tensor
    scale: tl.tensor


class Queries(NamedTuple):
    """A tile's rows."""

    low: tl.tensor  # the tile, or its low nibbles
    high: tl.tensor
    factors: tl.tensor  # from a product with a key to a score
    gain: tl.tensor  # the same, less the row's scale
    positions: tl.tensor
    mask_offsets: tl.tensor  # one number for a KEY_MASK
    sink_scores: tl.tensor


class Keys(NamedTuple):
    """One head of one sequence."""

    k: Tiles
    v: Tiles
    scales: tl.tensor
    corrections: tl.tensor  # of the tile's first block of queries
    correction_pitch: tl.tensor
    correction_blocks: tl.tensor
    sink: tl.tensor
    sequence: Sequence
    mask: Rows


class State(NamedTuple):
    """The output is `sums / total`."""

    level: tl.tensor  # a weight is 2 ** (score - level)
    total: tl.tensor
    sums: tl.tensor


@triton.jit
def new_state(PLAN: tl.constexpr) -> State:
    zeros = tl.zeros([PLAN.block_m], tl.float32)
    return State(zeros + HIDDEN, zeros, tl.zeros([PLAN.block_m, PLAN.value_dim], tl.float32))


@triton.jit
def make_queries(
    operands: Operands,
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    mask_offsets: tl.tensor,
    sink_scores: tl.tensor,
    PLAN: tl.constexpr,
) -> Queries:
    gain = operands.scale if PLAN.additive else operands.scale * LOG2_E
    factors = scales * gain
    if PLAN.nibbles and PLAN.nvidia:
        factors *= 1.0 / (PTX_GAIN * PTX_GAIN)
    return Queries(low, high, factors, gain, positions, mask_offsets, sink_scores)


@triton.jit
def open_keys(
    operands: Operands,
    sequence: Sequence,
    head: tl.tensor,
    kv_head: tl.tensor,
    first_block: tl.tensor,  # of the corrections
    blocks: tl.tensor,
    sink: tl.tensor,
    PLAN: tl.constexpr,
) -> Keys:
    k = _open(key_matrix(operands.k, sequence, kv_head, PLAN.keys_transposed), PLAN.width, PLAN.keys_transposed, PLAN)
    v = _open(key_matrix(operands.v, sequence, kv_head, PLAN.fp8), PLAN.value_dim, PLAN.fp8, PLAN)
    scales = operands.k_scales.data + aligned(key_offset(operands.k_scales, sequence, kv_head), operands.k_scales.data)
    lines = operands.corrections
    corrections = lines.data + aligned(key_offset(lines, sequence, head), lines.data) + first_block * lines.pitch
    return Keys(k, v, scales, corrections, lines.pitch, blocks, sink, sequence, operands.mask)


@triton.jit
def _open(matrix: Matrix, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, PLAN: tl.constexpr) -> Tiles:
    if TRANSPOSED:
        return open_tiles(matrix, WIDTH, PLAN.block_n, PLAN.described)
    else:
        return open_tiles(matrix, PLAN.block_n, WIDTH, PLAN.described)


@triton.jit
def _load(
    tiles: Tiles, first: tl.tensor, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        return load_tile(tiles, 0, first, WIDTH, PLAN.block_n, PLAN.described)
    else:
        return load_tile(tiles, first, 0, PLAN.block_n, WIDTH, PLAN.described)


@triton.jit
def _columns(k: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.keys_transposed:
        return k
    else:
        return tl.trans(k)


@triton.jit
def _products(queries: Queries, keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """float32 [block_m, block_n], before any scale."""
    k = _load(keys.k, first, PLAN.width, PLAN.keys_transposed, PLAN)
    if PLAN.nibbles:
        low, high = signed_halves(k, PLAN.nvidia)
        products = multiply(queries.high, _columns(high, PLAN), multiply(queries.low, _columns(low, PLAN), None))
    else:
        products = multiply(queries.low, _columns(k, PLAN), None)
    return products.to(tl.float32)


@triton.jit
def _of_keys(start: tl.tensor, keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """[1, block_n] of a staged value for each key."""
    key = first + tl.arange(0, PLAN.block_n)
    if PLAN.block_n * PLAN.steps <= STAGE:
        return tl.load(start + key)[None, :]
    else:
        return tl.load(start + key, key < tl.cdiv(keys.sequence.keys, STAGE) * STAGE, 0.0)[None, :]


@triton.jit
def _corrections(keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    corrections = _of_keys(keys.corrections, keys, first, PLAN)
    for block in tl.static_range(1, PLAN.block_m // MEAN_BLOCK):
        start = keys.corrections + tl.minimum(block, keys.correction_blocks - 1) * keys.correction_pitch
        later = tl.arange(0, PLAN.block_m)[:, None] >= block * MEAN_BLOCK
        corrections = tl.where(later, _of_keys(start, keys, first, PLAN), corrections)
    return corrections


@triton.jit
def scores_of(queries: Queries, keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """With nothing hidden. The two scales meet first, since either alone may overflow."""
    factors = queries.factors[:, None]
    if PLAN.scaled:
        factors = factors * _of_keys(keys.scales, keys, first, PLAN)
    scores = _products(queries, keys, first, PLAN) * factors
    if PLAN.corrected:
        scores = tl.fma(_corrections(keys, first, PLAN), queries.gain, scores)
    return scores


@triton.jit
def _mask_tile(queries: Queries, keys: Keys, key: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    mask, sequence = keys.mask, keys.sequence
    if PLAN.mask == READABLE_MASK:
        offsets = aligned(queries.mask_offsets, mask.data)[:, None] + key[None, :]
        return tl.load(mask.data + offsets, key[None, :] < aligned(mask.width, mask.data), 0)
    else:
        columns, inside = (sequence.first_key + key) * mask.channel_stride, key < sequence.keys
        if PLAN.mask == KEY_MASK:
            return tl.load(mask.data + queries.mask_offsets + columns, inside, 0)[None, :]
        else:
            return tl.load(mask.data + queries.mask_offsets[:, None] + columns[None, :], inside[None, :], 0)


@triton.jit
def _visible(scores: tl.tensor, queries: Queries, keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    key, sequence = first + tl.arange(0, PLAN.block_n), keys.sequence
    if PLAN.corrected:
        scores = tl.where(key[None, :] == keys.sink, (queries.sink_scores * queries.gain)[:, None], scores)
    if PLAN.mask != NO_MASK:
        mask = _mask_tile(queries, keys, key, PLAN)
        if PLAN.additive:
            bias = mask.to(tl.float32)
            scores = tl.where(bias == HIDDEN, HIDDEN, scores + bias)
        else:
            scores = tl.where(mask != 0, scores, HIDDEN)
    lowest = queries.positions + sequence.lowest
    highest = tl.minimum(queries.positions + sequence.highest, sequence.keys - 1)
    return tl.where((key[None, :] >= lowest[:, None]) & (key[None, :] <= highest[:, None]), scores, HIDDEN)


@triton.jit
def power(x: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.exp2(x * LOG2_E if PLAN.additive else x)


@triton.jit
def finite_level(level: tl.tensor) -> tl.tensor:
    """What to subtract from scores, given that a row may have seen nothing yet."""
    return tl.where(level == HIDDEN, 0.0, level)


@triton.jit
def _raised(level: tl.tensor, largest: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    if PLAN.fp8:
        largest -= _FP8_GAIN / LOG2_E if PLAN.additive else _FP8_GAIN
    return tl.maximum(level, largest)


@triton.jit
def _accumulate(
    state: State, level: tl.tensor, weights: tl.tensor, keys: Keys, first: tl.tensor, PLAN: tl.constexpr
) -> State:
    """Adds `weights`, which are relative to a new `level`."""
    decay = power(state.level - finite_level(level), PLAN)
    v = _load(keys.v, first, PLAN.value_dim, PLAN.fp8, PLAN)
    if PLAN.fp8:  # Hopper's FP8 products are summed in about 14 bits, so each tile starts from zero
        sums = tl.fma(state.sums, decay[:, None], multiply(in_fp8_order(weights.to(v.dtype)), tl.trans(v), None))
    else:
        sums = multiply(weights.to(v.dtype), v, state.sums * decay[:, None])
    return State(level, tl.fma(state.total, decay, tl.sum(weights, 1)), sums)


@triton.jit
def attend(state: State, queries: Queries, keys: Keys, first: tl.tensor, hides: tl.tensor, PLAN: tl.constexpr) -> State:
    """One step of online softmax. Unless it `hides`, which may be a constant, every query must see all the keys."""
    scores = scores_of(queries, keys, first, PLAN)
    if hides:
        scores = _visible(scores, queries, keys, first, PLAN)
    level = _raised(state.level, tl.max(scores, 1), PLAN)
    return _accumulate(state, level, power(scores - finite_level(level)[:, None], PLAN), keys, first, PLAN)


@triton.jit
def attend_quickly(state: State, queries: Queries, keys: Keys, first: tl.tensor, PLAN: tl.constexpr) -> State:
    """A cheaper step where nothing is hidden. It can overflow, which `is_sound` detects afterwards.

    Floating-point weights need only a level near the largest score, so this keeps the one that earlier steps found,
    and spares the maximum and the rescaling. FP8 has too little range for that, and only fuses a multiplication.
    """
    products = _products(queries, keys, first, PLAN)
    if PLAN.scaled:
        products *= _of_keys(keys.scales, keys, first, PLAN)
    level = _raised(state.level, tl.max(products, 1) * queries.factors, PLAN) if PLAN.fp8 else state.level
    exponents = tl.fma(products, queries.factors[:, None], -level[:, None])
    if PLAN.corrected:
        exponents = tl.fma(_corrections(keys, first, PLAN), queries.gain, exponents)
    weights = tl.exp2(exponents)
    if PLAN.fp8:
        return _accumulate(state, level, weights, keys, first, PLAN)
    else:
        v = _load(keys.v, first, PLAN.value_dim, False, PLAN)
        return State(level, state.total + tl.sum(weights, 1), multiply(weights.to(v.dtype), v, state.sums))


@triton.jit
def is_sound(state: State, queries: Queries, PLAN: tl.constexpr) -> tl.tensor:
    """Whether quick steps were right for every row."""
    largest = tl.abs(state.level + _FP8_GAIN if PLAN.fp8 else state.level)
    sound = finite(tl.sum(tl.abs(state.sums), 1) + state.total)
    # Before a tiny factor, a product that overflowed downwards need not have had a weight of zero.
    sound &= (tl.abs(queries.factors) > _TINY) | (largest < _TINY)
    if PLAN.fp8:  # the level was the rounded product of a maximum
        sound &= (queries.factors >= 0) & (largest < 4096.0)
    return tl.min(sound.to(tl.int32)) != 0


@triton.jit
def log_sum_exp(level: tl.tensor, total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """In natural units."""
    return (level if PLAN.additive else level / LOG2_E) + tl.log(total)


@triton.jit
def normalized(sums: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A mean of finite values stays finite, even if rounding took it past the largest float16."""
    out = sums * tl.where(total == 0, 0.0, 1.0 / total)[:, None]
    if DTYPE == tl.float16:
        out = tl.where(tl.abs(out) < 80000.0, tl.clamp(out, -65504.0, 65504.0), out)
    return out.to(DTYPE)
