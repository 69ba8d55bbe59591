"""Makes every derivative that an op lacks an error, where PyTorch would silently cut the graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad

_REFUSAL = (
    "tritonark's ops are for inference and have no backward pass, except that backward() passes through linear layers. "
    "Detach their inputs; or keep experts in floats, and use tritonark.scaled_dot_product_attention, which hands calls "
    "that need gradients to PyTorch"
)


def in_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Then `requires_grad` does not tell all."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_differentiated(x: torch.Tensor) -> bool:
    while _functorch.is_batchedtensor(x):
        x = _functorch.get_unwrapped(x)
    return (
        _functorch.is_gradtrackingtensor(x)
        or (x.requires_grad and torch.is_grad_enabled())
        or forward_ad.unpack_dual(x).tangent is not None
    )


def _refuse(grad: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    raise RuntimeError(_REFUSAL)


# Raising from an op, not from the backward function, lets torch.compile trace a forward that merely requires grad.
_refuse_backward = torch.library.custom_op("tritonark::_refuse_backward", _refuse, mutates_args=())
_refuse_backward.register_fake(lambda _, like: torch.empty_like(like))


class _NoBackward(torch.autograd.Function):
    """Ties a result to an input that requires grad."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        ctx.source = source.detach()
        return result.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Passes `grad` on: a compiler may move a refusal that does not depend on it into the forward pass."""
        return grad, _refuse_backward(grad, ctx.source)


def _tied(result: torch.Tensor, sources: list[torch.Tensor]) -> torch.Tensor:
    for source in sources if result.is_floating_point() else ():
        result = _NoBackward.apply(result, source)
    return result


def for_inference(op: Callable[..., Any], backward: Any = None) -> Callable[..., Any]:
    """`backward` is an autograd function that takes the op and its arguments, if the op has gradients."""

    def call(*arguments: Any) -> Any:
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        if in_transform() and any(_is_differentiated(x) for x in tensors):
            raise RuntimeError(_REFUSAL)
        sources = [x for x in tensors if x.requires_grad]
        if not sources:
            return op(*arguments)
        if backward is not None and torch.is_grad_enabled():
            return backward.apply(op, *arguments)
        results = op(*[x.detach() if isinstance(x, torch.Tensor) else x for x in arguments])
        if not torch.is_grad_enabled():
            return results
        return _tied(results, sources) if isinstance(results, torch.Tensor) else [_tied(x, sources) for x in results]

    return call
