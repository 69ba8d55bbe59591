"""Speeds up a 16-bit float model on a CPU that has no instructions for its dtype, where torch's products are slow."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tritonark.backends import backend_for
from tritonark.backends._isa import LEVELS

_PRODUCTS = {F.linear, F.scaled_dot_product_attention, torch.addmm, torch.bmm, torch.mm, torch._grouped_mm}
_VALUES_AT_ONCE = 1 << 20  # of a linear layer's weight


def _linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """An output head is too large to widen whole."""
    wide, parts = x.float(), weight.split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    return torch.cat([F.linear(wide, rows.float()).to(x.dtype) for rows in parts], -1)


class _Widening(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def _is_slow(self, operands: Any) -> bool:
        leaves = tree_leaves(operands)
        floats = [x for x in leaves if torch.is_tensor(x) and x.is_floating_point()]
        chooses_dtype = torch.is_autocast_enabled("cpu") or any(isinstance(x, torch.dtype) for x in leaves)
        return not chooses_dtype and all(x.is_cpu and x.dtype == self._dtype and not x.is_nested for x in floats)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or "out" in kwargs or not self._is_slow((args, kwargs)):
            return func(*args, **kwargs)
        if func is F.linear and len(args) == 3 and args[2] is None and args[1].ndim == 2 and args[1].numel():
            return _linear(*args[:2])
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == self._dtype else x, (args, kwargs))
        return func(*args, **kwargs).to(self._dtype)


def float32_products(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    """Within this, the thread multiplies the model's matrices in float32 and rounds each result, if that is faster."""
    first = next(model.parameters(), None)
    if first is None or not first.is_cpu or first.dtype not in (torch.float16, torch.bfloat16):
        return contextlib.nullcontext()
    isa = backend_for("cpu").isa
    is_native = first.dtype == torch.bfloat16 and isa is not None and LEVELS[isa].bf16
    return contextlib.nullcontext() if is_native else _Widening(first.dtype)
