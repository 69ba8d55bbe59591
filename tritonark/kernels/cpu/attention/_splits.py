"""Split-K for a prefill whose blocks of queries are too few to occupy every thread.

Each split of a block's keys saves its state of online softmax: `Areas.maxima`, `totals` and `outputs`, which follow
each other in scratch memory. The split that finishes last merges them all, in a fixed order.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.common._sizes import ceil_div, largest, smallest
from tritonark.kernels.cpu._vectors import exp_nonpositive, larger
from tritonark.kernels.cpu.attention._layout import Areas, Block, padded_channels, panel_of

_LEAST_SPLIT_KEYS = tl.constexpr(512)
_TILE_STEP = tl.constexpr(256)  # keys: whole tiles, at the default sizes
_SPLITS_PER_THREAD = 2  # fewer than other work items, since each stores its sums


class Splits(NamedTuple):
    states: tl.tensor  # float32 [blocks, most, words]; empty if there is one split
    most: tl.tensor  # for one block
    words: tl.tensor


def split_count(blocks: int, keys: int) -> int:
    wanted = ceil_div(_SPLITS_PER_THREAD * torch.get_num_threads(), largest(blocks, 1))
    return largest(smallest(wanted, keys // int(_LEAST_SPLIT_KEYS.value)), 1)


@triton.jit
def split_keys(keys: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """In each split but the last, for a block that sees `keys` keys. A block that sees few uses fewer splits."""
    return (max((keys + splits - 1) // splits, _LEAST_SPLIT_KEYS) + _TILE_STEP - 1) // _TILE_STEP * _TILE_STEP


@triton.jit
def copy_state(target: tl.tensor, source: tl.tensor, words: tl.tensor, LANES: tl.constexpr) -> None:
    for word in range(0, words, LANES):
        tl.store(target + word + tl.arange(0, LANES), tl.load(source + word + tl.arange(0, LANES)))


@triton.jit
def merge_states(
    states: tl.tensor,  # [used, words]
    used: tl.tensor,
    words: tl.tensor,
    block: Block,
    block_m: tl.tensor,
    value_dim: tl.tensor,
    areas: Areas,
    META: tl.constexpr,
) -> None:
    """Leaves in `areas` the state that one pass over all the keys would have."""
    lane = tl.arange(0, META.lanes)
    copy_state(areas.maxima, states, words, META.lanes)
    for split in range(1, used):
        other = states + split * words
        for query in range(0, block.queries, META.lanes):
            # 1. Bring both to a common maximum.
            own_maxima, other_maxima = tl.load(areas.maxima + query + lane), tl.load(other + query + lane)
            maxima = larger(other_maxima, own_maxima)
            ours, theirs = exp_nonpositive(own_maxima - maxima, False), exp_nonpositive(other_maxima - maxima, False)
            tl.store(areas.maxima + query + lane, maxima)

            # 2. Add the totals, and each channel's weighted sums.
            totals = areas.totals + query + lane
            tl.store(totals, tl.load(totals) * ours + tl.load(other + block_m + query + lane) * theirs)
            panel, width = panel_of(block, query, META)
            for channel in range(value_dim):
                place = panel * padded_channels(value_dim, META) + channel * width + (query - panel) + lane
                sums = tl.load(areas.outputs + place) * ours + tl.load(other + 2 * block_m + place) * theirs
                tl.store(areas.outputs + place, sums)
