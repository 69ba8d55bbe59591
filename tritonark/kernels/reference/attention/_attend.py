"""Attention in plain PyTorch, a block of scores at a time, with no quantizing of its own."""

from __future__ import annotations

import itertools
from typing import cast

import torch

from tritonark.common._sizes import ceil_div
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels.reference.attention._block_quantize import dequantize_blocks

_SCORES_AT_ONCE = 1 << 22
_WINDOWED_QUERIES = 256


def attention(call: AttentionCall, out: torch.Tensor, lse: torch.Tensor) -> None:
    q, k, v = call.q, call.k, call.v
    if call.q_scale is not None and call.k_scale is not None:
        q, k = dequantize_blocks(q, call.q_scale, call.block_size), dequantize_blocks(k, call.k_scale, call.block_size)
    mask = None if call.mask is None else call.mask.expand(*q.shape[:3], k.shape[2])
    offsets = [[0, q.shape[2]], [0, k.shape[2]]] if call.offsets is None else call.offsets.tolist()
    rows = [[slice(*pair) for pair in itertools.pairwise(starts)] for starts in offsets]
    sequences = list(itertools.product(range(q.shape[0]), zip(*rows, strict=True)))
    blocks = None
    if call.block_mask is not None:
        counts = ceil_div(call.max_queries, call.block_queries), ceil_div(call.max_keys, call.block_keys)
        blocks = call.block_mask.expand(len(sequences), q.shape[1], *counts)
    with torch.autocast(q.device.type, enabled=False):
        for number, (batch, (queries, keys)) in enumerate(sequences):
            ours, theirs = (batch, slice(None), queries), (batch, slice(None), keys)
            masks = None if mask is None else mask[batch], None if blocks is None else blocks[number]
            _attend(call, q[ours], k[theirs].float(), v[theirs].float(), *masks, out[ours], lse[ours])


def _attend(
    call: AttentionCall,
    q: torch.Tensor,  # [heads, queries, dim] of one sequence, and so on
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    blocks: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    (heads, queries, dim), (kv_heads, keys, _) = q.shape, k.shape
    if heads == 0:
        return
    shift, step = keys - queries if call.bottom_right else 0, _queries_at_once(call, heads, keys)
    sinks = (
        q.new_full((heads, 1), -torch.inf, dtype=torch.float32) if call.sinks is None else call.sinks[:, None].float()
    )
    for first in range(0, queries, step):
        rows = slice(first, min(first + step, queries))
        band = slice(max(rows.start + shift - call.left, 0), min(rows.stop + shift + call.right, keys))
        if (width := band.stop - band.start) <= 0:
            out[:, rows], lse[:, rows] = 0, sinks
            continue
        scaled = q[:, rows].float() * cast(float, call.scale)
        scores = (scaled.reshape(kv_heads, -1, dim) @ k[:, band].mT).view(heads, -1, width)
        if call.softcap is not None:
            scores.div_(call.softcap).tanh_().mul_(call.softcap)

        query, key = (torch.arange(each.start, each.stop, device=q.device) for each in (rows, band))
        distance = key - (query + shift)[:, None]
        hidden = (distance < -call.left) | (distance > call.right)
        if blocks is not None:
            hidden = hidden | ~blocks[:, query[:, None] // call.block_queries, key // call.block_keys]
        if mask is not None and mask.dtype == torch.bool:
            hidden = hidden | ~mask[:, rows, band]
        elif mask is not None:
            hidden = hidden | (mask[:, rows, band] == -torch.inf)
            scores += mask[:, rows, band]
        scores.masked_fill_(hidden, -torch.inf)

        of_keys = scores.logsumexp(-1)
        sums = (scores.softmax(-1).view(kv_heads, -1, width) @ v[:, band]).view(heads, -1, v.shape[2])
        sums *= (of_keys - sinks).sigmoid()[..., None]  # the keys' share of the softmax
        out[:, rows], lse[:, rows] = sums.masked_fill_(of_keys[..., None] == -torch.inf, 0), of_keys.logaddexp(sinks)


def _queries_at_once(call: AttentionCall, heads: int, keys: int) -> int:
    """A block is scored against the keys in any of its queries' bands, so under a window it is kept short."""
    band = call.left + _WINDOWED_QUERIES + call.right
    queries = max(1, _SCORES_AT_ONCE // (heads * max(1, min(band, keys))))
    return min(queries, _WINDOWED_QUERIES) if band < keys else queries
