"""Makes and reads the integer operands of `sage_s8` and `sage_s4`."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch

from tritonark.attention._op import new_rows
from tritonark.common import _checks
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import UNLIMITED, NibbleCall, QuantizeCall
from tritonark.kernels._interface import Kernels
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.plans._op import EVERY_AXIS, Op
from tritonark.plans._registration import register


def quantize_qk(
    q: torch.Tensor, k: torch.Tensor, qk_dtype: str, *, block_size: int = 64, tensor_layout: str = "HND"
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """Rounds Q and K to "int8" for `sage_s8`, or to packed "int4" for `sage_s4`.

    Each block of `block_size` rows gets the scale `largest magnitude / 127`, or `/ 7`; it is NaN if the block is not
    finite. Nothing is smoothed or rotated, so `sageattn` is more accurate, and at 4 bits far more.

    Returns:
        q and k in their own layout, then q_scale and k_scale as float32 [batch, heads, ceil(length / block_size), 1].
    """
    bits = _checks.bits_of(qk_dtype, ("int8", "int4"))
    block_size = min(_checks.integer("block_size", block_size, 1), UNLIMITED)
    _checks.tensor("q", q, _checks.FLOATS)
    _checks.tensor("k", k, _checks.FLOATS, q.device)
    views = {"q": _checks.heads_first("q", q, tensor_layout), "k": _checks.heads_first("k", k, tensor_layout)}
    for name, x in views.items():
        if bits == 4 and x.shape[3] % 2:
            raise ValueError(f"{name} has head dim {x.shape[3]}; packing two values to a byte needs an even one")
    calls = [QuantizeCall(x, bits, block_size, tensor_layout == "NHD") for x in views.values()]
    (q, q_scale), (k, k_scale) = [_quantize_blocks(call) for call in calls]
    return _checks.heads_first("q", q, tensor_layout), _checks.heads_first("k", k, tensor_layout), q_scale, k_scale


def pack_int4(x: torch.Tensor) -> torch.Tensor:
    """Packs integers from -8 to 7 two to a uint8 along the last axis, element 2i in the low nibble.

    Other values are refused on a CPU. On a GPU, where looking at them would wait for it, they saturate.
    """
    _checks.tensor("x", x, (torch.int8, torch.int16, torch.int32, torch.int64))
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}; its last axis must have an even length")
    return _convert_nibbles(NibbleCall(x, True))[0]


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_int4`, as int8."""
    _checks.tensor("packed", packed, (torch.uint8,))
    if packed.ndim == 0:
        raise ValueError("packed has shape []; it must have at least one axis")
    return _convert_nibbles(NibbleCall(packed, False))[0]


class _QuantizeBlocks(Op[QuantizeCall]):
    record, results = QuantizeCall, ("integers", "scales")

    def allocate(self, call: QuantizeCall) -> list[torch.Tensor]:
        batch, heads, rows, dim = call.x.shape
        width, dtype = (dim // 2, torch.uint8) if call.bits == 4 else (dim, torch.int8)
        blocks = (rows + call.block_size - 1) // call.block_size
        scales = call.x.new_empty((batch, heads, blocks, 1), dtype=torch.float32)
        return [new_rows(call.x, (batch, heads, rows, width), dtype, call.rows_first), scales]

    def length_axes(self, call: QuantizeCall) -> Mapping[str, Container[int]]:
        return dict.fromkeys(("x", *self.results), (0, 2))

    def bind(
        self, plan: Plan, kernels: Kernels, call: QuantizeCall, settings: Settings, results: Sequence[Buffer]
    ) -> None:
        kernels.quantize_blocks(plan, call.x, call.block_size, *results)


class _ConvertNibbles(Op[NibbleCall]):
    record = NibbleCall

    def allocate(self, call: NibbleCall) -> list[torch.Tensor]:
        *rows, width = call.x.shape
        width, dtype = (width // 2, torch.uint8) if call.pack else (width * 2, torch.int8)
        return [call.x.new_empty((*rows, width), dtype=dtype)]

    def length_axes(self, call: NibbleCall) -> Mapping[str, Container[int]]:
        return dict.fromkeys(("x", "out"), EVERY_AXIS)

    def bind(
        self, plan: Plan, kernels: Kernels, call: NibbleCall, settings: Settings, results: Sequence[Buffer]
    ) -> None:
        x = call.x
        if not x.numel():
            return
        if call.pack and kernels.waits:
            plan.in_torch(_check_range, x)
        elif call.pack:
            x = plan.empty(*x.shape, dtype=x.dtype)
            plan.in_torch(lambda given, saturated: torch.clamp(given, -8, 7, out=saturated), call.x, x)
        kernels.convert_nibbles(plan, plan.contiguous(x, torch.int8 if call.pack else None), results[0])


def _check_range(x: torch.Tensor) -> None:
    least, most = (int(extreme) for extreme in torch.aminmax(x))
    if least < -8 or most > 7:
        raise ValueError(f"x has values from {least} to {most}; they must lie from -8 to 7")


_quantize_blocks = register("_quantize_blocks", _QuantizeBlocks())
_convert_nibbles = register("_convert_nibbles", _ConvertNibbles())
