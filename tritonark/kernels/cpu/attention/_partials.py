"""The state of online softmax for kernels that take a row at a time, and share its keys out between work items.

A row of partials is its weighted sums of V, and in its last two words, its maximum and its total.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._rows import fill
from tritonark.kernels.cpu._vectors import FLOAT_MAX, NEG_INF, exp_nonpositive, larger, largest_lane

_ROW_MAX, _TOTAL = tl.constexpr(-2), tl.constexpr(-1)  # counted from the end of a row


class Partials(NamedTuple):
    data: tl.tensor  # float32 [..., splits, rows, width]
    splits: tl.tensor
    rows: tl.tensor
    width: tl.tensor


@triton.jit
def clear_rows(sums: tl.tensor, rows: tl.tensor, width: tl.tensor, LANES: tl.constexpr) -> None:
    for row in range(rows):
        fill(sums + row * width, width, 0.0, LANES)
        tl.store(sums + (row + 1) * width + _ROW_MAX, -FLOAT_MAX)


@triton.jit
def earlier_maxima(end: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    return tl.zeros([LANES], tl.float32) + tl.load(end + _ROW_MAX)


@triton.jit
def advance(weights: tl.tensor, keys: tl.tensor, maxima: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Turns scores into weights, for the row that ends at `end`. Returns the factor that earlier tiles shrink by."""
    LANES: tl.constexpr = maxima.shape[0]
    row_max, totals, lane = largest_lane(maxima), tl.zeros([LANES], tl.float32), tl.arange(0, LANES)
    for key in range(0, keys, LANES):
        some = exp_nonpositive(tl.load(weights + key + lane) - row_max, False)
        tl.store(weights + key + lane, some)
        totals += some
    factor = exp_nonpositive(tl.load(end + _ROW_MAX) - row_max, False)
    tl.store(end + _ROW_MAX, row_max)
    tl.store(end + _TOTAL, tl.load(end + _TOTAL) * factor + tl.sum(totals))
    return factor


@triton.jit
def merge_splits(sums: tl.tensor, partials: Partials, columns: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """Adds a row's other splits into its first, at a common maximum. Returns its total and its log-sum-exp."""
    lane, step, end = tl.arange(0, LANES), partials.rows * partials.width, sums + partials.width
    row_max, total = tl.load(end + _ROW_MAX), tl.load(end + _TOTAL)
    for other in range(step, partials.splits * step, step):
        other_max = tl.load(end + other + _ROW_MAX)
        new_max = larger(other_max, row_max)
        ours, theirs = exp_nonpositive(row_max - new_max, False), exp_nonpositive(other_max - new_max, False)
        row_max, total = new_max, total * ours + tl.load(end + other + _TOTAL) * theirs
        for column in range(0, columns, LANES):
            place = sums + column + lane
            tl.store(place, tl.load(place) * ours + tl.load(place + other) * theirs)
    return total, tl.where(total == 0, NEG_INF, row_max + tl.log(total))
