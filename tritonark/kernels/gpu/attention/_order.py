"""Which tiles of keys a tile of queries takes, and in what order.

*Edge* tiles are those in which some query misses some key, and the one with INT4's exact key. They come first. The
*inner* tiles between them hide nothing.

    start ... edge tiles ... inner_start ... inner tiles ... inner_end ... edge tiles ... end

With a list from `_tile_lists.py`, these *places* count only the keys of kept tiles, and `key_at` tells where one lies.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu.attention._problem import Sequence
from tritonark.kernels.gpu.attention._tile_lists import RANKS, TileLists, list_at

_LEAST_TILE = tl.constexpr(32)


class Order(NamedTuple):
    """Each field but the last is the place of a tile's first key."""

    start: tl.tensor
    inner_start: tl.tensor
    inner_end: tl.tensor
    end: tl.tensor
    opening: tl.tensor  # the inner tile that is taken first
    kept: tl.tensor  # the list's tiles, if there is one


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
    return Order(
        start, inner_start, inner_end, end, tl.where(is_inner, diagonal // KEY_TILE * KEY_TILE, inner_start), 0
    )


@triton.jit
def _rank(own: tl.tensor, sequence: Sequence, key: tl.tensor, KEY_TILE: tl.constexpr) -> tl.tensor:
    tile = tl.minimum(key // KEY_TILE, tl.cdiv(sequence.keys, KEY_TILE))
    return tl.load(own + RANKS + tile, sequence.keys > 0, 0) * KEY_TILE


@triton.jit
def among_kept(
    order: Order,
    lists: TileLists,
    sequence: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    exact_key: tl.tensor,
    META: tl.constexpr,
) -> Order:
    """The same order without the tiles that the masks hide. Those that they cut into become edges."""
    KEY_TILE: tl.constexpr = META.block_n * META.steps
    own, kept = list_at(lists, sequence, head, first)
    run_start, run_end = tl.load(own, sequence.keys > 0, 0), tl.load(own + 1, sequence.keys > 0, 0)
    if META.corrected:
        run_start = tl.maximum(run_start, exact_key // KEY_TILE + 1)
    inner_start = tl.minimum(tl.maximum(order.inner_start, run_start * KEY_TILE), order.end)
    inner_end = tl.maximum(tl.minimum(order.inner_end, run_end * KEY_TILE), inner_start)

    start, end = _rank(own, sequence, order.start, KEY_TILE), _rank(own, sequence, order.end, KEY_TILE)
    inner_start, inner_end = _rank(own, sequence, inner_start, KEY_TILE), _rank(own, sequence, inner_end, KEY_TILE)
    opening = _rank(own, sequence, order.opening, KEY_TILE)
    opening = tl.where((opening > inner_start) & (opening < inner_end), opening, inner_start)
    return Order(start, inner_start, inner_end, end, opening, kept)


@triton.jit
def _listed_at(order: Order, place: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return tl.load(order.kept + place // (META.block_n * META.steps), place < order.end, 0)


@triton.jit
def look_up(order: Order, place: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """The listed tile at `place`. Loops ask a step ahead, or NVIDIA's would spend pipeline stages on the wait.

    Intel's compiler cannot prefetch from an address that an earlier step loaded, so there `key_at` asks instead.
    """
    if META.listed and META.nvidia:
        return _listed_at(order, place, META)
    else:
        return tl.zeros([], tl.int32)


@triton.jit
def key_at(order: Order, place: tl.tensor, found: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """The first key of the step at `place`, given what `look_up` found there."""
    if META.listed:
        tile = found if META.nvidia else _listed_at(order, place, META)
        return (tile * META.steps + place // META.block_n % META.steps) * META.block_n
    else:
        return place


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
