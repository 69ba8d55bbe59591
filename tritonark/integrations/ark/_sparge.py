"""ARK's functions that choose their own blocks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonark import attention
from tritonark.attention import _validation
from tritonark.attention._prequantized import quantize_qk
from tritonark.common import _checks
from tritonark.integrations import _arguments
from tritonark.integrations.ark._conventions import attend, layout_of
from tritonark.integrations.ark._routing import PerHead, Routes, Rules, centered, route
from tritonark.integrations.ark._sparse import block_side, block_sides, lists_of

_PV_THRESHOLD = 50  # ARK's default, and the only one that it computes


class _Choice:
    """The blocks that a call keeps. They are chosen for tiles, which may each hold several."""

    def __init__(
        self,
        qk: tuple[torch.Tensor, torch.Tensor],
        layout: str,
        rules: Rules,
        tile_queries: int | None,
        block_tokens: tuple[int | None, int | None],
    ) -> None:
        _validation.check_floats(*qk, qk[1])
        self.layout, self.rules, self.sides = layout_of(layout), rules, block_sides(*block_tokens)
        self.q, self.k, _ = _validation.heads_first(*qk, qk[1], self.layout)
        _validation.check_shapes(self.q, self.k, self.k)
        has_wide_tiles = self.q.shape[3] == 128 and self.sides != (256, 64)
        self.tile = block_side("query_tile_tokens", tile_queries), 128 if has_wide_tiles else 64
        if self.tile[0] % self.sides[0] or self.tile[1] % self.sides[1]:
            raise ValueError(
                f"sparse_q_block_tokens and sparse_k_block_tokens are {self.sides}; they must divide the tile of "
                f"{self.tile} queries and keys, whose first side is query_tile_tokens"
            )
        self.routes: Routes = route(self.q.detach(), self.k.detach(), rules, self.tile)
        self.kept = self.routes.in_blocks(self.tile, self.sides, self.q.shape[2], self.k.shape[2])

    def statistics(self) -> dict[str, float]:
        selected, candidates, rows = int(self.kept.sum()), self.kept.numel(), self.kept.shape[:3].numel()
        share = selected / max(candidates, 1)
        return {
            "total_selected": selected,
            "total_candidates": candidates,
            "selected_ratio": share,
            "sparsity_ratio": 1 - share,
            "selected_blocks_per_row": selected / max(rows, 1),
        }

    def metadata(self, block_size: int = 64) -> dict[str, Any]:
        q, k, q_scale, k_scale = quantize_qk(self.q, centered(self.k, self.rules), "int8", block_size=block_size)
        lut, counts = lists_of(self.kept)
        return {
            "query_i8": _checks.heads_first("query", q, self.layout).contiguous(),
            "key_i8": _checks.heads_first("key", k, self.layout).contiguous(),
            "qscale": q_scale,
            "kscale": k_scale,
            "lut": lut,
            "valid_block_num": counts,
            "block_map": self.kept,
            "raw_block_map": self.kept,
            "tile_block_map": self.routes.kept,
            "sim_qblocks": self.routes.queries_alike,
            "sim_kblocks": self.routes.keys_alike,
            "query_tile_tokens": self.tile[0],
            "quant_block_size": block_size,
            "sparse_q_block_tokens": self.sides[0],
            "sparse_k_block_tokens": self.sides[1],
            "backend": "torch",
            "kernel_compatibility_added_blocks": 0,
            "stats": self.statistics(),
        }


def sparge_preprocess_topk(
    query: torch.Tensor,
    key: torch.Tensor,
    *,
    is_causal: bool = False,
    smooth_k: bool = True,
    simthreshd1: PerHead = -0.1,
    topk: PerHead = 0.5,
    cdfthreshd: PerHead | None = None,
    attention_sink: bool = False,
    quant_block_size: int = 64,
    tensor_layout: str = "HND",
    k_quant_granularity: int = 64,
    query_tile_tokens: int | None = None,
    sparse_q_block_tokens: int | None = None,
    sparse_k_block_tokens: int | None = None,
    backend_preference: str | None = None,
) -> dict[str, Any]:
    """The chosen blocks and int8 Q and K, under the keys that ARK gives them, for `sage_sparse`."""
    rules = Rules(is_causal, smooth_k, simthreshd1, topk, cdfthreshd, attention_sink)
    block_tokens = sparse_q_block_tokens, sparse_k_block_tokens
    choice = _Choice((query, key), tensor_layout, rules, query_tile_tokens, block_tokens)
    return choice.metadata(_checks.integer("quant_block_size", quant_block_size, 1))


def _choosing_attention(name: str, qk_dtype: str | None) -> Callable[..., Any]:
    def function(
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        smooth_k: bool = True,
        simthreshd1: PerHead = -0.1,
        cdfthreshd: PerHead | None = None,
        topk: PerHead = 0.5,
        pvthreshd: PerHead = _PV_THRESHOLD,
        attention_sink: bool = False,
        tensor_layout: str = "HND",
        output_dtype: torch.dtype | None = None,
        return_sparsity: bool = False,
        return_metadata: bool = False,
        k_quant_granularity: int = 64,
        query_tile_tokens: int | None = None,
        q_tile_override: int = 0,
        sparse_q_block_tokens: int | None = None,
        sparse_k_block_tokens: int | None = None,
    ) -> Any:
        """Attention on the blocks that `sparge_preprocess_topk` chooses; then the sparsity and its result, if asked.

        No P.V is skipped, whatever `pvthreshd` says. ARK skips none either.
        """
        _arguments.no_dropout(dropout_p)
        _checks.tensor("value", value, _checks.FLOATS)
        if output_dtype not in (None, value.dtype):
            raise ValueError(f"output_dtype is {output_dtype}; it must be value's, {value.dtype}, or None")
        rules = Rules(is_causal, smooth_k, simthreshd1, topk, cdfthreshd, attention_sink)
        tile_queries = query_tile_tokens or q_tile_override or None
        choice = _Choice(
            (query, key), tensor_layout, rules, tile_queries, (sparse_q_block_tokens, sparse_k_block_tokens)
        )
        if isinstance(attn_mask, torch.Tensor) and attn_mask.ndim == 3:  # [batch, queries, keys]
            attn_mask = attn_mask[:, None]
        call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, False
        blocks: dict[str, Any] = {"block_mask": choice.kept, "mask_block": choice.sides}
        results = [attend(attention.sageattn, *call, qk_dtype=qk_dtype, smooth_k=smooth_k, **blocks)]
        results += [choice.statistics()["sparsity_ratio"]] if return_sparsity else []
        results += [choice.metadata()] if return_metadata else []
        return tuple(results) if results[1:] else results[0]

    function.__name__ = function.__qualname__ = name
    return function


sparge_sage2_attn_meansim_topk_xpu = _choosing_attention("sparge_sage2_attn_meansim_topk_xpu", "int8")
sparge_sage2_attn_meansim_topk_xpu_sdpa = _choosing_attention("sparge_sage2_attn_meansim_topk_xpu_sdpa", None)
