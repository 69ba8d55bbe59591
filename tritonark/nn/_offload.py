"""Weights that are kept off the device between calls, and how accelerate's hooks put them there.

accelerate offloads the tensors whose names are keys of the state dict. A weight's buffers are not, since the state dict
holds its saved form. So a module that is given an offloading hook drops them, and reads that form for each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from tritonark.weights import Int4Weight, _saved
from tritonark.weights._packed import PackedWeight

HOOK = "_hf_hook"  # the attribute under which accelerate attaches one

Fetch = Callable[[torch.device], Int4Weight]


class Offloaded(NamedTuple):
    outline: Int4Weight  # on the meta device
    fetch: Fetch
    device: torch.device  # where the module runs
    home: torch.device | None = None  # where the weight returns when the hook that took it is removed

    def weight(self) -> Int4Weight:
        return self.fetch(self.device)


class LazyWeight(Int4Weight):
    """An offloaded weight, as model code sees it. Asking for its shape, dtype or device fetches nothing."""

    def __init__(self, offloaded: Offloaded) -> None:
        outline, self._offloaded = offloaded.outline, offloaded
        self._shape, self._group_size = outline._shape, outline._group_size

    @functools.cached_property
    def _packed(self) -> PackedWeight:  # type: ignore[override]
        return self._offloaded.weight()._packed

    @property
    def device(self) -> torch.device:
        return self._offloaded.device

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype or self._offloaded.outline.dtype


def from_saved(tensors: Mapping[str, torch.Tensor], stem: str, shape: torch.Size, device: torch.device) -> Int4Weight:
    """The tensors move first, since a GPU rearranges them faster than the host."""
    keys = _saved.keys_of(header := tensors[f"{stem}format"])
    state = {stem + key: header if key == "format" else tensors[stem + key].to(device) for key in keys}
    if (weight := Int4Weight._of(*_saved.load(state, stem))).shape != shape:
        raise ValueError(
            f"the offloaded {stem[:-1]} has shape {list(weight.shape)}, and this module's is {list(shape)}; "
            "offload to an empty folder"
        )
    return weight


def offloading_part(hook: Any) -> Any:
    """The one among a module's hooks that offloads, or None."""
    if getattr(hook, "offload", False):
        return hook
    return next(filter(None, map(offloading_part, getattr(hook, "hooks", ()))), None)


def taken_by(
    hook: Any, name: str, weight: Int4Weight, buffers: Collection[str]
) -> tuple[Fetch, torch.device, torch.device]:
    """The last fields of `Offloaded`. `hook` has moved the `buffers` to its device, and must now forget them."""
    homes = [hook.original_devices.pop(key) for key in buffers if key in hook.original_devices]
    fetch: Fetch
    if f"{name}.format" in hook.weights_map:
        fetch = functools.partial(from_saved, hook.weights_map, f"{name}.", weight.shape)
    else:
        fetch = weight._mapped(torch.Tensor.cpu).to
    return fetch, weight.device, homes[0] if homes else weight.device
