"""Makes and reads the integer operands of `sage_s8` and `sage_s4`."""

from __future__ import annotations

import torch

from tritonark.attention._op import new_rows
from tritonark.common import _checks
from tritonark.kernels._calls import UNLIMITED
from tritonark.kernels._dispatch import kernels_for, register
from tritonark.plans._gradients import for_inference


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
    (q, q_scale), (k, k_scale) = [_quantize_op(x, bits, block_size, tensor_layout == "NHD") for x in views.values()]
    return _checks.heads_first("q", q, tensor_layout), _checks.heads_first("k", k, tensor_layout), q_scale, k_scale


def pack_int4(x: torch.Tensor) -> torch.Tensor:
    """Packs integers from -8 to 7 two to a uint8 along the last axis, element 2i in the low nibble.

    Other values are refused on a CPU. On a GPU, where looking at them would wait for it, they saturate.
    """
    _checks.tensor("x", x, (torch.int8, torch.int16, torch.int32, torch.int64))
    if x.ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {list(x.shape)}; its last axis must have an even length")
    packed: torch.Tensor = _convert_op(x, True)
    return packed


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """The inverse of `pack_int4`, as int8."""
    _checks.tensor("packed", packed, (torch.uint8,))
    if packed.ndim == 0:
        raise ValueError("packed has shape []; it must have at least one axis")
    x: torch.Tensor = _convert_op(packed, False)
    return x


def _quantize_results(x: torch.Tensor, bits: int, block_size: int, rows_first: bool) -> tuple[torch.Tensor, ...]:
    batch, heads, rows, dim = x.shape
    width, dtype = (dim // 2, torch.uint8) if bits == 4 else (dim, torch.int8)
    scales = x.new_empty((batch, heads, (rows + block_size - 1) // block_size, 1), dtype=torch.float32)
    return new_rows(x, (batch, heads, rows, width), dtype, rows_first), scales


def _quantize_blocks(x: torch.Tensor, bits: int, block_size: int, rows_first: bool) -> tuple[torch.Tensor, ...]:
    integers, scales = _quantize_results(x, bits, block_size, rows_first)
    kernels_for(x).quantize_blocks(x, block_size, integers, scales)
    return integers, scales


_quantize_op = for_inference(
    register(
        "_quantize_blocks",
        "(Tensor x, int bits, SymInt block_size, bool rows_first) -> (Tensor, Tensor)",
        _quantize_blocks,
        _quantize_results,
    )
)


def _converted(x: torch.Tensor, pack: bool) -> torch.Tensor:
    width, dtype = (x.shape[-1] // 2, torch.uint8) if pack else (x.shape[-1] * 2, torch.int8)
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


def _convert_nibbles(x: torch.Tensor, pack: bool) -> torch.Tensor:
    kernels = kernels_for(x)
    if pack and not kernels.waits:
        x = x.clamp(-8, 7)
    elif pack and x.numel():
        least, most = (int(extreme) for extreme in torch.aminmax(x))
        if least < -8 or most > 7:
            raise ValueError(f"x has values from {least} to {most}; they must lie from -8 to 7")
    result = _converted(x, pack)
    kernels.convert_nibbles(x.to(torch.int8) if pack else x, result)
    return result


_convert_op = register("_convert_nibbles", "(Tensor x, bool pack) -> Tensor", _convert_nibbles, _converted)
