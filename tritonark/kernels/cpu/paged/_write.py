"""Writes tokens into a paged cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import power_of_two
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import WriteCall
from tritonark.kernels._page_rounding import rounded_row
from tritonark.kernels._pages import Strided, padded_dim, rotation_of, strided
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._launch import Kernel, Scratch, allocate_scratch, claim, own_areas, program_count
from tritonark.kernels.cpu._rows import copy_as_floats, fill, is_null


class _Side(NamedTuple):
    """K or V."""

    rows: Strided  # [token, head, channel]
    pages: Strided
    scales: Strided
    mean: tl.tensor  # [head, channel], or null
    dim: tl.tensor
    width: tl.tensor  # of a stored row


class _Tokens(NamedTuple):
    slots: tl.tensor
    total: tl.tensor
    heads: tl.tensor
    page_size: tl.tensor


class _Areas(NamedTuple):
    row: tl.tensor


class _Meta(NamedTuple):
    bits: int
    width: int  # a power of two that holds a row
    rotation: int


@triton.jit
def _store_words(target: tl.tensor, side: _Side, head: tl.tensor, floats: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Rounds the row in `floats`, and returns its scale."""
    if not is_null(side.mean):
        for channel in range(side.dim):
            tl.store(floats + channel, tl.load(floats + channel) - tl.load(side.mean + head * side.dim + channel))
    words, scale = rounded_row(tl.load(floats + tl.arange(0, META.width)), META.bits, META.rotation)
    tl.store(target + tl.arange(0, words.shape[0]), words, tl.arange(0, words.shape[0]) < side.width)
    return scale


@Kernel
@triton.jit
def _write_pages(
    counter: tl.tensor, tokens: _Tokens, side: _Side, scratch: Scratch, META: tl.constexpr, ISA: tl.constexpr
) -> None:
    """Scatters rows[token, head, :] to pages[slot // page_size, slot % page_size, head, :], rounded if META.bits."""
    floats, pages, scales = own_areas(scratch)[0], side.pages, side.scales
    start, end = claim(counter, tokens.total * tokens.heads)
    while start < end:
        for item in range(start, end):
            token, head = item // tokens.heads, item % tokens.heads
            slot = tl.load(tokens.slots + token)
            if slot >= 0:
                page, row = slot // tokens.page_size, slot % tokens.page_size
                source = side.rows.data + token * side.rows.first + head * side.rows.second
                target = pages.data + page * pages.first + row * pages.second + head * pages.third
                if META.bits:
                    fill(floats, META.width, 0.0, ISA.lanes)
                    copy_as_floats(floats, source, side.dim, ISA.lanes)
                    scale = _store_words(target, side, head, floats, META)
                    tl.store(scales.data + page * scales.first + row * scales.second + head * scales.third, scale)
                else:
                    for channel in range(side.dim):
                        tl.store(target + channel * pages.fourth, tl.load(source + channel))
        start, end = claim(counter, tokens.total * tokens.heads)


def launch_write(plan: Plan, call: WriteCall, isa: Isa) -> None:
    total, heads, _ = call.k.shape
    tokens = _Tokens(plan.contiguous(call.slots, torch.int64), total, heads, call.k_pages.shape[1])
    for rows, pages, scales, mean, bits in (
        (call.k, call.k_pages, call.k_scales, call.k_mean, call.k_bits),
        (call.v, call.v_pages, call.v_scales, None, call.v_bits),
    ):
        dim, given = rows.shape[2], rows if rows.strides[2] == 1 else plan.contiguous(rows)
        meta = _Meta(bits, power_of_two(padded_dim(dim)), rotation_of(dim)) if bits else _Meta(0, 1, 1)
        given, stored = (x if bits else x.view(torch.float16) if x.itemsize == 2 else x for x in (given, pages))
        center = Buffer.null(torch.float32) if mean is None else plan.contiguous(mean)
        side = _Side(strided(given), strided(stored), strided(scales), center, dim, pages.shape[3])
        programs = program_count(total * heads, total * heads * dim * (8 if bits else 1))
        arguments = tokens, side, allocate_scratch(plan, programs, _Areas(meta.width))
        _write_pages.launch(plan, programs, arguments, (meta,), isa)
