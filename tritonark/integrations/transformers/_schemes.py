"""Reads other quantizers' settings, in each of their spellings, and refuses those that the kernels cannot serve.

Which layers are quantized is not decided here: tools disagree on how to match their lists, so the tensors decide.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tritonark.integrations.transformers._files import Folder
from tritonark.weights._integers import MXFP4_GROUP

Settings = Mapping[str, Any]

_SIDE_FILES = {"quant_config.json": "awq", "quantize_config.json": "gptq", "quantization_config.json": "auto-round"}
_SPELLINGS = {
    **dict.fromkeys(("w_bit", "wbits", "num_bits"), "bits"),
    **dict.fromkeys(("q_group_size", "groupsize"), "group_size"),
    **dict.fromkeys(("checkpoint_format", "packing_format"), "format"),
    **dict.fromkeys(("act_order", "actorder"), "desc_act"),
    "symmetric": "sym",
    "type": "data_type",
}
_METHODS = {"autoround": "auto-round", "intel/auto-round": "auto-round", "sparseml": "compressed-tensors"}
# For each method, the layout of each format. The first is the default.
_LAYOUTS = {
    "awq": {"gemm": "awq"},
    "gptq": {"gptq": "gptq", "gptq_v2": "gptq_v2"},
    "auto-round": {
        **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
        **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), "gptq_v2"),
        **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
    },
    "compressed-tensors": dict.fromkeys(("pack-quantized", "int-quantized", "mixed-precision"), "compressed-tensors"),
    "mxfp4": {"mxfp4": "mxfp4"},
}
# Settings under which the same tensors would mean something else, or would not be the whole model.
_UNSERVED = (
    *("input_activations", "output_activations", "kv_cache_scheme", "transform_config", "is_marlin_format"),
    *("rotation", "rotation_config", "hadamard_config", "adapter", "static_kv_dtype", "static_attention_dtype"),
)
_UNQUANTIZED_BITS = 16


class NotQuantizedError(ValueError):
    """`from_pretrained` was given a float model, which is one for `quantize_model`."""


class Rule(NamedTuple):
    """What the settings say of a layer."""

    group_size: int | None
    symmetric: bool
    act_order: bool
    bits: int = 4  # tensors that are packed in words tell it better


class Scheme(NamedTuple):
    layout: str
    default: Rule
    named: dict[str, Rule]
    patterns: list[tuple[re.Pattern[str], Rule]]

    def rule_for(self, layer: str) -> Rule:
        matches = (rule for pattern, rule in self.patterns if pattern.match(layer))
        return self.named.get(layer) or next(matches, self.default)


def _mapping(where: str, value: Any) -> Settings:
    if not isinstance(value, Mapping):
        raise ValueError(f"{where} is {value!r}; it must be a JSON object")
    return value


def _respelled(where: str, given: Any) -> dict[str, Any]:
    """Under one name for each setting, with words in lower case and nulls left out."""
    settings: dict[str, Any] = {}
    for key, value in _mapping(where, given).items():
        word = value.strip().lower() if isinstance(value, str) else value
        name = "format" if key == "version" and isinstance(word, str) and word[:1].isalpha() else key
        if word is not None and settings.setdefault(name := _SPELLINGS.get(name, name), word) != word:
            raise ValueError(f"{where} gives {name} as both {settings[name]!r} and {word!r}; keep the right one")
    return settings


def find_settings(folder: Folder, stated: Any) -> dict[str, Any]:
    """`stated` comes from config.json. Side files fill in what it leaves out."""
    settings = _respelled("quantization_config", {} if stated is None else stated)
    for file, method in _SIDE_FILES.items():
        if (content := folder.read_json(file)) is None:
            continue
        side = _respelled(file, content)
        if "format" in side and side["format"] != settings.get("format", side["format"]):
            raise ValueError(
                f"{file} gives the format {side['format']!r}, but another file of {folder.name} gives "
                f"{settings['format']!r}; keep the right one"
            )
        settings = {"quant_method": "awq" if "zero_point" in side else method, **side, **settings}
    if not settings:
        raise NotQuantizedError(
            f"{folder.name} has no quantization settings, in config.json or beside it. If it is a float model, load "
            "it with transformers and pass it to tritonark.quantize_model"
        )
    return settings


def _integer(where: str, settings: Settings, key: str, default: int | None) -> Any:
    value = settings.get(key, default)
    if value is None or re.fullmatch(r"-?\d+(\.0)?", str(value)):
        return value if value is None else int(float(value))
    raise ValueError(f"{where} has {key}={value!r}; it must be a whole number")


def _flag(where: str, settings: Settings, key: str, default: bool) -> bool:
    value = str(settings.get(key, default)).lower()
    if value not in ("true", "1", "group", "dynamic", "false", "0", "weight", "static"):
        raise ValueError(f"{where} has {key}={settings[key]!r}; it must be true or false")
    return value in ("true", "1", "group", "dynamic")  # the words are compressed-tensors' kinds of act-order


def _refuse_unserved(where: str, settings: Settings) -> None:
    for key in _UNSERVED:
        if settings.get(key):
            raise ValueError(f"{where} sets {key}; tritonark serves checkpoints that only quantize weights")


def _rule(where: str, settings: Settings) -> Rule:
    if (bits := _integer(where, settings, "bits", 4)) < _UNQUANTIZED_BITS:
        _refuse_unserved(where, settings)
        if bits not in (4, 8):
            raise ValueError(f"{where} has {bits}-bit weights; tritonark serves 4-bit, 8-bit and unquantized layers")
        if (act_bits := _integer(where, settings, "act_bits", _UNQUANTIZED_BITS)) < _UNQUANTIZED_BITS:
            raise ValueError(
                f"{where} has act_bits={act_bits}; tritonark serves checkpoints that only quantize weights"
            )
        for key, served in (("data_type", ("int", "int_sym", "int_asym")), ("strategy", ("group", "channel"))):
            if settings.get(key, served[0]) not in served:
                raise ValueError(f"{where} has {key}={settings[key]!r}; tritonark serves {', '.join(served)}")
    symmetric, act_order = _flag(where, settings, "sym", True), _flag(where, settings, "desc_act", False)
    return Rule(_integer(where, settings, "group_size", None), symmetric, act_order, bits)


def _pattern(where: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"{where} has the pattern {text!r}, which is not a regular expression: {error}") from error


def _with_overrides(layout: str, settings: Settings) -> Scheme:
    """AutoRound lists overrides in `extra_config`, and GPTQModel in `dynamic`."""
    scheme = Scheme(layout, _rule("quantization_config", settings), {}, [])
    for key in ("extra_config", "dynamic"):
        for target, override in _mapping(key, settings.get(key) or {}).items():
            if not target.startswith("-:"):
                where = f"{key}[{target!r}]"
                rule = scheme.named[target] = _rule(where, {**settings, **_respelled(where, override)})
                if key == "dynamic" or not re.fullmatch(r"[\w.]+", target):
                    text = target.removeprefix("+:") if key == "dynamic" else f".*(?:{target})"
                    scheme.patterns.append((_pattern(where, text), rule))
    return scheme


def _without_int8_inputs(group: Settings) -> Settings:
    """Inputs that are rounded to 8 bits as they come leave the weights as they are, and `act_dtype` does the like."""
    inputs = group.get("input_activations")
    if isinstance(inputs, Mapping) and (inputs.get("num_bits"), inputs.get("type", "int")) == (8, "int"):
        return {**group, "input_activations": inputs.get("dynamic") is not True}
    return group


def _of_groups(layout: str, settings: Settings) -> Scheme:
    """compressed-tensors has groups of settings. Each targets names, patterns or classes."""
    _refuse_unserved("quantization_config", settings)
    sparsity = _mapping("sparsity_config", settings.get("sparsity_config", {})).get("format")
    if sparsity not in (None, "dense"):
        raise ValueError(f"sparsity_config has the format {sparsity!r}; tritonark serves 'dense'")
    rules: dict[str, Rule] = {}
    for name, group in _mapping("config_groups", settings.get("config_groups")).items():
        where = f"config_groups[{name!r}]"
        _refuse_unserved(where, _without_int8_inputs(_mapping(where, group)))
        _layout_of("compressed-tensors", group.get("format"))
        rule = _rule(where, _respelled(f"{where}['weights']", group.get("weights")))
        targets = group.get("targets") or ["Linear"]
        rules.update(dict.fromkeys(map(str, targets if isinstance(targets, list) else [targets]), rule))
    if not rules:
        raise ValueError("config_groups is empty; it must say how the weights were quantized")
    patterns = [(_pattern("targets", name[3:]), rule) for name, rule in rules.items() if name.startswith("re:")]
    # A layer that no target names needs only what every group needs.
    sizes, symmetric, act_order, bits = zip(*rules.values(), strict=True)
    common = Rule(sizes[0] if len(set(sizes)) == 1 else None, any(symmetric), all(act_order), max(bits))
    return Scheme(layout, rules.get("Linear", common), rules, patterns)


def _layout_of(method: str, given: Any) -> str:
    layouts = _LAYOUTS[method]
    if (layout := layouts.get(next(iter(layouts)) if given is None else str(given))) is None:
        raise ValueError(f"this {method} checkpoint has the format {given!r}; tritonark serves {', '.join(layouts)}")
    return layout


def scheme_of(settings: Settings) -> Scheme:
    """Takes what `find_settings` returns."""
    method = str(settings.get("quant_method")).replace("_", "-")
    if (method := _METHODS.get(method, method)) not in _LAYOUTS:
        raise ValueError(f"quant_method is {settings.get('quant_method')!r}; tritonark serves {', '.join(_LAYOUTS)}")
    given, backend = settings.get("format"), settings.get("backend", "auto")
    if backend == "llm-awq" or (given is None and method == "auto-round" and str(backend).startswith("auto_round")):
        given = backend  # older releases name the layout here
    layout = _layout_of(method, given)
    if layout == "mxfp4":
        return Scheme(layout, Rule(MXFP4_GROUP, True, False), {}, [])
    if layout == "awq" and _integer("quantization_config", settings, "bits", 4) == 8:
        raise ValueError("quantization_config has 8-bit weights; in AWQ's layout tritonark serves only 4-bit ones")
    return (_of_groups if method == "compressed-tensors" else _with_overrides)(layout, settings)


def scheme_stated(stated: Any) -> Scheme:
    """From one file's settings alone."""
    settings = _respelled("quantization_config", stated)
    return scheme_of({"quant_method": "awq" if "zero_point" in settings else "gptq", **settings})
