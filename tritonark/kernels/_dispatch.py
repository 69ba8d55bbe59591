"""How a checked call reaches a backend's kernels: directly, or as an op that PyTorch can compile and trace."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from tritonark.backends import Backend, _cpu_backend_now, _usable_gpu, backend_for
from tritonark.backends._isa import LEVELS
from tritonark.kernels._calls import AttentionCall, AttentionRun, LinearRun, MoeCall, MoeRun
from tritonark.kernels._space import Space
from tritonark.kernels.reference._backend import TorchKernels
from tritonark.plans._gradients import in_transform
from tritonark.weights._panels import Panels

_LIBRARY = torch.library.Library("tritonark", "FRAGMENT")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Kernels(Protocol):
    """What a backend provides. Each method fills the tensors that it is given last."""

    layout: int  # of the weights that it takes
    fp8: bool  # for P.V
    waits: bool  # the host may read a tensor's values to check them

    @property
    def space(self) -> Space | None:
        """For the tuner. The fallback has none."""

    def attention(
        self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor
    ) -> None: ...

    def bind_attention(
        self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor
    ) -> AttentionRun | None:
        """A quicker way for calls with these shapes, strides, dtypes and alignments, if there is one."""

    def quantize_blocks(
        self, x: torch.Tensor, block_size: int, integers: torch.Tensor, scales: torch.Tensor
    ) -> None: ...

    def convert_nibbles(self, source: torch.Tensor, target: torch.Tensor) -> None: ...

    def bind_linear(self, x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int]) -> LinearRun:
        """A function for every call with these shapes and dtypes."""

    def bind_moe(self, call: MoeCall, settings: Mapping[str, int]) -> MoeRun:
        """A function for every call with these shapes and dtypes."""


@functools.cache
def _kernels_of(backend: Backend) -> Kernels:
    if backend.isa is None:
        warnings.warn(f"tritonark is using its slow PyTorch fallback: {backend.reason}", RuntimeWarning, stacklevel=2)
        return TorchKernels()
    from tritonark.kernels.cpu._backend import CpuKernels  # imports Triton

    return CpuKernels(LEVELS[backend.isa])


@functools.cache
def _kernels_on(device: torch.device) -> Kernels:
    if isinstance(gpu := _usable_gpu(device), str):
        return _kernels_of(backend_for(device))
    from tritonark.kernels.gpu._backend import GpuKernels  # imports Triton

    return GpuKernels(gpu)


def kernels_for(x: torch.Tensor) -> Kernels:
    return _kernels_of(_cpu_backend_now()) if x.is_cpu else _kernels_on(x.device)


def kernels_on(device: torch.device) -> Kernels:
    """A GPU must have its index."""
    return _kernels_of(_cpu_backend_now()) if device.type == "cpu" else _kernels_on(device)


def register(name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Callable[..., Any]:
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tritonark::{name}", allocate, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.tritonark, name).default
    return op


def is_unobserved(*tensors: torch.Tensor | None) -> bool:
    """Whether nothing traces or differentiates a call, which may then skip the cost of PyTorch's dispatcher."""
    if (
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_tracing()
        or in_transform()
    ):
        return False
    for x in tensors:
        if x is not None and (
            type(x) not in _PLAIN_TYPES or x.is_meta or x.is_neg() or (x.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return True
