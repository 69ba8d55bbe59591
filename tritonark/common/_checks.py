"""Argument checks that the public ops share. Each refusal names the argument, what was given and what would work."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in (*FLOATS, torch.bool)}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
INDICES = (torch.int32, torch.int64)
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)  # a subclass may give its memory another meaning
FLOAT32_MAX = torch.finfo(torch.float32).max
_FLOAT32_TINY = torch.finfo(torch.float32).tiny
_LARGEST_SETTING = 1 << 60
_BITS = {"int8": 8, "int4": 4, None: 0}


def _listed(options: Sequence[object]) -> str:
    *most, last = [repr(option) for option in options]
    return f"{', '.join(most)} or {last}" if most else last


def one_of(name: str, value: object, options: Sequence[str | None]) -> None:
    if not (value is None or isinstance(value, str)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be {_listed(options)}")
    if value not in options:
        raise ValueError(f"{name} is {value!r}; it must be {_listed(options)}")


def bits_of(qk_dtype: str | None, options: Sequence[str | None] = ("int8", "int4", None)) -> int:
    one_of("qk_dtype", qk_dtype, options)
    return _BITS[qk_dtype]


def flag(name: str, value: object) -> bool:
    if isinstance(value, (bool, np.bool_)) or (isinstance(value, int) and value in (0, 1)):
        return bool(value)
    raise TypeError(f"{name} is {value!r}; it must be True or False")


def integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} is {value!r}; it must be an int")
    number: int = value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[assignment]
    if number < least:
        raise ValueError(f"{name} is {number}; it must be at least {least}")
    return number


def optional_float(name: str, value: float | None, *, positive: bool = False) -> float | None:
    """None, or a number that stays finite in float32, and if asked stays positive there."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a float or None")
    if not (_FLOAT32_TINY if positive else -FLOAT32_MAX) <= value <= FLOAT32_MAX:
        raise ValueError(f"{name} is {value}; it must be {'positive and ' * positive}finite in float32, or None")
    return float(value)


def tensor(name: str, x: object, dtypes: Sequence[torch.dtype], device: torch.device | None = None) -> None:
    """`x` is a dense tensor of one of `dtypes`, on `device` if that is given."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a torch.Tensor")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; it must be a dense one")
    if x.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {x.dtype}; it must be {_listed(dtypes)}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}; it must be on {device}, with the other tensors")


def device(given: torch.device | str) -> torch.device:
    if isinstance(given, torch.device):
        return given
    if not isinstance(given, str):
        raise TypeError(f"device is a {type(given).__name__}; it must be a torch.device or a name such as 'cpu'")
    try:
        return torch.device(given)
    except RuntimeError as error:
        raise ValueError(f"device is {given!r}; it must be a name such as 'cpu', 'xpu' or 'cuda:0'") from error


def heads_first(name: str, x: torch.Tensor, tensor_layout: str) -> torch.Tensor:
    """A [batch, head, row, channel] view of a tensor in `tensor_layout`."""
    one_of("tensor_layout", tensor_layout, ("HND", "NHD"))
    if x.ndim != 4:
        axes = "heads, length" if tensor_layout == "HND" else "length, heads"
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [batch, {axes}, head dim]")
    return x if tensor_layout == "HND" else x.transpose(1, 2)


def settings(config: Mapping[str, int] | None) -> tuple[tuple[str, int], ...]:
    if config is None:
        return ()
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config is a {type(config).__name__}; it must be a mapping such as {{'block_m': 256}}, or None"
        )
    for key, value in config.items():
        if not isinstance(key, str) or not isinstance(value, (int, numbers.Integral)) or abs(value) >= _LARGEST_SETTING:
            raise TypeError(f"config maps {key!r} to {value!r}; it must map names to small ints")
    return tuple((key, int(value)) for key, value in config.items())
