"""Takes a tile of queries through its keys: the edges with care, and the inner turns quickly if the plan allows."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.kernels.gpu.attention._order import Order, careful_at, inner_at
from tritonark.kernels.gpu.attention._scores import HIDDEN, NO_MASK, Keys, Queries, products_of, scores_of
from tritonark.kernels.gpu.attention._softmax import (
    State,
    attend,
    attend_quickly,
    in_rows,
    in_strands,
    is_sound,
    leveled,
    new_state,
)


@triton.jit
def _carefully(queries: Queries, keys: Keys, order: Order, left_out: tl.tensor, PLAN: tl.constexpr) -> State:
    """Takes the edges, and then inner turns until only `left_out` keys remain."""
    state = new_state(PLAN)
    for place in range(order.start, order.end - left_out, PLAN.block_n):
        state = attend(state, queries, keys, careful_at(order, place, PLAN), True, PLAN)
    return state


@triton.jit
def _plainly(state: State, queries: Queries, keys: Keys, order: Order, left: tl.tensor, PLAN: tl.constexpr) -> State:
    """Takes the `left` keys that `_carefully` left out."""
    for place in range(order.inner_end - left, order.inner_end, PLAN.block_n * PLAN.steps):
        for step in tl.static_range(PLAN.steps):
            first = inner_at(order, place) + step * PLAN.block_n
            if PLAN.quick:
                state = attend_quickly(state, products_of(queries, keys, first, PLAN), queries, keys, first, PLAN)
            else:
                state = attend(state, queries, keys, first, False, PLAN)
    return state


@triton.jit
def _ahead(state: State, queries: Queries, keys: Keys, order: Order, PLAN: tl.constexpr) -> State:
    """Takes all inner turns quickly, and ends each with the next one's Q.K. The first Q.K also sets the level.

    Hopper then runs the two dots back to back, and reads the next tiles during softmax. The last Q.K is dropped.
    """
    products = tl.zeros([PLAN.block_m, PLAN.block_n], tl.int32 if PLAN.scaled else tl.float32)
    largest = tl.full([PLAN.block_m], HIDDEN, tl.float32)
    if order.inner_start < order.inner_end:
        products = products_of(queries, keys, order.opening, PLAN)
        largest = tl.max(scores_of(products, queries, keys, order.opening, PLAN), 1)
    before = leveled(state, largest, PLAN)

    state = in_strands(before)
    for place in range(order.inner_start, order.inner_end, PLAN.block_n):
        state = attend_quickly(state, products, queries, keys, inner_at(order, place), PLAN)
        products = products_of(queries, keys, inner_at(order, place + PLAN.block_n), PLAN)
    return in_rows(state, before, PLAN)


@triton.jit
def attend_all(queries: Queries, keys: Keys, order: Order, PLAN: tl.constexpr) -> State:
    """If quick steps went wrong, a second try takes every turn with care."""
    inner = order.inner_end - order.inner_start
    if PLAN.ahead:  # a loop of tries would hold registers that Hopper needs
        state = _ahead(_carefully(queries, keys, order, inner, PLAN), queries, keys, order, PLAN)
        if (inner > 0) & ~is_sound(state, queries, PLAN):
            state = _carefully(queries, keys, order, 0, PLAN)
    elif PLAN.quick:  # while a second copy of the careful steps makes Intel's compiler spill
        state, again = new_state(PLAN), order.start < order.end
        left = tl.maximum(inner - PLAN.block_n * PLAN.steps, 0)
        while again:
            state = _plainly(_carefully(queries, keys, order, left, PLAN), queries, keys, order, left, PLAN)
            again, left = (left > 0) & ~is_sound(state, queries, PLAN), tl.zeros([], tl.int32)
    elif PLAN.mask == NO_MASK:
        state = _plainly(_carefully(queries, keys, order, inner, PLAN), queries, keys, order, inner, PLAN)
    else:
        state = _carefully(queries, keys, order, 0, PLAN)
    return state
