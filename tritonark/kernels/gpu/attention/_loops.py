"""FlashAttention's loop over keys: the edge tiles with masking, then the inner tiles without."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.kernels.gpu.attention._masks import HIDDEN, NO_MASK
from tritonark.kernels.gpu.attention._order import Order, inner_at, key_at, look_up, masked_step_at
from tritonark.kernels.gpu.attention._problem import ROW_TILE
from tritonark.kernels.gpu.attention._scores import Keys, Queries, capped_scores, products_of, scores_of, terms_of
from tritonark.kernels.gpu.attention._softmax import (
    State,
    attend,
    attend_at_fixed_max,
    in_key_sums,
    in_rows,
    in_thread_sums,
    new_state,
    rescaled,
    stayed_in_range,
)


@triton.jit
def _masked_loop(queries: Queries, keys: Keys, order: Order, left_out: tl.tensor, META: tl.constexpr) -> State:
    """Takes the edge tiles, and then inner ones until only `left_out` keys remain, with full online softmax."""
    state, tile = new_state(META), look_up(order, masked_step_at(order, order.start, META), META)
    for place in range(order.start, order.end - left_out, META.block_n):
        first = key_at(order, masked_step_at(order, place, META), tile, META)
        tile = look_up(order, masked_step_at(order, place + META.block_n, META), META)
        state = attend(state, queries, keys, first, True, META)
    return state


@triton.jit
def _unmasked_loop(
    state: State, queries: Queries, keys: Keys, order: Order, left: tl.tensor, META: tl.constexpr
) -> State:
    """Takes the `left` keys that `_masked_loop` left out."""
    following = look_up(order, inner_at(order, order.inner_end - left), META)
    for place in range(order.inner_end - left, order.inner_end, META.block_n * META.steps):
        tile, following = following, look_up(order, inner_at(order, place + META.block_n * META.steps), META)
        before = state
        if META.sums_once:
            state = in_key_sums(before, META)
        for step in tl.static_range(META.steps):
            first = key_at(order, inner_at(order, place), tile, META) + step * META.block_n
            if META.fixed_max:
                products = products_of(queries, keys, first, META)
                state = attend_at_fixed_max(state, products, terms_of(keys, first, META), queries, keys, first, META)
            else:
                state = attend(state, queries, keys, first, False, META)
        if META.sums_once:
            state = in_rows(state, before, META)
    return state


@triton.jit
def _pipelined_loop(state: State, queries: Queries, keys: Keys, order: Order, META: tl.constexpr) -> State:
    """Takes all inner tiles at a fixed maximum, and ends each with the next one's Q.K.

    As in FlashAttention-3 (arXiv:2407.08608), Hopper then runs the two dots back to back. It reads the next tiles
    during softmax. The first Q.K sets the maximum, and the last is dropped.

    A long tile's scales are read a step ahead too, since Triton would give them one buffer, and wait out each read.
    Short tiles have no registers for that, and more programs to hide the wait.

    It carries a listed tile's key, not its number: Triton does not pipeline a loop that hands a value on as it is.
    """
    products = tl.zeros([META.block_m, META.block_n], tl.int32 if META.scaled else tl.float32)
    largest = tl.full([META.block_m], HIDDEN, tl.float32)
    first = key_at(order, order.opening, look_up(order, order.opening, META), META)
    following = look_up(order, inner_at(order, order.inner_start + META.block_n), META)
    if order.inner_start < order.inner_end:
        products = products_of(queries, keys, first, META)
        scores = scores_of(products, terms_of(keys, first, META), queries, META)
        largest = tl.max(capped_scores(scores, queries, META), 1)
    before = rescaled(state, largest, META)

    AHEAD: tl.constexpr = META.block_n > ROW_TILE
    state, terms = in_thread_sums(before), terms_of(keys, first, META) if AHEAD else ()
    for place in range(order.inner_start, order.inner_end, META.block_n):
        own = first if META.listed else inner_at(order, place)
        own_terms = terms if AHEAD else terms_of(keys, own, META)
        state = attend_at_fixed_max(state, products, own_terms, queries, keys, own, META)
        first = key_at(order, inner_at(order, place + META.block_n), following, META)
        following = look_up(order, inner_at(order, place + 2 * META.block_n), META)
        if AHEAD:
            terms = terms_of(keys, first, META)
        products = products_of(queries, keys, first, META)
    return in_rows(state, before, META)


@triton.jit
def attend_all(queries: Queries, keys: Keys, order: Order, META: tl.constexpr) -> State:
    """If the fixed maximum proved too low, a second try takes every tile with full online softmax."""
    inner = order.inner_end - order.inner_start
    if META.pipelined:  # a loop of tries would hold registers that Hopper needs
        state = _pipelined_loop(_masked_loop(queries, keys, order, inner, META), queries, keys, order, META)
        if (inner > 0) & ~stayed_in_range(state, queries, META):
            state = _masked_loop(queries, keys, order, 0, META)
    elif META.fixed_max:  # the first inner tile goes with the edges, to set the maximum
        state, again = new_state(META), order.start < order.end
        left = tl.maximum(inner - META.block_n * META.steps, 0)
        if META.nvidia:
            while again:
                state = _unmasked_loop(_masked_loop(queries, keys, order, left, META), queries, keys, order, left, META)
                again, left = (left > 0) & ~stayed_in_range(state, queries, META), tl.zeros([], tl.int32)
        else:  # inside a `while`, Intel's compiler fuses no transpose into a block read
            state = _unmasked_loop(_masked_loop(queries, keys, order, left, META), queries, keys, order, left, META)
            if (left > 0) & ~stayed_in_range(state, queries, META):
                state = _masked_loop(queries, keys, order, 0, META)
    elif META.mask == NO_MASK:
        state = _unmasked_loop(_masked_loop(queries, keys, order, inner, META), queries, keys, order, inner, META)
    else:
        state = _masked_loop(queries, keys, order, 0, META)
    return state
