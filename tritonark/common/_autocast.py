"""Casts inputs as `torch.autocast` does for PyTorch's own linear layers and attention."""

from __future__ import annotations

from typing import TypeVar

import torch

from tritonark.common._checks import FLOATS

_T = TypeVar("_T")


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """None if autocast is off on the tensor's device."""
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else "xpu" if x.is_xpu else None  # `x.device.type` is slow
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


def autocast(x: _T) -> _T:
    """Anything but a float tensor stays as it is."""
    if isinstance(x, torch.Tensor) and x.dtype in FLOATS and (dtype := autocast_dtype(x)):
        return x.to(dtype)  # type: ignore[return-value]
    return x
