"""Chooses blocks by ARK's rules, which are SpargeAttn's (arXiv:2502.18137).

A block's mean stands for its rows only if they are *alike*. Blocks that are not are always kept.
"""

from __future__ import annotations

import numbers
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tritonark.attention._select import diagonal_blocks, largest, per_query_head, pooled, pooled_scores
from tritonark.common._sizes import ceil_div

PerHead = float | torch.Tensor


class Rules(NamedTuple):
    """The fields have ARK's names."""

    is_causal: bool
    smooth_k: bool
    simthreshd1: PerHead  # rows are alike if their mean cosine is above this
    topk: PerHead  # the share of a row's blocks to add
    cdfthreshd: PerHead | None  # add more, until they hold this share of the predicted weight
    attention_sink: bool  # keep the first block


class Routes(NamedTuple):
    kept: torch.Tensor  # bool [batch, head, query tile, key tile]
    queries_alike: torch.Tensor
    keys_alike: torch.Tensor

    def in_blocks(self, tile: tuple[int, int], sides: tuple[int, int], queries: int, keys: int) -> torch.Tensor:
        """`kept`, for blocks that divide the tiles."""
        blocks = self.kept.repeat_interleave(tile[0] // sides[0], 2).repeat_interleave(tile[1] // sides[1], 3)
        return blocks[:, :, : ceil_div(queries, sides[0]), : ceil_div(keys, sides[1])].contiguous()


def centered(k: torch.Tensor, rules: Rules) -> torch.Tensor:
    return k.float() - k.mean(2, keepdim=True) if rules.smooth_k else k


def route(q: torch.Tensor, k: torch.Tensor, rules: Rules, tile: tuple[int, int]) -> Routes:
    """For q and k as [batch, head, row, channel], and tiles of so many queries and keys."""
    heads, k = q.shape[1], centered(k, rules)
    least_cosine = _per_head("simthreshd1", rules.simthreshd1, q)
    queries_alike = _mean_cosine(q, tile[0]) > least_cosine
    keys_alike = _mean_cosine(k, tile[1]) > least_cosine[: k.shape[1]]
    if k.shape[2] % tile[1]:
        keys_alike[..., -1] = False
    columns = per_query_head(keys_alike, heads)[:, :, None]
    always = ~(queries_alike[..., None] & columns)

    reached, _ = diagonal_blocks(q.shape[2], k.shape[2], tile, False, q.device)
    visible = reached if rules.is_causal else torch.ones_like(reached)
    scores = pooled_scores(*(pooled(x, side).to(q.dtype).float() for x, side in zip((q, k), tile, strict=True)))
    weights = (scores * q.shape[3] ** -0.5).masked_fill(~(columns & visible), -torch.inf).softmax(3).nan_to_num()
    counts = (_per_head("topk", rules.topk, q) * weights.shape[3]).floor().clamp_min(1)
    kept = always | largest(weights.masked_fill(always, -1), counts[..., None])
    if rules.cdfthreshd is not None:
        ordered = weights.sort(dim=3, descending=True).values
        is_needed = ordered.cumsum(3) - ordered < _per_head("cdfthreshd", rules.cdfthreshd, q).clamp_max(1)[..., None]
        kept |= largest(weights, is_needed.sum(3, keepdim=True))
    if rules.attention_sink:
        kept[..., :1] = True
    return Routes(kept & visible, queries_alike, keys_alike)


def _mean_cosine(x: torch.Tensor, side: int) -> torch.Tensor:
    """Over all pairs of a block's rows. That is the squared length of their mean direction."""
    return pooled(F.normalize(x.float(), dim=3), side).square().sum(3)


def _per_head(name: str, value: PerHead, q: torch.Tensor) -> torch.Tensor:
    """float32 [heads, 1]."""
    if not isinstance(value, (torch.Tensor, float, numbers.Real)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a float, or a tensor with one for each head")
    values = torch.as_tensor(value, dtype=torch.float32, device=q.device).reshape(-1, 1)
    if len(values) not in (1, q.shape[1]):
        raise ValueError(f"{name} has {len(values)} elements; it must have 1, or one for each of {q.shape[1]} heads")
    return values.expand(q.shape[1], 1)
