"""Reads modules, and notices when anything that it read has changed. It keeps no replaced tensor alive."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sized
from typing import Any

import torch
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from tritonark.common._checks import PLAIN_TYPES
from tritonark.kernels._buffers import LINE, Buffer
from tritonark.nn._holder import WeightHolder
from tritonark.weights._packed import PackedWeight

FIRST_MEMORY = 2  # after the null address, and a plan's input
_dtype_of = operator.attrgetter("dtype")


class UnfusedError(Exception):
    """Says why a layer keeps its own forward."""


def _is_transformers_own(hook: Any) -> bool:
    """One that it leaves behind after a call for hidden states, and that does nothing in other calls."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


class Watch:
    """A decode step asks it about thousands of things, so `tensors` has no loop in Python."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.addresses: list[int] = []
        self._tensor_places: tuple[list[dict[str, Any]], list[str]] = [], []
        self._references: list[object] = []
        self._died: list[object] = []  # once a tensor has, its address may be another's
        self._parameters: list[int] = []  # among the tensors, those that a cast changes in place
        self._dtypes: list[torch.dtype] = []
        self._places: tuple[list[dict[str, Any]], list[str]] = [], []
        self._values: list[Any] = []
        self._collections: list[Sized] = []
        self._lengths: list[int] = []
        self._hookless: list[Sized] = []  # these stay empty until some hook is registered
        self._next_hook = RemovableHandle.next_id
        self._loans: list[list[Any]] = []
        self._lenders: list[weakref.ref[WeightHolder]] = []

    def tensors(self) -> list[torch.Tensor] | None:
        """Those behind its buffers, in order; or None if anything has changed."""
        if any(self._loans):
            for lender in filter(None, (each() for each in self._lenders)):
                lender._take_filled()
        if self._next_hook != (next_hook := RemovableHandle.next_id):
            if any(self._hookless):
                return None
            self._next_hook = next_hook
        if self._died or list(map(dict.get, *self._places)) != self._values:
            return None
        tensors: list[Any] = list(map(dict.get, *self._tensor_places))
        try:
            addresses = list(map(torch.Tensor.data_ptr, tensors))
        except TypeError:  # one is gone
            return None
        dtypes = list(map(_dtype_of, map(tensors.__getitem__, self._parameters)))
        lengths = list(map(len, self._collections))
        return tensors if addresses == self.addresses and dtypes == self._dtypes and lengths == self._lengths else None

    def _entry(self, holder: dict[str, Any], key: str) -> Any:
        """Of anything but a tensor."""
        self._places[0].append(holder)
        self._places[1].append(key)
        self._values.append(holder.get(key))
        return self._values[-1]

    def value(self, owner: object, name: str) -> Any:
        self._entry(vars(owner), name)
        return getattr(owner, name, None)

    def child(self, module: Module, name: str) -> Any:
        return self._entry(module._modules, name)

    def length(self, collection: Sized) -> None:
        self._collections.append(collection)
        self._lengths.append(len(collection))

    def plain(self, module: Module, name: str) -> None:
        """Refuses a module if calling it would do more than its class's forward."""
        for registered in module._forward_hooks, module._forward_pre_hooks:
            if registered:
                self.length(registered)
            else:
                self._hookless.append(registered)
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        if self._entry(vars(module), "forward") is not None or not all(map(_is_transformers_own, hooks)):
            raise UnfusedError(f"{name} has hooks")

    def parameter(self, module: Module, name: str) -> Buffer | None:
        if module._parameters.get(name) is None:
            return self._entry(module._parameters, name)  # type: ignore[no-any-return]
        buffer = self._buffer(module._parameters, name)
        self._parameters.append(buffer.memory - FIRST_MEMORY)
        self._dtypes.append(buffer.dtype)
        return buffer

    def weight(self, module: WeightHolder, name: str) -> PackedWeight:
        if module._offloaded:
            self.length(module._offloaded)
            raise UnfusedError("its weights are offloaded")
        self._loans.append(module._loans)
        self._lenders.append(weakref.ref(module))
        format, keys = module._packed(name).format, module._held[name].keys
        words, scales, zeros, order = (self._buffer(module._buffers, x) if x in module._buffers else None for x in keys)
        return PackedWeight(words, scales, zeros, order, format)

    def _buffer(self, holder: dict[str, Any], key: str) -> Buffer:
        x = holder[key]
        self._tensor_places[0].append(holder)
        self._tensor_places[1].append(key)
        self._references.append(weakref.ref(x, self._died.append))
        self.addresses.append(torch.Tensor.data_ptr(x))
        if type(x) not in PLAIN_TYPES or x.device != self.device or not x.is_contiguous():
            raise UnfusedError(f"its {key.lstrip('_')} is not a plain tensor on {self.device}")
        memory = FIRST_MEMORY + len(self.addresses) - 1
        return Buffer(memory, x.dtype, tuple(x.shape), x.stride(), aligned=x.data_ptr() % LINE == 0)
