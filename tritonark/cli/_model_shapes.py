"""The shapes that a Hugging Face model calls, read from its config. No weight is loaded."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tritonark.autotune import _cache
from tritonark.autotune._fields import FLAG, Field, choice, count, read_fields
from tritonark.autotune._scratch import FLOAT
from tritonark.cli._model_attention import SIZES, Attention, Mask, attentions_of
from tritonark.cli._model_scheme import Stored, stored_scheme
from tritonark.common._sizes import power_of_two
from tritonark.kernels._calls import MAX_HEAD_DIM
from tritonark.linear._tuning import GROUP_SIZE
from tritonark.models import _layers
from tritonark.weights._integers import MXFP4_GROUP

FIELDS = (
    Field("max_tokens", count(1 << 24), "the longest prompt with its answer (default: 2048)"),
    Field("batch", count(1 << 16), "the most sequences at once (default: 1)"),
    Field("dtype", FLOAT, "that the model will run in (default: its config's)"),
    Field("act_dtype", choice("int8", optional=True), "int8 for W4A8, or none (default) for W4A16"),
    Field("qk_dtype", choice("int8", "int4", optional=True), "for attention: int8 (default), int4, or none to skip it"),
    Field("group_size", GROUP_SIZE, "of the weights (default: the checkpoint's, or 128)"),
    Field("head", FLAG, "the output head and the routers will be at 4 bits too"),
    Field("head_dtype", choice("int8", optional=True), "int8 if the output head will be at 8 bits"),
    Field("kv_dtype", choice("int8", "int4", optional=True), "that `optimize` will be given (default: none)"),
    Field("optimize", FLAG, "also compile the step that `optimize` runs (default: yes)"),
)
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "top_k")


class Model(NamedTuple):
    empty: Any  # on the meta device
    scheme: Stored
    dtype: str  # that it was saved in
    combinations: list[dict[str, Any]]  # of the options


def read_model(name_or_dir: str, given: Mapping[str, Any]) -> Model:
    combinations, model = list(read_fields(given, FIELDS)), _empty_model(name_or_dir)
    config = model.config.get_text_config(decoder=True)
    stated = getattr(model.config, "quantization_config", None) or getattr(config, "quantization_config", None)
    scheme = stored_scheme(name_or_dir, stated, all("group_size" in options for options in combinations))
    dtype = str(model.config.dtype or config.dtype or torch.float32).removeprefix("torch.")
    defaults = {"max_tokens": 2048, "batch": 1, "dtype": dtype, "qk_dtype": "int8"}
    return Model(model, scheme, dtype, [{**defaults, **each} for each in combinations])


def entries(described: Model) -> Iterator[dict[str, Any]]:
    """As a file of shapes would hold them."""
    model, combinations = described.empty, described.combinations
    config = model.config.get_text_config(decoder=True)
    attends = any(options["qk_dtype"] for options in combinations)
    attentions = attentions_of(model, any(options["batch"] > 1 for options in combinations)) if attends else []
    for options in combinations:
        yield from _layer_entries(model, config, numerics_of(described, options), options)
        for attention in attentions if options["qk_dtype"] else []:
            if max(attention.head_dim, attention.value_dim) <= MAX_HEAD_DIM:
                yield from _attention_entries(attention, options)


def _empty_model(name_or_dir: str) -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("`warmup model` needs transformers; install `tritonark[transformers]`") from None
    path = Path(name_or_dir)
    is_local = path.exists() or path.is_absolute() or name_or_dir.startswith(".")
    if is_local and not (path.is_file() or (path / "config.json").is_file()):
        raise ValueError(f"{path} is not a folder with a config.json")
    try:
        config = transformers.AutoConfig.from_pretrained(name_or_dir, trust_remote_code=False)
        generates = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
        named = getattr(transformers, (config.architectures or [""])[0], None)
        with torch.device("meta"):
            if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
                model = named(config)
            else:
                model = (transformers.AutoModelForCausalLM if generates else transformers.AutoModel).from_config(config)
    except Exception as error:  # a config can be wrong in any way
        raise ValueError(f"transformers cannot build {name_or_dir}: {type(error).__name__}: {error}") from error
    return model.eval()


def numerics_of(model: Model, options: Mapping[str, Any]) -> dict[str, Any]:
    """Scales keep the dtype that they were made in."""
    scheme, saved_dtype = model.scheme, model.dtype
    return {
        "group_size": options.get("group_size") or scheme.group_size or 128,
        "dtype": options["dtype"],
        "scale_dtype": "float16" if scheme.float16_scales else saved_dtype if scheme.quantized else options["dtype"],
        "act_dtype": options.get("act_dtype", scheme.act_dtype),
        "act_order": scheme.act_order,
        "weight_dtype": list(scheme.codings),
    } | ({"group_size": MXFP4_GROUP, "scale_dtype": "bfloat16"} if "mxfp4" in scheme.codings else {})


def lengths_to(longest: int) -> list[int]:
    """One from each bucket."""
    return [1 << shift for shift in range(power_of_two(longest).bit_length())]


def _layer_entries(
    model: Any, config: Any, numerics: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    for name, layer in list(model.named_modules()):
        if _layers.are_experts(layer) and _layers.why_unserved(layer):
            _cache.warn(f"is leaving out experts that {_layers.why_unserved(layer)}")
            model.set_submodule(name, torch.nn.Identity())
    layers = _layers.layers_to_convert(model, () if options.get("head") else None).values()
    shared = {"tokens": lengths_to(options["batch"] * options["max_tokens"]), **numerics}
    kinds = ((_layers.matrices_of(layer), bool(_layers.names_of(layer)[1])) for layer in layers)
    for first, (*experts, outputs, inputs), biased in dict.fromkeys((x[0].shape, x[-1].shape, b) for x, b in kinds):
        if experts:
            top_k = next((value for name in _TOP_K if (value := getattr(config, name, None))), None)
            sizes = {"experts": experts[0], "top_k": top_k, "hidden": outputs, "intermediate": inputs}
            if config.model_type == "llama4_text":  # each expert gets a row for every token
                sizes |= {"top_k": 1, "tokens": lengths_to(experts[0] * options["batch"] * options["max_tokens"])}
            yield {"op": "moe", **shared, **sizes, "gated": first[1] != inputs, "biased": biased}
        elif numerics["weight_dtype"] != ["mxfp4"]:  # which gpt-oss has only for experts
            yield {"op": "linear", "in_features": inputs, "out_features": outputs, **shared}
    for head in _layers.output_heads(model).values() if options.get("head_dtype") else ():
        outputs, inputs = _layers.matrices_of(head)[0].shape
        yield {"op": "linear", "in_features": inputs, "out_features": outputs, **shared, "weight_dtype": "int8"}


def _attention_entries(attention: Attention, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    lengths, sizes = lengths_to(options["max_tokens"]), {name: getattr(attention, name) for name in SIZES}
    shared = {"op": "attention", **sizes, "batch": lengths_to(options["batch"])}
    shared |= {name: options[name] for name in ("dtype", "qk_dtype")}
    shared |= {"softcap": attention.softcap, "sinks": options["dtype"] if attention.sinks else None}

    def masked(mask: Mask) -> dict[str, Any]:
        return {**shared, "mask": mask.axes, "mask_dtype": options["dtype"] if mask.is_float else "bool"}

    for mask in () if attention.crosses else attention.masks:
        yield {**masked(mask), "seq": lengths, "causal": attention.causal, "window": attention.window}
    for mask in attention.step_masks if attention.decodes or attention.crosses else ():
        yield {**masked(mask), "seq": 1, "kv_seq": lengths}
