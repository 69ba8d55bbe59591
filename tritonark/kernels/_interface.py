"""What a backend provides, and which one serves a device."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from tritonark.backends import Backend, _usable_gpu, backend_for
from tritonark.backends._isa import LEVELS
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import AttentionCall, LinearCall, MoeCall, PagedCall, WriteCall
from tritonark.kernels._decoder import Residual, Rotary, Router
from tritonark.kernels._gating import Gating
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings, Space
from tritonark.kernels.reference._backend import TorchKernels


class DecoderKernels(Protocol):
    """The steps of a decoder layer that are no ops by themselves. `_decoder.py` describes their arguments."""

    def project(self, plan: Plan, calls: Sequence[LinearCall]) -> list[Buffer]:
        """The parts of each product, for calls that have one x."""

    def add_and_normalize(self, plan: Plan, residual: Residual) -> None: ...

    def rotate_heads(self, plan: Plan, rotary: Rotary) -> None: ...

    def gate(self, plan: Plan, gates: Buffer, ups: Buffer, gating: Gating, out: Buffer) -> None:
        """From two sets of parts."""

    def choose_experts(self, plan: Plan, x: Buffer, router: Router, weights: Buffer, ids: Buffer) -> None:
        """Fills float32 and int32 [row, top]."""


class Kernels(Protocol):
    """Each op's method adds to `plan` the steps that fill the buffers that it is given last."""

    layout: int  # of the weights that it takes
    fp8: bool  # for P.V
    alignment: int  # bytes; a buffer counts as aligned if its address is a multiple of this
    waits: bool  # the host may read a tensor's values to check them

    @property
    def space(self) -> Space | None:
        """For the tuner. The fallback has none."""

    @property
    def decoder(self) -> DecoderKernels: ...

    def int4_form(self) -> str:
        """How it multiplies INT4 Q and K, for the doctor."""

    def attention(self, plan: Plan, call: AttentionCall, settings: Settings, out: Buffer, lse: Buffer) -> None: ...

    def check_pages(self, plan: Plan, call: PagedCall) -> Any:
        """What `paged_attention` takes as `checked`, for any call with the same lengths, tables and band."""

    def paged_attention(self, plan: Plan, call: PagedCall, checked: Any, out: Buffer, lse: Buffer) -> None:
        """If it `waits`, the call's lengths and tables are checked, and rows outside all sequences are not its job."""

    def write_pages(self, plan: Plan, call: WriteCall) -> None: ...

    def quantize_blocks(self, plan: Plan, x: Buffer, block_size: int, integers: Buffer, scales: Buffer) -> None: ...

    def convert_nibbles(self, plan: Plan, source: Buffer, target: Buffer) -> None: ...

    def linear(self, plan: Plan, call: LinearCall, settings: Settings, out: Buffer) -> None: ...

    def moe(self, plan: Plan, call: MoeCall, settings: Settings, out: Buffer) -> None: ...

    def moe_tokens(self, call: MoeCall) -> int:
        """The most that `moe` may be given at once, which bounds its intermediate results."""


@functools.cache
def _kernels_of(backend: Backend) -> Kernels:
    if backend.isa is None:
        warnings.warn(f"tritonark is using its slow PyTorch fallback: {backend.reason}", RuntimeWarning, stacklevel=2)
        return TorchKernels()
    from tritonark.kernels.cpu._backend import CpuKernels  # imports Triton

    return CpuKernels(LEVELS[backend.isa])


@functools.cache
def _gpu_kernels(device: torch.device) -> Kernels:
    if isinstance(gpu := _usable_gpu(device), str):
        return _kernels_of(backend_for(device))
    from tritonark.kernels.gpu._backend import GpuKernels  # imports Triton

    return GpuKernels(gpu)


def kernels_on(device: torch.device) -> Kernels:
    """A GPU must have its index."""
    return _kernels_of(backend_for(device)) if device.type == "cpu" else _gpu_kernels(device)
