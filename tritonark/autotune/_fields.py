"""Reads the fields of a shape as people type them, in a file or on the command line."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

_MOST_COMBINATIONS = 10_000
_NOTHING = {"none": None, "null": None}
_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DTYPES = {
    "float32": ("fp32", "f32", "float"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "int8": ("i8", "s8"),
    "int4": ("i4", "s4"),
    "fp8": ("float8", "e4m3", "float8_e4m3fn"),
    "bool": ("boolean",),
}


class Kind(NamedTuple):
    wanted: str  # completes "it must be"
    read: Callable[[str], Any]  # takes a plain word; raises KeyError or ValueError


class Field(NamedTuple):
    name: str
    kind: Kind
    help: str
    required: bool = False
    aliases: tuple[str, ...] = ()


FLAG = Kind("true or false", _FLAGS.__getitem__)


def count(most: int, least: int = 1, *, optional: bool = False) -> Kind:
    def read(word: str) -> int | None:
        if optional and word in _NOTHING:
            return None
        if not least <= (number := int(word.removesuffix(".0"))) <= most:
            raise ValueError(word)
        return number

    return Kind(f"a whole number from {least} to {most}{', or none' * optional}", read)


def choice(*options: str, optional: bool = False) -> Kind:
    words = {word: option for option in options for word in (option, *_DTYPES.get(option, ()))}
    known = {**words, **_NOTHING} if optional else words
    *most, last = *options, *["none"] * optional
    return Kind(f"{', '.join(most)} or {last}", lambda word: known[word.removeprefix("torch.")])


def plain(word: object) -> str:
    """Case, outer spaces and the choice of separator mean nothing."""
    return re.sub(r"(?<=[a-z])[- ](?=[a-z])", "_", str(word).strip().lower())


def unknown(what: str, given: object, known: Iterable[str]) -> ValueError:
    known = list(known)
    close = difflib.get_close_matches(plain(given), known, 1)
    advice = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"
    return ValueError(f"there is no {what} {given!r:.60}; {advice}")


def _values(field: Field, given: object) -> list[Any]:
    values = []
    for value in given if isinstance(given, (list, tuple, range)) and given else [given]:
        try:
            if not isinstance(value, (str, int, float, torch.dtype)) and value is not None and not _is_integer(value):
                raise ValueError(value)
            values.append(field.kind.read(plain(value)))
        except (KeyError, ValueError):
            raise ValueError(f"{field.name} is {value!r:.60}; it must be {field.kind.wanted}") from None
    return values


def _is_integer(value: object) -> bool:
    return hasattr(value, "__index__")


def read_fields(given: Mapping[str, Any], fields: Iterable[Field]) -> Iterator[dict[str, Any]]:
    """A field that holds a list stands for each of its values, in every combination with the others'."""
    by_name = {name: field for field in fields for name in (field.name, *field.aliases)}
    values: dict[str, list[Any]] = {}
    for name, value in given.items():
        if (field := by_name.get(plain(name))) is None:
            raise unknown("field", name, dict.fromkeys(field.name for field in by_name.values()))
        if field.name in values:
            raise ValueError(f"{field.name} is given twice")
        values[field.name] = _values(field, value)
    if missing := dict.fromkeys(each.name for each in by_name.values() if each.required and each.name not in values):
        raise ValueError(f"it lacks {' and '.join(missing)}")
    if (total := math.prod(map(len, values.values()))) > _MOST_COMBINATIONS:
        raise ValueError(f"its lists make {total} shapes; they may make at most {_MOST_COMBINATIONS}")
    return (dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values()))
