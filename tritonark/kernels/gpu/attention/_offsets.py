"""Checks a packed call's offsets on the GPU, since reading them on the host would wait for it.

If they break a rule that the CPU refuses, every sequence becomes empty and every result NaN. Otherwise only the rows
outside all sequences are written, as seeing no key.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, power_of_two, smallest
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu.attention._problem import Rows, Sequences, store_rows

_ROWS = tl.constexpr(8)
_STEP = tl.constexpr(512)


class _Meta(NamedTuple):
    width: int


@triton.jit
def _lengths(offsets: tl.tensor, at: tl.tensor, total: tl.tensor, rows: tl.tensor, longest: tl.tensor) -> tl.tensor:
    """Of the sequences `at`, or -1 for one that breaks a rule. The offset after the last counts as an empty one."""
    start = tl.load(offsets + tl.minimum(at, total))
    end = tl.load(offsets + tl.minimum(at + 1, total))
    return tl.where((start >= 0) & (start <= end) & (end <= rows) & (end - start <= longest), end - start, -1)


@Kernel
@triton.jit
def _check_offsets(
    sequences: Sequences,
    checked: tl.tensor,
    query_rows: tl.tensor,
    key_rows: tl.tensor,
    must_match: tl.tensor,
    out: Rows,
    lse: Rows,
    META: tl.constexpr,
) -> None:
    """Validates cu_seqlens, int64 [2, sequences + 1], and copies them to `checked`, or zeros if they break a rule.

    Every program checks them all, and fills its share of the rows of `out` and `lse` that no sequence owns.
    """
    total, offsets = sequences.total, sequences.offsets
    broken = tl.zeros([_STEP], tl.int1)
    for first in range(0, total + 1, _STEP):
        at = first + tl.arange(0, _STEP)
        queries = _lengths(offsets, at, total, query_rows, sequences.max_queries)
        keys = _lengths(offsets + total + 1, at, total, key_rows, sequences.max_keys)
        broken |= (queries < 0) | (keys < 0) | ((must_match != 0) & (queries != keys) & (queries > 0) & (keys > 0))
    valid = tl.max(broken.to(tl.int32)) == 0
    if tl.program_id(0) == 0:
        for first in range(0, 2 * total + 2, _STEP):
            at = first + tl.arange(0, _STEP)
            tl.store(checked + at, tl.load(offsets + at, valid & (at < 2 * total + 2), 0), at < 2 * total + 2)

    start, end = tl.load(offsets, valid, 0), tl.load(offsets + total, valid, 0)
    for first in range(tl.program_id(0) * _ROWS, query_rows, tl.num_programs(0) * _ROWS):
        if (first < start) | (first + _ROWS > end):
            row = first + tl.arange(0, _ROWS)
            outside = (row < query_rows) & ((row < start) | (row >= end))
            filler = tl.zeros([_ROWS, META.width], tl.float32) + tl.where(valid, 0.0, float("nan"))
            for head in range(sequences.kv_heads * sequences.group):
                store_rows(out, head * out.head_stride + row * out.row_stride, outside, filler)
                tl.store(lse.data + head * lse.head_stride + row, tl.where(valid, -float("inf"), float("nan")), outside)


def check_offsets(plan: Plan, call: AttentionCall, sequences: Sequences, out: Rows, lse: Rows, gpu: Gpu) -> Sequences:
    """The same sequences, with offsets that kernels can trust."""
    checked, rows = plan.empty(*sequences.offsets.shape, dtype=torch.int64), (call.q.shape[2], call.k.shape[2])
    programs = smallest(ceil_div(rows[0], _ROWS.value), gpu.processors)
    kernel = _check_offsets.on(gpu, _Meta(power_of_two(out.width)))
    kernel.launch(plan, programs, sequences, checked, *rows, int(call.needs_equal_lengths), out, lse)
    return sequences._replace(offsets=checked)
