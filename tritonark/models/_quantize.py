"""Whole models at 4 bits. transformers is imported only for a model that is one of its own."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from tritonark.linear import _validation
from tritonark.models import _layers
from tritonark.nn import module_around
from tritonark.nn._holder import WeightHolder
from tritonark.weights import Int4Weight

Model = TypeVar("Model", bound=torch.nn.Module)


def from_pretrained(
    name_or_dir: str | os.PathLike[str], *, act_dtype: str | None = None, **transformers_kwargs: Any
) -> Any:
    """Loads a transformers model whose 4-bit layers become `Int4Linear` and `Int4Experts`, without unpacking them.

    Args:
        name_or_dir: a name on the Hugging Face hub, or a folder. It holds an AWQ, GPTQ, AutoRound or
            compressed-tensors checkpoint, or one that a model from here or from `quantize_model` saved.
        act_dtype: None for W4A16, or "int8" for W4A8.
        transformers_kwargs: as for transformers' `from_pretrained`, such as `dtype`, `device_map` or `revision`.
    """
    _validation.rounds(act_dtype)
    if not isinstance(name_or_dir, (str, os.PathLike)):
        raise TypeError(f"name_or_dir is a {type(name_or_dir).__name__}; it must be a name on the hub or a folder")
    from tritonark.integrations.transformers._loading import load

    return load(os.fspath(name_or_dir), act_dtype, transformers_kwargs)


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
    _validation.rounds(act_dtype)
    Int4Weight.quantize(torch.empty(1, 1, device="meta"), group_size, symmetric=symmetric)  # checks those two
    if not (layers := _layers.layers_to_convert(model, skip)):
        raise ValueError(
            f"model, a {type(model).__name__}, contains no float layer to convert. Check skip; for a lone layer, use "
            "Int4Linear(Int4Weight.quantize(layer.weight), layer.bias)"
        )
    for name, layer in layers.items():
        if layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer):
            raise ValueError(f"{name} has hooks, which a new layer would lose; remove them, or add it to skip")
    savable = _transformers_models(model, set(layers.values()))

    names = {layer: name for name, layer in layers.items()}
    converted = {layer: _quantized(name, layer, group_size, symmetric, act_dtype) for layer, name in names.items()}
    for name, layer in layers.items():
        model.set_submodule(name, converted[layer])
    for each in savable:
        from tritonark.integrations.transformers._quantizer import make_savable

        make_savable(each)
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


def _transformers_models(model: torch.nn.Module, layers: set[torch.nn.Module]) -> list[Any]:
    """Those within `model` that contain some of `layers`."""
    if (library := sys.modules.get("transformers.modeling_utils")) is None:
        return []
    found = [x for x in model.modules() if isinstance(x, library.PreTrainedModel) and layers & set(x.modules())]
    for each in found:
        from tritonark.integrations.transformers._quantizer import check_not_foreign

        check_not_foreign(each)
    return found
