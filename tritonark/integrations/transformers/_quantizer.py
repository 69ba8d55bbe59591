"""The quantizer that transformers calls while it loads or saves a model.

transformers builds the model on the meta device and loads its float tensors. The quantized layers are hidden from it
meanwhile, and are then read one at a time. Or, from a float checkpoint, each matrix is rounded as it arrives.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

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
from tritonark.integrations.transformers._placement import Placed, conversions_for, place, renamed, tied_embeddings
from tritonark.integrations.transformers._schemes import scheme_of
from tritonark.integrations.transformers._sharding import Share, check_parallelism, is_sharded
from tritonark.models import _layers
from tritonark.nn import Int4Linear, _embedding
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
        self._tied: list[str] = []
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
        check_parallelism(getattr(model.config, "distributed_config", None), self.pre_quantized)
        self._model, self._ignored = model, model._keys_to_ignore_on_load_unexpected
        if self.pre_quantized:
            self._tensors = Tensors(options["checkpoint_files"])
            self._infers_map = isinstance(options["device_map"], str)
            return
        self._to_round = _layers.layers_to_convert(model, self._settings.skip)
        in_ties = {key.rpartition(".")[0] for pair in model.all_tied_weights_keys.items() for key in pair}
        if tied := in_ties.intersection(self._to_round):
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
        self._tied = tied_embeddings(model, self._tensors.paths, conversions)
        untie(model, [*self._placed, *self._tied])
        for name in self._tied:
            _staging.hide(model.get_submodule(name), ["weight"])
        for name, each in self._placed.items():
            _staging.hide(layer := model.get_submodule(name), layer._parameters)
            if self._infers_map:
                _staging.add_ballast(layer, each.values)
        prefix = f"{model.base_model_prefix}."
        ours = "|".join(re.escape(name.removeprefix(prefix)) for name in [*placed, *self._tied])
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
        stems = tuple(matrix.stem for parts in experts for matrix in parts)
        with torch.device("cpu"):
            tensors = self._tensors.read(key for key in keys if key.startswith(stems))
            return weight_of(experts, tensors, self._scheme, stacked)

    def _placed_weight(self, placed: Placed, layer: torch.nn.Module, index: int) -> Int4Weight:
        weight = self._weight(placed.weights[index], placed.keys, len(placed.weights) > 1)
        return weight if placed.is_in_order else cast(Int4Weight, _layers.in_order(layer, index, weight))

    def _biases(self, placed: Placed, layer: torch.nn.Module) -> list[torch.Tensor]:
        """Some quantizers write a bias of zeros for every layer."""
        wanted = [key for keys in placed.biases for key in keys]
        stored = self._tensors.read(key for key in placed.keys if key.endswith(".bias") or key in wanted)
        if others := [key for key, x in stored.items() if key not in wanted and x.any()]:
            raise ValueError(f"{min(others)} is not zero, and this model's experts have no biases")
        if not (_layers.names_of(layer)[1] or any(stored[key].any() for key in wanted)):
            return []
        biases = []
        for index, (keys, experts) in enumerate(zip(placed.biases, placed.weights, strict=True)):
            for key, matrix in zip(keys, (matrix for parts in experts for matrix in parts), strict=True):
                if (x := stored[key]).shape != matrix.shape[:-1] or x.dtype not in _checks.FLOATS:
                    sizes = " x ".join(map(str, matrix.shape[:-1]))
                    raise ValueError(
                        f"{key} cannot be loaded: it is {x.dtype} {list(x.shape)}, and must be {sizes} floats"
                    )
            bias = torch.cat([stored[key] for key in keys]).view(_layers.matrices_of(layer)[index].shape[:-1])
            biases.append(bias if placed.is_in_order else _layers.in_order(layer, index, bias))
        return biases

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        layer, _, name = param_name.rpartition(".")  # type: ignore[assignment]
        return layer in self._to_round and not name.endswith("bias")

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
            weight = self._settings._round(name, matrix.mT if _layers.is_transposed(layer) else matrix)
            self._rounded[name][field] = _layers.in_order(layer, _layers.names_of(layer)[0].index(field), weight)
            _staging.hide(layer, [field])
            missing_keys.discard(key)
        return tensors

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        dtype, act_dtype, head = model.config.dtype, self._settings.act_dtype, model.get_output_embeddings()
        for name, placed in self._placed.items():
            layer, is_tied = model.get_submodule(name), self._tied and model.get_submodule(name) is head
            readers = [functools.partial(self._placed_weight, placed, layer, i) for i in range(len(placed.weights))]
            biases, share = self._biases(placed, layer), None if is_tied else Share.of(model, name)
            if share:
                readers, biases = [functools.partial(_share_of, share, *readers)], [*map(share.bias, biases)]
            _staging.install(model, name, readers, biases, dtype, act_dtype)
            if share:
                share.connect(model.get_submodule(name))
        for name in self._tied:
            _tie_to_head(model, name)
        for name in list(self._to_round):
            layer, rounded = self._to_round.pop(name), self._rounded.pop(name, {})
            fields = _layers.names_of(layer)[0]
            if missing := [f"{name}.{field}" for field in fields if field not in rounded]:
                raise ValueError(f"the checkpoint lacks {missing[0]}; add that layer to skip")
            readers = [functools.partial(rounded.__getitem__, field) for field in fields]
            biases = [_layers.in_order(layer, *pair) for pair in enumerate(_staging.loaded_biases(layer))]
            _staging.install(model, name, readers, biases, dtype, act_dtype, can_reread=False)
        model._keys_to_ignore_on_load_unexpected, self._model = self._ignored, None
        model.is_quantized = False  # or transformers would refuse `float()` and `half()`, which work

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        return _staging.to_save(model, model.state_dict()), {}


def _share_of(share: Share, read: _staging.Reader) -> Int4Weight:
    return share.weight(read())


def _tie_to_head(model: Any, name: str) -> None:
    embedding, head = model.get_submodule(name), model.get_output_embeddings()
    if not (
        isinstance(head, Int4Linear) and _embedding.can_tie(embedding) and head.weight.shape == embedding.weight.shape
    ):
        raise ValueError(
            f"the rows of {name} are in the checkpoint's output head, which {type(model).__name__} lacks; load it with "
            "the class that saved it"
        )
    if is_sharded(model):  # both stay whole
        vars(embedding).pop("forward", None)
    _embedding.tie(embedding, head)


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
