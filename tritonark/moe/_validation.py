"""Argument checks of `fused_moe` and its module."""

from __future__ import annotations

import torch

from tritonark.common import _checks
from tritonark.kernels._calls import MoeCall
from tritonark.linear._validation import check_input, check_weight
from tritonark.weights import Int4Weight
from tritonark.weights._packed import PackedWeight


def _sizes(weight: PackedWeight) -> list[int]:
    return [weight.format.experts, weight.format.outputs, weight.format.inputs]


def _check_pair(w1: PackedWeight, w2: PackedWeight) -> None:
    experts, hidden, inner = _sizes(w2)
    if _sizes(w1) != [experts, 2 * inner, hidden]:
        raise ValueError(
            f"w1 has shape {_sizes(w1)}; with w2 of shape {_sizes(w2)} it must be {[experts, 2 * inner, hidden]}, "
            "gate rows and then up rows"
        )
    if w1.words.device != w2.words.device:
        raise ValueError(f"w2 is on {w2.words.device}; it must be on {w1.words.device}, with w1")


def check_experts(w1: Int4Weight, w2: Int4Weight) -> None:
    check_weight("w1", w1, 3)
    check_weight("w2", w2, 3)
    _check_pair(w1._packed, w2._packed)


def check_moe(call: MoeCall) -> None:
    x, topk_weights, topk_ids = call.x, call.topk_weights, call.topk_ids
    _check_pair(call.w1, call.w2)
    check_input(x, "w1", call.w1, _sizes(call.w1))
    _checks.tensor("topk_weights", topk_weights, _checks.FLOATS, x.device)
    _checks.tensor("topk_ids", topk_ids, (torch.int32, torch.int64), x.device)
    if topk_ids.ndim != x.ndim or topk_ids.shape[:-1] != x.shape[:-1]:
        wanted = ", ".join([*map(str, x.shape[:-1]), "k"])
        raise ValueError(
            f"topk_ids has shape {list(topk_ids.shape)}; with x of shape {list(x.shape)} it must be [{wanted}]"
        )
    if topk_weights.shape != topk_ids.shape:
        raise ValueError(
            f"topk_weights has shape {list(topk_weights.shape)}; it must be {list(topk_ids.shape)}, like topk_ids"
        )
