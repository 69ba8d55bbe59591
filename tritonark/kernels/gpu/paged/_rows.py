"""What comes before and after paged attention, for one query of one head in each program."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._page_rounding import peak_of, rotated
from tritonark.kernels._pages import Strided
from tritonark.kernels._recipe import HEADROOM
from tritonark.kernels.gpu._launch import Kernel, admit_next_kernel, await_earlier_kernels
from tritonark.kernels.gpu.attention._scores import Sinks
from tritonark.kernels.gpu.attention._softmax import log_sum_exp, normalized, with_sink
from tritonark.kernels.gpu.attention._split_k import Parts, combined
from tritonark.kernels.gpu.paged._check import BROKEN, SOUND

_SPLITS_AT_ONCE = tl.constexpr(16)


class RowMeta(NamedTuple):
    heads: int
    dim: int
    stored_dim: int  # with the padding of a quantized row
    width: int  # a power of two that holds that
    rotation: int  # 0 for floats
    early: bool = False
    additive: bool = False  # a paged call has no such mask, so its scores are in units of log 2


class Center(NamedTuple):
    mean: Strided  # [key head, channel]
    dim: tl.tensor  # 0 if there is no mean
    group: tl.tensor


@Kernel
@triton.jit
def rotate_queries(
    q: Strided, center: Center, factor: tl.tensor, queries: tl.tensor, terms: tl.tensor, META: tl.constexpr
) -> None:
    """Rotates q[row, head, :] as the keys were, into float16 `queries` whose largest is 1. See `Operands.terms`."""
    index, channel, mean = tl.program_id(0).to(tl.int64), tl.arange(0, META.width), center.mean
    row, head = index // META.heads, index % META.heads
    x = tl.load(q.data + row * q.first + head * q.second + channel * q.third, channel < META.dim, 0.0).to(tl.float32)
    means = tl.load(mean.data + head // center.group * mean.first + channel * mean.second, channel < center.dim, 0.0)
    tl.store(terms + 2 * index + 1, tl.sum(x * means) * factor)
    x = rotated(x * HEADROOM, META.rotation)
    peak = peak_of(x)
    tl.store(queries + index * META.stored_dim + channel, (x / peak).to(tl.float16), channel < META.stored_dim)
    tl.store(terms + 2 * index, peak * factor * (1.0 / HEADROOM))


@Kernel
@triton.jit
def finish_rows(
    parts: Parts, states: tl.tensor, sinks: Sinks, out: tl.tensor, lse: Strided, META: tl.constexpr
) -> None:
    """Flash-Decoding's reduction of a row's parts. Then V's rotation is undone, and out[row, head, :] written."""
    await_earlier_kernels(META.early)
    admit_next_kernel(META.early)
    index, channel = tl.program_id(0).to(tl.int64), tl.arange(0, META.width)
    row, head = index // META.heads, index % META.heads
    state = tl.load(states + row)
    splits = tl.where(state == SOUND, parts.splits, 0)
    whole = combined(parts, index, splits, _SPLITS_AT_ONCE, META.stored_dim, META.width, META)
    sums, total = tl.reshape(whole.sums, [META.width]), whole.total

    lses = log_sum_exp(whole.row_max, total, META)
    if len(sinks) > 0:
        share, with_it = with_sink(lses, sinks, head)
        sums, lses = sums * share, tl.where(state == SOUND, with_it, lses)
    if META.rotation:
        sums = rotated(sums, META.rotation)
    total, lses = tl.where(state == BROKEN, float("nan"), total), tl.where(state == BROKEN, float("nan"), lses)
    result = normalized(sums[None, :], total, out.dtype.element_ty)
    tl.store(out + index * META.dim + channel[None, :], result, channel[None, :] < META.dim)
    tl.store(lse.data + head * lse.first + row + tl.arange(0, 1), lses)
