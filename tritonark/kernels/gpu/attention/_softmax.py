"""Online softmax and the product with V, a tile of keys at a time."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._arithmetic import multiply
from tritonark.kernels.gpu.attention._scores import (
    HIDDEN,
    LOG2_E,
    Keys,
    Queries,
    corrections_of,
    load_values,
    of_keys,
    products_of,
    scores_of,
    visible,
)
from tritonark.kernels.gpu.attention._values import in_fp8_order

_TINY = tl.constexpr(2.0**-100)
_STRANDS = tl.constexpr(4)
_FP8_GAIN = tl.constexpr(8.0)  # FP8 weights are times 2 ** this, to use its whole range


class State(NamedTuple):
    """The output is `sums / total`."""

    level: tl.tensor  # a weight is 2 ** (score - level)
    total: tl.tensor  # for each row, or see `in_strands`
    sums: tl.tensor


@triton.jit
def new_state(PLAN: tl.constexpr) -> State:
    zeros = tl.zeros([PLAN.block_m], tl.float32)
    return State(zeros + HIDDEN, zeros, tl.zeros([PLAN.block_m, PLAN.value_dim], tl.float32))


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
def _by_thread(weights: tl.tensor) -> tl.tensor:
    """[row, run of keys, strand, pair]."""
    return tl.reshape(weights, [weights.shape[0], weights.shape[1] // (2 * _STRANDS), _STRANDS, 2])


@triton.jit
def in_strands(state: State) -> State:
    """Starts each row's total afresh as four, one for each NVIDIA thread that holds its weights, to spare shuffles."""
    return State(state.level, tl.zeros([state.sums.shape[0], _STRANDS], tl.float32), state.sums)


@triton.jit
def in_rows(state: State, before: State, PLAN: tl.constexpr) -> State:
    """Undoes `in_strands(before)`."""
    earlier = before.total * power(before.level - finite_level(state.level), PLAN) if PLAN.fp8 else before.total
    return State(state.level, earlier + tl.sum(state.total, 1), state.sums)


@triton.jit
def _added(total: tl.tensor, decay: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`decay` may be None."""
    if len(total.shape) == 1:
        return total + tl.sum(weights, 1) if decay is None else tl.fma(total, decay, tl.sum(weights, 1))
    else:
        strands = tl.sum(tl.sum(_by_thread(weights), 3), 1)
        return total + strands if decay is None else tl.fma(total, decay[:, None], strands)


@triton.jit
def _after(total: tl.tensor, weights: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """`weights`, none of which exceeds its total. Seeming to need that keeps Hopper from adding it up amid P.V."""
    if len(total.shape) == 2 and (PLAN.block_n >= 128 and not PLAN.nibbles):  # it slows the others
        pairs = _by_thread(weights)
        first = (tl.arange(0, pairs.shape[1])[None, :, None, None] == 0) & (tl.arange(0, 2)[None, None, None, :] == 0)
        weights = tl.reshape(tl.where(first, tl.minimum(total[:, None, :, None], pairs), pairs), weights.shape)
    return weights


@triton.jit
def leveled(state: State, largest: tl.tensor, PLAN: tl.constexpr) -> State:
    """The same state, at a level that suits each row's `largest` score too."""
    level = _raised(state.level, largest, PLAN)
    decay = power(state.level - finite_level(level), PLAN)
    return State(level, state.total * decay, state.sums * decay[:, None])


@triton.jit
def _accumulate(
    state: State, level: tl.tensor, weights: tl.tensor, keys: Keys, first: tl.tensor, PLAN: tl.constexpr
) -> State:
    """Adds `weights`, which are relative to a new `level`."""
    decay = power(state.level - finite_level(level), PLAN)
    total = _added(state.total, decay, weights)
    weights = _after(total, weights, PLAN)
    v = load_values(keys, first, PLAN)
    if PLAN.fp8:  # Hopper's FP8 products are summed in about 14 bits, so each tile starts from zero
        sums = tl.fma(state.sums, decay[:, None], multiply(in_fp8_order(weights.to(v.dtype)), tl.trans(v), None))
    else:
        sums = multiply(weights.to(v.dtype), v, state.sums * decay[:, None])
    return State(level, total, sums)


@triton.jit
def attend(
    state: State, queries: Queries, keys: Keys, first: tl.tensor, HIDES: tl.constexpr, PLAN: tl.constexpr
) -> State:
    """One step of online softmax. Unless it HIDES, every query must see all the keys."""
    scores = scores_of(products_of(queries, keys, first, PLAN), queries, keys, first, PLAN)
    if HIDES:
        scores = visible(scores, queries, keys, first, PLAN)
    level = _raised(state.level, tl.max(scores, 1), PLAN)
    return _accumulate(state, level, power(scores - finite_level(level)[:, None], PLAN), keys, first, PLAN)


@triton.jit
def attend_quickly(
    state: State, products: tl.tensor, queries: Queries, keys: Keys, first: tl.tensor, PLAN: tl.constexpr
) -> State:
    """A cheaper step where nothing is hidden. It can overflow, which `is_sound` detects afterwards.

    Floating-point weights need only a level near the largest score, so this keeps the one that it is given,
    and spares the maximum and the rescaling. FP8 has too little range for that, and only fuses a multiplication.
    """
    products = products.to(tl.float32)
    if PLAN.scaled:
        products *= of_keys(keys.scales, keys, first, PLAN)
    level = _raised(state.level, tl.max(products, 1) * queries.factors, PLAN) if PLAN.fp8 else state.level
    exponents = tl.fma(products, queries.factors[:, None], -level[:, None])
    if PLAN.corrected:
        exponents = tl.fma(corrections_of(keys, first, PLAN), queries.gain, exponents)
    weights = tl.exp2(exponents)
    if PLAN.fp8:
        return _accumulate(state, level, weights, keys, first, PLAN)
    else:
        v = load_values(keys, first, PLAN)
        total = _added(state.total, None, weights)
        return State(level, total, multiply(_after(total, weights, PLAN).to(v.dtype), v, state.sums))


@triton.jit
def is_sound(state: State, queries: Queries, PLAN: tl.constexpr) -> tl.tensor:
    """Whether quick steps were right for every row."""
    largest = tl.abs(state.level + _FP8_GAIN if PLAN.fp8 else state.level)
    # Splits need room to be joined. And huge scores may have rounded to far below their level.
    sound = (tl.sum(tl.abs(state.sums), 1) < 2.0**120) & (state.total < 2.0**64) & (state.total > 0.5)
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
