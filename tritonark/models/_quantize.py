"""Rounds a whole model to 4 bits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar, cast

import torch

from tritonark.common import _checks
from tritonark.linear import _validation
from tritonark.models import _layers
from tritonark.models._calibration import calibrated
from tritonark.nn import Int4Linear, _embedding
from tritonark.nn._holder import WeightHolder
from tritonark.weights import Int4Weight
from tritonark.weights._rounding import Grid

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
    calibration: Iterable[Any] | str | None = None,
    head_dtype: str | None = None,
) -> Model:
    """Rounds the linear layers and experts of `model` to 4 bits, in place, and returns it. An error changes nothing.

    Args:
        group_size, symmetric: as for `Int4Weight.quantize`.
        act_dtype: None for W4A16, or "int8" for W4A8.
        skip: modules to leave as they are, each as whole parts of a dotted name, with `*` as a wildcard. None spares
            the output head and the routers. A list replaces that default, so `skip=()` converts them too.
        calibration: batches of inputs, each a tensor, a tuple or a dict of keywords; or "self", for text that a
            language model writes. Weights are then rounded so that the layers' outputs on those change least.
        head_dtype: "int8" holds the output head in 8 bits, whatever `skip` says, and an embedding that is tied to it.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    check_options(group_size, symmetric, act_dtype)
    heads = _heads_for(model, head_dtype)
    if not (layers := _layers.layers_to_convert(model, skip) | heads):
        raise ValueError(
            f"model, a {type(model).__name__}, contains no float layer to convert. Check skip; for a lone layer, use "
            "Int4Linear(Int4Weight.quantize(layer.weight), layer.bias)"
        )
    for name, layer in layers.items():
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise ValueError(f"{name} has hooks, which a new layer would lose; remove them, or add it to skip")

    names, grid = {layer: name for name, layer in layers.items()}, Grid(group_size, symmetric)
    embeddings = {x: head for head in heads.values() for x in _tied_to(head, model)}
    with ExitStack() as stack:
        for host in _hosts:
            stack.enter_context(host(model, set(names)))
        blocks = {layer: name for layer, name in names.items() if name not in heads}
        fitted = {} if calibration is None else calibrated(model, blocks, calibration, grid)
        converted = {
            layer: _quantized(
                name, layer, fitted.get(layer), grid._replace(bits=8) if name in heads else grid, act_dtype
            )
            for layer, name in names.items()
        }
        for name, layer in layers.items():
            model.set_submodule(name, converted[layer])
        for embedding, head in embeddings.items():
            _embedding.tie(embedding, cast(Int4Linear, converted[head]))
    return model


def _heads_for(model: torch.nn.Module, head_dtype: str | None) -> dict[str, torch.nn.Module]:
    _checks.one_of("head_dtype", head_dtype, (None, "int8"))
    if head_dtype is None:
        return {}
    if not (heads := _layers.output_heads(model)):
        raise ValueError(f"head_dtype is {head_dtype!r}, but this {type(model).__name__} has no float output head")
    return heads


def _tied_to(head: torch.nn.Module, model: torch.nn.Module) -> list[torch.nn.Module]:
    return [x for x in model.modules() if _embedding.can_tie(x) and x.weight is head.weight]


def _quantized(
    name: str, layer: torch.nn.Module, weights: list[Int4Weight] | None, grid: Grid, act_dtype: str | None
) -> WeightHolder:
    """Without `weights`, it rounds to nearest."""
    matrices, biases = _layers.matrices_of(layer), [getattr(layer, bias) for bias in _layers.names_of(layer)[1]]
    try:
        weights = weights or [
            Int4Weight.quantize(x, grid.group_size, symmetric=grid.symmetric, bits=grid.bits) for x in matrices
        ]
        weights, biases = ([_layers.in_order(layer, *pair) for pair in enumerate(each)] for each in (weights, biases))
        return _layers.module_for(layer, weights, biases, matrices[0].dtype, act_dtype).train(layer.training)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} cannot be quantized: {error}") from error
