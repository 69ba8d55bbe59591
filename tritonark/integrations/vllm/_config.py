"""Tells vLLM which checkpoints we take, and which of their layers are quantized."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.transformers_utils.config import get_safetensors_params_metadata

from tritonark.common._checks import FLOATS
from tritonark.integrations.transformers._schemes import scheme_stated
from tritonark.integrations.vllm._methods import Coding, ExpertsMethod, LinearMethod

_SCALE_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}


class W4A16Config(QuantizationConfig):
    name, act_dtype = "tritonark", None

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        scheme = scheme_stated(settings)
        rules = {scheme.default, *scheme.named.values(), *(rule for _, rule in scheme.patterns)}
        kinds = {(rule.bits, rule.group_size, rule.act_order) for rule in rules if rule.bits < 16}
        if scheme.layout not in ("awq", "gptq", "gptq_v2") or kinds != {(4, scheme.default.group_size, False)}:
            raise ValueError(
                "in vLLM, tritonark takes 4-bit checkpoints in AWQ's or GPTQ's layout, with one group size and no "
                "act-order; choose another --quantization"
            )
        self._coding = Coding(scheme.layout, scheme.default.group_size or 128, torch.float32, self.act_dtype)
        self._quantized: list[str] = []

    @classmethod
    def get_name(cls) -> str:
        return cls.name

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return list(FLOATS)

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["quantize_config.json", "quant_config.json"]

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> W4A16Config:
        return cls(config)

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: Any, hf_config: Any = None) -> str | None:
        """Only when we are asked for."""
        return cls.name if user_quant == cls.name else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        """The tensors say which layers are quantized."""
        tensors = get_safetensors_params_metadata(model_name, revision=revision)
        self._quantized = [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]
        dtypes = {each["dtype"] for name, each in tensors.items() if name.endswith(".scales")}
        if len(dtypes) == 1:
            self._coding = self._coding._replace(scale_dtype=_SCALE_DTYPES.get(dtypes.pop(), torch.float32))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._quantized = hf_to_vllm_mapper.apply_list(self._quantized)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, RoutedExperts):
            if any(name.startswith(f"{prefix}.") for name in self._quantized):
                return ExpertsMethod(self._coding, layer.moe_config)
            return UnquantizedFusedMoEMethod(layer.moe_config)
        if not isinstance(layer, (LinearBase, ParallelLMHead)):
            return None
        owner, dot, own = prefix.rpartition(".")
        parts = {f"{owner}{dot}{part}" in self._quantized for part in self.packed_modules_mapping.get(own, [own])}
        if len(parts) > 1:
            raise ValueError(f"vLLM joins {prefix} from layers of which only some are quantized; all or none must be")
        if parts.pop() or prefix in self._quantized:
            return LinearMethod(self._coding)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class W4A8Config(W4A16Config):
    name, act_dtype = "tritonark_w4a8", "int8"  # type: ignore[assignment]
