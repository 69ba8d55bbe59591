"""Which layers of a model can be held at 4 bits, and which of them `quantize_model` converts.

Only structure and shapes are read, so a model on the meta device will do. transformers' classes are known by name, and
it is never imported.
"""

from __future__ import annotations

import ast
import fnmatch
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.nn import Module

from tritonark.models import _experts
from tritonark.models._experts import are_experts as are_experts
from tritonark.models._experts import why_unserved as why_unserved
from tritonark.nn import Int4Experts, Int4Linear
from tritonark.nn._holder import WeightHolder
from tritonark.weights import Int4Weight

EXPERT_MATRICES = _experts.MATRICES
_HEADS = ("lm_head", "head", "output", "classifier", "score")
_RESCALED = {"RwkvSelfAttention": ("output",), "RwkvFeedForward": ("value",)}  # in place, by the model around them
_ANSWERED_BY_INT4_WEIGHT = ("dtype", "device", "shape")


def names_of(layer: Module) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of a convertible layer's matrices, and of their biases."""
    if are_experts(layer):
        return _experts.design_of(layer)[:2]
    return ("weight",), ("bias",) * (getattr(layer, "bias", None) is not None)


def matrices_of(layer: Module) -> list[torch.Tensor]:
    """Views of what Int4Linear takes, [N, K], or of experts' two, [E, N, K]. Other layers have none."""
    forward = getattr(type(layer).forward, "__qualname__", "")
    if isinstance(layer, torch.nn.Linear):
        plain = type(layer).forward is torch.nn.Linear.forward or forward == "FalconLinear.forward"
        return [layer.weight] if plain else []
    if _is_conv1d(layer) or (are_experts(layer) and not why_unserved(layer)):
        matrices = [getattr(layer, name) for name in names_of(layer)[0]]
        return [x.mT for x in matrices] if is_transposed(layer) else matrices
    return []


def in_order(layer: Module, index: int, x: Any) -> Any:
    """One of the layer's quantized weights or biases, with its outputs as our modules take them."""
    return _experts.design_of(layer).gates_first(x) if are_experts(layer) and index == 0 else x


def module_for(
    layer: Module,
    weights: Sequence[Int4Weight],
    biases: Sequence[torch.Tensor | None],
    dtype: torch.dtype,
    act_dtype: str | None,
) -> WeightHolder:
    """What stands in for a float `layer` of `dtype`. `weights` and `biases` are `in_order`."""
    if len(weights) == 1:
        return Int4Linear(weights[0], *biases, act_dtype=act_dtype).to(dtype)
    design, (bias1, bias2) = _experts.design_of(layer), biases or (None, None)
    gate: dict[str, Any] = {"activation": design.activation, "alpha": design.alpha, "limit": design.limit}
    return Int4Experts(*weights, act_dtype=act_dtype, bias1=bias1, bias2=bias2, **gate).to(dtype)


def _is_conv1d(layer: Module) -> bool:
    """GPT-2's kind of linear layer."""
    forward = getattr(type(layer).forward, "__qualname__", "")
    return forward == "Conv1D.forward" and type(layer).__module__.startswith("transformers.")


def is_transposed(layer: Module) -> bool:
    """Whether its matrices are [K, N]."""
    return _is_conv1d(layer) or (
        are_experts(layer) and not why_unserved(layer) and _experts.design_of(layer).transposed
    )


def _weights_used(method: Callable[..., object]) -> set[str]:
    """Each `name` in a `name.weight` that is used as a tensor. Without the source, every name that it could be."""
    try:
        source = inspect.getsource(method)
        nodes = list(ast.walk(ast.parse(f"if True:\n{source}" if source[0].isspace() else source)))
    except (OSError, SyntaxError):
        names = method.__code__.co_names
        return set(names) if "weight" in names else set()
    reads = [node for node in nodes if isinstance(node, ast.Attribute)]
    answered = [read.value for read in reads if read.attr in _ANSWERED_BY_INT4_WEIGHT]
    owners = [read.value for read in reads if read.attr == "weight" and read not in answered]
    return {ast.unparse(owner).rpartition(".")[2] for owner in owners}


