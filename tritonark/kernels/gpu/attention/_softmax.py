"""Online softmax (Milakov and Gimelshein, arXiv:1805.02867) and the product with V, a tile of keys at a time."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._arithmetic import multiply
from tritonark.kernels.gpu.attention._int8_values import add_int8_products
from tritonark.kernels.gpu.attention._masks import HIDDEN
from tritonark.kernels.gpu.attention._scores import (
    LOG2_E,
    Keys,
    KeyTerms,
    Queries,
    Sinks,
    capped_scores,
    load_values,
    products_of,
    scores_of,
    terms_of,
    visible,
)
from tritonark.kernels.gpu.attention._values import in_byte_order

_TINY = tl.constexpr(2.0**-100)
_THREAD_SUMS = tl.constexpr(4)
_FP8_GAIN = tl.constexpr(8.0)  # FP8 weights are times 2 ** this, to use its whole range


class State(NamedTuple):
    """The output is `sums / total`."""

    row_max: tl.tensor  # a weight is 2 ** (score - row_max)
    total: tl.tensor  # for each row, or see `in_thread_sums`
    sums: tl.tensor


@triton.jit
def new_state(META: tl.constexpr) -> State:
    zeros = tl.zeros([META.block_m], tl.float32)
    return State(zeros + HIDDEN, zeros, tl.zeros([META.block_m, META.value_dim], tl.float32))


@triton.jit
def power(x: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return tl.exp2(x * LOG2_E if META.additive else x)


@triton.jit
def finite_max(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from scores, given that a row may have seen nothing yet."""
    return tl.where(row_max == HIDDEN, 0.0, row_max)


@triton.jit
def _raised(row_max: tl.tensor, largest: tl.tensor, META: tl.constexpr) -> tl.tensor:
    if META.fp8:
        largest -= _FP8_GAIN / LOG2_E if META.additive else _FP8_GAIN
    return tl.maximum(row_max, largest)


