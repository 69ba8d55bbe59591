"""Reads modules, and notices when anything that it read has changed. It keeps no module or tensor alive."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Sized
from typing import Any

import torch
from torch.nn import Module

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


class _Entries:
    """Places in dicts, and the identity of what was there."""

    def __init__(self) -> None:
        self._holders: list[dict[str, Any]] = []
        self._keys: list[str] = []
        self._ids: list[int] = []
        self._references: list[Any] = []
        self._died: list[object] = []  # after which an id may be another's

    def add(self, holder: dict[str, Any], key: str) -> Any:
        value = holder.get(key)
        self._holders.append(holder)
        self._keys.append(key)
        self._ids.append(id(value))
        is_heavy = isinstance(value, (torch.Tensor, Module))
        self._references.append(weakref.ref(value, self._died.append) if is_heavy else value)
        return value

    def values(self) -> list[Any] | None:
        values: list[Any] = list(map(dict.get, self._holders, self._keys))
        return None if self._died or list(map(id, values)) != self._ids else values


class Watch:
    """A decode step asks it about a thousand things, so `tensors` has no loop in Python."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.addresses: list[int] = []
        self._tensors, self._others = _Entries(), _Entries()
        self._parameters: list[int] = []  # places among the tensors, of those that a cast changes in place
        self._dtypes: list[torch.dtype] = []
        self._collections: list[Sized] = []
        self._lengths: list[int] = []
        self._loans: list[list[Any]] = []
        self._lenders: list[weakref.ref[WeightHolder]] = []

    def tensors(self) -> list[torch.Tensor] | None:
        """Those behind its buffers, in order; or None if anything has changed."""
        if any(self._loans):
            for lender in filter(None, (each() for each in self._lenders)):
                lender._take_filled()
        if self._others.values() is None or list(map(len, self._collections)) != self._lengths:
            return None
        if (tensors := self._tensors.values()) is None or list(map(torch.Tensor.data_ptr, tensors)) != self.addresses:
            return None
        return tensors if list(map(_dtype_of, map(tensors.__getitem__, self._parameters))) == self._dtypes else None

    def value(self, owner: object, name: str) -> Any:
        self._others.add(vars(owner), name)
        return getattr(owner, name, None)

    def child(self, module: Module, name: str) -> Any:
        return self._others.add(module._modules, name)

    def length(self, collection: Sized) -> None:
        self._collections.append(collection)
        self._lengths.append(len(collection))

    def plain(self, module: Module, name: str) -> None:
        """Refuses a module if calling it would do more than its class's forward."""
        self.length(module._forward_hooks)
        self.length(module._forward_pre_hooks)
        hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
        if self._others.add(vars(module), "forward") is not None or not all(map(_is_transformers_own, hooks)):
            raise UnfusedError(f"{name} has hooks")

    def parameter(self, module: Module, name: str) -> Buffer | None:
        if module._parameters.get(name) is None:
            return self._others.add(module._parameters, name)  # type: ignore[no-any-return]
        buffer = self._buffer(module._parameters, name)
        self._parameters.append(buffer.memory - FIRST_MEMORY)
        self._dtypes.append(buffer.dtype)
        return buffer

    def weight(self, module: WeightHolder, name: str) -> PackedWeight:
        self.length(module._offloaded)
        if module._offloaded:
            raise UnfusedError("its weights are offloaded")
        self._loans.append(module._loans)
        self._lenders.append(weakref.ref(module))
        format, keys = module._packed(name).format, module._held[name].keys
        words, scales, zeros, order = (self._buffer(module._buffers, x) if x in module._buffers else None for x in keys)
        return PackedWeight(words, scales, zeros, order, format)

    def _buffer(self, holder: dict[str, Any], key: str) -> Buffer:
        x = holder[key]
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.device != self.device or not x.is_contiguous():
            self._others.add(holder, key)
            raise UnfusedError(f"its {key.lstrip('_')} is not a plain tensor on {self.device}")
        self.addresses.append(self._tensors.add(holder, key).data_ptr())
        memory = FIRST_MEMORY + len(self.addresses) - 1
        return Buffer(memory, x.dtype, tuple(x.shape), x.stride(), aligned=x.data_ptr() % LINE == 0)
