"""Lets a module hold Int4Weights: PyTorch sees their memory as buffers, and saving sees only the versioned form."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tritonark.nn import _offload
from tritonark.nn._loans import Loan
from tritonark.nn._offload import Fetch, LazyWeight, Offloaded
from tritonark.weights import Int4Weight, _layouts, _saved
from tritonark.weights._as_tensor import WAY_OUT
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
        self._offloaded: dict[str, Offloaded] = {}  # these weights have no buffers
        self._loans: list[Loan] = []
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
        self._offloaded.pop(name, None)

    def _packed(self, name: str) -> PackedWeight:
        """Buffers that were replaced are checked. Under Dynamo, the op does that when it runs."""
        if self._offloaded and name in self._offloaded:
            return self._offloaded[name].weight()._packed
        if not (is_compiling := is_dynamo_compiling()) and self._loans:
            self._take_filled()
        (words, scales, zeros, order), originals, format, _, _ = self._held[name]
        buffers = self._buffers
        fields = (buffers[words], buffers[scales], buffers[zeros], buffers.get(order), format)
        if is_compiling:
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
        weight = LazyWeight(self._offloaded[name]) if name in self._offloaded else self._weight(name)
        weight._dtype, weight._place = self._dtype, (self, name)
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
        self._settle()
        weight = self._shown(next(iter(self._held)))
        sample = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        self._offloaded = {name: each._replace(device=sample.device) for name, each in self._offloaded.items()}
        self._dtype = sample.dtype
        return self

    def _settle(self) -> None:
        """Gives each weight its device's layout."""
        for name in self._held:
            if name not in self._offloaded:
                self._hold(name, self._weight(name)._settled())

    def _offload(self, name: str, fetch: Fetch, device: torch.device, home: torch.device | None = None) -> None:
        """Frees the weight's memory. Each call then gets it from `fetch`."""
        self._offloaded[name] = Offloaded(self._weight(name).to("meta"), fetch, device, home)
        for key in self._held[name].keys:
            self._buffers.pop(key, None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in vars(self).get("_held", ()):
            super().__setattr__(name, value)
        elif not (isinstance(value, Int4Weight) and value._place == (self, name)):  # as after `layer.weight += x`
            raise AttributeError(
                f"the {name} of an {type(self).__name__} cannot be replaced, or tied to another; make a new module, or "
                f"{WAY_OUT}"
            )
        if name == _offload.HOOK:
            self._follow(value)

    def _follow(self, attached: Any) -> None:
        """Acts on a hook of accelerate's."""
        if (hook := _offload.offloading_part(attached)) is None:
            self._settle()  # accelerate moves buffers one by one
            return
        for each in self._held.keys() - self._offloaded.keys():
            self._offload(each, *_offload.taken_by(hook, each, self._weight(each), self._held[each].keys))

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for each, offloaded in list(self._offloaded.items()) if name == _offload.HOOK else ():
            if offloaded.home is not None:
                self._hold(each, offloaded.fetch(offloaded.home))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name in self._held:
            state = self._offloaded[name].outline.__getstate__() if name in self._offloaded else self._lent(name)
            destination.update({f"{prefix}{name}.{key}": x for key, x in state.items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _lent(self, name: str) -> dict[str, torch.Tensor]:
        """The weight's saved form, which is watched for as long as it lives."""
        with torch.inference_mode(False):  # inference tensors do not count writes
            state = self._weight(name).__getstate__()
            self._loans.append(loan := Loan(name, state))
        weakref.finalize(state["words"], _end_loan, weakref.ref(self), loan).atexit = False
        return state

    def _take_filled(self) -> None:
        for loan in [loan for loan in self._loans.copy() if loan.was_filled()]:
            try:
                self._hold(loan.name, self._restored(loan.name, loan.state, "", assign=False))
            except (TypeError, ValueError) as error:
                warnings.warn(
                    f"a state dict was filled in place, and its module keeps its {loan.name}: {error}", stacklevel=1
                )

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
        current, weight = self._shown(name), Int4Weight._of(*_saved.load(state, stem))
        if weight.shape != current.shape:
            raise ValueError(f"{stem[:-1]} has shape {list(weight.shape)}; this module's is {list(current.shape)}")
        if current.device.type == "meta" and not assign:
            raise ValueError(f"this module's {stem[:-1]} is on the meta device; load it with assign=True")
        return weight if assign else weight.to(current.device)

    def __getstate__(self) -> dict[str, Any]:
        keys = self._buffer_keys()
        return {
            **{key: value for key, value in super().__getstate__().items() if key not in ("_offloaded", "_loans")},
            "_held": {name: self._weight(name) for name in self._held},
            "_buffers": {key: x for key, x in self._buffers.items() if key not in keys},
            "_non_persistent_buffers_set": self._non_persistent_buffers_set - keys,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_held": {}, "_offloaded": {}, "_loans": []})
        for name, weight in state["_held"].items():
            self._hold(name, weight)


def _end_loan(lender: Callable[[], WeightHolder | None], loan: Loan) -> None:
    if (module := lender()) is not None:
        module._take_filled()
        module._loans.remove(loan)