@triton.jit
def _by_thread(weights: tl.tensor) -> tl.tensor:
    """[row, run of keys, thread, pair]."""
    return tl.reshape(weights, [weights.shape[0], weights.shape[1] // (2 * _THREAD_SUMS), _THREAD_SUMS, 2])


@triton.jit
def in_thread_sums(state: State) -> State:
    """Starts each row's total afresh as four, one for each NVIDIA thread that holds its weights, to spare shuffles."""
    return State(state.row_max, tl.zeros([state.sums.shape[0], _THREAD_SUMS], tl.float32), state.sums)


@triton.jit
def in_key_sums(state: State, META: tl.constexpr) -> State:
    """Likewise as one for each key of a step, so that the steps of a tile share one sum across an Intel warp."""
    return State(state.row_max, tl.full([META.block_m, META.block_n], -0.0, tl.float32), state.sums)


@triton.jit
def in_rows(state: State, before: State, META: tl.constexpr) -> State:
    """Undoes `in_thread_sums(before)` or `in_key_sums(before)`."""
    earlier = before.total * power(before.row_max - finite_max(state.row_max), META) if META.fp8 else before.total
    return State(state.row_max, earlier + tl.sum(state.total, 1), state.sums)


@triton.jit
def _added(total: tl.tensor, decay: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`decay` may be None."""
    if len(total.shape) == 1:
        return total + tl.sum(weights, 1) if decay is None else tl.fma(total, decay, tl.sum(weights, 1))
    elif total.shape[1] == weights.shape[1]:  # see `in_key_sums`
        return total + weights
    else:
        thread_sums = tl.sum(tl.sum(_by_thread(weights), 3), 1)
        return total + thread_sums if decay is None else tl.fma(total, decay[:, None], thread_sums)


@triton.jit
def _after(total: tl.tensor, weights: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """`weights`, none of which exceeds its total. Seeming to need that keeps Hopper from adding it up amid P.V."""
    if len(total.shape) == 2 and (META.block_n >= 128 and not META.sums_once):  # it slows the others
        pairs = _by_thread(weights)
        first = (tl.arange(0, pairs.shape[1])[None, :, None, None] == 0) & (tl.arange(0, 2)[None, None, None, :] == 0)
        weights = tl.reshape(tl.where(first, tl.minimum(total[:, None, :, None], pairs), pairs), weights.shape)
    return weights


@triton.jit
def rescaled(state: State, largest: tl.tensor, META: tl.constexpr) -> State:
    """The same state, at a maximum that suits each row's `largest` score too."""
    row_max = _raised(state.row_max, largest, META)
    decay = power(state.row_max - finite_max(row_max), META)
    return State(row_max, state.total * decay, state.sums * decay[:, None])


@triton.jit
def _accumulate(
    state: State, row_max: tl.tensor, weights: tl.tensor, keys: Keys, first: tl.tensor, META: tl.constexpr
) -> State:
    """Adds `weights`, which are relative to a new `row_max`."""
    decay = power(state.row_max - finite_max(row_max), META)
    total = _added(state.total, decay, weights)
    weights = _after(total, weights, META)
    v = load_values(keys, first, META)
    if META.fp8:  # Hopper's FP8 products are summed in about 14 bits, so each tile starts from zero
        sums = tl.fma(state.sums, decay[:, None], multiply(in_byte_order(weights.to(v.dtype)), tl.trans(v), None))
    elif META.int8_pv:
        sums = add_int8_products(state.sums * decay[:, None], weights, v, keys, first, META)
    else:
        sums = multiply(weights.to(v.dtype), v, state.sums * decay[:, None])
    return State(row_max, total, sums)


@triton.jit
def attend(
    state: State, queries: Queries, keys: Keys, first: tl.tensor, HIDES: tl.constexpr, META: tl.constexpr
) -> State:
    """One step of online softmax. Unless it HIDES, every query must see all the keys."""
    scores = scores_of(products_of(queries, keys, first, META), terms_of(keys, first, META), queries, META)
    if HIDES:
        scores = visible(scores, queries, keys, first, META)
    else:
        scores = capped_scores(scores, queries, META)
    row_max = _raised(state.row_max, tl.max(scores, 1), META)
    return _accumulate(state, row_max, power(scores - finite_max(row_max)[:, None], META), keys, first, META)


@triton.jit
def attend_at_fixed_max(
    state: State,
    products: tl.tensor,
    terms: KeyTerms,
    queries: Queries,
    keys: Keys,
    first: tl.tensor,
    META: tl.constexpr,
) -> State:
    """A cheaper step where nothing is hidden. It can overflow, which `stayed_in_range` detects afterwards.

    Floating-point weights need only an offset near the largest score, like FlashDecoding++'s unified maximum
    (arXiv:2311.01282). So this keeps the `row_max` that it is given, and spares the maximum and the rescaling. FP8 has
    too little range for that, and only fuses a multiplication.
    """
    row_max = state.row_max
    if META.capped:
        exponents = capped_scores(scores_of(products, terms, queries, META), queries, META) - row_max[:, None]
    else:
        products = products.to(tl.float32)
        if META.scaled:
            products *= terms.scales
        if META.fp8:
            row_max = _raised(row_max, tl.max(products, 1) * queries.factors, META)
        exponents = tl.fma(products, queries.factors[:, None], -row_max[:, None])
        if META.corrected:
            exponents = tl.fma(terms.corrections, queries.gain, exponents)
    weights = tl.exp2(exponents)
    if META.fp8:
        return _accumulate(state, row_max, weights, keys, first, META)
    else:
        v = load_values(keys, first, META)
        total = _added(state.total, None, weights)
        if META.int8_pv:
            sums = add_int8_products(state.sums, weights, v, keys, first, META)
        else:
            sums = multiply(_after(total, weights, META).to(v.dtype), v, state.sums)
        return State(row_max, total, sums)


@triton.jit
def stayed_in_range(state: State, queries: Queries, META: tl.constexpr) -> tl.tensor:
    """Whether the fixed maximum was right for every row."""
    largest = tl.abs(state.row_max + _FP8_GAIN if META.fp8 else state.row_max)
    # Splits need room to be combined. And huge scores may have rounded to far below `row_max`.
    in_range = (tl.sum(tl.abs(state.sums), 1) < 2.0**120) & (state.total < 2.0**64) & (state.total > 0.5)
    # Before a tiny factor, a product that overflowed downwards need not have had a weight of zero.
    in_range &= (tl.abs(queries.factors) > _TINY) | (largest < _TINY)
    if META.int8_pv:  # the epilogue undoes V's factors, and adds its mean times the total
        in_range &= (tl.sum(tl.abs(state.sums), 1) < 2.0**100) & (state.total < 2.0**20)
    if META.fp8:  # `row_max` was the rounded product of a maximum
        in_range &= (queries.factors >= 0) & (largest < 4096.0)
    return tl.min(in_range.to(tl.int32)) != 0


@triton.jit
def log_sum_exp(row_max: tl.tensor, total: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """In natural units."""
    return (row_max if META.additive else row_max / LOG2_E) + tl.log(total)


@triton.jit
def with_sink(lses: tl.tensor, sinks: Sinks, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys' share of each row's softmax once the head's sink has joined it, and the new log-sum-exp."""
    sink = tl.load(sinks.data + head * sinks.stride).to(tl.float32)
    larger = tl.maximum(lses, sink, propagate_nan=tl.PropagateNan.ALL)
    lesser = tl.where(larger == HIDDEN, 0.0, tl.exp(-tl.abs(lses - sink)))  # its weight, if the larger's is 1
    return tl.where(lses >= sink, 1.0, lesser) / (1.0 + lesser), larger + tl.log(1.0 + lesser)


@triton.jit
def normalized(sums: tl.tensor, total: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A mean of finite values stays finite, even if rounding took it past the largest float16."""
    out = sums * tl.where(total == 0, 0.0, 1.0 / total)[:, None]
    if DTYPE == tl.float16:
        out = tl.where(tl.abs(out) < 80000.0, tl.clamp(out, -65504.0, 65504.0), out)
    return out.to(DTYPE)
