"""The quantizer that transformers calls while it loads or saves a model.

transformers builds the model on the meta device and loads its float tensors. The quantized layers are hidden from it
meanwhile, and are then read one at a time. Or, from a float checkpoint, each matrix is rounded as it arrives.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritonark.common import _checks
from tritonark.integrations import _staging
from tritonark.integrations._settings import METHOD, Settings
from tritonark.integrations._tensors import Tensors
from tritonark.integrations.transformers._matrices import Matrix, weight_of
from tritonark.integrations.transformers._placement import Placed, conversions_for, place, renamed
from tritonark.integrations.transformers._schemes import scheme_of
from tritonark.models import _layers
from tritonark.weights import Int4Weight


class TritonarkConfig(Settings, QuantizationConfigMixin):
    __doc__ = Settings.__doc__
    _source: dict[str, Any] | None = None  # another quantizer's settings, while its checkpoint loads

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], **overrides: Any) -> Any:  # type: ignore[override]
        config = super().from_dict(config_dict, **overrides)
        config._source = config_dict.get("source")
        return config


class _Step(ConversionOps):
    """A function, as a step of transformers' loading."""

    def __init__(self, function: Callable[..., dict[str, torch.Tensor]]) -> None:
        self.convert = function  # type: ignore[method-assign]

    def convert(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError

    def __deepcopy__(self, _memo: object) -> _Step:
        return self


class Quantizer(HfQuantizer):
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: TritonarkConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._settings, source = quantization_config, quantization_config._source
        self._scheme = None if source is None else scheme_of(source)
        self._model: Any = None  # while it loads
        self._placed: dict[str, Placed] = {}
        self._to_round: dict[str, torch.nn.Module] = {}
        self._rounded: dict[str, dict[str, Int4Weight]] = defaultdict(dict)

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in _checks.FLOATS:
            raise ValueError(f"dtype is {dtype}; it must be torch.float32, torch.float16 or torch.bfloat16")
        return dtype

    def validate_environment(self, *_: Any, **__: Any) -> None:
        """This is also the first hook after a `device_map` was inferred."""
        if self._model is not None:
            _staging.drop_ballast(self._model)

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._model, self._ignored = model, model._keys_to_ignore_on_load_unexpected
        if self.pre_quantized:
            self._tensors, self._infers_map = (
                Tensors(options["checkpoint_files"]),
                isinstance(options["device_map"], str),
            )
            return
        self._to_round = _layers.layers_to_convert(model, self._settings.skip)
        if tied := {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair} & {
            *self._to_round
        }:
            raise ValueError(
                f"{min(tied)} is tied to another layer; add it to skip, or call quantize_model after loading"
            )

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """This is the first hook that learns how the checkpoint's names differ from the model's."""
        if self._model is None or not self.pre_quantized:  # or an adapter is being loaded
            return weight_conversions
        conversions = conversions_for(model, self._tensors.paths, weight_conversions)
        placed = place(model, self._tensors.paths, self._scheme, conversions)
        embeddings = {name for name in placed if isinstance(model.get_submodule(name), torch.nn.Embedding)}
        self._placed = {name: each for name, each in placed.items() if name not in embeddings}
        untie(model, self._placed)
        for name, each in self._placed.items():
            _staging.hide(layer := model.get_submodule(name), layer._parameters)
            if self._infers_map:
                _staging.add_ballast(layer, each.values)
        prefix = f"{model.base_model_prefix}."
        ours = "|".join(re.escape(name.removeprefix(prefix)) for name in placed)
        # Not every name that we read is one that transformers renames to its layer's.
        keys = (key for each in placed.values() for key in each.keys if not key.endswith(".bias"))
        read = {re.sub(r"\d+", r"\\d+", f"^{re.escape(key)}$") for key in keys}
        model._keys_to_ignore_on_load_unexpected = {
            *(self._ignored or ()),
            *read,
            rf"^({re.escape(prefix)})?({ours})\.",
        }
        return [*(self._unpacking(placed[name], conversions) for name in embeddings), *conversions]

    def _unpacking(self, embedding: Placed, conversions: list[Any]) -> WeightConverter:
        """An embedding is looked up, not multiplied, so it loads as floats."""
        source = renamed(embedding.keys[0], conversions)
        target = f"{source.rpartition('.')[0]}.weight"

        def unpack(_tensors: Any, config: Any, **_: Any) -> dict[str, torch.Tensor]:
            return {target: self._weight(embedding.weights[0], embedding.keys, False).dequantize(config.dtype)}

        return WeightConverter(f"{source}$", target, [_Step(unpack)], force_cpu=True)

    def _weight(self, experts: list[list[Matrix]], keys: list[str], stacked: bool) -> Int4Weight:
        stems = {matrix.stem for parts in experts for matrix in parts}
        with torch.device("cpu"):
            tensors = self._tensors.read(key for key in keys if key.rpartition(".")[0] in stems)
            return weight_of(experts, tensors, self._scheme, stacked)

    def _bias(self, placed: Placed, layer: torch.nn.Module) -> torch.Tensor | None:
        """Some quantizers write a bias of zeros for every layer."""
        stored = self._tensors.read(key for key in placed.keys if key.endswith(".bias"))
        biases = {key: x for key, x in stored.items() if getattr(layer, "bias", None) is not None or x.any()}
        if others := biases.keys() - {placed.bias}:
            raise ValueError(f"{min(others)} is not zero, and Int4Experts has no biases")
        bias, outputs = next(iter(biases.values()), None), placed.weights[0][0][0].shape[0]
        if bias is not None and (bias.shape != (outputs,) or bias.dtype not in _checks.FLOATS):
            raise ValueError(
                f"{placed.bias} cannot be loaded: it is {bias.dtype} {list(bias.shape)}, and must be {outputs} floats"
            )
        return bias

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        layer, _, name = param_name.rpartition(".")  # type: ignore[assignment]
        return layer in self._to_round and name != "bias"

    @property
    def quantized_element_size(self) -> float:
        return _staging.BYTES_PER_VALUE

    def get_quantize_ops(self) -> _Step:
        return _Step(self._round)

    def _round(self, tensors: dict[str, Any], missing_keys: set[str], **_: Any) -> dict[str, torch.Tensor]:
        """Returns the tensors that are not ours."""
        for key in [key for key in tensors if self.param_needs_quantization(self._model, key)]:
            (name, _, field), matrix = key.rpartition("."), tensors.pop(key)  # type: ignore[assignment]
            layer, matrix = self._to_round[name], matrix[0] if isinstance(matrix, list) else matrix
            if matrix.shape != (shape := layer.get_parameter(field).shape):
                raise ValueError(f"{key} has shape {list(matrix.shape)}; the model needs {list(shape)}")
            self._rounded[name][field] = self._settings._round(
                name, matrix.mT if _layers.is_transposed(layer) else matrix
            )
            _staging.hide(layer, [field])
            missing_keys.discard(key)
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        dtype, act_dtype = model.config.dtype, self._settings.act_dtype
        for name, placed in self._placed.items():
            stacked = len(placed.weights) > 1
            readers = [functools.partial(self._weight, experts, placed.keys, stacked) for experts in placed.weights]
            _staging.install(model, name, readers, self._bias(placed, model.get_submodule(name)), dtype, act_dtype)
        for name in list(self._to_round):
            layer, rounded = self._to_round.pop(name), self._rounded.pop(name, {})
            fields = _layers.EXPERT_MATRICES if _layers.are_experts(layer) else ("weight",)
            if missing := [f"{name}.{field}" for field in fields if field not in rounded]:
                raise ValueError(f"the checkpoint lacks {missing[0]}; add that layer to skip")
            readers = [functools.partial(rounded.__getitem__, field) for field in fields]
            _staging.install(model, name, readers, _staging.loaded_bias(layer), dtype, act_dtype, can_reread=False)
        model._keys_to_ignore_on_load_unexpected, self._model = self._ignored, None
        model.is_quantized = False  # or transformers would refuse `float()` and `half()`, which work

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        return _staging.to_save(model, model.state_dict()), {}


def untie(model: Any, layers: Collection[str]) -> None:
    """Makes the model forget the ties that involve these layers. Its config keeps saying what its design is."""
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and (ties := getattr(module, "all_tied_weights_keys", None)):
            kept = {
                target: source
                for target, source in ties.items()
                if not any(f"{path}.{key}".lstrip(".").rpartition(".")[0] in layers for key in (target, source))
            }
            if kept != ties:
                module.all_tied_weights_keys, module._tied_weights_keys = kept, dict(kept)


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = TritonarkConfig
auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
