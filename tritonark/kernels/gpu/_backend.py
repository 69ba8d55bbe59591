"""The GPU backend's side of each op."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.backends._gpus import Gpu
from tritonark.kernels._calls import AttentionCall, AttentionRun, LinearRun, MoeCall, MoeRun
from tritonark.kernels.gpu._space import GpuSpace
from tritonark.kernels.gpu.attention._block_quantize import launch_convert, launch_quantize_blocks
from tritonark.kernels.gpu.attention._steps import bind_attention, launch_attention
from tritonark.kernels.gpu.linear._steps import bind_linear, bind_moe
from tritonark.weights._k_tiles import LAYOUT
from tritonark.weights._panels import Panels


class GpuKernels:
    """The kernels on one GPU."""

    layout = LAYOUT
    waits = False

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.fp8 = gpu.fp8
        self.space = GpuSpace(gpu)

    def attention(self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor) -> None:
        launch_attention(call, settings, out, lse, self._gpu)

    def bind_attention(
        self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor
    ) -> AttentionRun | None:
        return bind_attention(call, settings, out, lse, self._gpu)

    def quantize_blocks(self, x: torch.Tensor, block_size: int, integers: torch.Tensor, scales: torch.Tensor) -> None:
        launch_quantize_blocks(x, block_size, integers, scales, self._gpu)

    def convert_nibbles(self, source: torch.Tensor, target: torch.Tensor) -> None:
        launch_convert(source, target, self._gpu)

    def bind_linear(self, x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int]) -> LinearRun:
        return bind_linear(x, weight, rounds, settings, self._gpu)

    def bind_moe(self, call: MoeCall, settings: Mapping[str, int]) -> MoeRun:
        return bind_moe(call, settings, self._gpu)
