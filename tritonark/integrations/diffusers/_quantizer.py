"""The quantizer that diffusers calls while it loads or saves a model.

Our layers' tensors are taken out of each shard before diffusers loads the rest. They are read afterwards, one layer at
a time. The tensors, not the config, decide whether a layer is in the saved form already.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import torch
from diffusers.quantizers import auto
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from tritonark.common import _checks
from tritonark.integrations import _staging
from tritonark.integrations._settings import METHOD, Settings
from tritonark.integrations._tensors import Tensors
from tritonark.integrations.diffusers import _joining
from tritonark.models import _layers
from tritonark.weights import Int4Weight, _saved


class TritonarkConfig(Settings, QuantizationConfigMixin):  # type: ignore[misc]
    __doc__ = Settings.__doc__


class Quantizer(DiffusersQuantizer):
    use_keep_in_fp32_modules = True
    is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False

    def __init__(self, quantization_config: TritonarkConfig, model: Any = None, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self._settings, self._model, self._dtype = quantization_config, model, torch.get_default_dtype()
        self._keys: Collection[str] = ()
        self._files = Tensors([])
        self._layers: dict[str, torch.Size] = {}
        self._taken: dict[str, torch.Tensor | None] = {}  # None for those that `_files` has

    def update_torch_dtype(self, torch_dtype: Any) -> Any:
        if torch_dtype not in (None, *_checks.FLOATS):
            raise ValueError(f"dtype is {torch_dtype}; it must be torch.float32, torch.float16 or torch.bfloat16")
        self._dtype = torch_dtype or self._dtype
        return self._dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self._keys = loaded_keys
        self._files = Tensors(path for path in map(str, checkpoint_files) if path.endswith(".safetensors"))
        return loaded_keys  # diffusers reads this same list after our layers have left it

    def _process_model_before_weight_loading(
        self,
        model: Any,
        device_map: Any = None,
        keep_in_fp32_modules: Collection[str] = (),
        state_dict: dict[str, Any] | None = None,  # of a single file, which has no shards
        **_: Any,
    ) -> None:
        self._model, self._in_float32 = model, set(keep_in_fp32_modules)
        saved = [
            key.removesuffix(".weight.format") for key in state_dict or self._keys if key.endswith(".weight.format")
        ]
        joined = [name for name in saved if name.rpartition(".")[2] in _joining.PARTS]
        modules = dict(model.named_modules(remove_duplicate=False))
        rounds = not saved and (not self.pre_quantized or state_dict is not None)
        for name in _layers.layers_to_convert(model, self._settings.skip) if rounds else saved:
            if name in modules and (matrices := _layers.matrices_of(modules[name])):
                self._layers[name] = matrices[0].shape
            elif name not in joined:  # whose parts are saved too
                raise ValueError(f"the checkpoint has a 4-bit {name}, but {type(model).__name__} has no such layer")
        for name, shape in self._layers.items():
            _staging.hide(modules[name], modules[name]._parameters)
            if isinstance(device_map, str):
                _staging.add_ballast(modules[name], shape.numel())
        if state_dict is not None:
            self.maybe_update_state_dict(state_dict)
        else:
            self._keys[:] = [key for key in self._keys if not self._is_ours(key)]  # type: ignore[index]

    def validate_environment(self, *_: Any, **__: Any) -> None:
        """This is also the first hook after a `device_map` was inferred."""
        if self._model is not None:
            _staging.drop_ballast(self._model)

    def _is_ours(self, key: str) -> bool:
        stem, _, field = key.rpartition(".")
        if field in _saved.KEYS:
            return stem.removesuffix(".weight") in self._layers
        return stem in self._layers and field in ("weight", "bias")

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A shard is mapped, so reading our tensors through it would keep them all in memory."""
        for key in list(filter(self._is_ours, state_dict)):
            tensor = state_dict.pop(key)
            self._taken[key] = None if key in self._files.paths else tensor
        return state_dict

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        if missing_keys and self._layers and self.pre_quantized:  # diffusers would leave them unfilled
            raise ValueError(f"the checkpoint lacks {', '.join(sorted(missing_keys)[:8])}")
        return missing_keys

    def _read(self, key: str) -> torch.Tensor:
        if key not in self._taken:
            raise ValueError(f"the checkpoint lacks {key}")
        tensor = self._taken[key]
        return self._files.read([key])[key] if tensor is None else tensor

    def _weight(self, name: str, dtype: torch.dtype) -> Int4Weight:
        stem = f"{name}.weight."
        if state := {stem + key: self._read(stem + key) for key in _saved.KEYS if stem + key in self._taken}:
            weight = Int4Weight._of(*_saved.load(state, stem))
        else:
            weight = self._settings._round(name, self._read(stem[:-1]).to(dtype))
        if weight.shape != self._layers[name]:
            raise ValueError(f"{stem[:-1]} has shape {list(weight.shape)}; the model needs {list(self._layers[name])}")
        return weight

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for name in self._layers:
            dtype = torch.float32 if self._in_float32.intersection(name.split(".")) else self._dtype
            bias = None if model.get_submodule(name).bias is None else self._read(f"{name}.bias")
            read = functools.partial(self._weight, name, dtype)
            _staging.install(model, name, [read], [bias], dtype, self._settings.act_dtype, can_reread=False)
        self._model, self._taken = None, {}
        model.is_quantized = False  # or diffusers would refuse casts, which work
        _joining.teach(model)

    def get_state_dict_and_metadata(
        self, state_dict: dict[str, Any], safe_serialization: bool = False
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        return _staging.to_save(self._model, state_dict), {}


auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = TritonarkConfig
auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
