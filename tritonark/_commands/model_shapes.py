"""The shapes that a Hugging Face model calls, read from its config. No weight is loaded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tritonark import _layers
from tritonark._sizes import power_of_two
from tritonark._tunables.linear import GROUP_SIZE
from tritonark._tunables.scratch import FLOAT
from tritonark.autotune._fields import FLAG, Field, choice, count, read_fields

FIELDS = (
    Field("max_tokens", count(1 << 24), "the longest prompt with its answer (default: 2048)"),
    Field("batch", count(1 << 16), "sequences at once (default: 1)"),
    Field("dtype", FLOAT, "that the model will run in (default: its config's)"),
    Field("act_dtype", choice("int8", optional=True), "int8 for W4A8, or none (default) for W4A16"),
    Field("qk_dtype", choice("int8", "int4", optional=True), "for attention: int8 (default), int4, or none to skip it"),
    Field("group_size", GROUP_SIZE, "of the weights (default: the checkpoint's, or 128)"),
    Field("head", FLAG, "the output head and the routers will be at 4 bits too"),
)
_FLOAT16_SCALES = ("awq", "gptq", "auto-round")
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "top_k")


def entries(name_or_dir: str, given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """As a file of shapes would hold them."""
    combinations, model = list(read_fields(given, FIELDS)), _empty_model(name_or_dir)
    config = model.config.get_text_config(decoder=True)
    scheme = getattr(model.config, "quantization_config", None) or getattr(config, "quantization_config", None) or {}
    dtype = str(model.config.dtype or config.dtype or torch.float32).removeprefix("torch.")
    for options in combinations:
        options = {"max_tokens": 2048, "batch": 1, "dtype": dtype, "qk_dtype": "int8", **options}
        yield from _layer_entries(model, config, _numerics(scheme, dtype, options), options)
        if options["qk_dtype"] and isinstance(getattr(config, "num_attention_heads", None), int):
            yield from _attention_entries(model, config, options)


def _empty_model(name_or_dir: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("`warmup model` needs transformers; install `tritonark[transformers]`") from None
    path = Path(name_or_dir)
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError(f"{path} has no config.json")
    config = transformers.AutoConfig.from_pretrained(name_or_dir, trust_remote_code=False)
    generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    named = getattr(transformers, (config.architectures or [""])[0], None)
    with torch.device("meta"):
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named(config)
        return (transformers.AutoModelForCausalLM if generates else transformers.AutoModel).from_config(config)


def _numerics(scheme: Mapping[str, Any], saved_dtype: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """`scheme` is the config's `quantization_config`. Scales keep the dtype that they were made in."""
    groups = [group["weights"] for group in scheme.get("config_groups", {}).values() if group.get("weights")]
    weights = groups[0] if groups else scheme
    method = str(scheme.get("quant_method")).lower()
    return {
        "group_size": options.get("group_size") or weights.get("group_size") or weights.get("q_group_size") or 128,
        "dtype": options["dtype"],
        "scale_dtype": "float16" if method in _FLOAT16_SCALES else saved_dtype if scheme else options["dtype"],
        "act_dtype": options.get("act_dtype"),
        "act_order": bool(weights.get("desc_act")) or weights.get("actorder") in ("group", "dynamic"),
    }


def _lengths(longest: int) -> list[int]:
    """One from each bucket."""
    return [1 << shift for shift in range(power_of_two(longest).bit_length())]


def _layer_entries(
    model: Any, config: Any, numerics: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    layers = _layers.layers_to_convert(model, () if options.get("head") else None).values()
    shared = {"tokens": _lengths(options["batch"] * options["max_tokens"]), **numerics}
    for *experts, outputs, inputs in dict.fromkeys(_layers.matrices_of(layer)[-1].shape for layer in layers):
        if not experts:
            yield {"op": "linear", "in_features": inputs, "out_features": outputs, **shared}
            continue
        top_k = next((value for name in _TOP_K if (value := getattr(config, name, None))), None)
        yield {"op": "moe", "experts": experts[0], "top_k": top_k, "hidden": outputs, "intermediate": inputs, **shared}


def _attention_entries(model: Any, config: Any, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """transformers passes a mask, in place of `is_causal`, for padding and for windows."""
    heads, lengths = config.num_attention_heads, _lengths(options["max_tokens"])
    shared = {
        "op": "attention",
        "heads": heads,
        "kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        **{name: options[name] for name in ("batch", "dtype", "qk_dtype")},
    }
    causal = any(getattr(module, "is_causal", False) is True for module in model.modules())
    windowed = (getattr(config, "sliding_window", None) or lengths[-1] + 1) <= lengths[-1]
    for masked in (False, True) if options["batch"] > 1 or windowed else (False,):
        mask = ("queries" if causal or windowed else "keys") if masked else None
        yield {**shared, "seq": lengths, "causal": causal and not masked, "mask": mask}
        if causal:
            yield {**shared, "seq": 1, "kv_seq": lengths, "mask": "keys" if masked else None}
