"""The gradients of a linear layer's input and bias. Its weight is frozen, and rounding x counts as the identity."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonark.weights import _layouts
from tritonark.weights._packed import PackedWeight, WeightFormat

_CPU_TILE, _GPU_TILE = 1 << 19, 1 << 24  # values that are unpacked at once


def _times_weight(
    grad: torch.Tensor,
    words: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    order: torch.Tensor | None,
    format: list[int],
) -> torch.Tensor:
    """grad [..., N] @ W [N, K]. A tile holds every output of a few inputs, so each sum is within one product."""
    weight = _layouts.checked(PackedWeight(words, scales, zeros, order, WeightFormat.of_numbers(1, format)))
    rows = grad.float() if grad.is_cpu else grad  # most CPUs multiply 16-bit floats slowly
    with torch.autocast(grad.device.type, enabled=False):
        tiles = _layouts.float_tiles(weight, _CPU_TILE if grad.is_cpu else _GPU_TILE, rows.dtype)
        by_slot = torch.cat([(rows @ tile).to(grad.dtype) for tile in tiles], -1)
    return _layouts.by_input(by_slot, weight).contiguous()


times_weight = torch.library.custom_op("tritonark::_times_weight", _times_weight, mutates_args=())


@times_weight.register_fake
def _(grad: torch.Tensor, *weight: Any) -> torch.Tensor:
    return grad.new_empty(*grad.shape[:-1], WeightFormat.of_numbers(1, weight[-1]).inputs)


class WithGradients(torch.autograd.Function):
    """Takes the op's arguments: x, the bias, three options, the weight's four tensors and its format."""

    @staticmethod
    def forward(ctx: Any, op: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
        ctx.save_for_backward(*arguments[5:9])
        ctx.format, ctx.count = list(arguments[9:]), len(arguments)
        return op(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        of_x = times_weight(grad, *ctx.saved_tensors, ctx.format) if ctx.needs_input_grad[1] else None
        of_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return None, of_x, of_bias, *[None] * (ctx.count - 2)
