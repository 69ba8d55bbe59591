"""Which kernels serve a device."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass

import torch

from tritonark import _checks, _install, _isa, _toolchain

__all__ = ["Backend", "backend_for"]

# `os.environ.get` raises and catches two exceptions for an unset name: a tenth of the time of a small layer's call.
_RAW_ENVIRONMENT = getattr(os.environ, "_data", os.environ)
_RAW_NAME = _isa.VARIABLE if _RAW_ENVIRONMENT is os.environ else os.environ.encodekey(_isa.VARIABLE)


@dataclass(frozen=True)
class Backend:
    """What `backend_for` reports."""

    name: str  # "triton-cpu", or "torch" for the plain PyTorch fallback
    isa: str | None = None  # the CPU instruction-set level in use
    reason: str | None = None  # for the fallback: why, and what to do about it


def backend_for(device: torch.device | str) -> Backend:
    """The backend that ops use for tensors on `device`. The first call for a CPU imports Triton."""
    device = _checks.device(device)
    if device.type != "cpu":
        return Backend("torch", reason=f"it has no Triton kernels for {device.type} devices. Use CPU tensors.")
    return _cpu_backend_now()


def _cpu_backend_now() -> Backend:
    return _cpu_backend(_RAW_ENVIRONMENT.get(_RAW_NAME))


@functools.cache
def _cpu_backend(_setting: object) -> Backend:
    """Cached for each value of the variable, which may change while the process runs."""
    cap = _isa.requested_cap()
    if reason := _cpu_obstacle():
        return Backend("torch", reason=reason)
    from tritonark.kernels.cpu._compiler import host_features

    return Backend("triton-cpu", _isa.usable_levels(host_features(), cap)[-1].name)


@functools.cache
def _cpu_obstacle() -> str | None:
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        return "TRITON_INTERPRET is set, and the CPU kernels cannot be interpreted. Unset it."
    if obstacle := _install.inspect_triton().obstacle() or _toolchain.obstacle():
        return obstacle
    try:
        import tritonark.kernels.cpu._backend  # noqa: F401
    except Exception as error:  # a damaged Triton can fail in any way
        return f"Triton failed to load ({type(error).__name__}: {error}). Run `{_install.FIX_COMMAND}`."
    return None
