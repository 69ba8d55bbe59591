"""Lets a module hold Int4Weights: PyTorch sees their memory as buffers, and saving sees only the versioned form."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tritonark.weights import Int4Weight, _layouts, _saved
from tritonark.weights._packed import TENSOR_NAMES, PackedWeight, WeightFormat


class _Held(NamedTuple):
    """A weight without its tensors. The buffers own those, so a tool that offloads them frees their memory."""

    keys: tuple[str, ...]  # of the buffers for words, scales, zeros and order
    originals: tuple[Callable[[], torch.Tensor | None], ...]  # weak references to what those held
    format: WeightFormat
    shape: tuple[int, ...]
    group_size: int


class WeightHolder(torch.nn.Module):
    _dtype: torch.dtype | None = None  # of the last cast

    def __init__(self, **weights: Int4Weight) -> None:
        super().__init__()
        self._held: dict[str, _Held] = {}
        for name, weight in weights.items():
            self._hold(name, weight)

    def _hold(self, name: str, weight: Int4Weight) -> None:
        keys = tuple(f"_{name}_{field}" for field in TENSOR_NAMES)
        for key, tensor in zip(keys, weight._packed.tensors, strict=True):
            self._buffers.pop(key, None)
            if tensor is not None:
                self.register_buffer(key, tensor, persistent=False)
        originals = tuple(type(None) if x is None else weakref.ref(x) for x in weight._packed.tensors)
        self._held[name] = _Held(keys, originals, weight._packed.format, weight._shape, weight._group_size)

    def _packed(self, name: str) -> PackedWeight:
        """Buffers that were replaced are checked. Under Dynamo, the op does that when it runs."""
        (words, scales, zeros, order), originals, format, _, _ = self._held[name]
        buffers = self._buffers
        fields = (buffers[words], buffers[scales], buffers[zeros], buffers.get(order), format)
        if is_dynamo_compiling():
            return PackedWeight(*fields)
        if (
            fields[0] is originals[0]()
            and fields[1] is originals[1]()
            and fields[2] is originals[2]()
            and fields[3] is originals[3]()
        ):
            return tuple.__new__(PackedWeight, fields)  # a third of the constructor's time
        return _layouts.checked(PackedWeight(*fields))

    def _weight(self, name: str) -> Int4Weight:
        return Int4Weight._around(self._packed(name), self._held[name].shape, self._held[name].group_size)

    def _shown(self, name: str) -> Int4Weight:
        """As model code sees it."""
        weight = self._weight(name)
        weight._dtype = self._dtype
        return weight

    def _buffer_keys(self) -> set[str]:
        return {key for held in self._held.values() for key in held.keys}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> WeightHolder:
        """A weight's tensors follow moves, but neither casts nor memory formats."""
        held = {id(self._buffers.get(key)) for key in self._buffer_keys()}

        def convert(x: torch.Tensor) -> torch.Tensor:
            if id(x) not in held:
                return fn(x)
            sample = fn(x.new_empty(0))
            return fn(x.flatten()).view(x.shape) if sample.dtype == x.dtype else x.to(sample.device)

        super()._apply(convert, recurse)
        for name in self._held:
            self._hold(name, (weight := self._shown(name))._settled())
        self._dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._held:
            destination.update({f"{prefix}{name}.{key}": x for key, x in self._weight(name).__getstate__().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Replaces no weight unless all that are given are whole and fit."""
        reports, hooks = (missing_keys, unexpected_keys, error_msgs), self._load_state_dict_pre_hooks
        for hook in hooks.values():  # they may rename keys, so they run before the weights are picked out
            hook(state_dict, prefix, local_metadata, strict, *reports)
        loaded, rest = {}, dict(state_dict)
        for name in self._held:
            stem = f"{prefix}{name}."
            given = {stem + key: rest.pop(stem + key) for key in _saved.KEYS if stem + key in rest}
            if not given:
                missing_keys.extend(stem + key for key in _saved.REQUIRED)
                continue
            try:
                loaded[name] = self._restored(name, given, stem, local_metadata.get("assign_to_params_buffers", False))
            except (TypeError, ValueError) as error:
                error_msgs.append(str(error))
                return
        errors, self._load_state_dict_pre_hooks = len(error_msgs), {}
        try:
            super()._load_from_state_dict(rest, prefix, local_metadata, strict, *reports)
        finally:
            self._load_state_dict_pre_hooks = hooks
        if len(error_msgs) == errors:
            for name, weight in loaded.items():
                self._hold(name, weight)

    def _restored(self, name: str, state: dict[str, Any], stem: str, assign: bool) -> Int4Weight:
        current, weight = self._weight(name), Int4Weight._of(*_saved.load(state, stem))
        if weight.shape != current.shape:
            raise ValueError(f"{stem[:-1]} has shape {list(weight.shape)}; this module's is {list(current.shape)}")
        if current.device.type == "meta" and not assign:
            raise ValueError(f"this module's {stem[:-1]} is on the meta device; load it with assign=True")
        return weight if assign else weight.to(current.device)

    def __getstate__(self) -> dict[str, Any]:
        keys = self._buffer_keys()
        return {
            **super().__getstate__(),
            "_held": {name: self._weight(name) for name in self._held},
            "_buffers": {key: x for key, x in self._buffers.items() if key not in keys},
            "_non_persistent_buffers_set": self._non_persistent_buffers_set - keys,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_held": {}})
        for name, weight in state["_held"].items():
            self._hold(name, weight)
