"""What the root package offers for transformers' models. transformers is imported only when one of them is met."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from tritonark.attention._cache import KVDtype, kv_bits_of
from tritonark.linear import _validation
from tritonark.models._quantize import Model, around_conversion
from tritonark.models.decoder._families import FAMILIES, family_of


def from_pretrained(
    name_or_dir: str | os.PathLike[str], *, act_dtype: str | None = None, **transformers_kwargs: Any
) -> Any:
    """Loads a transformers model whose 4-bit layers become `Int4Linear` and `Int4Experts`, without unpacking them.

    Args:
        name_or_dir: a name on the Hugging Face hub, or a folder. It holds an AWQ, GPTQ, AutoRound, MXFP4 or
            compressed-tensors checkpoint, or one that a model from here or from `quantize_model` saved.
        act_dtype: None for W4A16, or "int8" for W4A8.
        transformers_kwargs: as for transformers' `from_pretrained`, such as `dtype`, `device_map` or `revision`.
    """
    _validation.rounds(act_dtype)
    if not isinstance(name_or_dir, (str, os.PathLike)):
        raise TypeError(f"name_or_dir is a {type(name_or_dir).__name__}; it must be a name on the hub or a folder")
    from tritonark.integrations.transformers._loading import load

    return load(os.fspath(name_or_dir), act_dtype, transformers_kwargs)


def optimize(model: Model, *, kv_dtype: KVDtype = None) -> Model:
    """Runs the 4-bit decoder layers of a transformers language model as one fused step. In place; returns the model.

    `generate`, `pipeline` and `forward` work as before. The logger "tritonark" says what was fused.

    Args:
        model: from `from_pretrained` or `quantize_model`.
        kv_dtype: None, "int8", "int4", or a pair of those two for K and V: how the model's default cache holds them.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    kv_bits_of(kv_dtype)
    decoders = [x for x in model.modules() if family_of(x)]
    if not decoders:
        reason = f"{type(model).__name__} holds none of {', '.join(sorted(FAMILIES))}"
        return _left_alone(model, kv_dtype, reason)
    from tritonark.integrations.transformers._optimized import OptimizedForward

    if any(not isinstance(vars(x).get("forward"), (OptimizedForward, type(None))) for x in decoders):
        return _left_alone(
            model, kv_dtype, "its forward method was replaced, as a device_map over several devices does"
        )
    for decoder in decoders:
        forward = OptimizedForward(decoder, kv_dtype)
        forward.current()
        decoder.forward = forward
    return model


def _left_alone(model: Model, kv_dtype: KVDtype, reason: str) -> Model:
    if kv_dtype is not None:
        raise ValueError(f"kv_dtype is {kv_dtype!r}, but {reason}; pass a QuantizedCache to generate instead")
    logging.getLogger("tritonark").warning("tritonark fused nothing, since %s", reason)
    return model


@around_conversion
@contextlib.contextmanager
def _untied(model: torch.nn.Module, layers: set[torch.nn.Module]) -> Iterator[None]:
    """Has each transformers model forget the ties of those `layers` that it contains."""
    library = sys.modules.get("transformers.modeling_utils")
    found = library and [
        x for x in model.modules() if isinstance(x, library.PreTrainedModel) and layers & set(x.modules())
    ]
    if not found:
        yield
        return
    from tritonark.integrations._staging import converted
    from tritonark.integrations.transformers._quantizer import untie
    from tritonark.integrations.transformers._saving import check_not_foreign

    for each in found:
        check_not_foreign(each)
    yield
    for each in found:
        untie(each, converted(each))
