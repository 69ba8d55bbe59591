"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.jit._trace import is_tracing

from tritonark.attention import sageattn
from tritonark.backends import backend_for
from tritonark.common import _checks
from tritonark.kernels._calls import MAX_HEAD_DIM
from tritonark.plans._gradients import in_transform


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    qk_dtype: str | None = "int8",
) -> torch.Tensor:
    """PyTorch's function of this name, with Q.K in `qk_dtype`. It is safe to assign this over PyTorch's.

    What `sageattn` does not serve goes to PyTorch unchanged: dropout, gradients, head dims above 256, float64,
    broadcast batches, more than four axes, nested tensors, tensor subclasses, other devices that have no kernels, and
    calls under `torch.func` or `torch.jit.trace`.
    """
    _checks.bits_of(qk_dtype)
    if _are_served(attn_mask, dropout_p, is_causal, scale) and _are_plain(query, key, value, attn_mask):
        q, k, v = [_autocast(x)[(None,) * (4 - x.ndim)] for x in (query, key, value)]
        mask = None if attn_mask is None else _autocast(attn_mask)
        if _fit(q, k, v, mask, enable_gqa):
            return _attend(q, k, v, mask, is_causal, scale, qk_dtype)[(0,) * (4 - query.ndim)]
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    if attn_mask is not None and type(attn_mask).__name__ == "CausalBias":  # importing the class would import Triton
        # It answers only to whichever function has PyTorch's name.
        options = {"scale": scale, "enable_gqa": enable_gqa}
        out: torch.Tensor = attn_mask.__torch_function__(F.scaled_dot_product_attention, (), arguments, options)
        return out
    # The builtin itself: the name in torch.nn.functional may be this function by now.
    return torch._C._nn.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    qk_dtype: str | None,
) -> torch.Tensor:
    """Like PyTorch, lays the output out rows first if q is, so that callers can `view` it."""
    layout = "NHD" if q.stride(1) < q.stride(2) else "HND"
    q, k, v = [_checks.heads_first("an input", x, layout) for x in (q, k, v)]
    out = sageattn(q, k, v, layout, is_causal, scale, qk_dtype=qk_dtype, attn_mask=mask, causal_align="top_left")
    return _checks.heads_first("the output", out, layout)


def _are_served(mask: torch.Tensor | None, dropout_p: float, is_causal: bool, scale: float | None) -> bool:
    if in_transform() or is_tracing() or dropout_p != 0 or (is_causal and mask is not None):
        return False
    return scale is None or (isinstance(scale, (float, int)) and abs(scale) <= _checks.FLOAT32_MAX)


def _are_plain(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> bool:
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout != torch.strided or x.is_nested:
            return False
        if x.device != query.device or (x.requires_grad and torch.is_grad_enabled()) or x.ndim > query.ndim:
            return False
    return (
        (query.is_cpu or _has_kernels(query.device)) and 2 <= query.ndim <= 4 and query.ndim == key.ndim == value.ndim
    )


def _has_kernels(device: torch.device) -> bool:
    return backend_for(device).reason is None


# As `torch.compiler.assume_constant_result` does, which would import Triton.
_has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _autocast(x: torch.Tensor) -> torch.Tensor:
    if x.dtype in _checks.FLOATS and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _fit(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, enable_gqa: bool) -> bool:
    (batch, heads, queries, dim), (key_batch, kv_heads, keys, key_dim) = q.shape, k.shape
    if mask is not None and not (
        mask.dtype in (torch.bool, torch.float32, q.dtype)
        and _checks.broadcasts(mask.shape, (batch, heads, queries, keys))
    ):
        return False
    return (
        q.dtype in _checks.FLOATS
        and q.dtype == k.dtype == v.dtype
        and (batch, dim) == (key_batch, key_dim)
        and k.shape[:3] == v.shape[:3]
        and 0 < kv_heads <= heads
        and (kv_heads in (1, heads) or (enable_gqa and heads % kv_heads == 0))
        and 0 < dim <= MAX_HEAD_DIM
        and 0 < v.shape[3] <= MAX_HEAD_DIM
    )
