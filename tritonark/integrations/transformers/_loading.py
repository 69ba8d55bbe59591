"""`tritonark.from_pretrained`: checks a checkpoint, then has transformers load it with our quantizer."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import transformers

from tritonark.integrations._settings import check_version, is_ours
from tritonark.integrations._tensors import Tensors
from tritonark.integrations.transformers._files import HUB_OPTIONS, Folder
from tritonark.integrations.transformers._placement import saved_layers
from tritonark.integrations.transformers._quantizer import TritonarkConfig
from tritonark.integrations.transformers._schemes import NotQuantizedError, find_settings, scheme_of
from tritonark.nn import Int4Experts, Int4Linear

_REFUSED = {
    **dict.fromkeys(("quantization_config", "gguf_file", "state_dict"), "the checkpoint's own files decide that"),
    "device_mesh": "pass tp_plan or distributed_config",
    **dict.fromkeys(("experts_implementation", "fusion_config"), "quantized layers run on tritonark's kernels"),
    "ignore_mismatched_sizes": "it would leave random weights",
}
_FOR_THE_MODEL = ("dtype", "torch_dtype", "attn_implementation", "trust_remote_code", "generation_config")
_SHOWN_KEYS = 8


def _check_options(options: dict[str, Any]) -> None:
    for key, reason in _REFUSED.items():
        if options.pop(key, None) not in (None, False):
            raise ValueError(f"{key} cannot be passed to tritonark.from_pretrained: {reason}")
    if options.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors is False; it must be True, since pickled weights are never loaded")


def _read_config(folder: Folder, **options: Any) -> Any:
    """AutoConfig chooses the class and takes only a path. It needs the folder's own for what lies beside the config."""
    if (stored := folder.read_json("config.json")) is None:
        raise FileNotFoundError(f"{folder.name} has no config.json; it must be the folder of a transformers model")
    is_stock = str(stored.get("model_type")) in transformers.CONFIG_MAPPING
    if not is_stock or ("auto_map" in stored and options["trust_remote_code"]) or "configuration_files" in stored:
        return transformers.AutoConfig.from_pretrained(folder.name, **folder.options, **options)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(stored), encoding="utf-8")
        return transformers.AutoConfig.from_pretrained(scratch, **options)


def _config_of(folder: Folder, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The model's config with the caller's overrides, and the options that were not overrides."""
    given = options.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), options
    kept = {key: options.pop(key) for key in _FOR_THE_MODEL if key in options}
    read = (
        partial(transformers.AutoConfig.from_pretrained, given, **folder.options)
        if given
        else partial(_read_config, folder)
    )
    config, rest = read(**options, trust_remote_code=kept.get("trust_remote_code"), return_unused_kwargs=True)
    return config, {**{key: value for key, value in options.items() if key in rest or key == "code_revision"}, **kept}


def _take_settings(config: Any) -> Any:
    """Removes the quantization settings from `config`. A multimodal model may keep them with its text config."""
    holders = (config, config.get_text_config(decoder=True))
    found = [vars(holder).pop(key, None) for key in ("quantization_config", "compression_config") for holder in holders]
    return next((each.to_dict() if hasattr(each, "to_dict") else each for each in found if each is not None), None)


def _label(folder: Folder, stated: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The `quantization_config` with which transformers finds our quantizer."""
    label = TritonarkConfig().to_dict()
    if is_ours(stated):
        if options.get("key_mapping"):
            raise ValueError("key_mapping cannot be passed for a folder that tritonark saved: it has the model's names")
        check_version(stated.get("format_version"))
        return label
    try:
        scheme_of(source := find_settings(folder, stated))  # refuses before any weights are fetched
    except NotQuantizedError:
        # A model of which only a part was quantized may have been saved without settings.
        with contextlib.suppress(FileNotFoundError):
            if saved_layers(Tensors(folder.weight_files(options.get("variant"))).paths):
                return label
        raise
    return {**label, "source": source}


def _check_keys(info: dict[str, Any]) -> None:
    """Either kind would leave a model that runs, and computes something else."""
    left_over = [key for key in info["unexpected_keys"] if not key.endswith(".masked_bias")]  # an old constant
    for keys, problem in ((info["missing_keys"], "lacks"), (left_over, "has tensors that the model has no place for:")):
        if keys:
            more = f" and {len(keys) - _SHOWN_KEYS} more" * (len(keys) > _SHOWN_KEYS)
            raise ValueError(f"the checkpoint {problem} {', '.join(sorted(keys)[:_SHOWN_KEYS])}{more}")


def _class_of(config: Any) -> Any:
    """The class that saved the checkpoint."""
    if type(config).__module__.startswith("transformers_modules."):  # the checkpoint's own code, which was trusted
        names = sorted(config.auto_map, key=lambda name: (name != "AutoModelForCausalLM", name == "AutoModel"))
        return getattr(transformers, next(name for name in names if name.startswith("AutoModel")))
    for name in config.architectures or ():
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load(name: str, act_dtype: str | None, options: dict[str, Any]) -> Any:
    _check_options(options)
    if not os.path.isdir(name) and (os.path.exists(name) or os.path.isabs(name) or name.startswith((".", "~"))):
        raise FileNotFoundError(f"name_or_dir is {name!r}, which is not a folder; pass the one that holds config.json")
    folder, wants_info = Folder(name, options), options.pop("output_loading_info", False)
    config, options = _config_of(folder, {key: value for key, value in options.items() if key not in HUB_OPTIONS})
    if getattr(config, "transformers_weights", None):
        raise ValueError(
            "config.json sets transformers_weights; the weights must be in model.safetensors or its shards"
        )

    config.quantization_config = _label(folder, _take_settings(config), options)
    Tensors(folder.weight_files(options.get("variant")))  # names a broken file, as transformers would not
    # transformers would pass over one that it cannot read.
    if options.get("generation_config") is None and (generation := folder.read_json("generation_config.json")):
        options["generation_config"] = transformers.GenerationConfig.from_dict(generation)

    fetched = {**folder.options, "force_download": False}
    if getattr(kind := _class_of(config), "config_class", None) is type(text := config.get_text_config()):
        text.quantization_config, config = config.quantization_config, text  # a multimodal checkpoint's text half
    model, info = kind.from_pretrained(
        name, config=config, use_safetensors=True, output_loading_info=True, **fetched, **options
    )
    _check_keys(info)
    for layer in model.modules():
        if isinstance(layer, (Int4Linear, Int4Experts)):
            layer.act_dtype = act_dtype
    return (model, info) if wants_info else model
