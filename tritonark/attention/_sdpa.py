"""A drop-in for `torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import is_grad_enabled
from torch.jit._trace import is_tracing

from tritonark.attention import _validation
from tritonark.attention._crossover import crossover_on, is_exporting
from tritonark.attention._op import attention
from tritonark.common import _checks
from tritonark.common._autocast import autocast, autocast_dtype
from tritonark.common._checks import PLAIN_TYPES
from tritonark.kernels._calls import AttentionCall
from tritonark.plans._gradients import in_transform

_WIDEST_HEAD = 256  # that the drop-in takes from PyTorch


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
    """PyTorch's function of this name, with Q.K in `qk_dtype` where that is faster. It may be assigned over PyTorch's.

    Problems that PyTorch does faster on this device go to it unchanged. So does what `sageattn` does not serve:
    dropout, gradients, head dims above 256, float64, broadcast batches, more than four axes, nested tensors, tensor
    subclasses, devices that have no kernels, and calls under `torch.func` or `torch.jit.trace`.
    """
    return as_pytorch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, qk_dtype, True)


def as_pytorch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    qk_dtype: str | None = "int8",
    only_if_faster: bool = False,
) -> torch.Tensor:
    bits, enable_gqa = _checks.bits_of(qk_dtype), bool(enable_gqa)
    if type(is_causal) in (int, np.bool_):  # the kernels take these, and PyTorch does not
        is_causal = _checks.flag("is_causal", is_causal)
    if is_causal and isinstance(scale, (float, int)) and scale <= 0:
        only_if_faster = False  # some of PyTorch's kernels give NaN
    if (
        type(query) in PLAIN_TYPES
        and type(key) in PLAIN_TYPES
        and (mask is None or type(mask) in PLAIN_TYPES)
        and not (query.is_nested or key.is_nested)
        and _is_wanted(query, key, mask, only_if_faster)
        and type(value) in PLAIN_TYPES
        and _are_served(mask, dropout_p, is_causal, scale)
        and _are_alike(query, key, value, mask)
    ):
        q, k, v, cast_mask = _prepared(query, key, value, mask)
        if _fit(q, k, v, cast_mask, enable_gqa):
            out = _attend(q, k, v, cast_mask, is_causal, scale, bits)
            return out if query.ndim == 4 else out[(0,) * (4 - query.ndim)]
    arguments = query, key, value, mask, dropout_p, is_causal
    if mask is not None and type(mask).__name__ == "CausalBias":  # importing the class would import Triton
        # It answers only to whichever function has PyTorch's name.
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return cast(torch.Tensor, mask.__torch_function__(F.scaled_dot_product_attention, (), arguments, options))
    # The builtin itself: the name in torch.nn.functional may be this function by now.
    return torch._C._nn.scaled_dot_product_attention(*arguments, scale=scale, enable_gqa=enable_gqa)


def _is_wanted(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor | None, only_if_faster: bool) -> bool:
    """Most calls that go to PyTorch end here, so this is brief."""
    q, k, dtype = query.shape, key.shape, query.dtype
    if dtype is torch.float32:
        dtype = autocast_dtype(query) or dtype
    if not 2 <= len(q) == len(k) <= 4 or not (crossover := crossover_on(query.device, dtype is torch.float32)):
        return False
    if mask is not None and (mask.ndim < 2 or mask.dtype not in (torch.bool, dtype, query.dtype)):
        return True  # some of PyTorch's kernels refuse these
    # A guard would limit the sizes that an exported graph takes.
    return not only_if_faster or is_exporting() or crossover.is_reached(q, k[-2], mask)


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    bits: int,
) -> torch.Tensor:
    """Like PyTorch, lays the output out rows first if q is, so that callers can `view` it."""
    (left, right), scale = _validation.band(is_causal, None), _validation.softmax_scale(scale)
    rows_first = bool(_validation.surely(q.stride(1) < q.stride(2)))
    call = AttentionCall(
        q,
        k,
        v,
        mask,
        scale=scale,
        left=left,
        right=right,
        align="top_left",
        bits=bits,
        smooth_k=True,
        rows_first=rows_first,
    )
    return attention(call)[0]


def _are_served(mask: torch.Tensor | None, dropout_p: float, is_causal: bool, scale: float | None) -> bool:
    if in_transform() or is_tracing() or dropout_p != 0 or (is_causal and mask is not None):
        return False
    return scale is None or (isinstance(scale, (float, int)) and abs(scale) <= _checks.FLOAT32_MAX)


def _are_alike(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None) -> bool:
    """Dense, on one device, and in no need of gradients."""
    device, axes = query.device, query.ndim
    for x in (query, key, value) if mask is None else (query, key, value, mask):
        if x.layout != torch.strided or x.is_nested or x.device != device or (x.requires_grad and is_grad_enabled()):
            return False
    return value.ndim == axes and (mask is None or mask.ndim <= axes)


def _prepared(*tensors: Any) -> Sequence[Any]:
    """Cast as autocast would, and with four axes."""
    if tensors[0].ndim == 4 and not autocast_dtype(tensors[0]):
        return tensors
    return [None if x is None else autocast(x)[(None,) * (4 - x.ndim)] for x in tensors]


def _fit(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, enable_gqa: bool) -> bool:
    (batch, heads, queries, dim), (key_batch, kv_heads, keys, key_dim) = q.shape, k.shape
    if mask is not None and not (
        mask.dtype in (torch.bool, torch.float32, q.dtype)
        and _validation.may_broadcast(mask.shape, (batch, heads, queries, keys))
    ):
        return False
    return (
        q.dtype in _checks.FLOATS
        and q.dtype == k.dtype == v.dtype
        and (batch, dim) == (key_batch, key_dim)
        and not _validation.differ(k.shape[:3], v.shape[:3])
        and 0 < kv_heads <= heads
        and (kv_heads in (1, heads) or (enable_gqa and heads % kv_heads == 0))
        and 0 < dim <= _WIDEST_HEAD
        and 0 < v.shape[3] <= _WIDEST_HEAD
    )
