"""Chooses each token's experts."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._decoder import Router
from tritonark.kernels.cpu._launch import Kernel, next_item, tally
from tritonark.kernels.cpu._rows import is_null, load_lanes, load_padded
from tritonark.kernels.cpu._vectors import NEG_INF, exp_nonpositive


class Tokens(NamedTuple):
    x: tl.tensor  # [token, channel]
    logits: tl.tensor  # [token, expert]; scratch
    weights: tl.tensor  # [token, top]
    ids: tl.tensor
    total: tl.tensor
    width: tl.tensor
    experts: tl.tensor
    splits: tl.tensor  # of the experts


@triton.jit
def _dot(x: tl.tensor, y: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    sums = tl.zeros([WIDTH], tl.float32)
    for column in range(0, length, WIDTH):
        sums += load_padded(x, column, length, WIDTH) * load_padded(y, column, length, WIDTH)
    return tl.sum(sums)


@triton.jit
def _take_largest(logits: tl.tensor, experts: tl.tensor) -> tl.tuple:
    """The first expert with the largest logit, and that logit, which becomes -inf."""
    best, largest = experts * 0, tl.load(logits)
    for expert in range(1, experts):
        logit = tl.load(logits + expert)
        best, largest = tl.where(logit > largest, expert, best), tl.where(logit > largest, logit, largest)
    tl.store(logits + best, NEG_INF)
    return best, largest


@triton.jit
def _select(tokens: Tokens, router: Router, token: tl.tensor) -> None:
    logits, weights = tokens.logits + token * tokens.experts, tokens.weights + token * router.top
    peak, total = 0.0, 0.0
    for choice in range(router.top):
        best, largest = _take_largest(logits, tokens.experts)
        peak = tl.where(choice == 0, largest, peak)
        share = exp_nonpositive(largest - peak, False)
        tl.store(tokens.ids + token * router.top + choice, best.to(tl.int32))
        tl.store(weights + choice, share)
        total += share
    for expert in range(tl.where(router.renormalizes != 0, 0, tokens.experts)):
        total += exp_nonpositive(tl.load(logits + expert) - peak, False)
    for choice in range(router.top):
        tl.store(weights + choice, tl.load(weights + choice) / total)


@Kernel
@triton.jit
def choose_experts(counter: tl.tensor, tokens: Tokens, router: Router, ISA: tl.constexpr) -> None:
    """Top-k softmax routing (Shazeer et al., arXiv:1701.06538), by selection.

    A work item is one token's logits for one split of the experts. The item that finishes a token selects.
    """
    item = next_item(counter)
    while item < tokens.total * tokens.splits:
        token, split = item // tokens.splits, item % tokens.splits
        for expert in range(split * tokens.experts // tokens.splits, (split + 1) * tokens.experts // tokens.splits):
            x, row = tokens.x + token * tokens.width, router.weight + expert * tokens.width
            logit = _dot(x, row, tokens.width, 2 * ISA.lanes)
            if not is_null(router.bias):
                logit += load_lanes(router.bias + expert, None)
            tl.store(tokens.logits + token * tokens.experts + expert, logit)
        if tally(counter, token) == tokens.splits - 1:
            _select(tokens, router, token)
        item = next_item(counter)
