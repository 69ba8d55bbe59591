"""ARK's arguments, as tritonark's ops take them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tritonark.common import _checks
from tritonark.common._sizes import ceil_div
from tritonark.integrations import _arguments

LOG2_E = math.log2(math.e)


def attend(
    op: Callable[..., Any],
    qkv: tuple[torch.Tensor, ...],
    attn_mask: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    tensor_layout: str,
    return_lse: bool,
    align: str = "bottom_right",
    **options: Any,
) -> Any:
    _arguments.no_dropout(dropout_p)
    options |= {"attn_mask": attn_mask, "is_causal": is_causal, "sm_scale": scale, "causal_align": align}
    result = op(*qkv, tensor_layout=layout_of(tensor_layout), return_lse=return_lse, **options)
    return (result[0], result[1] * LOG2_E) if return_lse else result


def layout_of(tensor_layout: str) -> str:
    return tensor_layout.upper() if isinstance(tensor_layout, str) else tensor_layout


def block_size_of(quant_block_size: int) -> int:
    return _checks.integer("quant_block_size", quant_block_size, -(2**31))


def block_scales(
    query: torch.Tensor,
    key: torch.Tensor,
    dtype: torch.dtype,
    qscale: Any,
    kscale: Any,
    block_size: int,
    tensor_layout: str,
) -> dict[str, Any]:
    """The keywords that give the scales to tritonark's op. ARK reads them in order, whatever their shape."""
    block_size = _checks.integer("quant_block_size", block_size, 1)
    shaped = []
    for name, x, scales_name, scales in (("query", query, "qscale", qscale), ("key", key, "kscale", kscale)):
        _checks.tensor(name, x, (dtype,))
        _checks.tensor(scales_name, scales, (torch.float32,), x.device)
        batch, heads, rows, _ = _checks.heads_first(name, x, layout_of(tensor_layout)).shape
        shape = [batch, heads, ceil_div(rows, block_size), 1]
        if scales.numel() != math.prod(shape):
            raise ValueError(
                f"{scales_name} has shape {list(scales.shape)}; with quant_block_size={block_size} it must be {shape}"
            )
        shaped.append(scales.reshape(shape))
    return {"q_scale": shaped[0], "k_scale": shaped[1], "block_size": block_size}