@functools.cache
def _read_directly(parent: type[Module]) -> frozenset[str]:
    """The children whose `.weight` a class's forward methods use as a tensor, as MultiheadAttention's does."""
    children = set(_RESCALED.get(parent.__name__, ()))
    for name, method in inspect.getmembers(parent, inspect.isfunction):
        if method is torch.nn.TransformerEncoderLayer.forward:  # only for its fast path, which Int4Weight turns away
            continue
        if "forward" in name and inspect.isfunction(method := inspect.unwrap(method)):
            children |= _weights_used(method)
    return frozenset(children)


def _heads_and_routers(model: Module) -> set[Module]:
    spared = [child for name, child in model.named_children() if name in _HEADS]
    for module in model.modules():
        if isinstance(base := getattr(module, "base_model", None), Module) and hasattr(module, "base_model_prefix"):
            spared += [module.get_output_embeddings()]  # type: ignore[operator]
            spared += (
                []
                if base is module
                else [x for name, x in module.named_children() if x is not base and ("head" in name or matrices_of(x))]
            )
        if any("expert" in name for name, _ in module.named_children()):
            spared += [x for name, x in module.named_children() if "router" in name or name.endswith("gate")]
    return {layer for module in spared if isinstance(module, Module) for layer in module.modules()}


def output_heads(model: Module) -> dict[str, Module]:
    """The float layers that give a model's logits, by name."""
    heads = [getattr(x, "get_output_embeddings", type(None))() for x in model.modules()]
    heads = [x for x in heads if x is not None] or [x for name, x in model.named_children() if name in _HEADS]
    modules = model.named_modules(remove_duplicate=False)
    return {name: x for name, x in modules if any(x is head for head in heads) and len(matrices_of(x)) == 1}


def _adapters(model: Module) -> set[Module]:
    """The layers that PEFT trains: all under a wrapper, but for the layer that it wraps."""
    spared = []
    for module in model.modules():
        if isinstance(getattr(type(module), "adapter_layer_names", None), tuple):
            spared += [x for name, x in module.named_children() if name not in ("base_layer", "token_adapter")]
        spared += [
            x for name, x in module.named_children() if name == "prompt_encoder" and hasattr(module, "peft_config")
        ]
    return {layer for module in spared for layer in module.modules()}


def patterns_of(skip: Iterable[str]) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else None
    if patterns is None or not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; it must be None or a list of module names, such as ['lm_head']")
    return patterns


def _named(modules: dict[str, Module], skip: Iterable[str]) -> set[Module]:
    named = set()
    for pattern in patterns_of(skip):
        if not (found := {x for name, x in modules.items() if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            raise ValueError(
                f"skip has {pattern!r}, which matches no module; use whole parts of the names in "
                f"model.named_modules(), such as {next(reversed(modules))!r}"
            )
        named |= found
    return named


def layers_to_convert(model: Module, skip: Iterable[str] | None = None) -> dict[str, Module]:
    """The layers that `quantize_model` replaces, by name. A layer that has several names appears under each."""
    modules = dict(model.named_modules(remove_duplicate=False))
    spared = _heads_and_routers(model) if skip is None else _named(modules, skip)
    spared |= _adapters(model)
    for module in modules.values():
        read = _read_directly(type(module))  # type: ignore[arg-type]
        spared |= {getattr(x, "base_layer", x) for name, x in module.named_children() if name in read}
    layers = {name: x for name, x in modules.items() if name and x not in spared and not isinstance(x, WeightHolder)}
    for name, layer in layers.items():
        if are_experts(layer) and why_unserved(layer):
            raise ValueError(
                f"{_experts.unserved(name, layer)}. To leave them as they are, add {name.rpartition('.')[2]!r} to "
                "skip, beside the output head and the routers"
            )
    return {name: layer for name, layer in layers.items() if matrices_of(layer)}
