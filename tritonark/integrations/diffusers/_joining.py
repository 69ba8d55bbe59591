"""Has `fuse_qkv_projections` join 4-bit layers into a 4-bit layer, with the same values."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import wrapt

from tritonark.models._quantize import around_conversion
from tritonark.nn import Int4Linear
from tritonark.nn._holder import WeightHolder
from tritonark.weights import Int4Weight, _integers

# The layers that diffusers' attention modules make, and from which.
PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def _joined(names: Sequence[str], parts: Sequence[Any]) -> Int4Linear:
    if all(type(part) is Int4Linear for part in parts):
        first, *rest = integers = [part.weight._integers() for part in parts]
        if all(torch.equal(first.input_groups(), each.input_groups()) for each in rest):
            bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
            layer = Int4Linear(Int4Weight._of(_integers.joined([integers]), False), bias, act_dtype=parts[0].act_dtype)
            return layer.to(parts[0].weight.dtype).train(parts[0].training)
    raise ValueError(
        f"{', '.join(names)} cannot be joined: all must be 4-bit layers with the same groups, and no adapter. "
        "Unload or fuse the adapter first, or leave them apart"
    )


def _fuse_projections(fuse: Callable[..., None], attention: Any, arguments: Any, keywords: Any) -> None:
    """diffusers' own method runs on empty float layers, to show which layers this kind of attention joins."""
    children = {name: x for name, x in attention.named_children() if any(name in parts for parts in PARTS.values())}
    if not any(isinstance(x, WeightHolder) for child in children.values() for x in child.modules()):
        return fuse(*arguments, **keywords)
    outline = object.__new__(type(attention))
    vars(outline).update(vars(attention), _modules=dict(attention._modules))
    for name, child in children.items():
        empty = torch.nn.Linear(child.in_features, child.out_features, child.bias is not None, device="meta")
        setattr(outline, name, empty)
    fuse.__func__(outline, *arguments, **keywords)  # type: ignore[attr-defined]
    made = [name for name in PARTS if outline._modules.get(name) is not attention._modules.get(name)]
    attention._modules.update({name: _joined(PARTS[name], [children[x] for x in PARTS[name]]) for name in made})
    attention.fused_projections = outline.fused_projections
    return None


@functools.cache
def _teach_class(kind: type) -> None:
    wrapt.wrap_function_wrapper(kind, "fuse_projections", _fuse_projections)


def teach(model: torch.nn.Module) -> None:
    """Several of diffusers' classes define the method, in modules that it imports only when they are used."""
    for module in model.modules():
        for kind in type(module).__mro__:
            if "fuse_projections" in vars(kind) and kind.__module__.startswith("diffusers."):
                _teach_class(kind)


@around_conversion
@contextlib.contextmanager
def _kept_joinable(model: torch.nn.Module, _layers: set[torch.nn.Module]) -> Iterator[None]:
    teach(model)
    yield
