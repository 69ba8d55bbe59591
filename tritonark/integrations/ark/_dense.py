"""ARK's dense attention."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F

from tritonark import attention
from tritonark.common import _checks
from tritonark.common._sizes import ceil_div
from tritonark.integrations import _arguments
from tritonark.integrations.ark._conventions import LOG2_E, attend, block_scales, block_size_of, layout_of

_PV_DTYPES = {"v1_pvhalf": None, "v1_pvi8": "int8"}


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
    return attend(attention.sageattn, *call, qk_dtype=None, align="top_left" if query.is_cpu else "bottom_right")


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
    scales = block_scales(query, key, torch.int8, qscale, kscale, quant_block_size, tensor_layout)
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, False
    return attend(attention.sage_s8, *call, **scales)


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
    scales = block_scales(query, key, torch.uint8, qscale, kscale, quant_block_size, tensor_layout)
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, return_lse
    return attend(attention.sage_s4, *call, **scales)


def sage_pvi8(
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
    vscale: torch.Tensor | None = None,
    out_dtype: torch.dtype = torch.float16,
    tensor_layout: str = "HND",
) -> Any:
    """`sage` on an int8 V too, with `vscale` as float32 [batch, key heads, blocks of rows, head dim], or flat.

    V is rounded again, to the form that tritonark's int8 P.V takes.
    """
    scales = block_scales(query, key, torch.int8, qscale, kscale, quant_block_size, tensor_layout)
    if out_dtype not in _checks.FLOATS:
        raise TypeError(f"out_dtype is {out_dtype!r}; it must be torch.float16, torch.bfloat16 or torch.float32")
    value = _dequantized(value, vscale, scales["block_size"], layout_of(tensor_layout))
    call = (query, key, value), attn_mask, dropout_p, is_causal, scale, tensor_layout, False
    return attend(attention.sage_s8, *call, pv_dtype="int8", **scales).to(out_dtype)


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
    return _quantizing((query, key, value), call, quant_block_size, smooth_k=smooth_k)


def sagev1_pvi8(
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
    """`sagev1` with P.V in INT8 too."""
    call = attn_mask, dropout_p, is_causal, scale, tensor_layout, return_lse
    return _quantizing((query, key, value), call, quant_block_size, smooth_k=smooth_k, pv_dtype="int8")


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
    """`sagev1` or `sagev1_pvi8` under SageAttention's parameter names. Other keywords go to that function."""
    _checks.one_of("kernel", kernel, list(_PV_DTYPES))
    return (sagev1_pvi8 if _PV_DTYPES[kernel] else sagev1)(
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
    _checks.one_of("kernel", kernel, list(_PV_DTYPES))
    qk_dtype, pv_dtype = ("int8", _PV_DTYPES[kernel]) if block_size_of(quant_block_size) > 0 else (None, None)
    _arguments.only_known(kwargs, ("dropout_p", "enable_gqa"))
    _arguments.no_dropout_among(kwargs)
    call = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, sm_scale, smooth_k
    result = attention.sageattn_varlen(
        *call, return_lse=return_lse, qk_dtype=qk_dtype, pv_dtype=pv_dtype, causal_align="bottom_right"
    )
    return (result[0], _by_sequence(result[1] * LOG2_E, cu_seqlens_q, max_seqlen_q)) if return_lse else result


def _quantizing(qkv: Any, call: tuple[Any, ...], quant_block_size: int, **options: Any) -> Any:
    if block_size_of(quant_block_size) <= 0:
        return sdpa(*qkv, *call)
    return attend(attention.sageattn, qkv, *call, **options)


def _dequantized(value: torch.Tensor, vscale: Any, block_size: int, layout: str) -> torch.Tensor:
    _checks.tensor("value", value, (torch.int8,))
    _checks.tensor("vscale", vscale, (torch.float32,), value.device)
    batch, heads, keys, dim = (integers := _checks.heads_first("value", value, layout)).shape
    shape = [batch, heads, ceil_div(keys, block_size), dim]
    if vscale.numel() != math.prod(shape):
        raise ValueError(
            f"vscale has shape {list(vscale.shape)}; with quant_block_size={block_size} it must be {shape}"
        )
    scales = vscale.reshape(shape)[:, :, torch.arange(keys, device=value.device) // block_size]
    return _checks.heads_first("value", integers * scales, layout)


def _by_sequence(lse: torch.Tensor, offsets: torch.Tensor, longest: int) -> torch.Tensor:
    """[heads, total rows] to [sequences, heads, longest]. On a GPU the offsets are unchecked, so rows are clamped."""
    total = lse.shape[1]
    rows = offsets[:-1, None] + torch.arange(longest, device=lse.device)
    rows = torch.where(rows < offsets[1:, None], rows.clamp(0, total), total)
    return F.pad(lse, (0, 1), value=-torch.inf)[:, rows].transpose(0, 1).contiguous()
