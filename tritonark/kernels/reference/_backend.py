"""The fallback for devices without Triton kernels. Each of its plans is one PyTorch step."""

from __future__ import annotations

from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._calls import UNLIMITED, AttentionCall, LinearCall, MoeCall, PagedCall, WriteCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.kernels.reference._decoder import TorchDecoder
from tritonark.kernels.reference.attention import _attend, _block_quantize, _paged
from tritonark.kernels.reference.linear import _products
from tritonark.weights._panels import LAYOUT


class TorchKernels:
    layout = LAYOUT
    fp8 = False
    alignment = ALIGNMENT
    waits = True
    space = None
    decoder = TorchDecoder()

    def int4_form(self) -> str:
        return "unpacked to floats"

    def attention(self, plan: Plan, call: AttentionCall, settings: Settings, out: Buffer, lse: Buffer) -> None:
        """Tile settings and quantizing only trade accuracy or memory for speed, and here they would gain none."""
        plan.in_torch(_attend.attention, call, out, lse)

    def check_pages(self, plan: Plan, call: PagedCall) -> None:
        """The host has."""

    def paged_attention(self, plan: Plan, call: PagedCall, checked: None, out: Buffer, lse: Buffer) -> None:
        plan.in_torch(_paged.attention, call, out, lse)

    def write_pages(self, plan: Plan, call: WriteCall) -> None:
        plan.in_torch(_paged.write, call)

    def quantize_blocks(self, plan: Plan, x: Buffer, block_size: int, integers: Buffer, scales: Buffer) -> None:
        plan.in_torch(_block_quantize.quantize_blocks, x, block_size, integers, scales)

    def convert_nibbles(self, plan: Plan, source: Buffer, target: Buffer) -> None:
        plan.in_torch(_block_quantize.convert, source, target)

    def linear(self, plan: Plan, call: LinearCall, settings: Settings, out: Buffer) -> None:
        plan.in_torch(_products.linear, call, out)

    def moe(self, plan: Plan, call: MoeCall, settings: Settings, out: Buffer) -> None:
        plan.in_torch(_products.moe, call, out)

    def moe_tokens(self, call: MoeCall) -> int:
        return UNLIMITED
