"""Argument checks of the linear ops and modules. The MoE's build on them."""

from __future__ import annotations

import torch

from tritonark.common import _checks
from tritonark.kernels._calls import LinearCall
from tritonark.weights import Int4Weight
from tritonark.weights._packed import PackedWeight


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


def check_input(x: torch.Tensor, name: str, weight: PackedWeight, shape: list[int]) -> None:
    _checks.tensor("x", x, _checks.FLOATS)
    if not x.ndim or x.shape[-1] != shape[-1]:
        raise ValueError(f"x has shape {list(x.shape)}; with {name} of shape {shape} it must be [..., {shape[-1]}]")
    if x.device != (device := weight.words.device):
        raise ValueError(f"{name} is on {device}; it must be on {x.device}, with x. Use {name}.to('{x.device}')")


def check_bias(bias: torch.Tensor, weight: PackedWeight, dtypes: tuple[torch.dtype, ...]) -> None:
    _checks.tensor("bias", bias, dtypes, weight.words.device)
    if bias.shape != (outputs := weight.format.outputs,):
        raise ValueError(f"bias has shape {list(bias.shape)}; it must be [{outputs}], a value for each output")


def check_linear(call: LinearCall) -> None:
    x, weight = call.x, call.weight
    if weight.format.experts != 1:
        raise ValueError(f"weight has {weight.format.experts} experts; it must be [N, K]. Experts go through fused_moe")
    check_input(x, "weight", weight, [weight.format.outputs, weight.format.inputs])
    if call.bias is not None:
        check_bias(call.bias, weight, (torch.float32,) if x.dtype == torch.float32 else (x.dtype, torch.float32))
