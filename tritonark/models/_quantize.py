"""Rounds a whole model to 4 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

import torch

from tritonark.linear import _validation
from tritonark.models import _layers
from tritonark.nn import module_around
from tritonark.nn._holder import WeightHolder
from tritonark.weights import Int4Weight

Model = TypeVar("Model", bound=torch.nn.Module)
Host = Callable[[torch.nn.Module, set[torch.nn.Module]], AbstractContextManager[None]]

_hosts: list[Host] = []


def around_conversion(host: Host) -> Host:
    """Registers another library's part. It is given the model and the layers that are about to be replaced."""
    _hosts.append(host)
    return host


def check_options(group_size: int, symmetric: bool, act_dtype: str | None) -> None:
    _validation.rounds(act_dtype)
    Int4Weight.quantize(torch.empty(1, 1, device="meta"), group_size, symmetric=symmetric)


def quantize_model(
    model: Model,
    group_size: int = 128,
    *,
    symmetric: bool = False,
    act_dtype: str | None = None,
    skip: Iterable[str] | None = None,
) -> Model:
    """Rounds the linear layers and experts of `model` to 4 bits, in place, and returns it. An error changes nothing.

    Args:
        group_size, symmetric: as for `Int4Weight.quantize`.
        act_dtype: None for W4A16, or "int8" for W4A8.
        skip: modules to leave as they are, each as whole parts of a dotted name, with `*` as a wildcard. None spares
            the output head and the routers. A list replaces that default, so `skip=()` converts them too.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    check_options(group_size, symmetric, act_dtype)
    if not (layers := _layers.layers_to_convert(model, skip)):
        raise ValueError(
            f"model, a {type(model).__name__}, contains no float layer to convert. Check skip; for a lone layer, use "
            "Int4Linear(Int4Weight.quantize(layer.weight), layer.bias)"
        )
    for name, layer in layers.items():
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise ValueError(f"{name} has hooks, which a new layer would lose; remove them, or add it to skip")

    names = {layer: name for name, layer in layers.items()}
    with ExitStack() as stack:
        for host in _hosts:
            stack.enter_context(host(model, set(names)))
        converted = {layer: _quantized(name, layer, group_size, symmetric, act_dtype) for layer, name in names.items()}
        for name, layer in layers.items():
            model.set_submodule(name, converted[layer])
    return model


def _quantized(
    name: str, layer: torch.nn.Module, group_size: int, symmetric: bool, act_dtype: str | None
) -> WeightHolder:
    matrices = _layers.matrices_of(layer)
    try:
        weights = [Int4Weight.quantize(matrix, group_size, symmetric=symmetric) for matrix in matrices]
        return module_around(weights, getattr(layer, "bias", None), matrices[0].dtype, act_dtype).train(layer.training)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be quantized: {error}") from error
