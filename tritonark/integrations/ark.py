"""The attention functions of Intel's ARK (`auto_round_kernel`), with its signatures and conventions.

Unlike tritonark's own ops, these return the LSE in base 2. The causal diagonal ends at the bottom right, except in
`sdpa` on a CPU. Grouped heads follow from the shapes, whatever `enable_gqa` says.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tritonark import attention
from tritonark.common import _checks
from tritonark.common._sizes import ceil_div
from tritonark.integrations import _arguments

__all__ = ["sage", "sage_s4", "sageattn", "sageattn_varlen", "sagev1", "sdpa"]

_KERNELS = ("v1_pvhalf", "v1_pvi8")  # both are served with P.V in floats
_LOG2_E = math.log2(math.e)


def sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    tensor_layout: str = "HND",
    return_lse: bool = False,
) -> Any:
    """Unquantized attention. A float32 `query` may meet a 16-bit `key` and `value`.

    As in ARK, the causal diagonal starts at the top left on a CPU, and ends at the bottom right on a GPU.
    """
    for name, x in (("query", query), ("key", key), ("value", value)):
        _checks.tensor(name, x, _checks.FLOATS)
    if query.dtype == torch.float32:
        key, value = key.float(), value.float()
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, return_lse
    return _attend(attention.sageattn, *call, qk_dtype=None, align="top_left" if query.is_cpu else "bottom_right")


def sage(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    quant_block_size: int = 64,
    qscale: torch.Tensor | None = None,
    kscale: torch.Tensor | None = None,
    tensor_layout: str = "HND",
) -> Any:
    """Attention on int8 Q and K. Both scales are required: float32 [batch, heads, blocks of rows, 1], or flat."""
    scales = _block_scales(query, key, torch.int8, qscale, kscale, quant_block_size, tensor_layout)
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, False
    return _attend(attention.sage_s8, *call, **scales)


def sage_s4(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    quant_block_size: int = 64,
    qscale: torch.Tensor | None = None,
    kscale: torch.Tensor | None = None,
    tensor_layout: str = "HND",
    return_lse: bool = False,
) -> Any:
    """`sage` on Q and K packed as by `tritonark.pack_int4`."""
    scales = _block_scales(query, key, torch.uint8, qscale, kscale, quant_block_size, tensor_layout)
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, return_lse
    return _attend(attention.sage_s4, *call, **scales)


def sagev1(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    quant_block_size: int = 64,
    tensor_layout: str = "HND",
    return_lse: bool = False,
    smooth_k: bool = True,
) -> Any:
    """Attention with Q and K rounded to INT8 on the fly.

    A `quant_block_size` of 0 or less means `sdpa`. Any other gives tritonark's own scales, which differ from ARK's
    only in the rounding error.
    """
    call = attn_mask, dropout_p, is_causal, scale, tensor_layout, return_lse
    if _block_size(quant_block_size) <= 0:
        return sdpa(query, key, value, *call)
    return _attend(attention.sageattn, (query, key, value), *call, smooth_k=smooth_k)


def sageattn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    kernel: str = "v1_pvhalf",
    **kwargs: Any,
) -> Any:
    """`sagev1` under SageAttention's parameter names. Other keywords go to `sagev1`."""
    _checks.one_of("kernel", kernel, _KERNELS)
    return sagev1(
        q, k, v, is_causal=is_causal, scale=sm_scale, tensor_layout=tensor_layout, return_lse=return_lse, **kwargs
    )


def sageattn_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    kernel: str = "v1_pvhalf",
    quant_block_size: int = 64,
    return_lse: bool = False,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Any:
    """`sageattn` on sequences packed end to end. The LSE is [sequences, heads, max_seqlen_q], padded with -inf."""
    _checks.one_of("kernel", kernel, _KERNELS)
    qk_dtype = "int8" if _block_size(quant_block_size) > 0 else None
    _arguments.only_known(kwargs, ("dropout_p", "enable_gqa"))
    _arguments.no_dropout_among(kwargs)
    call = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, sm_scale, smooth_k
    result = attention.sageattn_varlen(*call, return_lse=return_lse, qk_dtype=qk_dtype, causal_align="bottom_right")
    return (result[0], _by_sequence(result[1] * _LOG2_E, cu_seqlens_q, max_seqlen_q)) if return_lse else result


def _attend(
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
    result = op(*qkv, tensor_layout=_layout(tensor_layout), return_lse=return_lse, **options)
    return (result[0], result[1] * _LOG2_E) if return_lse else result


def _layout(tensor_layout: str) -> str:
    return tensor_layout.upper() if isinstance(tensor_layout, str) else tensor_layout


def _block_size(quant_block_size: int) -> int:
    return _checks.integer("quant_block_size", quant_block_size, -(2**31))


def _block_scales(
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
        batch, heads, rows, _ = _checks.heads_first(name, x, _layout(tensor_layout)).shape
        shape = [batch, heads, ceil_div(rows, block_size), 1]
        if scales.numel() != math.prod(shape):
            raise ValueError(
                f"{scales_name} has shape {list(scales.shape)}; with quant_block_size={block_size} it must be {shape}"
            )
        shaped.append(scales.reshape(shape))
    return {"q_scale": shaped[0], "k_scale": shaped[1], "block_size": block_size}


def _by_sequence(lse: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    """[heads, total rows] to [sequences, heads, longest]. On a GPU the offsets are unchecked, so rows are clamped."""
    total = lse.shape[1]
    rows = offsets[:-1, None] + torch.arange(longest, device=lse.device)
    rows = torch.where(rows < offsets[1:, None], rows.clamp(0, total), total)
    return F.pad(lse, (0, 1), value=-torch.inf)[:, rows].transpose(0, 1).contiguous()
