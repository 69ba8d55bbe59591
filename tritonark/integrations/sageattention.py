"""SageAttention 2.2.0's six functions. The distribution in `standin/` exports them as the package `sageattention`.

The five dense functions are one computation under five signatures. Upstream's names and tuning arguments choose
among NVIDIA kernels that differ only in how they round; here K is always smoothed and P.V is never in FP8.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from tritonark import attention
from tritonark.attention._sdpa import as_pytorch
from tritonark.common import _checks
from tritonark.integrations import _arguments

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

_ROUNDING = ("smooth_k", "smooth_v", "qk_quant_gran", "pv_accum_dtype", "quantization_backend")
_SHARED = ("qk_dtype", "scale", "dropout_p", "enable_gqa", *_ROUNDING)
_PYTORCH = frozenset(
    ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa", "qk_dtype")
)


def _qk_dtype(keywords: dict[str, Any]) -> Any:
    if "qk_dtype" in keywords:
        return keywords["qk_dtype"]
    name = os.environ.get("TRITONARK_QK_DTYPE") or "int8"
    _checks.one_of("TRITONARK_QK_DTYPE", name, ("int8", "int4"))
    return name


def _options(sm_scale: float | None, keywords: dict[str, Any], own: str) -> dict[str, Any]:
    """The keywords for tritonark's op. `own` names one that only this op has."""
    _arguments.only_known(keywords, (own, *_SHARED))
    _arguments.no_dropout_among(keywords)
    scale = keywords.get("scale")
    if scale is not None and sm_scale is not None and scale != sm_scale:
        raise ValueError(f"scale is {scale} and sm_scale is {sm_scale}; they mean the same, so pass only one")
    return {
        "sm_scale": scale if sm_scale is None else sm_scale,
        "qk_dtype": _qk_dtype(keywords),
        "causal_align": "top_left",
        **({own: keywords[own]} if own in keywords else {}),
    }


def _dense(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str,
    is_causal: bool,
    sm_scale: float | None,
    return_lse: bool,
    /,
    **keywords: Any,
) -> Any:
    options = _options(sm_scale, keywords, "attn_mask")
    return attention.sageattn(q, k, v, tensor_layout, is_causal, return_lse=return_lse, **options)


def _as_pytorch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float | None = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool | None = None,
    **keywords: Any,
) -> torch.Tensor:
    if enable_gqa is None:  # SageAttention's callers need no flag
        enable_gqa = all(isinstance(x, torch.Tensor) and x.ndim == 4 for x in (query, key)) and (
            query.size(1) > key.size(1)
        )
    # A caller who names this function wants its kernel. One who calls PyTorch's wants speed.
    is_assigned = torch.nn.functional.scaled_dot_product_attention is sageattn
    options = attn_mask, dropout_p or 0.0, is_causal, scale, bool(enable_gqa)
    return as_pytorch(query, key, value, *options, _qk_dtype(keywords), is_assigned)


def _also_as_pytorch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a call that fits PyTorch's signature PyTorch's meaning, while `inspect` still sees `function`'s.

    One signature cannot serve both: in `f(q, k, v, mask, 0.0, is_causal=True)` the 0.0 would be a second `is_causal`.
    """

    @functools.wraps(function)
    def either(*arguments: Any, **keywords: Any) -> Any:
        has_layout = len(arguments) > 3 and isinstance(arguments[3], str)
        if not has_layout and all(name in _PYTORCH for name in keywords):
            return _as_pytorch(*arguments, **keywords)
        return function(*arguments, **keywords)

    return either


@_also_as_pytorch
def sageattn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    attn_mask: torch.Tensor | None = None,  # ComfyUI sends masks only if it finds this name
    **kwargs: Any,
) -> Any:
    """`tritonark.sageattn` with the diagonal at the top left. It may also be assigned over PyTorch's SDPA.

    Q.K is in INT8 unless the keyword `qk_dtype` or the variable TRITONARK_QK_DTYPE says "int4".
    """
    return _dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **kwargs)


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
    smooth_k: bool = True,
    **kwargs: Any,
) -> Any:
    """`tritonark.sageattn_varlen` with each sequence's diagonal at the top left."""
    options = _options(sm_scale, kwargs, "return_lse")
    return attention.sageattn_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, **options
    )


def sageattn_qk_int8_pv_fp16_triton(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    quantization_backend: str = "triton",
    is_causal: bool = False,
    attn_mask: torch.Tensor | None = None,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn` under the signature of upstream's Triton kernel."""
    return _dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, attn_mask=attn_mask, **kwargs)


def _with_cuda_signature(name: str, accumulator: str) -> Callable[..., Any]:
    def function(
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        tensor_layout: str = "HND",
        is_causal: bool = False,
        qk_quant_gran: str = "per_thread",
        sm_scale: float | None = None,
        pv_accum_dtype: str = accumulator,
        smooth_k: bool = True,
        smooth_v: bool = False,
        return_lse: bool = False,
        **kwargs: Any,
    ) -> Any:
        """`sageattn` under the signature of one of upstream's CUDA kernels. It runs on any device."""
        return _dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)

    function.__name__ = function.__qualname__ = name
    return function


sageattn_qk_int8_pv_fp16_cuda = _with_cuda_signature("sageattn_qk_int8_pv_fp16_cuda", "fp32")
sageattn_qk_int8_pv_fp8_cuda = _with_cuda_signature("sageattn_qk_int8_pv_fp8_cuda", "fp32+fp16")


def sageattn_qk_int8_pv_fp8_cuda_sm90(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    qk_quant_gran: str = "per_thread",
    sm_scale: float | None = None,
    pv_accum_dtype: str = "fp32+fp32",
    smooth_k: bool = True,
    return_lse: bool = False,
    **kwargs: Any,
) -> Any:
    """`sageattn` under the signature of upstream's Hopper kernel. It runs on any device."""
    return _dense(q, k, v, tensor_layout, is_causal, sm_scale, return_lse, **kwargs)
