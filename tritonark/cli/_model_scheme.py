"""What a model's quantization settings mean for its shapes. They are read, and refused, as loading it would."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tritonark.autotune import _cache
from tritonark.integrations._settings import Settings, is_ours

_PRESETS = ("W4A16", "W4A16_ASYM", "W4A8")  # compressed-tensors' names for 4 bits in groups of 128


class Stored(NamedTuple):
    quantized: bool = False
    group_size: int | None = None
    float16_scales: bool = False
    act_order: bool = False
    act_dtype: str | None = None
    codings: tuple[str, ...] = ("int4",)  # that some layer may have


def stored_scheme(name_or_dir: str, stated: Any, has_group_size: bool) -> Stored:
    """`stated` is the config's `quantization_config`. A model that we cannot load may yet be rounded from floats."""
    from tritonark.integrations.transformers import _files, _schemes

    if is_ours(stated):
        ours = Settings.from_dict(stated)
        return Stored(True, ours.group_size, act_dtype=ours.act_dtype)
    folder = _files.Folder(str(Path(name_or_dir).parent) if Path(name_or_dir).is_file() else name_or_dir, {})
    try:
        scheme = _schemes.scheme_of(_schemes.find_settings(folder, _without_presets(stated)))
    except _schemes.NotQuantizedError:
        return Stored()
    except ValueError as error:
        refusal = f"cannot load the weights of {name_or_dir} as they are: {error}"
        if not has_group_size:
            raise ValueError(f"{refusal}. If you will pass it to quantize_model in floats, give --group-size") from None
        _cache.warn(f"{refusal}. It is warming up what quantize_model makes of them in floats")
        return Stored()
    if scheme.layout == "mxfp4":
        return Stored(True, codings=("mxfp4",))
    rules = scheme.default, *scheme.named.values()
    rule = next((rule for rule in rules if rule.group_size), scheme.default)
    codings = tuple(dict.fromkeys(f"int{each.bits}" for each in rules if each.bits <= 8))
    return Stored(True, rule.group_size, scheme.layout != "compressed-tensors", rule.act_order, None, codings)


def _without_presets(stated: Any) -> Any:
    """A preset is a group that has a known name, and lists only its targets."""
    if not (isinstance(stated, Mapping) and isinstance(groups := stated.get("config_groups"), Mapping)):
        return stated
    presets = {name: group for name, group in groups.items() if name in _PRESETS and isinstance(group, list)}
    spelled = {name: {"targets": targets, "weights": {"group_size": 128}} for name, targets in presets.items()}
    return {**stated, "config_groups": {**groups, **spelled}}
