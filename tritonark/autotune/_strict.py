"""Lets a call take the slow PyTorch fallback, unless `TRITONARK_AUTOTUNE` is `strict`."""

from __future__ import annotations

import torch

from tritonark.autotune import _policy
from tritonark.autotune._lookup import NotTunedError
from tritonark.backends import Backend, backend_for
from tritonark.backends._toolchain import CannotCompileError
from tritonark.kernels import _interface

_served: set[torch.device] = set()


def _refusal(reason: object) -> NotTunedError:
    return NotTunedError(f"{_policy.MODE_VARIABLE} is strict, which forbids the slow PyTorch fallback: {reason}")


def kernels_for(device: torch.device) -> _interface.Kernels:
    if _policy.is_strict() and device not in _served:
        if reason := backend_for(device).reason:
            raise _refusal(reason)
        _served.add(device)
    return _interface.kernels_on(device)


def fallback_after(error: CannotCompileError) -> _interface.Kernels:
    """For one call, on a device whose other kernels may be cached."""
    if _policy.is_strict():
        raise _refusal(error) from None
    return _interface._kernels_of(Backend("torch", reason=str(error)))
