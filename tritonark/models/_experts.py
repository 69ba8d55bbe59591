"""How a transformers module holds its float experts, and which of `fused_moe`'s activations they compute."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from tritonark.kernels._gating import ACTIVATIONS, Gating, gating_for
from tritonark.weights import Int4Weight
from tritonark.weights._integers import select_outputs

MATRICES = ("gate_up_proj", "down_proj")
_UNGATED_MATRICES = ("up_proj", "down_proj")
_UNSERVED_TRAITS = {"has_post_expert_norm": "end in a norm", "_is_expert_parallel": "are spread over processes"}
_PROBES = (-300.0, -40.0, -8.0, -2.5, -0.7, 0.3, 1.0, 2.7, 6.0, 12.0, 40.0, 300.0)


class UnservedError(ValueError):
    """Says how some experts differ from what `fused_moe` computes."""


class Design(NamedTuple):
    matrices: tuple[str, str]  # the names of the parameters
    biases: tuple[str, ...]
    transposed: bool  # each matrix is [E, K, N]
    interleaved: bool  # the first has a gate's output and an up projection's in turn
    activation: str
    alpha: float | None
    limit: float | None

    @property
    def gating(self) -> Gating:
        """On outputs in the module's own order."""
        return gating_for(self.activation, self.alpha, self.limit, self.interleaved)

    def gates_first(self, first: Any) -> Any:
        """The first weight, or its bias, from the module's order to `fused_moe`'s."""
        if not self.interleaved or first is None:
            return first
        rows = torch.arange(first.shape[1], device=first.device).view(-1, 2).T.flatten()
        if isinstance(first, Int4Weight):
            return Int4Weight._of(select_outputs(first._integers(), rows), True)
        return first[:, rows]


def are_experts(layer: Module) -> bool:
    """Whether `layer` holds the float matrices of several experts in one tensor."""
    stacked = any(x.ndim == 3 for x in layer.parameters(recurse=False))
    return (
        hasattr(layer, "is_concatenated")
        or _is_llama_4s(layer)
        or (stacked and "expert" in type(layer).__name__.lower())
    )


def _is_llama_4s(layer: Module) -> bool:
    return getattr(type(layer).forward, "__qualname__", "") == "Llama4TextExperts.forward"


def _numbers_called(word: str, experts: Module) -> list[float | None]:
    found = [x for name, x in vars(experts).items() if name.endswith(word) and type(x) in (int, float) and x > 0]
    return [*map(float, found), None]


def _candidates(experts: Module, gated: bool) -> Iterator[tuple[str, float | None, float | None]]:
    alphas, limits = _numbers_called("alpha", experts), _numbers_called("limit", experts)
    for name, gating in ACTIVATIONS.items():
        if gated == (gating.parts == 2):
            yield from itertools.product([name], alphas if name == "gpt_oss" else [None], limits if gated else [None])


def _activation_of(experts: Any, gated: bool, interleaved: bool) -> tuple[str, float | None, float | None]:
    """Found by trying the module's own function on pairs of numbers, since models spell the same one in many ways."""
    values = torch.tensor(_PROBES, device="cpu")
    both = torch.cartesian_prod(values, values)
    both = (both if interleaved else both.T).reshape(1, -1)
    with contextlib.suppress(RuntimeError, TypeError, AttributeError), torch.autocast("cpu", enabled=False):
        if _is_llama_4s(experts):
            theirs = experts.act_fn(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]
        else:
            theirs = (experts._apply_gate if gated else experts.act_fn)(both.clone())
        for candidate in _candidates(experts, gated):
            if torch.allclose(gating_for(*candidate, interleaved)(both), theirs, rtol=1e-5, atol=1e-4):
                return candidate
    if gated and getattr(getattr(experts, "_apply_gate", None), "__name__", None) not in (None, "_default_apply_gate"):
        raise UnservedError("have a gating function of their own")
    raise UnservedError(
        f"use the activation {type(getattr(experts, 'act_fn', None)).__name__}{' without a gate' * (not gated)}"
    )


def design_of(experts: Any) -> Design:
    if not (hasattr(experts, "is_concatenated") or _is_llama_4s(experts)):
        raise UnservedError("have a forward method of their own")
    for trait, difference in _UNSERVED_TRAITS.items():
        if getattr(experts, trait, False):
            raise UnservedError(difference)
    gated, interleaved = getattr(experts, "has_gate", True), not getattr(experts, "is_concatenated", True)
    matrices = MATRICES if gated else _UNGATED_MATRICES
    biases = tuple(f"{name}_bias" for name in matrices) if getattr(experts, "has_bias", False) else ()
    wanted = {*matrices, *biases}
    if others := sorted(set(experts.state_dict()) - wanted | {name for name in wanted if not hasattr(experts, name)}):
        raise UnservedError(f"differ in the tensors {', '.join(others)}")
    transposed, interleaved = getattr(experts, "is_transposed", True), interleaved and gated
    return Design(matrices, biases, transposed, interleaved, *_activation_of(experts, gated, interleaved))


def why_unserved(experts: Module) -> str | None:
    try:
        design_of(experts)
    except UnservedError as error:
        return str(error)
    return None


def unserved(name: str, experts: Module) -> str:
    return (
        f"the experts {name} ({type(experts).__name__}) {why_unserved(experts)}, and Int4Experts computes only "
        f"down(act(gate(x), up(x))), for the activations {', '.join(ACTIVATIONS)}"
    )
