"""Modules around the 4-bit ops."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch._C import _is_any_autocast_enabled

from tritonark.attention._sdpa import autocast
from tritonark.common import _checks
from tritonark.kernels._calls import LinearCall
from tritonark.linear import _validation
from tritonark.linear._op import linear
from tritonark.moe import fused_moe
from tritonark.moe._validation import check_experts
from tritonark.nn._holder import WeightHolder
from tritonark.weights import Int4Weight

__all__ = ["Int4Experts", "Int4Linear"]


class Int4Linear(WeightHolder):
    """A linear layer with a 4-bit weight [N, K]: `w4a16_linear`, or `w4a8_linear` if `act_dtype` is "int8".

    `.to(dtype)` converts the bias and leaves the weight's values as they are. The output has the input's dtype, or
    autocast's. Gradients reach the input and the bias.
    """

    bias: torch.nn.Parameter | None

    def __init__(self, weight: Int4Weight, bias: torch.Tensor | None = None, *, act_dtype: str | None = None) -> None:
        _validation.check_weight("weight", weight, 2)
        if bias is not None:
            _validation.check_bias(bias, weight._packed, _checks.FLOATS)
        _validation.rounds(act_dtype)
        super().__init__(weight=weight)
        self.out_features, self.in_features = weight.shape
        self.act_dtype = act_dtype
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias.detach().clone(), False))

    @property
    def weight(self) -> Int4Weight:
        return self._shown("weight")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self._parameters["bias"]
        if _is_any_autocast_enabled():
            return self._multiply(autocast(input), None if bias is None else autocast(bias))
        return self._multiply(input, bias)

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rounds = self.act_dtype == "int8" or (self.act_dtype is not None and _validation.rounds(self.act_dtype))
        return linear(LinearCall(x, bias, rounds, (), self._packed("weight")))[0]

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"group_size={self._held['weight'].group_size}, act_dtype={self.act_dtype!r}"
        )


class Int4Experts(WeightHolder):
    """The experts of a mixture, as `fused_moe` takes them: `w1` [E, 2 * I, H] and `w2` [E, H, I]."""

    def __init__(self, w1: Int4Weight, w2: Int4Weight, *, act_dtype: str | None = None) -> None:
        check_experts(w1, w2)
        _validation.rounds(act_dtype)
        super().__init__(w1=w1, w2=w2)
        self.act_dtype = act_dtype

    @property
    def w1(self) -> Int4Weight:
        return self._shown("w1")

    @property
    def w2(self) -> Int4Weight:
        return self._shown("w2")

    gate_up_proj, down_proj = w1, w2  # transformers' names

    def forward(self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor) -> torch.Tensor:
        """The routing tensors may also come as transformers passes them, ids first: their dtypes tell them apart."""
        pair = (topk_weights, topk_ids)
        if all(isinstance(each, torch.Tensor) for each in pair) and topk_ids.is_floating_point():
            topk_weights, topk_ids = pair if topk_weights.is_floating_point() else pair[::-1]
        return fused_moe(x, self._weight("w1"), self._weight("w2"), topk_weights, topk_ids, act_dtype=self.act_dtype)

    def extra_repr(self) -> str:
        experts, hidden, inner = self._held["w2"].shape
        return f"experts={experts}, hidden={hidden}, inner={inner}, act_dtype={self.act_dtype!r}"


def module_around(
    weights: Sequence[Int4Weight], bias: torch.Tensor | None, dtype: torch.dtype, act_dtype: str | None = None
) -> WeightHolder:
    """What stands in for a layer of `dtype` that has one matrix, or the two of experts."""
    if len(weights) == 1:
        return Int4Linear(weights[0], bias, act_dtype=act_dtype).to(dtype)
    return Int4Experts(*weights, act_dtype=act_dtype).to(dtype)
