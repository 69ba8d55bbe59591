"""Modules around the 4-bit ops."""

from __future__ import annotations

from typing import Any

import torch
from torch._C import _is_any_autocast_enabled

from tritonark.common import _checks
from tritonark.common._autocast import autocast
from tritonark.kernels._calls import LinearCall
from tritonark.linear import _validation
from tritonark.linear._op import linear
from tritonark.moe import fused_moe
from tritonark.moe._validation import check_bias, check_experts, checked_gate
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
        self.register_parameter("bias", _frozen(bias))

    @property
    def weight(self) -> Int4Weight:
        return self._shown("weight")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = self._parameters["bias"]
        if _is_any_autocast_enabled():
            return self._multiply(autocast(input), autocast(bias))
        return self._multiply(input, bias)

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rounds = self.act_dtype == "int8" or (self.act_dtype is not None and _validation.rounds(self.act_dtype))
        return linear(LinearCall(x, bias, rounds, (), self._packed("weight")))[0]

    def extra_repr(self) -> str:
        name = self._held["weight"].format.weight_dtype
        coding = f"coding={name!r}, " * (name != "int4")
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"group_size={self._held['weight'].group_size}, {coding}act_dtype={self.act_dtype!r}"
        )


class Int4Experts(WeightHolder):
    """The experts of a mixture, as `fused_moe` takes them: `w1` [E, 2 * I, H], `w2` [E, H, I], and its options."""

    activation = "silu"
    alpha: float | None = None
    limit: float | None = None

    def __init__(
        self,
        w1: Int4Weight,
        w2: Int4Weight,
        *,
        act_dtype: str | None = None,
        activation: str = "silu",
        bias1: torch.Tensor | None = None,
        bias2: torch.Tensor | None = None,
        alpha: float | None = None,
        limit: float | None = None,
    ) -> None:
        alpha, limit = checked_gate(activation, alpha, limit)
        check_experts(w1, w2, activation)
        check_bias("bias1", bias1, w1._packed, _checks.FLOATS)
        check_bias("bias2", bias2, w2._packed, _checks.FLOATS)
        _validation.rounds(act_dtype)
        super().__init__(w1=w1, w2=w2)
        self.act_dtype, self.activation, self.alpha, self.limit = act_dtype, activation, alpha, limit
        self.register_parameter("bias1", _frozen(bias1))
        self.register_parameter("bias2", _frozen(bias2))

    @property
    def w1(self) -> Int4Weight:
        return self._shown("w1")

    @property
    def w2(self) -> Int4Weight:
        return self._shown("w2")

    gate_up_proj, down_proj = w1, w2  # transformers' names

    def forward(self, x: torch.Tensor, topk_weights: Any = None, topk_ids: Any = None) -> torch.Tensor:
        """The routing tensors may also come as transformers passes them, ids first: their dtypes tell them apart.

        Without them, x is [E * tokens, H]: each expert's own rows, times their routing weights, as Llama 4 has them.
        """
        biases: tuple[torch.Tensor | None, torch.Tensor | None]
        pair, biases = (topk_weights, topk_ids), (self._parameters.get("bias1"), self._parameters.get("bias2"))
        if topk_weights is None and topk_ids is None:
            topk_weights, topk_ids = self._in_turn(x, skips_zeros=biases[0] is None and biases[1] is None)
        elif all(isinstance(each, torch.Tensor) for each in pair) and topk_ids.is_floating_point():
            topk_weights, topk_ids = pair if topk_weights.is_floating_point() else pair[::-1]
        if _is_any_autocast_enabled():
            biases = _for_input(biases[0], x), _for_input(biases[1], x)
        return fused_moe(
            *(x, self._weight("w1"), self._weight("w2"), topk_weights, topk_ids),
            act_dtype=self.act_dtype,
            activation=self.activation,
            bias1=biases[0],
            bias2=biases[1],
            alpha=self.alpha,
            limit=self.limit,
        )

    def _in_turn(self, x: torch.Tensor, skips_zeros: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The routing of rows that lie expert by expert. A row of zeros was not chosen."""
        _checks.tensor("x", x, _checks.FLOATS)
        if x.ndim != 2 or len(x) % (experts := self._held["w1"].shape[0]):
            raise ValueError(
                f"x has shape {list(x.shape)}; without topk_weights and topk_ids it must be [experts * tokens, hidden]"
            )
        ids = torch.arange(experts, device=x.device).repeat_interleave(len(x) // experts)[:, None]
        return x.new_ones(len(x), 1), ids.where(x.any(1, keepdim=True), -1) if skips_zeros else ids

    def extra_repr(self) -> str:
        experts, hidden, inner = self._held["w2"].shape
        activation = f"activation={self.activation!r}, " * (self.activation != "silu")
        return f"experts={experts}, hidden={hidden}, inner={inner}, {activation}act_dtype={self.act_dtype!r}"


def _frozen(bias: torch.Tensor | None) -> torch.nn.Parameter | None:
    return None if bias is None else torch.nn.Parameter(bias.detach().clone(), False)


def _for_input(bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor | None:
    return bias if bias is None or bias.dtype == x.dtype else bias.float()
