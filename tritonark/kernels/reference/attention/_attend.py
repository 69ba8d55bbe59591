"""Attention in plain PyTorch, a block of scores at a time, with no quantizing of its own."""

from __future__ import annotations

import itertools
from typing import cast

import torch

from tritonark.kernels._calls import AttentionCall
from tritonark.kernels.reference.attention._block_quantize import dequantize_blocks

_SCORES_AT_ONCE = 1 << 22


def attention(call: AttentionCall, out: torch.Tensor, lse: torch.Tensor) -> None:
    q, k, v = call.q, call.k, call.v
    if call.q_scale is not None and call.k_scale is not None:
        q, k = dequantize_blocks(q, call.q_scale, call.block_size), dequantize_blocks(k, call.k_scale, call.block_size)
    mask = None if call.mask is None else call.mask.expand(*q.shape[:3], k.shape[2])
    offsets = [[0, q.shape[2]], [0, k.shape[2]]] if call.offsets is None else call.offsets.tolist()
    rows = [[slice(*pair) for pair in itertools.pairwise(starts)] for starts in offsets]
    with torch.autocast(q.device.type, enabled=False):
        for batch, (queries, keys) in itertools.product(range(q.shape[0]), zip(*rows, strict=True)):
            ours, theirs = (batch, slice(None), queries), (batch, slice(None), keys)
            one_mask = None if mask is None else mask[batch]
            _attend(call, q[ours], k[theirs].float(), v[theirs].float(), one_mask, out[ours], lse[ours])


def _attend(
    call: AttentionCall,
    q: torch.Tensor,  # [heads, queries, dim] of one sequence, and so on
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    (heads, queries, dim), (kv_heads, keys, _) = q.shape, k.shape
    if keys == 0 or heads == 0:
        out.zero_()
        lse.fill_(-torch.inf)
        return
    diagonals = torch.arange(queries, device=q.device) + (keys - queries if call.bottom_right else 0)
    step = max(1, _SCORES_AT_ONCE // (heads * keys))
    for first in range(0, queries, step):
        rows = slice(first, first + step)
        scores = ((q[:, rows].float() * cast(float, call.scale)).reshape(kv_heads, -1, dim) @ k.mT).view(
            heads, -1, keys
        )

        distance = torch.arange(keys, device=q.device) - diagonals[rows, None]
        hidden = (distance < -call.left) | (distance > call.right)
        if mask is not None and mask.dtype == torch.bool:
            hidden = hidden | ~mask[:, rows]
        elif mask is not None:
            hidden = hidden | (mask[:, rows] == -torch.inf)
            scores += mask[:, rows]
        scores.masked_fill_(hidden, -torch.inf)

        lse[:, rows] = scores.logsumexp(-1)
        sums = (scores.softmax(-1).view(kv_heads, -1, keys) @ v).view(heads, -1, v.shape[2])
        out[:, rows] = sums.masked_fill_(lse[:, rows, None] == -torch.inf, 0)
