"""SageAttention: softmax attention whose Q.K product runs on 8-bit or 4-bit integers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import torch

from tritonark.attention import _op, _validation
from tritonark.attention._validation import Window
from tritonark.common import _checks
from tritonark.kernels import _dispatch
from tritonark.kernels._calls import UNLIMITED, AttentionCall, head_dim
from tritonark.plans import _warm_calls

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
    config: Mapping[str, int] | None = None,
) -> Any:
    """Attention with Q and K quantized on the fly. Up to 16 queries are served unquantized, which is faster.

    Args:
        q, k, v: float32, float16 or bfloat16, with any strides and head dims up to 256. k and v may have fewer heads
            than q; query head h then reads their head `h // (q heads // k heads)`.
        tensor_layout: "HND" for [batch, heads, length, head dim] or "NHD" for [batch, length, heads, head dim].
        is_causal: hides the keys after each query's diagonal.
        sm_scale: multiplies the scores. The default is `head dim ** -0.5`.
        return_lse: also returns each row's natural log-sum-exp, as float32 [batch, heads, queries].
        qk_dtype: "int8", "int4", or None to leave Q and K unquantized.
        pv_dtype: None for the device's accurate default, or "fp8" on NVIDIA GPUs from compute capability 8.9.
        attn_mask: bool (True attends) or additive, broadcast to [batch, heads, queries, keys] in either layout.
        causal_align: where the diagonal lies, "top_left" or "bottom_right". Required for a causal or windowed call
            with unequal numbers of queries and keys.
        window_size: (left, right) keys that a query sees either side of its diagonal; None or -1 for no limit.
        smooth_k: removes K's mean before quantizing. This changes only the rounding error.
        config: tile settings, for experts and tests. Its keys may change between releases.

    Returns:
        The output, in q's dtype and layout, or (output, lse). A query that sees no key gets zeros and LSE -inf.
    """
    options = (tensor_layout, is_causal, sm_scale, return_lse, qk_dtype, pv_dtype, causal_align, window_size, smooth_k)
    kind = _kind_of(q, k, v, attn_mask, options) if config is None else None
    if kind is not None and (warm := _warm_calls.plans.get(kind)):
        run, out_shape, lse_shape = warm
        out, lse = q.new_empty(*out_shape), q.new_empty(*lse_shape, dtype=torch.float32)
        run(q, k, v, attn_mask, out, lse)
        return (out, lse) if return_lse else out

    _validation.check_floats(q, k, v)
    q, k, v = _validation.heads_first(q, k, v, tensor_layout)
    call = _call(q, k, v, attn_mask, is_causal, sm_scale, causal_align, window_size)
    call = call._replace(bits=_checks.bits_of(qk_dtype), smooth_k=_checks.flag("smooth_k", smooth_k))
    return_lse = _checks.flag("return_lse", return_lse)
    out, lse = _attend(call, tensor_layout, True, pv_dtype, config)
    if kind is not None:
        _remember(kind, call._replace(fp8=pv_dtype is not None), tensor_layout, out, lse)
    return (out, lse) if return_lse else out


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
    config: Mapping[str, int] | None = None,
) -> Any:
    """`sageattn` on sequences packed end to end. They are smoothed apart and never affect each other.

    Args:
        q, k, v: [total rows, heads, head dim].
        cu_seqlens_q, cu_seqlens_k: int32 or int64 [sequences + 1]: the row where each sequence starts, then the end.
        max_seqlen_q, max_seqlen_k: at least the longest sequence's lengths.

    Returns:
        The output, [total queries, heads, head dim], or (output, lse) with lse as float32 [heads, total queries].
        Rows that belong to no sequence are zero, with LSE -inf. Bad offsets are refused on a CPU. On a GPU, where
        looking at them would wait for it, they make every result NaN.
    """
    _validation.check_floats(q, k, v)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 3:
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [total rows, heads, head dim]")
    q, k, v = _validation.heads_first(q[None], k[None], v[None], "NHD")
    call = _call(q, k, v, None, is_causal, sm_scale, causal_align, window_size)
    call = call._replace(
        offsets=_validation.stacked_offsets(cu_seqlens_q, cu_seqlens_k, q.device),
        max_queries=_length("max_seqlen_q", max_seqlen_q),
        max_keys=_length("max_seqlen_k", max_seqlen_k),
        bits=_checks.bits_of(qk_dtype),
        smooth_k=_checks.flag("smooth_k", smooth_k),
    )
    return_lse = _checks.flag("return_lse", return_lse)
    out, lse = _attend(call, "NHD", True, pv_dtype, config)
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
    config: Mapping[str, int] | None = None,
) -> Any:
    """`sageattn` on Q and K that are int8 already, as from `quantize_qk`. Nothing is smoothed.

    Args:
        v: float32, float16 or bfloat16. It sets the output's dtype.
        q_scale, k_scale: float32 [batch, heads, ceil(length / block_size), 1] in either layout. Each multiplies its
            block of rows back to real values; `sm_scale` applies on top.
    """
    _validation.check_integers(q, k, v, torch.int8)
    q, k, v = _validation.heads_first(q, k, v, tensor_layout)
    call = _call(q, k, v, attn_mask, is_causal, sm_scale, causal_align, window_size)
    return _attend(_with_scales(call, q_scale, k_scale, block_size), tensor_layout, return_lse, pv_dtype, config)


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
    config: Mapping[str, int] | None = None,
) -> Any:
    """`sage_s8` on Q and K packed as by `pack_int4`: uint8 [..., head dim / 2].

    Given the same integers and config, the two return the same bits.
    """
    _validation.check_integers(q, k, v, torch.uint8)
    q, k, v = _validation.heads_first(q, k, v, tensor_layout)
    call = _call(q, k, v, attn_mask, is_causal, sm_scale, causal_align, window_size)
    return _attend(_with_scales(call, q_scale, k_scale, block_size), tensor_layout, return_lse, pv_dtype, config)


def _kind_of(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, options: tuple[object, ...]
) -> object:
    """None for a call that must go the long way. A model's layers all make the same kind at each step."""
    try:
        if not _dispatch.is_unobserved(q, k, v, mask):
            return None
        given = (q, k, v) if mask is None else (q, k, v, mask)
        tensors = [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for x in given]
        # 1, 1.0 and True are equal as keys, but not to the checks.
        types = [tuple(map(type, x)) if type(x) is tuple else type(x) for x in options]
        kind = (*tensors, options, *types, _warm_calls.setting_of(q))
        hash(options)
    except _warm_calls.UNREADABLE:
        return None
    return kind


