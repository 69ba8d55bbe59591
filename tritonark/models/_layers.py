"""Which layers of a model can be held at 4 bits, and which of them `quantize_model` converts.

Only structure and shapes are read, so a model on the meta device will do. transformers' classes are known by name, and
it is never imported.
"""

from __future__ import annotations

import ast
import fnmatch
import functools
import inspect
from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch.nn import Module

from tritonark.nn._holder import WeightHolder

EXPERT_MATRICES = ("gate_up_proj", "down_proj")
_HEADS = ("lm_head", "head", "output", "classifier", "score")
_RESCALED = {"RwkvSelfAttention": ("output",), "RwkvFeedForward": ("value",)}  # in place, by the model around them
_ANSWERED_BY_INT4_WEIGHT = ("dtype", "device", "shape")
# What transformers says of its experts, and what `fused_moe` needs it to say.
_EXPERT_TRAITS = (
    ("has_bias", False, "have biases"),
    ("has_gate", True, "have no gate"),
    ("is_transposed", False, "are stored transposed"),
    ("is_concatenated", True, "interleave gate and up rows"),
    ("has_post_expert_norm", False, "end in a norm"),
    ("_is_expert_parallel", False, "are spread over processes"),
)


def matrices_of(layer: Module) -> list[torch.Tensor]:
    """Views of what Int4Linear takes, [N, K], or of the two that Int4Experts takes. Other layers have none."""
    forward = getattr(type(layer).forward, "__qualname__", "")
    if isinstance(layer, torch.nn.Linear):
        plain = type(layer).forward is torch.nn.Linear.forward or forward == "FalconLinear.forward"
        return [layer.weight] if plain else []
    if is_transposed(layer):
        return [layer.get_parameter("weight").mT]
    if are_experts(layer) and not why_unserved(layer):
        return [layer.get_parameter(name) for name in EXPERT_MATRICES]
    return []


def is_transposed(layer: Module) -> bool:
    """Whether it is GPT-2's kind of linear layer, whose weight is [K, N]."""
    forward = getattr(type(layer).forward, "__qualname__", "")
    return forward == "Conv1D.forward" and type(layer).__module__.startswith("transformers.")


def are_experts(layer: Module) -> bool:
    """Whether `layer` holds the float matrices of several experts in one tensor."""
    stacked = any(x.ndim == 3 for x in layer.parameters(recurse=False))
    return hasattr(layer, "is_concatenated") or (stacked and "expert" in type(layer).__name__.lower())


def why_unserved(experts: Module) -> str | None:
    """How these experts differ from what `fused_moe` computes."""
    if not hasattr(experts, "is_concatenated"):
        return "have a forward method of their own"
    for trait, wanted, difference in _EXPERT_TRAITS:
        if getattr(experts, trait, wanted) != wanted:
            return difference
    if getattr(experts._apply_gate, "__name__", None) != "_default_apply_gate":
        return "have a gating function of their own"
    activation = getattr(experts, "act_fn", None)
    if activation is not F.silu and type(activation).__name__ not in ("SiLU", "SiLUActivation"):
        return f"use the activation {type(activation).__name__}"
    if others := sorted(set(experts.state_dict()) ^ set(EXPERT_MATRICES)):
        return f"differ in the tensors {', '.join(others)}"
    return None


def unserved_experts(name: str, experts: Module) -> str:
    return (
        f"the experts {name} ({type(experts).__name__}) {why_unserved(experts)}, and Int4Experts computes only "
        "down(silu(gate(x)) * up(x))"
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
                f"{unserved_experts(name, layer)}. To leave them as they are, add {name.rpartition('.')[2]!r} to skip, "
                "beside the output head and the routers"
            )
    return {name: layer for name, layer in layers.items() if matrices_of(layer)}
