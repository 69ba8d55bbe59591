"""The fallback for devices without Triton kernels."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from tritonark.kernels._calls import AttentionCall, LinearRun, MoeCall, MoeRun
from tritonark.kernels.reference.attention import _attend, _block_quantize
from tritonark.kernels.reference.linear import _products
from tritonark.weights._panels import LAYOUT, Panels


class TorchKernels:
    layout = LAYOUT
    fp8 = False
    waits = True
    space = None

    def attention(self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor) -> None:
        """Tile settings and quantizing only trade accuracy or memory for speed, and here they would gain none."""
        _attend.attention(call, out, lse)

    def bind_attention(
        self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor
    ) -> None:
        return None

    def quantize_blocks(self, x: torch.Tensor, block_size: int, integers: torch.Tensor, scales: torch.Tensor) -> None:
        _block_quantize.quantize_blocks(x, block_size, integers, scales)

    def convert_nibbles(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(_block_quantize.unpack(source) if source.dtype == torch.uint8 else _block_quantize.pack(source))

    def bind_linear(self, x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int]) -> LinearRun:
        return functools.partial(_products.linear, rounds=rounds)

    def bind_moe(self, call: MoeCall, settings: Mapping[str, int]) -> MoeRun:
        return _products.moe
