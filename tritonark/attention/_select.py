"""Predicts which blocks of the scores matter, from each block's mean query and key, as SpargeAttn (arXiv:2502.18137).

The work is a few thousandths of attention's, so PyTorch does it on every device.
"""

from __future__ import annotations

import contextlib
import numbers

import torch

from tritonark.attention import _validation
from tritonark.attention._validation import MASK_BLOCK
from tritonark.common import _checks
from tritonark.common._autocast import autocast_dtype
from tritonark.kernels._calls import AttentionCall

_SLACK = 1 - 1e-6  # so that a tenth of 30 blocks is 3, though 0.1 is rounded


def select_blocks(
    q: torch.Tensor,
    k: torch.Tensor,
    keep: float,
    *,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    mask_block: tuple[int, int] = MASK_BLOCK,
    causal_align: str | None = None,
) -> torch.Tensor:
    """A `block_mask` for `sageattn`, whose other arguments these are: bool [batch, heads, query blocks, key blocks].

    Each row of blocks keeps the share `keep` of those that it can see, rounded up. The first keys and the diagonal
    count towards that share, and are kept even beyond it. Without `causal_align`, the diagonal ends at the last key.
    """
    if isinstance(keep, bool) or not isinstance(keep, (float, numbers.Real)):
        raise TypeError(f"keep is a {type(keep).__name__}; it must be a float from 0 to 1")
    if not 0 <= keep <= 1:
        raise ValueError(f"keep is {keep}; it must be a share from 0 to 1")
    _checks.one_of("causal_align", causal_align, ("top_left", "bottom_right", None))
    _validation.check_floats(q, k, k)
    q, k, _ = _validation.heads_first(q, k, k, tensor_layout)
    _validation.check_shapes(q, k, k)
    sides, queries, keys = _validation.block_sides(mask_block), q.shape[2], k.shape[2]
    left, right = _validation.band(is_causal, None)
    _validation.check_alignment(AttentionCall(q, k, k, left=left, right=right, align=causal_align), queries, keys)

    reached, diagonal = diagonal_blocks(queries, keys, sides, causal_align == "top_left", q.device)
    visible = reached if is_causal else torch.ones_like(reached)
    always = visible & (diagonal | (torch.arange(reached.shape[1], device=q.device) == 0))
    counts = (visible.sum(1, keepdim=True) * (float(keep) * _SLACK)).ceil().maximum(always.sum(1, keepdim=True))
    scores = pooled_scores(pooled(q.detach(), sides[0]), pooled(k.detach(), sides[1]))
    return largest(scores.masked_fill(always, torch.inf).masked_fill(~visible, -torch.inf), counts)


def pooled(x: torch.Tensor, side: int) -> torch.Tensor:
    """The float32 mean of each `side` rows of [batch, head, row, channel]. The last block may be short."""
    if x.is_cpu and x.dtype != torch.float32 and x.shape[1] > 1:  # a CPU makes a float32 copy, so keep that small
        return torch.cat([pooled(head, side) for head in x.split(1, 1)], 1)
    whole = x.shape[2] // side
    means = torch.unflatten(x[:, :, : whole * side], 2, (whole, side)).mean(3, dtype=torch.float32)
    if x.shape[2] == whole * side:
        return means
    return torch.cat([means, x[:, :, whole * side :].mean(2, keepdim=True, dtype=torch.float32)], 2)


def pooled_scores(q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """In float32, whatever autocast says. They are finite, so that infinities are free to mark blocks."""
    with torch.autocast(q.device.type, enabled=False) if autocast_dtype(q) else contextlib.nullcontext():
        return (q @ per_query_head(k, q.shape[1]).mT).nan_to_num()


def per_query_head(x: torch.Tensor, heads: int) -> torch.Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def diagonal_blocks(
    queries: int, keys: int, sides: tuple[int, int], top_left: bool, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Bool [query blocks, key blocks]: those that a causal call reaches, and those that its diagonal crosses."""
    shift = 0 if top_left else keys - queries
    first = torch.arange(shift, queries + shift, sides[0], device=device)[:, None]
    key = torch.arange(0, keys, sides[1], device=device)
    reached = key < (first + sides[0]).clamp_max(queries + shift)
    return reached, reached & ((key + sides[1]).clamp_max(keys) > first)


def largest(scores: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Marks each row's `counts` largest. Ties go to the earlier block."""
    order = scores.argsort(dim=-1, descending=True, stable=True)
    taken = torch.arange(scores.shape[-1], device=scores.device) < counts
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, order, taken.expand_as(order))
