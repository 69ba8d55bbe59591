"""Which kernels serve a device."""

from __future__ import annotations

import functools
import os
import re
from dataclasses import dataclass
from typing import Any

import torch

from tritonark.backends import _first_use, _gpus, _install, _isa, _toolchain
from tritonark.common import _checks

__all__ = ["Backend", "backend_for"]


_OLDEST_TRITONS = {"cuda": ("Triton", "3.6"), "xpu": ("triton-xpu", "3.7.2")}
_TRITON_BACKENDS = {"cuda": "nvidia", "xpu": "intel"}
_OR_WARMED = "Or point TRITON_CACHE_DIR at a cache that was warmed up."


@dataclass(frozen=True)
class Backend:
    """What `backend_for` reports."""

    name: str  # "triton-cpu", "triton-xpu", "triton-cuda", or "torch" for the plain PyTorch fallback
    isa: str | None = None  # the CPU instruction-set level in use
    reason: str | None = None  # for the fallback: why, and what to do about it


def backend_for(device: torch.device | str) -> Backend:
    """The backend that ops use for tensors on `device`. The first call imports Triton."""
    device = _checks.device(device)
    if device.type == "cpu":
        return _cpu_backend(os.environ.get(_isa.VARIABLE))
    gpu = _usable_gpu(device)
    return Backend("torch", reason=gpu) if isinstance(gpu, str) else Backend(f"triton-{gpu.device_type}")


def _usable_gpu(device: torch.device) -> _gpus.Gpu | str:
    """The GPU, or why the kernels cannot run on it."""
    if device.type not in _gpus.GPU_TYPES:
        return f"it has no Triton kernels for {device.type} devices. Use CPU, XPU or CUDA tensors."
    runtime = getattr(torch, device.type)
    if not runtime.is_available() or (device.index or 0) >= runtime.device_count():
        return f"torch finds no {device} device. Check the driver, and that torch is a build for {device.type}."
    index = runtime.current_device() if device.index is None else device.index
    if device.type == "xpu":  # only Triton can describe it
        return _gpu_obstacle(device.type) or _gpus.describe(device.type, index)
    gpu = _gpus.describe(device.type, index)
    return gpu if isinstance(gpu, str) else _gpu_obstacle(device.type) or gpu


@functools.cache
def _gpu_obstacle(device_type: str) -> str | None:
    fix = (
        f"Reinstall the Triton that torch's {device_type} build brings, and keep the cpu extra out of this environment."
    )
    if _is_interpreting():
        return "TRITON_INTERPRET is set, and the kernels would be too slow to use. Unset it."
    try:
        with _first_use.importing_triton():
            import triton

            from tritonark.backends import _kernel_cache

        if _TRITON_BACKENDS[device_type] not in triton.backends.backends:
            return f"this Triton has no backend for {device_type} devices. {fix}"
        name, oldest = _OLDEST_TRITONS[device_type]
        if _release(triton.__version__) < _release(oldest):
            remedy = "Install torch 2.13 or later, which brings it." if device_type == "xpu" else fix
            return f"{name} is {triton.__version__}, and the GPU kernels need {oldest} or later. {remedy}"
        _kernel_cache.serve_triton()
    except Exception as error:  # a damaged Triton can fail in any way
        return f"Triton failed to load ({type(error).__name__}: {error}). {fix}"
    with _first_use.delaying_forks:
        return _driver_obstacle(device_type)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _driver_obstacle(device_type: str) -> str | None:
    """Triton builds its driver's bindings on first use. Once they are cached, it needs no compiler for them."""
    try:
        driver = _active_driver(_TRITON_BACKENDS[device_type])
        _ = driver.utils
        serves = driver.get_current_target().backend
    except Exception as error:
        if obstacle := _toolchain.gpu_obstacle(device_type):
            return f"{obstacle} {_OR_WARMED}"
        needs = (
            "a C++ compiler and Level Zero's headers and loader" if device_type == "xpu" else "a C compiler and libcuda"
        )
        return f"Triton could not start its driver ({type(error).__name__}: {error}). It needs {needs}."
    if serves != device_type:
        return f"Triton is set to drive {serves} devices. Set TRITON_DEFAULT_BACKEND={_TRITON_BACKENDS[device_type]}."
    return None


def _active_driver(backend: str) -> Any:
    """With two vendors' GPUs in one machine, Triton raises and takes neither. Then this chooses for it."""
    import triton

    drivers = triton.runtime.driver
    try:
        return drivers.active
    except RuntimeError:
        if os.environ.get("TRITON_DEFAULT_BACKEND"):
            raise
        drivers.set_active(triton.backends.backends[backend].driver())
        return drivers.active


def _is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def _cpu_backend(_setting: str | None) -> Backend:
    """Cached for each value of the variable, which may change while the process runs."""
    cap = _isa.requested_cap()
    if reason := _cpu_obstacle():
        return Backend("torch", reason=reason)
    from tritonark.backends._cpu import host_features

    return Backend("triton-cpu", _isa.usable_levels(host_features(), cap)[-1].name)


@functools.cache
def _cpu_obstacle() -> str | None:
    if _is_interpreting():
        return "TRITON_INTERPRET is set, and the CPU kernels cannot be interpreted. Unset it."
    with _first_use.delaying_forks:
        if obstacle := _install.inspect_triton().obstacle():
            return obstacle
        try:
            with _first_use.importing_triton():
                from tritonark.backends import _cpu, _libraries  # noqa: F401
        except Exception as error:  # a damaged Triton can fail in any way
            return f"Triton failed to load ({type(error).__name__}: {error}). Run `{_install.FIX_COMMAND}`."
        if not _libraries.is_built(_libraries.CPU_RUNNER) and (obstacle := _toolchain.obstacle()):
            return f"{obstacle} {_OR_WARMED}"
    return None
