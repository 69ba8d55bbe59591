"""Wraps the methods of diffusers that offer a quantizer no hook. Each is as before for a model without 4-bit layers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import wrapt
from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin

from tritonark.integrations import _staging
from tritonark.integrations._on_import import wrap_on_import
from tritonark.integrations._settings import is_ours
from tritonark.integrations._tensors import Tensors
from tritonark.integrations.diffusers._quantizer import Quantizer, TritonarkConfig
from tritonark.nn._holder import WeightHolder

Method = Callable[..., Any]


@wrapt.patch_function_wrapper(ModelMixin, "save_pretrained")
def _save_pretrained(save: Method, model: Any, arguments: Any, keywords: Any) -> Any:
    """The label says what the model holds now, however its layers got there."""
    layers = _staging.converted(model).values()
    if not layers and not is_ours(getattr(model, "_internal_dict", {}).get("quantization_config")):
        return save(*arguments, **keywords)
    config = {key: value for key, value in model.config.items() if key != "quantization_config"}
    settings = TritonarkConfig(act_dtype="int8" if all(layer.act_dtype for layer in layers) else None)
    settings.format_version = _staging.format_version(model)
    label = {"quantization_config": settings.to_dict()} if layers else {}
    quantizer = Quantizer(settings, model)
    with _staging.attributes_of(model, _internal_dict=FrozenDict(config | label), hf_quantizer=quantizer):
        return save(*arguments, **keywords)


def _holds_saved_weights(path: Path) -> bool:
    try:
        return any(key.endswith(".weight.format") for key in Tensors([str(path)]).paths)
    except (OSError, ValueError):  # diffusers reports it, if it needs this file
        return False


@wrapt.patch_function_wrapper(ModelMixin, "from_pretrained")
def _from_pretrained(load: Method, kind: Any, arguments: Any, keywords: Any) -> Any:
    """Finds 4-bit tensors in a folder whose config does not mention them."""
    name = arguments[0] if arguments else keywords.get("pretrained_model_name_or_path")
    folder = Path(str(name), keywords.get("subfolder") or "")
    has_saved = keywords.get("quantization_config") is None and any(
        map(_holds_saved_weights, folder.glob("*.safetensors"))
    )
    if has_saved and "quantization_config" not in kind.load_config(folder):
        keywords = {**keywords, "quantization_config": TritonarkConfig(skip=["*"])}
    return load(*arguments, **keywords)


def _offload_group(offload: Method, group: Any, arguments: Any, keywords: Any) -> None:
    """With a stream, diffusers puts back the host's copies of a module's parameters, and not of its buffers."""
    offload(*arguments, **keywords)
    if group.cpu_param_dict:
        for layer in (x for module in group.modules for x in module.modules() if isinstance(x, WeightHolder)):
            for buffer in layer.buffers():
                buffer.data = group.cpu_param_dict[buffer]


def _expand_flux_lora(expand: Method, _: Any, arguments: Any, keywords: Any) -> Any:
    """Flux's loader looks for the shape of each layer's weight in the state dict."""

    def add_weights(model: Any, state: dict[str, Any], *_: Any) -> None:
        for name, layer in _staging.converted(model).items():
            weight: Any = layer.weight
            state[f"{name}.weight"] = torch.zeros((), device=weight.device).expand(weight.shape)

    with (arguments[0] if arguments else keywords["transformer"]).register_state_dict_post_hook(add_weights):
        return expand(*arguments, **keywords)


wrap_on_import("diffusers.hooks.group_offloading", "ModuleGroup.offload_", _offload_group)
wrap_on_import(
    "diffusers.loaders.lora_pipeline", "FluxLoraLoaderMixin._maybe_expand_lora_state_dict", _expand_flux_lora
)
