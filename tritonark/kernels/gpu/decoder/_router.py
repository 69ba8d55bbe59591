"""Chooses each token's experts."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.gpu._arithmetic import multiply
from tritonark.kernels.gpu._launch import Kernel

TILE = tl.constexpr(16)  # tokens, and experts


class Meta(NamedTuple):
    channels: int
    depth: int  # channels in one dot
    experts: int
    width: int  # a power of two that holds those
    top: int
    renormalizes: bool
    biased: bool


@Kernel
@triton.jit
def score_experts(x: tl.tensor, weight: tl.tensor, tokens: tl.tensor, logits: tl.tensor, META: tl.constexpr) -> None:
    """The router's GEMM: logits[token, expert] = x[token, :] . weight[expert, :], a square tile in each program."""
    tiles = (META.experts + TILE - 1) // TILE
    token = (tl.program_id(0).to(tl.int64) // tiles * TILE + tl.arange(0, TILE))[:, None]
    expert = (tl.program_id(0) % tiles * TILE + tl.arange(0, TILE))[None, :]
    sums = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, META.channels, META.depth):
        channel = first + tl.arange(0, META.depth)
        inside = channel < META.channels
        rows = tl.load(x + token * META.channels + channel[None, :], (token < tokens) & inside[None, :], 0.0)
        columns = tl.load(
            weight + expert * META.channels + channel[:, None], (expert < META.experts) & inside[:, None], 0.0
        )
        sums = multiply(rows, columns.to(rows.dtype), sums)
    tl.store(logits + token * META.experts + expert, sums, (token < tokens) & (expert < META.experts))


@Kernel
@triton.jit
def choose_experts(logits: tl.tensor, bias: tl.tensor, weights: tl.tensor, ids: tl.tensor, META: tl.constexpr) -> None:
    """Top-k softmax routing (Shazeer et al., arXiv:1701.06538), by selection. A program takes a token.

    logits: [token, expert]; weights and ids: [token, top]
    """
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, META.width)
    left = tl.load(logits + token * META.experts + expert, expert < META.experts, float("-inf"))
    if META.biased:
        left += tl.load(bias + expert, expert < META.experts, 0.0).to(tl.float32)
    shares, places = tl.exp(left - tl.max(left)), tl.full([META.width], -1, tl.int32)
    for choice in range(META.top):
        best = tl.min(tl.where((places < 0) & ~(left < tl.max(left)), expert, META.width))  # NaN takes its turn too
        places, left = tl.where(expert == best, choice, places), tl.where(expert == best, float("-inf"), left)
    total = tl.sum(tl.where(places >= 0, shares, 0.0) if META.renormalizes else shares)
    tl.store(weights + token * META.top + places, shares / total, places >= 0)
    tl.store(ids + token * META.top + places, expert, places >= 0)
