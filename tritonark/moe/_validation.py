"""Argument checks of `fused_moe` and its module."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonark.common import _checks
from tritonark.kernels._calls import MoeCall
from tritonark.kernels._gating import ACTIVATIONS
from tritonark.linear._validation import check_input, check_weight
from tritonark.weights import Int4Weight
from tritonark.weights._packed import PackedWeight


def _sizes(weight: PackedWeight) -> list[int]:
    return [weight.format.experts, weight.format.outputs, weight.format.inputs]


def checked_gate(activation: str, alpha: float | None, limit: float | None) -> tuple[float | None, float | None]:
    if activation == "silu" and alpha is None and limit is None:
        return None, None
    _checks.one_of("activation", activation, list(ACTIVATIONS))
    if alpha is not None and activation != "gpt_oss":
        raise ValueError(f"alpha is {alpha}, but activation is {activation!r}; only 'gpt_oss' takes one")
    if limit is not None and activation == "relu2":
        raise ValueError(f"limit is {limit}, but 'relu2' has no gate to clamp; it must be None")
    return _checks.optional_float("alpha", alpha, positive=True), _checks.optional_float("limit", limit, positive=True)


def check_bias(name: str, bias: torch.Tensor | None, weight: PackedWeight, dtypes: Sequence[torch.dtype]) -> None:
    if bias is not None:
        _checks.tensor(name, bias, dtypes, weight.words.device)
        if list(bias.shape) != (wanted := _sizes(weight)[:2]):
            raise ValueError(f"{name} has shape {list(bias.shape)}; it must be [experts, outputs] = {wanted}")


def _check_pair(w1: PackedWeight, w2: PackedWeight, activation: str) -> None:
    (experts, hidden, inner), parts = _sizes(w2), ACTIVATIONS[activation].parts
    if _sizes(w1) != [experts, parts * inner, hidden]:
        raise ValueError(
            f"w1 has shape {_sizes(w1)}; with w2 of shape {_sizes(w2)} it must be {[experts, parts * inner, hidden]}, "
            + ("gate rows and then up rows" if parts == 2 else f"since {activation!r} has no gate")
        )
    if w1.words.device != w2.words.device:
        raise ValueError(f"w2 is on {w2.words.device}; it must be on {w1.words.device}, with w1")


def check_experts(w1: Int4Weight, w2: Int4Weight, activation: str) -> None:
    check_weight("w1", w1, 3)
    check_weight("w2", w2, 3)
    _check_pair(w1._packed, w2._packed, activation)


def check_moe(call: MoeCall) -> None:
    x, topk_weights, topk_ids = call.x, call.topk_weights, call.topk_ids
    checked_gate(call.activation, call.alpha, call.limit)
    _check_pair(call.w1, call.w2, call.activation)
    check_input(x, "w1", call.w1, _sizes(call.w1))
    check_bias("bias1", call.bias1, call.w1, (x.dtype, torch.float32))
    check_bias("bias2", call.bias2, call.w2, (x.dtype, torch.float32))
    _checks.tensor("topk_weights", topk_weights, _checks.FLOATS, x.device)
    _checks.tensor("topk_ids", topk_ids, _checks.INDICES, x.device)
    if topk_ids.ndim != x.ndim or topk_ids.shape[:-1] != x.shape[:-1]:
        wanted = ", ".join([*map(str, x.shape[:-1]), "k"])
        raise ValueError(
            f"topk_ids has shape {list(topk_ids.shape)}; with x of shape {list(x.shape)} it must be [{wanted}]"
        )
    if topk_weights.shape != topk_ids.shape:
        raise ValueError(
            f"topk_weights has shape {list(topk_weights.shape)}; it must be {list(topk_ids.shape)}, like topk_ids"
        )
