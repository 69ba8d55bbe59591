"""Which tiles of keys a tile of queries takes, and in what order.

*Edge* tiles are those in which some query misses some key, and the one with INT4's exact key. They come first. The
*inner* tiles between them hide nothing.

    start ... edge tiles ... inner_start ... inner tiles ... inner_end ... edge tiles ... end
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu.attention._problem import Sequence

_LEAST_TILE = tl.constexpr(32)


class Order(NamedTuple):
    """Each field is the first key of a tile."""

    start: tl.tensor
    inner_start: tl.tensor
    inner_end: tl.tensor
    end: tl.tensor
    opening: tl.tensor  # the inner tile that is taken first


@triton.jit
def order_of(sequence: Sequence, first: tl.tensor, share: tl.tensor, size: tl.tensor, META: tl.constexpr) -> Order:
    """For the queries from `first`, and those of the `size` keys from `share` that any of them sees.

    The edges and the opening tile set the fixed maximum. Float16 weights have the least range, so they open with
    the diagonal, or if that is an edge already, with the first keys: the largest scores are mostly in one of the two.
    """
    KEY_TILE: tl.constexpr = META.block_n * META.steps
    last = tl.minimum(first + META.block_m, sequence.queries) - 1
    limit = tl.minimum(sequence.keys, share + size)
    start = tl.maximum(first + sequence.lowest, share) // KEY_TILE * KEY_TILE
    end = tl.cdiv(tl.maximum(tl.minimum(last + sequence.highest + 1, limit), start), KEY_TILE) * KEY_TILE

    inner_start = tl.cdiv(tl.maximum(last + sequence.lowest, 1 if META.corrected else 0), KEY_TILE) * KEY_TILE
    inner_start = tl.minimum(tl.maximum(inner_start, start), end)
    inner_end = tl.maximum(tl.minimum(first + sequence.highest + 1, limit), inner_start) // KEY_TILE * KEY_TILE

    diagonal = first + sequence.keys - sequence.queries
    is_inner = (diagonal >= inner_start) & (diagonal < inner_end) & (META.fixed_max and META.narrow)
    return Order(start, inner_start, inner_end, end, tl.where(is_inner, diagonal // KEY_TILE * KEY_TILE, inner_start))


@triton.jit
def inner_at(order: Order, place: tl.tensor) -> tl.tensor:
    """The inner tile at `place`, once the opening one has swapped with the first."""
    swapped = tl.where(place == order.opening, order.inner_start, place)
    return tl.multiple_of(tl.where(place == order.inner_start, order.opening, swapped), _LEAST_TILE)


@triton.jit
def masked_step_at(order: Order, place: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """The step at `place`, once the inner tiles have moved behind all the edges."""
    past = place - order.inner_start - (order.end - order.inner_end)
    step = past % (META.block_n * META.steps)
    edge = tl.where(place < order.inner_start, place, order.end + past)
    inner = inner_at(order, order.inner_start + past - step) + step
    return tl.multiple_of(tl.where(past < 0, edge, inner), _LEAST_TILE if META.block_n > 16 else 16)
