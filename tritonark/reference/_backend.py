"""The fallback for devices without Triton kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from tritonark._calls import AttentionCall, LinearRun, MoeCall, MoeRun
from tritonark.reference import _attention, _integers, _linear
from tritonark.weights._panels import LAYOUT, Panels


class TorchKernels:
    layout = LAYOUT
    fp8 = False
    waits = True
    space = None

    def attention(self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor) -> None:
        """Tile settings and quantizing only trade accuracy or memory for speed, and here they would gain none."""
        _attention.attention(call, out, lse)

    def bind_attention(
        self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor
    ) -> None:
        return None

    def quantize_blocks(self, x: torch.Tensor, block_size: int, integers: torch.Tensor, scales: torch.Tensor) -> None:
        _integers.quantize_blocks(x, block_size, integers, scales)

    def convert_nibbles(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(_integers.unpack(source) if source.dtype == torch.uint8 else _integers.pack(source))

    def bind_linear(self, x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int]) -> LinearRun:
        return functools.partial(_linear.linear, rounds=rounds)

    def bind_moe(self, call: MoeCall, settings: Mapping[str, int]) -> MoeRun:
        return _linear.moe
