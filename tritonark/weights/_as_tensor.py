"""Lets other libraries treat a layer's 4-bit weight as the float tensor that it replaced.

A read gets a float copy, and a write that does more than scale rounds the whole weight again. Having
`__torch_function__` also turns PyTorch's fused fast paths away, which would read the weight's memory.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Keywords = Mapping[str, Any] | None

_NEED_NO_VALUES = (
    *("ndim", "dim", "size", "numel", "nelement", "is_floating_point", "is_complex", "element_size", "itemsize"),
    *("is_cpu", "is_cuda", "is_xpu", "is_meta", "get_device", "layout", "is_sparse", "is_nested", "is_quantized"),
)
_ARITHMETIC = ("add", "sub", "mul", "truediv")
_WRITING_OPERATORS = ("__setitem__", *(f"__i{name}__" for name in _ARITHMETIC))
_OPERATORS = (
    "__getitem__",
    "__neg__",
    *(f"__{side}{name}__" for name in (*_ARITHMETIC, "matmul") for side in ("", "r")),
)
_SCALING = {"mul_": 1, "__imul__": 1, "div_": -1, "__idiv__": -1}
WAY_OUT = "keep that layer in floats, by naming it in quantize_model's skip"


def _written_by(function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    name = function.__name__
    if name in (*_WRITING_OPERATORS, "__idiv__") or (name.endswith("_") and not name.endswith("__")):
        return arguments[0] if arguments else keywords.get("tensor")  # as torch.nn.init passes it
    return keywords.get("out")


def _factor_of(function: Callable[..., Any], arguments: Sequence[Any]) -> float | None:
    """Of a write that only scales, as RWKV's does."""
    power, number = _SCALING.get(function.__name__), arguments[-1] if arguments else None
    return float(number) ** power if power and isinstance(number, (int, float)) and 0 < number < math.inf else None


def _guarded(result: Any, copies: Sequence[torch.Tensor]) -> Any:
    def guard(x: torch.Tensor) -> torch.Tensor:
        is_view = any(torch._C._is_alias_of(x, copy) for copy in copies)  # type: ignore[attr-defined]
        return x.as_subclass(_View) if is_view else x

    return result if torch.compiler.is_compiling() else tree_map_only(torch.Tensor, guard, result)


class _View(torch.Tensor):
    """What would be a view of a float weight. A write to it could not reach the layer."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), keywords: Keywords = None) -> Any:
        if isinstance(_written_by(function, arguments, keywords or {}), cls):
            raise TypeError(
                f"{function.__name__} would write to a view of a 4-bit weight, which is only a copy. Change "
                f"weight.dequantize() and pass that to weight.copy_, or {WAY_OUT}"
            )
        with torch._C.DisableTorchFunctionSubclass():
            return _guarded(function(*arguments, **keywords or {}), [x for x in arguments if isinstance(x, cls)])


class AsTensor:
    """Answers for the attributes, operators and functions of torch.Tensor that its subclass does not define."""

    requires_grad = False
    grad = None

    def _floats(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        raise NotImplementedError

    def _write(self, values: torch.Tensor) -> None:
        raise NotImplementedError

    def _rescale(self, factor: float) -> None:
        raise NotImplementedError

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, values: Any) -> None:
        if values is not self:
            self._write(values._floats() if isinstance(values, AsTensor) else values)

    def requires_grad_(self, requires_grad: bool = True) -> AsTensor:
        if requires_grad:
            raise TypeError(f"a 4-bit weight cannot be trained; train an adapter such as LoRA on it, or {WAY_OUT}")
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, arguments: Any = (), keywords: Keywords = None) -> Any:
        target, copies = _written_by(function, arguments, keywords or {}), dict[int, torch.Tensor]()
        if isinstance(target, AsTensor) and not keywords and (factor := _factor_of(function, arguments)):
            target._rescale(factor)
            return target

        def floats(weight: AsTensor) -> torch.Tensor:
            return copies.setdefault(id(weight), weight._floats(torch.float32 if weight is target else None))

        arguments, given = tree_map_only(AsTensor, floats, (arguments, keywords or {}))
        result = function(*arguments, **given)
        if not isinstance(target, AsTensor):
            return _guarded(result, list(copies.values()))
        target._write(copies[id(target)])
        return target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name in _NEED_NO_VALUES:
            return getattr(torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape), name)
        if callable(getattr(torch.Tensor, name)):
            return functools.partial(_method(name), self)
        return _guarded(getattr(copy := self._floats(), name), [copy])


def _method(name: str) -> Callable[..., Any]:
    def method(*arguments: Any, **keywords: Any) -> Any:
        return AsTensor.__torch_function__(getattr(torch.Tensor, name), (), arguments, keywords)

    return method


for _name in (*_OPERATORS, *_WRITING_OPERATORS):
    setattr(AsTensor, _name, _method(_name))
