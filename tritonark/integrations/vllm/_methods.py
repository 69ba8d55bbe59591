"""vLLM's linear and MoE methods. vLLM shards and fills a checkpoint's tensors, which then become one of our modules."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.utils import set_weight_attrs

from tritonark.nn import Int4Experts, Int4Linear
from tritonark.weights import Int4Weight
from tritonark.weights._integers import WHOLE_ROW

_PER_WORD = 8
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "relu2_no_mul": "relu2"}
_UNSERVED = ("swiglu_limit", "swiglu_alpha", "swiglu_beta", "apply_router_weight_on_input")


class Coding(NamedTuple):
    layout: str
    group_size: int
    scale_dtype: torch.dtype
    act_dtype: str | None

    def add_tensors(self, layer: Any, stem: str, shape: tuple[int, ...], attributes: dict[str, Any]) -> None:
        """For this rank's matrices [..., K, N], under the checkpoint's names."""
        *experts, inputs, outputs = shape
        size = inputs if self.group_size == WHOLE_ROW else self.group_size
        if inputs % size or inputs % _PER_WORD or outputs % _PER_WORD:
            raise ValueError(
                f"a rank holds {outputs} x {inputs} of a layer, which cuts a group of {size} or a word; use fewer ranks"
            )
        words = (inputs, outputs // _PER_WORD) if self.layout == "awq" else (inputs // _PER_WORD, outputs)
        for name, own, dtype, packed_axis in (
            ("qweight", words, torch.int32, int(self.layout == "awq")),
            ("qzeros", (inputs // size, outputs // _PER_WORD), torch.int32, 1),
            ("scales", (inputs // size, outputs), self.scale_dtype, None),
        ):
            layer.register_parameter(
                stem + name, x := torch.nn.Parameter(torch.zeros(*experts, *own, dtype=dtype), False)
            )
            axes = {"packed_dim": packed_axis, "packed_factor": _PER_WORD, "output_dim": 1, "input_dim": 0}
            if self.group_size == WHOLE_ROW and name != "qweight":  # every rank has the one group
                del axes["input_dim"]
            set_weight_attrs(x, {**axes, **attributes})

    def taken(self, layer: Any, stem: str) -> Int4Weight:
        tensors = [layer._parameters.pop(stem + name).data for name in ("qweight", "qzeros", "scales")]
        if self.layout == "awq":
            return Int4Weight.from_awq(*tensors, group_size=self.group_size)
        return Int4Weight.from_gptq(*tensors, version=1 if self.layout == "gptq" else 2, group_size=self.group_size)


class LinearMethod(LinearMethodBase):
    def __init__(self, coding: Coding) -> None:
        self._coding = coding

    def create_weights(
        self, layer: Any, input_size_per_partition: int, output_partition_sizes: list[int], *_: Any, **options: Any
    ) -> None:
        shape = input_size_per_partition, sum(output_partition_sizes)
        self._coding.add_tensors(layer, "", shape, {"weight_loader": options["weight_loader"]})

    def process_weights_after_loading(self, layer: Any) -> None:
        layer.int4 = Int4Linear(self._coding.taken(layer, ""), act_dtype=self._coding.act_dtype)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out: torch.Tensor = layer.int4._multiply(x, bias)
        return out


class ExpertsMethod(FusedMoEMethodBase):
    def __init__(self, coding: Coding, moe: Any) -> None:
        super().__init__(moe)
        self._coding = coding

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, intermediate_size_per_partition: int, **options: Any
    ) -> None:
        unserved = [name for name in _UNSERVED if getattr(layer, name)] + ["biases"] * self.moe.has_bias
        unserved += [] if layer.activation.value in _ACTIVATIONS else [layer.activation.value]
        unserved += ["whole-row groups over several ranks"] * (
            self._coding.group_size == WHOLE_ROW and self.moe.tp_size > 1
        )
        if unserved:
            raise ValueError(f"{layer.layer_name} needs {unserved[0]}, which tritonark's vLLM plug-in lacks")
        attributes = {"weight_loader": options["weight_loader"], "is_transposed": True, "quant_method": "group"}
        inner = intermediate_size_per_partition
        self._coding.add_tensors(layer, "w13_", (num_experts, hidden_size, self.moe.w13_num_shards * inner), attributes)
        self._coding.add_tensors(layer, "w2_", (num_experts, inner, hidden_size), attributes)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """That is for vLLM's own kernels."""

    def process_weights_after_loading(self, layer: Any) -> None:
        w1, w2 = (self._coding.taken(layer, stem) for stem in ("w13_", "w2_"))
        layer.int4 = Int4Experts(
            w1, w2, act_dtype=self._coding.act_dtype, activation=_ACTIVATIONS[layer.activation.value]
        )

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        """Another rank's expert maps to -1, which is skipped."""
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        out: torch.Tensor = layer.int4(x, topk_weights, ids)
        return out
