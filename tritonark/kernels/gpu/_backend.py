"""The GPU backend's side of each op."""

from __future__ import annotations

from tritonark.backends._gpus import Gpu
from tritonark.kernels._buffers import ALIGNMENT, LINE, Buffer
from tritonark.kernels._calls import AttentionCall, LinearCall, MoeCall, PagedCall, WriteCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.kernels.gpu._launch import compiling_together
from tritonark.kernels.gpu._space import GpuSpace
from tritonark.kernels.gpu.attention._block_quantize import launch_convert, launch_quantize_blocks
from tritonark.kernels.gpu.attention._int4_check import int4_form
from tritonark.kernels.gpu.attention._steps import launch_attention
from tritonark.kernels.gpu.decoder._steps import GpuDecoder
from tritonark.kernels.gpu.linear._steps import launch_linear, launch_moe, moe_tokens
from tritonark.kernels.gpu.paged._check import Checked, check_pages
from tritonark.kernels.gpu.paged._steps import launch_paged
from tritonark.kernels.gpu.paged._write import launch_write
from tritonark.weights._k_tiles import LAYOUT


class GpuKernels:
    """The kernels on one GPU."""

    layout = LAYOUT
    waits = False

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.fp8, self.alignment = gpu.fp8, LINE if gpu.intel else ALIGNMENT
        self.space, self.decoder = GpuSpace(gpu), GpuDecoder(gpu)

    def int4_form(self) -> str:
        return int4_form(self._gpu)

    def attention(self, plan: Plan, call: AttentionCall, settings: Settings, out: Buffer, lse: Buffer) -> None:
        compiling_together(launch_attention, plan, call, settings, out, lse, self._gpu)

    def check_pages(self, plan: Plan, call: PagedCall) -> Checked:
        return check_pages(plan, call, self._gpu)

    def paged_attention(self, plan: Plan, call: PagedCall, checked: Checked, out: Buffer, lse: Buffer) -> None:
        compiling_together(launch_paged, plan, call, checked, out, lse, self._gpu)

    def write_pages(self, plan: Plan, call: WriteCall) -> None:
        launch_write(plan, call, self._gpu)

    def quantize_blocks(self, plan: Plan, x: Buffer, block_size: int, integers: Buffer, scales: Buffer) -> None:
        launch_quantize_blocks(plan, x, block_size, integers, scales, self._gpu)

    def convert_nibbles(self, plan: Plan, source: Buffer, target: Buffer) -> None:
        launch_convert(plan, source, target, self._gpu)

    def linear(self, plan: Plan, call: LinearCall, settings: Settings, out: Buffer) -> None:
        compiling_together(launch_linear, plan, call, settings, out, self._gpu)

    def moe(self, plan: Plan, call: MoeCall, settings: Settings, out: Buffer) -> None:
        compiling_together(launch_moe, plan, call, settings, out, self._gpu)

    def moe_tokens(self, call: MoeCall) -> int:
        return moe_tokens(call)
