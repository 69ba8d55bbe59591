"""ARK's attention over listed blocks.

`lut` is int32 [batch, heads, query blocks, key blocks]. A row holds its first kept block, then the step to each next
one. `valid_block_num` counts each row's entries. Arguments that only choose ARK's tiles or their order have no effect.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from tritonark import attention
from tritonark.attention import _validation
from tritonark.common import _checks
from tritonark.common._sizes import ceil_div
from tritonark.integrations.ark._conventions import attend, block_scales, layout_of
from tritonark.kernels._calls import MASK_STEP

_HIDDEN = -1e9  # in ARK's dense masks


def sage_sparse(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lut: torch.Tensor,
    valid_block_num: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    quant_block_size: int = 64,
    qscale: torch.Tensor | None = None,
    kscale: torch.Tensor | None = None,
    q_tile_override: int = 0,
    sparse_q_block_tokens: int | None = None,
    sparse_k_block_tokens: int | None = None,
    tensor_layout: str = "HND",
) -> Any:
    """`sage` on the listed blocks, whose sides default to `quant_block_size`."""
    scales = block_scales(query, key, torch.int8, qscale, kscale, quant_block_size, tensor_layout)
    sides = block_sides(sparse_q_block_tokens, sparse_k_block_tokens, quant_block_size)
    kept = _block_mask(lut, valid_block_num, query, key, sides, tensor_layout)
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, False
    return attend(attention.sage_s8, *call, block_mask=kept, mask_block=sides, **scales)


def block_sparse_sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lut: torch.Tensor,
    valid_block_num: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    q_tile_override: int = 0,
    sparse_q_block_tokens: int | None = None,
    sparse_k_block_tokens: int | None = None,
    tensor_layout: str = "HND",
    execution_schedule: torch.Tensor | None = None,
    execution_schedule_rounds: torch.Tensor | None = None,
    k_block_valid: torch.Tensor | None = None,
) -> Any:
    """Unquantized attention on the listed blocks. `k_block_valid` counts the real keys that start each block."""
    for name, x in (("query", query), ("key", key)):
        _checks.tensor(name, x, _checks.FLOATS)
    sides = block_sides(sparse_q_block_tokens, sparse_k_block_tokens)
    kept = _block_mask(lut, valid_block_num, query, key, sides, tensor_layout)
    if k_block_valid is not None:
        q, k, _ = _validation.heads_first(query, key, key, layout_of(tensor_layout))
        _validation.check_mask(attn_mask, q, k)
        attn_mask = _among(attn_mask, _real_keys(k_block_valid, k, sides[1]))
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, False
    return attend(attention.sageattn, *call, qk_dtype=None, block_mask=kept, mask_block=sides)


def sparge_block_map_to_mask(
    block_map: torch.Tensor,
    *,
    quant_block_size: int = 64,
    q_block_tokens: int | None = None,
    k_block_tokens: int | None = None,
    seq_len_q: int | None = None,
    seq_len_kv: int | None = None,
    is_causal: bool = False,
) -> torch.Tensor:
    """The additive float32 mask that says the same. As in ARK, its causal diagonal starts at the top left."""
    _checks.tensor("block_map", block_map, (torch.bool,))
    if block_map.ndim != 4:
        raise ValueError(f"block_map has shape {list(block_map.shape)}; it must have four axes")
    seen = block_map
    for axis, name, side in ((2, "q_block_tokens", q_block_tokens), (3, "k_block_tokens", k_block_tokens)):
        seen = seen.repeat_interleave(_checks.integer(name, quant_block_size if side is None else side, 1), axis)
    seen = seen[:, :, :seq_len_q, :seq_len_kv]
    return torch.where(seen.tril() if is_causal else seen, 0.0, _HIDDEN).float()


def block_sides(queries: int | None, keys: int | None, default: int = MASK_STEP) -> tuple[int, int]:
    return block_side("sparse_q_block_tokens", queries, default), block_side("sparse_k_block_tokens", keys, default)


def block_side(name: str, given: int | None, default: int = MASK_STEP) -> int:
    side = _checks.integer(name, default if given is None else given, 1)
    if side % MASK_STEP:
        raise ValueError(f"{name} is {side}; it must be a multiple of {MASK_STEP}")
    return side


def lists_of(kept: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`lut` and `valid_block_num`."""
    is_listed, blocks = kept.to(torch.int8).sort(dim=3, descending=True, stable=True)
    return ((blocks - F.pad(blocks, (1, -1))) * is_listed).int(), kept.sum(3, dtype=torch.int32)


def _block_mask(
    lut: torch.Tensor, counts: torch.Tensor, query: torch.Tensor, key: torch.Tensor, sides: tuple[int, int], layout: str
) -> torch.Tensor:
    """Checking the entries waits for a GPU, as it does in ARK."""
    q, k = (_checks.heads_first(name, x, layout_of(layout)) for name, x in (("query", query), ("key", key)))
    shape = [*q.shape[:2], ceil_div(q.shape[2], sides[0]), columns := ceil_div(k.shape[2], sides[1])]
    for name, x, wanted in (("lut", lut, shape), ("valid_block_num", counts, shape[:3])):
        _checks.tensor(name, x, (torch.int32,), q.device)
        if list(x.shape) != wanted:
            raise ValueError(f"{name} has shape {list(x.shape)}; with blocks of {sides} it must be {wanted}")
    if ((counts < 0) | (counts > columns)).any():
        raise ValueError(f"valid_block_num must hold counts from 0 to {columns}")
    is_listed, blocks = torch.arange(columns, device=q.device) < counts[..., None], lut.cumsum(3)
    if (is_listed & ((blocks < 0) | (blocks >= columns))).any():
        raise ValueError(f"lut leads outside the {columns} blocks of keys; it must hold steps, not the blocks' numbers")
    kept = lut.new_zeros(*shape[:3], columns + 1, dtype=torch.bool)
    return kept.scatter(3, blocks.where(is_listed, columns), True)[..., :columns]


def _real_keys(counts: torch.Tensor, k: torch.Tensor, side: int) -> torch.Tensor:
    _checks.tensor("k_block_valid", counts, (torch.int32,), k.device)
    if list(counts.shape) != (wanted := [ceil_div(k.shape[2], side)]):
        raise ValueError(f"k_block_valid has shape {list(counts.shape)}; it must be [key blocks] = {wanted}")
    if ((counts < 0) | (counts > side)).any():
        raise ValueError(f"k_block_valid must hold counts from 0 to {side}")
    return (torch.arange(side, device=k.device) < counts[:, None]).flatten()[: k.shape[2]]


def _among(mask: torch.Tensor | None, real: torch.Tensor) -> torch.Tensor:
    return real if mask is None else mask.where(real, False if mask.dtype == torch.bool else -torch.inf)