def _remember(kind: object, call: AttentionCall, tensor_layout: str, out: torch.Tensor, lse: torch.Tensor) -> None:
    """Binding costs as much as a call, so it waits for a kind's second one, and is tried only then."""
    if kind not in _warm_calls.plans:
        _warm_calls.remember(kind, None)
    elif _warm_calls.plans.get(kind) is None:
        run = _op.bound(call, _checks.heads_first("out", out, tensor_layout), lse)
        _warm_calls.remember(kind, (run, tuple(out.shape), tuple(lse.shape)) if run else ())


def _length(name: str, value: Any) -> int:
    """Callers often pass `lengths.max()`, which is a tensor. A trace cannot test its value, but the op does.

    Reading one on a GPU would wait for it, so there it stands for any length.
    """
    if isinstance(value, torch.Tensor) and value.numel() == 1 and value.dtype in (torch.int32, torch.int64):
        return cast(int, value.item()) if value.is_cpu else UNLIMITED
    return min(_checks.integer(name, value, 0), UNLIMITED)


def _call(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    sm_scale: float | None,
    causal_align: str | None,
    window_size: Window | None,
) -> AttentionCall:
    """A dense, unquantized call."""
    _validation.check_shapes(q, k, v)
    _validation.check_mask(mask, q, k)
    _checks.one_of("causal_align", causal_align, ("top_left", "bottom_right", None))
    left, right = _validation.band(is_causal, window_size)
    scale = _validation.softmax_scale(sm_scale, head_dim(q))
    return AttentionCall(q, k, v, mask, q.shape[2], k.shape[2], scale, left, right, causal_align)


def _with_scales(call: AttentionCall, q_scale: torch.Tensor, k_scale: torch.Tensor, block_size: int) -> AttentionCall:
    block_size = min(_checks.integer("block_size", block_size, 1), UNLIMITED)
    return call._replace(
        q_scale=_validation.block_scales("q_scale", q_scale, call.q, block_size),
        k_scale=_validation.block_scales("k_scale", k_scale, call.k, block_size),
        block_size=block_size,
    )


def _attend(
    call: AttentionCall, tensor_layout: str, return_lse: bool, pv_dtype: str | None, config: Mapping[str, int] | None
) -> Any:
    call = call._replace(fp8=_validation.wants_fp8(pv_dtype))
    if call.offsets is None:
        _validation.check_alignment(call, call.max_queries, call.max_keys)
    return_lse = _checks.flag("return_lse", return_lse)
    out, lse = _op.attention(call, tensor_layout == "NHD", _checks.settings(config))
    out = _checks.heads_first("the output", out, tensor_layout)  # the swap is its own inverse
    return (out, lse) if return_lse else out
