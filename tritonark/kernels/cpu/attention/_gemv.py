"""GEMV: float32 products of a few rows in scratch memory with a run of rows of a user's tensor, read as they lie.

Lanes run along the channels. Each pass takes a strip of channels through all the rows, and meanwhile prefetches the
same strip of the run that is needed next, so that memory is never idle.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._rows import PITCH, load_padded, load_whole, prefetch_row
from tritonark.kernels.cpu._vectors import sum_each


class Run(NamedTuple):
    first: tl.tensor  # row
    stride: tl.tensor  # or a pointer to each row's offset from `first`
    rows: tl.tensor
    length: tl.tensor  # of a row


@triton.constexpr_function
def _strip_widths(rows: int, lanes: int) -> tuple[int, ...]:
    """In vectors, from the widest that fits in registers down to one."""
    return (8, 4, 1) if rows == 1 else (4, 1) if lanes == 16 else (2, 1)


@triton.jit
def _has_strip(run: Run, column: tl.tensor, VECTORS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """A strip of one vector may pass the end of the row."""
    return column + (1 if VECTORS == 1 else VECTORS * LANES) <= run.length


@triton.jit
def row_of(run: Run, row: tl.tensor) -> tl.tensor:
    return run.first + (tl.load(run.stride + row) if run.stride.dtype.is_ptr() else row * run.stride)


@triton.jit
def _load_strip(
    run: Run, upcoming: Run, row: tl.tensor, column: tl.tensor, VECTORS: tl.constexpr, LANES: tl.constexpr
) -> tl.tuple:
    prefetch_row(row_of(upcoming, row), column, VECTORS * LANES)
    source = row_of(run, row)
    if VECTORS == 1:
        strip = [load_padded(source, column, run.length, LANES).to(tl.float32)]
    else:
        strip = [load_whole(source, column + j * LANES, LANES).to(tl.float32) for j in range(VECTORS)]
    return strip


@triton.jit
def _dot_strip(
    partials: tl.tensor,
    few: tl.tensor,
    pitch: tl.tensor,
    run: Run,
    upcoming: Run,
    column: tl.tensor,
    ROWS: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    lane = tl.arange(0, LANES)
    ours = [tl.load(few + n // VECTORS * pitch + column + n % VECTORS * LANES + lane) for n in range(ROWS * VECTORS)]
    for row in range(run.rows):
        theirs = _load_strip(run, upcoming, row, column, VECTORS, LANES)
        for i in tl.static_range(ROWS):
            place = partials + (row * ROWS + i) * LANES + lane
            total = ours[i * VECTORS] * theirs[0]
            for j in tl.static_range(1, VECTORS):
                total += ours[i * VECTORS + j] * theirs[j]
            if column > 0:
                total += tl.load(place)
            tl.store(place, total)


@triton.jit
def dot_rows(
    dots: tl.tensor,  # [ROWS, PITCH]; what follows the run's rows, up to a whole vector, means nothing
    partials: tl.tensor,  # scratch: [the run's rows up to a whole vector, ROWS, LANES]
    few: tl.tensor,  # [ROWS, pitch], padded with zeros to a whole vector
    pitch: tl.tensor,
    run: Run,
    upcoming: Run,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """dots = few run^T * scale."""
    WIDTHS: tl.constexpr = _strip_widths(ROWS, LANES)
    column = tl.zeros([], tl.int64)
    for n in tl.static_range(len(WIDTHS)):
        while _has_strip(run, column, WIDTHS[n], LANES):
            _dot_strip(partials, few, pitch, run, upcoming, column, ROWS, WIDTHS[n], LANES)
            column += WIDTHS[n] * LANES
    lane = tl.arange(0, LANES)
    for row in range(0, run.rows, LANES):
        for i in range(ROWS):
            sums = sum_each([tl.load(partials + ((row + j) * ROWS + i) * LANES + lane) for j in range(LANES)])
            tl.store(dots + i * PITCH + row + lane, sums * scale)


@triton.jit
def _add_strip(
    sums: tl.tensor,
    width: tl.tensor,
    factors: tl.tensor,
    weights: tl.tensor,
    run: Run,
    upcoming: Run,
    column: tl.tensor,
    ROWS: tl.constexpr,
    VECTORS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    new = (tl.zeros([LANES], tl.float32),) * (ROWS * VECTORS)
    for row in range(run.rows):
        theirs = _load_strip(run, upcoming, row, column, VECTORS, LANES)
        ours = [tl.load(weights + i * PITCH + row) for i in range(ROWS)]
        new = [new[n] + ours[n // VECTORS] * theirs[n % VECTORS] for n in range(ROWS * VECTORS)]
    for m in tl.static_range(ROWS * VECTORS):
        place = sums + m // VECTORS * width + column + m % VECTORS * LANES + tl.arange(0, LANES)
        tl.store(place, tl.load(place) * tl.load(factors + m // VECTORS) + new[m])


@triton.jit
def add_weighted_rows(
    sums: tl.tensor,  # [ROWS, width]
    width: tl.tensor,
    factors: tl.tensor,  # [ROWS]
    weights: tl.tensor,  # [ROWS, PITCH]
    run: Run,
    upcoming: Run,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """sums = sums * factors + weights run."""
    WIDTHS: tl.constexpr = _strip_widths(ROWS, LANES)
    column = tl.zeros([], tl.int64)
    for n in tl.static_range(len(WIDTHS)):
        while _has_strip(run, column, WIDTHS[n], LANES):
            _add_strip(sums, width, factors, weights, run, upcoming, column, ROWS, WIDTHS[n], LANES)
            column += WIDTHS[n] * LANES
