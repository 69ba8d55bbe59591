"""SageAttention: softmax attention whose Q.K product runs on 8-bit or 4-bit integers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tritonark.attention import (
    _tuning,  # noqa: F401  (it registers with the tuner)
    _validation,
)
from tritonark.attention._op import attention
from tritonark.attention._validation import MASK_BLOCK, Window
from tritonark.common import _checks
from tritonark.kernels._calls import AttentionCall

__all__ = ["sage_s4", "sage_s8", "sageattn", "sageattn_varlen"]


def sageattn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    qk_dtype: str | None = "int8",
    pv_dtype: str | None = None,
    attn_mask: torch.Tensor | None = None,
    causal_align: str | None = None,
    window_size: Window | None = None,
    smooth_k: bool = True,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    mask_block: tuple[int, int] = MASK_BLOCK,
    config: Mapping[str, int] | None = None,
) -> Any:
    """Attention with Q and K quantized on the fly. Up to 16 queries are served unquantized, which is faster.

    Args:
        q, k, v: float32, float16 or bfloat16, with any strides and head dims up to 576. k and v may have fewer heads
            than q; query head h then reads their head `h // (q heads // k heads)`.
        tensor_layout: "HND" for [batch, heads, length, head dim] or "NHD" for [batch, length, heads, head dim].
        is_causal: hides the keys after each query's diagonal.
        sm_scale: multiplies the scores. The default is `head dim ** -0.5`.
        return_lse: also returns each row's natural log-sum-exp, as float32 [batch, heads, queries].
        qk_dtype: "int8", "int4", or None to leave Q and K unquantized.
        pv_dtype: None for the device's accurate default, "int8", or "fp8" on NVIDIA GPUs from compute capability 8.9.
        attn_mask: bool (True attends) or additive, broadcast to [batch, heads, queries, keys] in either layout.
        causal_align: where the diagonal lies, "top_left" or "bottom_right". Required for a causal or windowed call
            with unequal numbers of queries and keys.
        window_size: (left, right) keys that a query sees either side of its diagonal; None or -1 for no limit.
        smooth_k: removes K's mean before quantizing. This changes only the rounding error.
        softcap: scaled scores become `softcap * tanh(scores / softcap)`, before any mask.
        sinks: [heads] logits. Each joins its head's softmax as one more score that has no value. The LSE counts it.
        block_mask: bool, broadcast to [batch, heads, query blocks, key blocks]. False blocks are hidden and skipped.
        mask_block: the queries and the keys in one of those blocks; multiples of 64.
        config: tile settings, for experts and tests. Its keys may change between releases.

    Returns:
        The output, in q's dtype and layout, or (output, lse). A query that sees no key gets zeros, and its sink's
        LSE or -inf.
    """
    bits, smooth_k = _checks.bits_of(qk_dtype), _checks.flag("smooth_k", smooth_k)
    shared = _shared_options(tensor_layout, is_causal, sm_scale, pv_dtype, causal_align, window_size, config)
    shared |= _score_options(softcap, sinks, block_mask, mask_block)
    return _attend(AttentionCall(q, k, v, attn_mask, bits=bits, smooth_k=smooth_k, **shared), return_lse)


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
    *,
    return_lse: bool = False,
    qk_dtype: str | None = "int8",
    pv_dtype: str | None = None,
    causal_align: str | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    mask_block: tuple[int, int] = MASK_BLOCK,
    config: Mapping[str, int] | None = None,
) -> Any:
    """`sageattn` on sequences packed end to end. They are smoothed apart and never affect each other.

    Args:
        q, k, v: [total rows, heads, head dim].
        cu_seqlens_q, cu_seqlens_k: int32 or int64 [sequences + 1]: the row where each sequence starts, then the end.
        max_seqlen_q, max_seqlen_k: at least the longest sequence's lengths.
        block_mask: broadcasts to [sequences, heads, query blocks, key blocks], for those two lengths. Each sequence's
            blocks are counted from its own start.

    Returns:
        The output, [total queries, heads, head dim], or (output, lse) with lse as float32 [heads, total queries].
        Rows that belong to no sequence are zero, with LSE -inf. Bad offsets are refused on a CPU. On a GPU, where
        looking at them would wait for it, they make every result NaN.
    """
    _validation.check_floats(q, k, v)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 3:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [total rows, heads, head dim]")
    call = AttentionCall(
        q[None],
        k[None],
        v[None],
        offsets=_validation.stacked_offsets(cu_seqlens_q, cu_seqlens_k, q.device),
        max_queries=_validation.stated_length("max_seqlen_q", max_seqlen_q),
        max_keys=_validation.stated_length("max_seqlen_k", max_seqlen_k),
        bits=_checks.bits_of(qk_dtype),
        smooth_k=_checks.flag("smooth_k", smooth_k),
        **_shared_options("NHD", is_causal, sm_scale, pv_dtype, causal_align, window_size, config),
        **_score_options(softcap, sinks, block_mask, mask_block),
    )
    return_lse = _checks.flag("return_lse", return_lse)
    out, lse = attention(call)
    return (out[0], lse[0]) if return_lse else out[0]


def sage_s8(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_scale: torch.Tensor,
    k_scale: torch.Tensor,
    *,
    block_size: int = 64,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    pv_dtype: str | None = None,
    attn_mask: torch.Tensor | None = None,
    causal_align: str | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    mask_block: tuple[int, int] = MASK_BLOCK,
    config: Mapping[str, int] | None = None,
) -> Any:
    """`sageattn` on Q and K that are int8 already, as from `quantize_qk`. Nothing is smoothed.

    Args:
        v: float32, float16 or bfloat16. It sets the output's dtype.
        q_scale, k_scale: float32 [batch, heads, ceil(length / block_size), 1] in either layout. Each multiplies its
            block of rows back to real values; `sm_scale` applies on top.
    """
    block_size = _validation.checked_block_size(q, torch.int8, q_scale, k_scale, block_size)
    shared = _shared_options(tensor_layout, is_causal, sm_scale, pv_dtype, causal_align, window_size, config)
    shared |= _score_options(softcap, sinks, block_mask, mask_block)
    call = AttentionCall(q, k, v, attn_mask, q_scale=q_scale, k_scale=k_scale, block_size=block_size, **shared)
    return _attend(call, return_lse)


def sage_s4(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_scale: torch.Tensor,
    k_scale: torch.Tensor,
    *,
    block_size: int = 64,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    pv_dtype: str | None = None,
    attn_mask: torch.Tensor | None = None,
    causal_align: str | None = None,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    mask_block: tuple[int, int] = MASK_BLOCK,
    config: Mapping[str, int] | None = None,
) -> Any:
    """`sage_s8` on Q and K packed as by `pack_int4`: uint8 [..., head dim / 2].

    Given the same integers and config, the two return the same bits.
    """
    block_size = _validation.checked_block_size(q, torch.uint8, q_scale, k_scale, block_size)
    shared = _shared_options(tensor_layout, is_causal, sm_scale, pv_dtype, causal_align, window_size, config)
    shared |= _score_options(softcap, sinks, block_mask, mask_block)
    call = AttentionCall(q, k, v, attn_mask, q_scale=q_scale, k_scale=k_scale, block_size=block_size, **shared)
    return _attend(call, return_lse)


def _shared_options(
    tensor_layout: str,
    is_causal: bool,
    sm_scale: float | None,
    pv_dtype: str | None,
    causal_align: str | None,
    window_size: Window | None,
    config: Mapping[str, int] | None,
) -> dict[str, Any]:
    """Checks the options that every attention op takes, and gives their fields of an `AttentionCall`."""
    _checks.one_of("tensor_layout", tensor_layout, ("HND", "NHD"))
    _checks.one_of("causal_align", causal_align, ("top_left", "bottom_right", None))
    _checks.one_of("pv_dtype", pv_dtype, (None, "int8", "fp8"))
    left, right = _validation.band(is_causal, window_size)
    return {
        "layout": tensor_layout,
        "scale": _validation.softmax_scale(sm_scale),
        "left": left,
        "right": right,
        "align": causal_align,
        "fp8": pv_dtype == "fp8",
        "int8_pv": pv_dtype == "int8",
        "config": _checks.settings(config),
    }


def _score_options(
    softcap: float | None, sinks: torch.Tensor | None, block_mask: torch.Tensor | None, mask_block: tuple[int, int]
) -> dict[str, Any]:
    """Likewise for those that most calls leave alone."""
    if softcap is None and sinks is None and block_mask is None and mask_block is MASK_BLOCK:
        return {}
    queries, keys = _validation.block_sides(mask_block)
    blocks = {} if block_mask is None else {"block_mask": block_mask, "block_queries": queries, "block_keys": keys}
    return {"softcap": _validation.cap(softcap), "sinks": sinks, **blocks}


def _attend(call: AttentionCall, return_lse: bool) -> Any:
    return tuple(attention(call)) if _checks.flag("return_lse", return_lse) else attention(call)[0]
