"""The `quantization_config` of transformers and of diffusers, which must be alike for a pipeline to take both."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from tritonark.models import _layers
from tritonark.models._quantize import check_options
from tritonark.weights import Int4Weight

METHOD = "tritonark"
_FORMAT_VERSIONS = (1, 2)  # see `_staging.format_version`

_Method = enum.Enum("_Method", {METHOD: METHOD}, type=str, module=__name__)  # type: ignore[misc]  # diffusers reads its value
_DEFAULTS = {"group_size": 128, "symmetric": False, "act_dtype": None, "skip": None}


def check_version(version: object) -> None:
    if version not in _FORMAT_VERSIONS:
        raise ValueError(
            f"quantization_config has format_version {version!r}, and this release reads 1 and 2; upgrade tritonark"
        )


class Settings:
    """Has `from_pretrained` round a float checkpoint to 4 bits, layer by layer. The options are `quantize_model`'s."""

    def __init__(
        self,
        group_size: int = 128,
        *,
        symmetric: bool = False,
        act_dtype: str | None = None,
        skip: Iterable[str] | None = None,
    ) -> None:
        check_options(group_size, symmetric, act_dtype)
        self.quant_method: Any = _Method(METHOD)
        self.format_version = 1
        self.group_size, self.symmetric, self.act_dtype = group_size, symmetric, act_dtype
        self.skip = None if skip is None else _layers.patterns_of(skip)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], **overrides: Any) -> Any:
        """A stored label has a version, and may have keys that this release does not know."""
        given = {key: value for key, value in {**config_dict, **overrides}.items() if key != "quant_method"}
        if "format_version" not in given:
            return cls(**given)
        check_version(given["format_version"])
        return cls(**{key: given[key] for key in _DEFAULTS if key in given})

    def to_dict(self) -> dict[str, Any]:
        options = {key: value for key, default in _DEFAULTS.items() if (value := getattr(self, key)) != default}
        return {"quant_method": METHOD, "format_version": self.format_version, **options}

    to_diff_dict = to_dict

    def _round(self, name: str, matrix: torch.Tensor) -> Int4Weight:
        try:
            return Int4Weight.quantize(matrix, self.group_size, symmetric=self.symmetric)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} cannot be quantized: {error}") from error


def is_ours(label: Any) -> bool:
    return isinstance(label, Settings) or (isinstance(label, Mapping) and label.get("quant_method") == METHOD)
