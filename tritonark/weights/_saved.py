"""The versioned form in which weights are saved. docs/checkpoints.md specifies it, and every release must read it."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.common import _checks
from tritonark.weights._formats import Reader
from tritonark.weights._integers import (
    CODINGS,
    INT4,
    INT8,
    MXFP4,
    MXFP4_GROUP,
    MXFP4_ZERO,
    WHOLE_ROW,
    Integers,
    bits_of,
    group_count,
    is_group_size,
    with_groups,
    word_count,
)

_HEADERS = {1: "[version, inputs, group size]", 2: "[version, inputs, group size, coding]"}  # by version
REQUIRED = ("format", "words", "scales", "zeros")
KEYS = (*REQUIRED, "groups")
_LISTED_GROUPS = 0  # in place of a group size: `groups` is required


def save(integers: Integers, has_experts: bool) -> dict[str, torch.Tensor]:
    """New contiguous tensors that share no memory, as safetensors needs."""
    size = integers.group_size if integers.groups is None else _LISTED_GROUPS
    tensors = {name: x for name, x in zip(integers._fields, integers, strict=True) if isinstance(x, torch.Tensor)}
    header = [1, integers.inputs, size] if integers.coding == INT4 else [2, integers.inputs, size, integers.coding]
    return {
        "format": torch.tensor(header, dtype=torch.int64, device="cpu"),
        **{
            name: (x if has_experts else x[0]).clone(memory_format=torch.contiguous_format)
            for name, x in tensors.items()
        },
    }


def keys_of(header: torch.Tensor) -> tuple[str, ...]:
    """Of the weight that has this `format` tensor."""
    return KEYS if header.tolist()[2:3] == [_LISTED_GROUPS] else REQUIRED


def _check_version(header: torch.Tensor, name: str) -> None:
    _checks.tensor(name, header, (torch.int64,))
    if header.ndim != 1 or not len(header) or header.is_meta:
        raise ValueError(f"{name} is {header}; it must be [version, inputs, group size]")
    if int(header[0]) not in _HEADERS:
        raise ValueError(f"{name} has version {int(header[0])}, and this release reads 1 and 2; upgrade tritonark")


def _fields_of(header: list[int], name: str) -> tuple[int, int, int]:
    if len(header) == header[0] + 2:
        inputs, size, coding = *header[1:3], header[3] if header[3:] else INT4
        if inputs >= 1 and (size == _LISTED_GROUPS or is_group_size(size)) and 0 <= coding < len(CODINGS):
            return inputs, size, coding
    raise ValueError(f"{name} is {header}; it must be {_HEADERS[header[0]]}")


def _check_mxfp4(integers: Integers, prefix: str) -> None:
    """Kernels count on both."""
    largest = integers.inputs if integers.group_size == WHOLE_ROW else min(integers.group_size, integers.inputs)
    if largest > MXFP4_GROUP or not (integers.zeros.is_meta or (integers.zeros == MXFP4_ZERO).all()):
        raise ValueError(
            f"{prefix}format says MXFP4, whose groups must have at most {MXFP4_GROUP} inputs and zeros of {MXFP4_ZERO}"
        )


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
    inputs, size, coding = _fields_of(state[f"{prefix}format"].tolist(), f"{prefix}format")
    if not (regular := size != _LISTED_GROUPS):
        _require(state, prefix, KEYS)
    elif f"{prefix}groups" in state:
        raise ValueError(f"{prefix}groups is given, but {prefix}format has the group size {size}; it must have 0")

    def named(key: str) -> tuple[str, torch.Tensor]:
        return prefix + key, state[prefix + key]

    reader = Reader(*named("words"), f"N, K / {32 // bits_of(coding)}")
    outputs = reader.first.shape[1]
    words = reader.take(*named("words"), (torch.int32,), N=outputs, K=word_count(inputs, bits_of(coding)))
    scales = reader.scales(*named("scales"), N=outputs, G=group_count(inputs, size) if regular else None)
    zeros = reader.take(*named("zeros"), (torch.uint8,), N=outputs, G=scales.shape[2])
    if coding != INT8 and not zeros.is_meta and zeros.max() > 15:
        raise ValueError(f"{prefix}zeros has values up to {int(zeros.max())}; they must lie from 0 to 15")
    integers = Integers(words, scales, zeros, None, inputs, size, coding)
    if not regular:
        integers = with_groups(words, scales, zeros, reader.groups(*named("groups"), inputs, scales.shape[2]), coding)
    if coding == MXFP4:
        _check_mxfp4(integers, prefix)
    return integers, bool(reader.experts)
