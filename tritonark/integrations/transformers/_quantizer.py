"""The quantizer that transformers calls while it loads or saves a model.

transformers builds the model on the meta device and loads its float tensors. The quantized layers are hidden from it
meanwhile, and are then read one at a time.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritonark.common import _checks
from tritonark.integrations.transformers._files import Tensors
from tritonark.integrations.transformers._matrices import weight_of
from tritonark.integrations.transformers._placement import Placed, has_own_names, place
from tritonark.integrations.transformers._schemes import scheme_of
from tritonark.models import _layers
from tritonark.nn import Int4Experts, module_around
from tritonark.nn._holder import WeightHolder

METHOD = "tritonark"
FORMAT_VERSION = 1


class Config(QuantizationConfigMixin):
    """`source` has another quantizer's settings, while its checkpoint loads. It is never saved."""

    def __init__(self, format_version: Any = None, source: dict[str, Any] | None = None, **_: Any) -> None:
        if format_version != FORMAT_VERSION:
            raise ValueError(
                f"quantization_config has format_version {format_version!r}, and this release reads {FORMAT_VERSION}; "
                "upgrade tritonark"
            )
        self.quant_method: Any = METHOD
        self.format_version = FORMAT_VERSION
        if source is not None:
            self.source = source


class Quantizer(HfQuantizer):
    requires_calibration = True  # so transformers will not ask it to quantize a float checkpoint
    is_trainable = False
    is_compileable = True

    def __init__(self, quantization_config: Config, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        source = getattr(quantization_config, "source", None)
        self._scheme = None if source is None else scheme_of(source)
        self._placed: dict[str, Placed] = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        places = {str(place) for place in device_map.values()} if isinstance(device_map, dict) else set()
        if len(places) > 1 or places & {"disk", "meta"}:
            raise ValueError(
                f"device_map puts the model on {', '.join(sorted(places))}; it must be on one device, such as "
                "device_map='cpu' or 'cuda:0'"
            )

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in _checks.FLOATS:
            raise ValueError(f"dtype is {dtype}; it must be torch.float32, torch.float16 or torch.bfloat16")
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._tensors = Tensors(options["checkpoint_files"])

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any) -> list[Any]:
        """This is the first hook that learns how the checkpoint's names differ from the model's."""
        if not hasattr(self, "_tensors"):  # an adapter is being loaded
            return weight_conversions
        conversions = [] if has_own_names(self._tensors.paths) else weight_conversions
        self._placed = place(model, self._tensors.paths, self._scheme, conversions)
        _untie(model, self._placed)
        for name in self._placed:
            layer = model.get_submodule(name)
            # As plain attributes they are neither loaded nor allocated, and initializers still find them.
            vars(layer).update(layer._parameters)
            layer._parameters.clear()
        prefix = f"{model.base_model_prefix}."
        ours = "|".join(re.escape(name.removeprefix(prefix)) for name in self._placed)
        # Not every name that we read is one that transformers renames to its layer's.
        keys = (key for placed in self._placed.values() for key in placed.keys if not key.endswith(".bias"))
        read = {re.sub(r"\d+", r"\\d+", f"^{re.escape(key)}$") for key in keys}
        self._ignored = model._keys_to_ignore_on_load_unexpected
        model._keys_to_ignore_on_load_unexpected = {
            *(self._ignored or ()),
            *read,
            rf"^({re.escape(prefix)})?({ours})\.",
        }
        return conversions

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        device, dtype = model.device, model.config.dtype
        for name, placed in self._placed.items():
            with torch.device("cpu"):
                layer = self._read(placed, getattr(model.get_submodule(name), "bias", None) is not None, dtype)
            model.set_submodule(name, layer.to(device).eval())
        model._keys_to_ignore_on_load_unexpected = self._ignored
        model.is_quantized = False  # or transformers would refuse `float()` and `half()`, which work
        make_savable(model)

    def _read(self, placed: Placed, has_bias: bool, dtype: torch.dtype) -> WeightHolder:
        tensors = self._tensors.read(placed.keys)
        weights = [weight_of(experts, tensors, self._scheme, len(placed.weights) > 1) for experts in placed.weights]
        # Some quantizers write a bias of zeros for every layer.
        biases = {key: x for key, x in tensors.items() if key.endswith(".bias") and (has_bias or x.any())}
        if others := biases.keys() - {placed.bias}:
            raise ValueError(f"{min(others)} is not zero, and Int4Experts has no biases")
        try:
            return module_around(weights, next(iter(biases.values()), None), dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{placed.bias} cannot be loaded: {error}") from error

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Adds one number under the name of each float matrix that is gone.

        A loader that does not know this format then stops at the wrong shape, where it would make up random weights.
        """
        state = model.state_dict()
        for name, layer in _converted(model).items():
            for matrix in _layers.EXPERT_MATRICES if isinstance(layer, Int4Experts) else ("weight",):
                state[f"{name}.{matrix}"] = torch.zeros(1, device="cpu")
        return state, {}


def _converted(model: torch.nn.Module) -> dict[str, WeightHolder]:
    return {name: x for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, WeightHolder)}


def _untie(model: Any, layers: Collection[str]) -> None:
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


def check_not_foreign(model: Any) -> None:
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None and not isinstance(quantizer, Quantizer):
        raise ValueError(
            f"model was loaded by {type(quantizer).__name__}; it must be a float model. Load 4-bit checkpoints with "
            "tritonark.from_pretrained"
        )


def make_savable(model: Any) -> None:
    """After this, `model.save_pretrained` writes a folder that `from_pretrained` reads."""
    _untie(model, _converted(model))
    model.config.quantization_config = Config(FORMAT_VERSION)
    model.hf_quantizer = Quantizer(model.config.quantization_config)
    model._weight_conversions = []  # or saving would go back to the names of the checkpoint that it came from


def register() -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[METHOD] = Config
    auto.AUTO_QUANTIZER_MAPPING[METHOD] = Quantizer
