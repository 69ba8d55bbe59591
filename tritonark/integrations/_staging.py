"""Puts 4-bit layers into a model that transformers or diffusers is loading.

The float layers that they replace are hidden from the library, but for an empty buffer. The library moves that buffer
and hooks its layer as the `device_map` says, which shows where the 4-bit layer belongs.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from tritonark.models import _layers
from tritonark.nn import Int4Experts, _offload
from tritonark.nn._embedding import TiedEmbedding
from tritonark.nn._holder import WeightHolder
from tritonark.weights import Int4Weight

Reader = Callable[[], Int4Weight]

_MARK, _BALLAST = "_tritonark_mark", "_tritonark_ballast"
TIED = ".weight.tied"  # ends the key that stands for an embedding whose rows are in the output head
BYTES_PER_VALUE = 0.625  # with the scales and zero points of groups of 64, and a little over


def hide(layer: torch.nn.Module, names: Iterable[str]) -> None:
    """As plain attributes, these parameters are neither loaded nor allocated, and initializers still find them."""
    vars(layer).update({name: layer._parameters.pop(name) for name in list(names)})
    layer.register_buffer(_MARK, torch.empty(0, device="cpu"), persistent=False)


def add_ballast(layer: torch.nn.Module, values: int) -> None:
    """Gives a hidden layer its 4-bit size, while a `device_map` is inferred."""
    ballast = torch.empty(int(values * BYTES_PER_VALUE), dtype=torch.uint8, device="meta")
    layer.register_parameter(_BALLAST, torch.nn.Parameter(ballast, requires_grad=False))


def drop_ballast(model: torch.nn.Module) -> None:
    for layer in model.modules():
        layer._parameters.pop(_BALLAST, None)


def loaded_biases(layer: Any) -> list[torch.Tensor]:
    """Of a layer whose biases the library loaded, and may have offloaded."""
    hook, biases = _offload.offloading_part(getattr(layer, _offload.HOOK, None)), []
    for name in _layers.names_of(layer)[1]:
        bias = getattr(layer, name)
        biases.append(hook.weights_map[name] if bias.is_meta and hook else bias)
    return biases


def install(
    model: Any,
    name: str,
    readers: Sequence[Reader],
    biases: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    act_dtype: str | None,
    *,
    can_reread: bool = True,
) -> None:
    """Replaces a hidden layer. `readers` give its weights; with `can_reread`, they hold no memory between calls."""
    old = model.get_submodule(name)
    device, hook = old.get_buffer(_MARK).device, getattr(old, _offload.HOOK, None)
    weights = [read() for read in readers]
    biases = [None if bias is None else bias.to(weights[0].device) for bias in biases]
    layer = _layers.module_for(old, weights, biases, dtype, act_dtype).eval()
    if offloading := _offload.offloading_part(hook):
        folder = getattr(offloading.weights_map.dataset, "save_folder", None)
        for key, weight, read in zip(layer._held, weights, readers, strict=True):
            if not _is_on_disk(name, model.hf_device_map):
                fetch = weight.to(device)._mapped(torch.Tensor.cpu).to  # in the device's layout
            elif folder is not None:
                fetch = _written(weight, Path(folder, f"{name}.{key}.int4.safetensors"))
            elif can_reread:
                fetch = functools.partial(_reread, read)
            else:
                raise ValueError(f"device_map puts {name} on the disk, where its 4-bit form needs an offload_folder")
            layer._offload(key, fetch, device)
    layer.to(device)
    if hook is not None:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        add_hook_to_module(layer, AlignDevicesHook(device))
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module is old:
            model.set_submodule(path, layer)


def _is_on_disk(name: str, device_map: dict[str, Any]) -> bool:
    owner = max((key for key in device_map if not key or f"{name}.".startswith(f"{key}.")), key=len)
    return bool(device_map[owner] == "disk")


def _reread(read: Reader, device: torch.device) -> Int4Weight:
    weight: Int4Weight = read().to(device)
    return weight


def _written(weight: Int4Weight, path: Path) -> _offload.Fetch:
    safetensors.torch.save_file(weight.__getstate__(), path)
    return functools.partial(_from_file, path.absolute(), weight.shape)


def _from_file(path: Path, shape: torch.Size, device: torch.device) -> Int4Weight:
    return _offload.from_saved(safetensors.torch.load_file(path), "", shape, device)


def converted(model: torch.nn.Module) -> dict[str, WeightHolder]:
    return {name: x for name, x in model.named_modules(remove_duplicate=False) if isinstance(x, WeightHolder)}


def format_version(model: torch.nn.Module) -> int:
    """The least that says what the model holds. Version 1 has only INT4 weights, and experts with a plain SiLU gate."""
    for layer in converted(model).values():
        if any(held.format.weight_dtype != "int4" for held in layer._held.values()):
            return 2
        if isinstance(layer, Int4Experts) and (layer.activation != "silu" or layer.limit or [*layer.parameters()]):
            return 2
    return 1


def to_save(model: torch.nn.Module, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The model's `state` with offloaded weights fetched, and one number under the name of each float matrix.

    A loader that does not know this format then stops at the wrong shape, where it would make up random weights.
    """
    for name, layer in converted(model).items():
        for key, offloaded in layer._offloaded.items():
            saved = offloaded.fetch(torch.device("cpu")).__getstate__()
            state.update({f"{name}.{key}.{field}": x for field, x in saved.items()})
        for matrix in _layers.EXPERT_MATRICES if len(layer._held) > 1 else ("weight",):
            state[f"{name}.{matrix}"] = torch.zeros(1, device="cpu")
    for name, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, TiedEmbedding):
            state.update({key: torch.zeros(1, device="cpu") for key in (f"{name}.weight", name + TIED)})
    return state


@contextlib.contextmanager
def attributes_of(model: torch.nn.Module, **values: Any) -> Iterator[None]:
    """Sets them for a while."""
    before = {name: vars(model)[name] for name in values if name in vars(model)}
    vars(model).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(model)[name]
        vars(model).update(before)
