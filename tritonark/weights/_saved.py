"""The versioned form in which weights are saved. docs/checkpoints.md specifies it, and every release must read it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.common import _checks
from tritonark.weights._formats import Reader
from tritonark.weights._integers import Integers, group_count, is_group_size, with_groups, word_count

VERSION = 1
REQUIRED = ("format", "words", "scales", "zeros")
KEYS = (*REQUIRED, "groups")
_LISTED_GROUPS = 0  # in place of a group size: `groups` is required


def save(integers: Integers, has_experts: bool) -> dict[str, torch.Tensor]:
    """New contiguous tensors that share no memory, as safetensors needs."""
    size = integers.group_size if integers.groups is None else _LISTED_GROUPS
    tensors = {name: x for name, x in zip(integers._fields, integers, strict=True) if isinstance(x, torch.Tensor)}
    return {
        "format": torch.tensor([VERSION, integers.inputs, size], dtype=torch.int64, device="cpu"),
        **{
            name: (x if has_experts else x[0]).clone(memory_format=torch.contiguous_format)
            for name, x in tensors.items()
        },
    }


def keys_of(header: torch.Tensor) -> tuple[str, ...]:
    """Of the weight that has this `format` tensor."""
    return KEYS if header[-1] == _LISTED_GROUPS else REQUIRED


def _check_version(header: torch.Tensor, name: str) -> None:
    _checks.tensor(name, header, (torch.int64,))
    if header.ndim != 1 or not len(header) or header.is_meta:
        raise ValueError(f"{name} is {header}; it must be [version, inputs, group size]")
    if header[0] != VERSION:
        raise ValueError(f"{name} has version {int(header[0])}, and this release reads {VERSION}; upgrade tritonark")


def _require(state: Mapping[str, torch.Tensor], prefix: str, keys: tuple[str, ...]) -> None:
    if missing := [prefix + key for key in keys if prefix + key not in state]:
        raise ValueError(
            f"a saved weight is incomplete: it lacks {', '.join(missing)}. If the checkpoint has several files, merge "
            "their tensors before loading"
        )


def load(state: Mapping[str, torch.Tensor], prefix: str = "") -> tuple[Integers, bool]:
    """Returns the arguments that `save` was given."""
    if f"{prefix}format" in state:  # first, since another version may have other keys
        _check_version(state[f"{prefix}format"], f"{prefix}format")
    _require(state, prefix, REQUIRED)
    header = state[f"{prefix}format"].tolist()
    if len(header) != 3 or header[1] < 1 or not (header[2] == _LISTED_GROUPS or is_group_size(header[2])):
        raise ValueError(f"{prefix}format is {header}; it must be [version, inputs, group size]")
    _, inputs, size = header
    if not (regular := size != _LISTED_GROUPS):
        _require(state, prefix, KEYS)
    elif f"{prefix}groups" in state:
        raise ValueError(f"{prefix}groups is given, but {prefix}format has the group size {size}; it must have 0")

    def named(key: str) -> tuple[str, torch.Tensor]:
        return prefix + key, state[prefix + key]

    reader = Reader(*named("words"), "N, K / 8")
    outputs = reader.first.shape[1]
    words = reader.take(*named("words"), (torch.int32,), N=outputs, K=word_count(inputs))
    scales = reader.scales(*named("scales"), N=outputs, G=group_count(inputs, size) if regular else None)
    zeros = reader.take(*named("zeros"), (torch.uint8,), N=outputs, G=scales.shape[2])
    if not zeros.is_meta and zeros.max() > 15:
        raise ValueError(f"{prefix}zeros has values up to {int(zeros.max())}; they must lie from 0 to 15")
    if regular:
        return Integers(words, scales, zeros, None, inputs, size), bool(reader.experts)
    groups = reader.groups(*named("groups"), inputs, scales.shape[2])
    return with_groups(words, scales, zeros, groups), bool(reader.experts)
