"""Checks a paged call's offsets, lengths and block table on the GPU, since reading them on the host would wait."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import smallest
from tritonark.kernels._calls import PagedCall
from tritonark.kernels._pages import Strided, strided
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu.attention._problem import MOST_ROWS

OUTSIDE, SOUND, BROKEN = map(tl.constexpr, range(3))  # what a row of q is
_STEP = tl.constexpr(1024)


class Checked(NamedTuple):
    """What other kernels can trust. A broken sequence has no keys, and broken offsets leave none any rows."""

    starts: tl.tensor  # int64 [sequences + 1]
    keys: tl.tensor  # int32 [sequences]
    states: tl.tensor  # int8 [rows]
    sequences: tl.tensor
    table: Strided
    left: tl.tensor
    right: tl.tensor


class _Given(NamedTuple):
    starts: Strided
    packed: tl.tensor  # else each sequence has one row
    seqlens: Strided
    rows: tl.tensor
    max_queries: tl.tensor
    max_keys: tl.tensor
    pages: tl.tensor
    page_size: tl.tensor


@triton.jit
def _start_of(given: _Given, sequence: tl.tensor) -> tl.tensor:
    stated = tl.load(given.starts.data + sequence * given.starts.first, (given.packed != 0) & (sequence >= 0), 0)
    return tl.where(given.packed != 0, stated.to(tl.int64), sequence)


@triton.jit
def _are_offsets_sound(given: _Given, sequences: tl.tensor) -> tl.tensor:
    wrong = tl.zeros([_STEP], tl.int1)
    for first in range(0, sequences * given.packed, _STEP):
        at = tl.minimum(first + tl.arange(0, _STEP), sequences - 1)
        start, end = _start_of(given, at), _start_of(given, at + 1)
        wrong |= (start < 0) | (start > end) | (end > given.rows) | (end - start > given.max_queries)
    return tl.max(wrong.to(tl.int32)) == 0


@Kernel
@triton.jit
def _check_pages(given: _Given, checked: Checked, META: tl.constexpr) -> None:
    """Bounds-checks a paged call, and fills `checked`. A program takes one sequence, and checks all the offsets.

    given.starts: [sequences + 1], if packed; given.seqlens: [sequences]; checked.table: [sequences, columns]
    """
    sequence, step, table = tl.program_id(0).to(tl.int64), tl.arange(0, _STEP), checked.table
    is_sound = _are_offsets_sound(given, checked.sequences)
    start = tl.where(is_sound, _start_of(given, sequence), 0)
    end = tl.where(is_sound, _start_of(given, sequence + 1), 0)
    keys = tl.load(given.seqlens.data + sequence * given.seqlens.first).to(tl.int64)

    in_range = (keys >= 0) & (keys <= given.max_keys)
    keys = tl.where(in_range & (start < end), keys, 0)
    first, last = tl.maximum(keys - (end - start) - checked.left, 0) // given.page_size, tl.cdiv(keys, given.page_size)
    wrong = tl.zeros([_STEP], tl.int1)
    for column in range(first, last, _STEP):
        pages = tl.load(table.data + sequence * table.first + tl.minimum(column + step, last - 1) * table.second)
        wrong |= (pages < 0) | (pages >= given.pages)
    in_range &= tl.max(wrong.to(tl.int32)) == 0

    tl.store(checked.keys + sequence, tl.where(in_range, keys, 0).to(tl.int32))
    tl.store(checked.starts + sequence, start, sequence == 0)
    tl.store(checked.starts + sequence + 1, end)
    for row in range(start, end, _STEP):
        tl.store(checked.states + row + step, tl.where(in_range, SOUND, BROKEN).to(tl.int8), row + step < end)

    owned_from = tl.where(is_sound, _start_of(given, sequence * 0), 0)
    owned_to = tl.where(is_sound, _start_of(given, checked.sequences), 0)
    for row in range(sequence * _STEP, given.rows, checked.sequences * _STEP):
        outside = (row + step < given.rows) & ((row + step < owned_from) | (row + step >= owned_to))
        tl.store(checked.states + row + step, tl.where(is_sound, OUTSIDE, BROKEN).to(tl.int8), outside)


def check_pages(plan: Plan, call: PagedCall, gpu: Gpu) -> Checked:
    (sequences, columns), (pages, page_size, _, _), rows = call.block_table.shape, call.k_pages.shape, call.q.shape[0]
    room = smallest(columns * page_size, MOST_ROWS, *([] if call.key_mask is None else [call.key_mask.shape[1]]))
    given = _Given(
        *(strided(call.cu_seqlens_q, call.seqlens.dtype), int(call.cu_seqlens_q is not None), strided(call.seqlens)),
        *(rows, smallest(call.max_queries, MOST_ROWS), room, pages, page_size),
    )
    checked = Checked(
        plan.empty(sequences + 1, dtype=torch.int64),
        plan.empty(sequences, dtype=torch.int32),
        plan.empty(rows, dtype=torch.int8),
        *(sequences, strided(call.block_table), min(call.left, MOST_ROWS), min(call.right, MOST_ROWS)),
    )
    _check_pages.on(gpu, None, Options(32 if gpu.intel else 4)).launch(plan, sequences, given, checked)
    return checked
