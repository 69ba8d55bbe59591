"""The CPU backend's side of each op."""

from __future__ import annotations

from tritonark.backends._isa import Isa
from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._calls import AttentionCall, LinearCall, MoeCall, PagedCall, WriteCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.kernels.cpu._space import CpuSpace
from tritonark.kernels.cpu.attention._block_quantize import launch_convert, launch_quantize_blocks
from tritonark.kernels.cpu.attention._steps import launch_attention
from tritonark.kernels.cpu.decoder._steps import CpuDecoder
from tritonark.kernels.cpu.linear._steps import launch_linear, launch_moe, moe_tokens
from tritonark.kernels.cpu.paged._attend import launch_paged
from tritonark.kernels.cpu.paged._write import launch_write
from tritonark.weights._panels import LAYOUT


class CpuKernels:
    """The kernels at one instruction-set level."""

    layout = LAYOUT
    fp8 = False
    alignment = ALIGNMENT
    waits = True

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self.space, self.decoder = CpuSpace(isa), CpuDecoder(isa)

    def int4_form(self) -> str:
        return "unpacked to bytes, since no CPU multiplies nibbles"

    def attention(self, plan: Plan, call: AttentionCall, settings: Settings, out: Buffer, lse: Buffer) -> None:
        launch_attention(plan, call, settings, out, lse, self._isa)

    def check_pages(self, plan: Plan, call: PagedCall) -> None:
        """The host has."""

    def paged_attention(self, plan: Plan, call: PagedCall, checked: None, out: Buffer, lse: Buffer) -> None:
        launch_paged(plan, call, out, lse, self._isa)

    def write_pages(self, plan: Plan, call: WriteCall) -> None:
        launch_write(plan, call, self._isa)

    def quantize_blocks(self, plan: Plan, x: Buffer, block_size: int, integers: Buffer, scales: Buffer) -> None:
        launch_quantize_blocks(plan, x, integers, scales, block_size, self._isa)

    def convert_nibbles(self, plan: Plan, source: Buffer, target: Buffer) -> None:
        launch_convert(plan, source, target, self._isa)

    def linear(self, plan: Plan, call: LinearCall, settings: Settings, out: Buffer) -> None:
        launch_linear(plan, call, settings, out, self._isa)

    def moe(self, plan: Plan, call: MoeCall, settings: Settings, out: Buffer) -> None:
        launch_moe(plan, call, settings, out, self._isa)

    def moe_tokens(self, call: MoeCall) -> int:
        return moe_tokens(call)
