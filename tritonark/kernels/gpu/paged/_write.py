"""Writes tokens into a paged cache."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import power_of_two
from tritonark.kernels._calls import WriteCall
from tritonark.kernels._page_rounding import rounded_row
from tritonark.kernels._pages import Strided, padded_dim, rotation_of, strided
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel, Options


class _Side(NamedTuple):
    """K or V."""

    rows: Strided  # [token, head, channel]
    pages: Strided
    scales: Strided
    mean: Strided  # [head, channel]
    centered: tl.tensor  # 1 if there is a mean
    dim: tl.tensor
    width: tl.tensor  # of a stored row


class _Meta(NamedTuple):
    page_size: int
    heads: int
    k_bits: int
    k_width: int  # a power of two that holds a row
    k_rotation: int
    v_bits: int
    v_width: int
    v_rotation: int


@triton.jit
def _write_row(
    side: _Side,
    token: tl.tensor,
    head: tl.tensor,
    page: tl.tensor,
    row: tl.tensor,
    BITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    rows, pages, scales, mean, channel = side.rows, side.pages, side.scales, side.mean, tl.arange(0, WIDTH)
    x = tl.load(rows.data + token * rows.first + head * rows.second + channel * rows.third, channel < side.dim, 0.0)
    if BITS:
        center = tl.load(mean.data + head * mean.first + channel * mean.second, channel < side.dim * side.centered, 0.0)
        x, scale = rounded_row(x.to(tl.float32) - center, BITS, ROTATION)
        tl.store(scales.data + page * scales.first + row * scales.second + head * scales.third, scale)
    column = tl.arange(0, x.shape[0])
    target = pages.data + page * pages.first + row * pages.second + head * pages.third
    tl.store(target + column * pages.fourth, x, column < side.width)


@Kernel
@triton.jit
def _write_pages(slots: Strided, room: tl.tensor, k: _Side, v: _Side, META: tl.constexpr) -> None:
    """Scatters k and v [token, head, :] to pages[slot // page_size, slot % page_size, head, :], a row a program."""
    token, head = tl.program_id(0).to(tl.int64) // META.heads, tl.program_id(0) % META.heads
    slot = tl.load(slots.data + token * slots.first).to(tl.int64)
    if (slot >= 0) & (slot < room):
        page, row = slot // META.page_size, slot % META.page_size
        _write_row(k, token, head, page, row, META.k_bits, META.k_width, META.k_rotation)
        _write_row(v, token, head, page, row, META.v_bits, META.v_width, META.v_rotation)


def _format_of(dim: int, bits: int) -> tuple[int, int, int]:
    return bits, power_of_two(padded_dim(dim)), rotation_of(dim)


def launch_write(plan: Plan, call: WriteCall, gpu: Gpu) -> None:
    (tokens, heads, _), (pages, page_size, _, _) = call.k.shape, call.k_pages.shape
    k, v = (
        _Side._make(
            [*map(strided, (rows, stored, scales, mean)), int(mean is not None), rows.shape[2], stored.shape[3]]
        )
        for rows, stored, scales, mean in (
            (call.k, call.k_pages, call.k_scales, call.k_mean),
            (call.v, call.v_pages, call.v_scales, None),
        )
    )
    meta = _Meta(page_size, heads, *_format_of(k.dim, call.k_bits), *_format_of(v.dim, call.v_bits))
    _write_pages.on(gpu, meta, Options(1)).launch(plan, tokens * heads, strided(call.slots), pages * page_size, k, v)
