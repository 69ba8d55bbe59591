"""Lets a module hold Int4Weights: PyTorch sees their memory as buffers, and saving sees only the versioned form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonark.weights import Int4Weight, _saved
from tritonark.weights._panels import Panels

_TENSORS = Panels._fields[:4]


class WeightHolder(torch.nn.Module):
    def __init__(self, **weights: Int4Weight) -> None:
        super().__init__()
        self._held: dict[str, tuple[tuple[str, ...], Int4Weight]] = {}  # name -> its buffers' names, and the weight
        for name, weight in weights.items():
            self._hold(name, weight)

    def _hold(self, name: str, weight: Int4Weight) -> None:
        keys = tuple(f"_{name}_{field}" for field in _TENSORS)
        for key, tensor in zip(keys, weight._panels, strict=False):
            self.register_buffer(key, tensor, persistent=False)  # type: ignore[arg-type]
        self._held[name] = keys, weight

    def _weight(self, name: str) -> Int4Weight:
        """Follows tools that replace buffers without calling `.to`, as offloading and export do."""
        (words, scales, zeros, order), weight = self._held[name]
        buffers, panels = self._buffers, weight._panels
        if (
            buffers[words] is panels.words
            and buffers[scales] is panels.scales
            and buffers[zeros] is panels.zeros
            and buffers[order] is panels.order
        ):
            return weight
        return weight._with_tensors(buffers[words], buffers[scales], buffers[zeros], buffers[order])

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> WeightHolder:
        """A cast would change a weight's values, so its tensors only follow moves."""
        held = {id(self._buffers[key]) for keys, _ in self._held.values() for key in keys}

        def convert(x: torch.Tensor) -> torch.Tensor:
            if id(x) in held and (sample := fn(x.new_empty(0))).dtype != x.dtype:
                return x.to(sample.device)
            return fn(x)

        super()._apply(convert, recurse)
        for name in self._held:
            self._hold(name, self._weight(name))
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
        errors = len(error_msgs)
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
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
        keys = {key for keys, _ in self._held.values() for key in keys}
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
