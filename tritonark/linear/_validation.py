"""Argument checks of the linear and MoE ops and modules."""

from __future__ import annotations

import torch

from tritonark.common import _checks
from tritonark.weights import Int4Weight


def rounds(act_dtype: str | None) -> bool:
    _checks.one_of("act_dtype", act_dtype, (None, "int8"))
    return act_dtype is not None


def check_weight(name: str, weight: Int4Weight, axes: int) -> None:
    if not isinstance(weight, Int4Weight):
        raise TypeError(
            f"{name} is a {type(weight).__name__}; it must be an Int4Weight, such as Int4Weight.quantize({name})"
        )
    if len(weight._shape) != axes:
        wanted = "[N, K]. Experts go through fused_moe" if axes == 2 else "[E, N, K], with an axis of experts"
        raise ValueError(f"{name} has shape {list(weight._shape)}; it must be {wanted}")


def _check_input(x: torch.Tensor, name: str, weight: Int4Weight) -> None:
    _checks.tensor("x", x, _checks.FLOATS)
    if not x.ndim or x.shape[-1] != weight._shape[-1]:
        raise ValueError(
            f"x has shape {list(x.shape)}; with {name} of shape {list(weight._shape)} it must be "
            f"[..., {weight._shape[-1]}]"
        )
    words = weight._panels.words
    if not (x.is_cpu and words.is_cpu) and x.device != words.device:
        raise ValueError(f"{name} is on {words.device}; it must be on {x.device}, with x. Use {name}.to('{x.device}')")


def check_bias(bias: torch.Tensor, weight: Int4Weight, dtypes: tuple[torch.dtype, ...]) -> None:
    _checks.tensor("bias", bias, dtypes, weight._panels.words.device)
    if bias.shape != weight._shape[:1]:
        raise ValueError(f"bias has shape {list(bias.shape)}; it must be [{weight._shape[0]}], a value for each output")


def check_linear(x: torch.Tensor, weight: Int4Weight, bias: torch.Tensor | None) -> None:
    check_weight("weight", weight, 2)
    _check_input(x, "weight", weight)
    if bias is not None:
        check_bias(bias, weight, (torch.float32,) if x.dtype == torch.float32 else (x.dtype, torch.float32))


def check_experts(w1: Int4Weight, w2: Int4Weight) -> None:
    check_weight("w1", w1, 3)
    check_weight("w2", w2, 3)
    experts, hidden, inner = w2._shape
    if w1._shape != (experts, 2 * inner, hidden):
        raise ValueError(
            f"w1 has shape {list(w1._shape)}; with w2 of shape {list(w2._shape)} it must be "
            f"{[experts, 2 * inner, hidden]}, gate rows and then up rows"
        )
    if w1.device != w2.device:
        raise ValueError(f"w2 is on {w2.device}; it must be on {w1.device}, with w1")


def check_moe(
    x: torch.Tensor, w1: Int4Weight, w2: Int4Weight, topk_weights: torch.Tensor, topk_ids: torch.Tensor
) -> None:
    check_experts(w1, w2)
    _check_input(x, "w1", w1)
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
