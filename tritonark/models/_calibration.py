"""Rounds a model's layers against the inputs that they get in the float model. The model is not changed."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only
from tqdm import tqdm

from tritonark.models import _layers
from tritonark.models._evaluating import evaluating
from tritonark.models._lockstep import passed_blocks
from tritonark.models._self_text import sampled_batches
from tritonark.models._statistics import ExpertStatistics, LinearStatistics, fit_together
from tritonark.models._widening import float32_products
from tritonark.weights import Int4Weight
from tritonark.weights._rounding import Grid

_Statistics = LinearStatistics | ExpertStatistics
_WANTED = "it must be 'self', or batches of the model's inputs: each a tensor, a tuple, or a dict of keywords"


def _batches_of(model: Module, calibration: Iterable[Any] | str) -> list[Any]:
    if isinstance(calibration, str):
        if calibration != "self":
            raise ValueError(f"calibration is {calibration!r}; {_WANTED}")
        with float32_products(model):
            return sampled_batches(model)
    if isinstance(calibration, (torch.Tensor, Mapping)):
        return [calibration]
    if not isinstance(calibration, Iterable):
        raise TypeError(f"calibration is a {type(calibration).__name__}; {_WANTED}")
    if not (batches := list(calibration)):
        raise ValueError(f"calibration is empty; {_WANTED}")
    for batch in batches:
        if not isinstance(batch, (torch.Tensor, Mapping, tuple, list)):
            raise TypeError(f"calibration holds a {type(batch).__name__}; {_WANTED}. Tokenize text first")
    return batches


def _call_of(model: Module, batch: Any, device: torch.device) -> Callable[[], object]:
    """A cache of keys would grow with the model's depth, so it is turned off."""
    given = ((), dict(batch)) if isinstance(batch, Mapping) else ((batch,) if torch.is_tensor(batch) else batch, {})
    arguments, keywords = tree_map_only(torch.Tensor, lambda x: x.to(device), given)
    if "use_cache" in inspect.signature(model.forward).parameters:
        keywords = {"use_cache": False, **keywords}

    def call() -> None:
        with float32_products(model):
            model(*arguments, **keywords)

    return call


def _blocks_of(model: Module, names: Mapping[Module, str]) -> dict[Module, list[Module]]:
    """A layer's block is its outermost ancestor that is an item of a list of modules, or else the layer itself."""
    blocks = defaultdict(list)
    for layer, name in names.items():
        path = name.split(".")
        items = (model.get_submodule(".".join(path[: depth + 1])) for depth, part in enumerate(path) if part.isdigit())
        blocks[next((x for x in items if type(x).forward is not Module.forward), layer)].append(layer)
    return blocks


def _fitted(seen: Mapping[Module, _Statistics], grid: Grid) -> Iterator[tuple[Module, list[Int4Weight]]]:
    seen = {layer: each for layer, each in seen.items() if each.count}
    linear = {layer: each for layer, each in seen.items() if isinstance(each, LinearStatistics)}
    while linear:
        first = next(iter(linear.values()))
        alike = {layer: each for layer, each in linear.items() if each is first or each.is_like(first)}
        yield from zip(alike, ([weight] for weight in fit_together([*alike.values()], grid)), strict=True)
        linear = {layer: each for layer, each in linear.items() if layer not in alike}
    yield from ((layer, each.fit(grid)) for layer, each in seen.items() if isinstance(each, ExpertStatistics))


def calibrated(
    model: Module, names: Mapping[Module, str], calibration: Iterable[Any] | str, grid: Grid
) -> dict[Module, list[Int4Weight]]:
    """The weights of those layers in `names` that the batches reach. Statistics last only until their block ends."""
    for layer, name in names.items():
        if not all(not x.is_meta and x.isfinite().all() for x in _layers.matrices_of(layer)):
            raise ValueError(f"{name} cannot be calibrated: its weight is on the meta device, or holds NaN or infinity")
    blocks = _blocks_of(model, names)
    statistics: dict[Module, _Statistics] = {}
    weights: dict[Module, list[Int4Weight]] = {}

    def observe(layer: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if layer not in statistics:
            statistics[layer] = (ExpertStatistics if _layers.are_experts(layer) else LinearStatistics)(layer)
        given = inspect.signature(layer.forward).bind(*arguments, **keywords).args if keywords else arguments
        with torch.autocast(given[0].device.type, enabled=False):
            statistics[layer].add(*given[:3])

    with contextlib.ExitStack() as stack:
        stack.enter_context(evaluating(model))
        stack.enter_context(torch.random.fork_rng([]))
        device = next(model.parameters()).device
        calls = [_call_of(model, batch, device) for batch in _batches_of(model, calibration)]
        hooks = {x: stack.enter_context(x.register_forward_pre_hook(observe, with_kwargs=True)) for x in names}
        passed = stack.enter_context(contextlib.closing(passed_blocks(calls, list(blocks))))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        for block in tqdm(passed, "Calibrating", len(blocks), leave=False, unit="block", disable=None):
            for layer in blocks[block]:
                hooks[layer].remove()
            weights.update(_fitted({x: statistics.pop(x) for x in blocks[block] if x in statistics}, grid))
    if missed := [name for layer, name in names.items() if layer not in weights]:
        warnings.warn(
            f"no calibration input reached {len(missed)} layers, such as {missed[0]}; they were rounded to nearest",
            stacklevel=3,
        )
    return weights
