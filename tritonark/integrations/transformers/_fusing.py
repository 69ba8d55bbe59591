"""Finds which of a model's layers can run as one plan, and checks each kind against its own forward."""

from __future__ import annotations

import inspect
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from tritonark.backends._toolchain import CannotCompileError
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import mapped
from tritonark.models._evaluating import evaluating
from tritonark.models.decoder._binding import Stack
from tritonark.models.decoder._families import Family, Reader
from tritonark.models.decoder._layer import Layer
from tritonark.models.decoder._run import Run
from tritonark.models.decoder._store import Store
from tritonark.models.decoder._watch import UnfusedError, Watch

log = logging.getLogger("tritonark")

_PROBE_TOKENS, _PROBE_STRIDE, _PROBE_SIZE = 8, 3, 0.05
_EXACT, _ROUNDED = 1e-3, 0.08  # of what a layer adds: in float32 and W4A16, and otherwise


class StandIn:
    """Takes the place of `self` in a model's own forward, with other layers and another last norm."""

    def __init__(self, model: Any, layers: Sequence[Callable[..., Any]], norm: Callable[..., Any]) -> None:
        self._model, self.layers, self.norm = model, layers, norm

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def forward(self, **arguments: Any) -> Any:
        """Without transformers' decorators, which fill in defaults and collect hidden states."""
        return inspect.unwrap(type(self._model).forward)(self, **arguments)


def unchanged(hidden: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return hidden


class Fused(NamedTuple):
    watch: Watch
    runs: dict[range, Run]  # by the layers that each takes
    is_whole: bool
    has_norm: bool  # the last run ends in the model's norm


def fuse(model: Any, family: Family, verdicts: dict[Hashable, str | None]) -> Fused:
    """`verdicts` remembers, for each kind of layer, how it failed its probe."""
    watch, count = Watch(model.embed_tokens.weight.device), len(model.layers)
    reader, reasons = Reader(family, watch), defaultdict[str, list[int]](list)
    watch.length(watch.child(model, "layers")._modules)
    layers: dict[int, Layer] = {}
    for index, key in enumerate(model.layers._modules):
        try:
            layers[index] = reader.layer(model.layers, key, index)
        except UnfusedError as error:
            reasons[str(error)].append(index)
    try:
        norm = reader.norm(model, "norm", model.config.hidden_size) if count - 1 in layers else None
    except UnfusedError:
        norm = None

    for index, layer in list(layers.items()):
        classes = tuple(type(module).forward for module in model.layers[index].modules())
        kind = classes, watch.device, mapped(lambda x: (x.dtype, x.shape) if isinstance(x, Buffer) else x, layer)
        if kind not in verdicts:
            verdicts[kind] = _probe(model, index, Stack([layer], None, family.doubles_angles, watch))
        if verdict := verdicts[kind]:
            reasons[verdict].append(index)
            del layers[index]

    runs = {}
    for stretch in _stretches(list(layers)):
        last_norm = norm if stretch.stop == count else None
        runs[stretch] = Run(Stack([layers[index] for index in stretch], last_norm, family.doubles_angles, watch))
    kept = "".join(f"; {_named(indices)} as before, since {reason}" for reason, indices in reasons.items())
    level = logging.WARNING if reasons else logging.INFO
    log.log(level, "tritonark fused %d of the %d layers of %s%s", len(layers), count, type(model).__name__, kept)
    return Fused(watch, runs, not reasons, norm is not None and count - 1 in layers)


def _stretches(indices: list[int]) -> list[range]:
    groups = [
        [index for _, index in group] for _, group in itertools.groupby(enumerate(indices), lambda x: x[1] - x[0])
    ]
    return [range(group[0], group[-1] + 1) for group in groups]


def _named(indices: list[int]) -> str:
    names = ", ".join(f"{x[0]}" if len(x) == 1 else f"{x[0]}-{x[-1]}" for x in _stretches(sorted(indices)))
    return f"layer {names} runs" if len(indices) == 1 else f"layers {names} run"


def _probe(model: Any, index: int, stack: Stack) -> str | None:
    """Gives the layer random tokens, with the mask and the angles that the model makes for them."""
    (layer,), device, dtype = stack.layers, stack.watch.device, model.embed_tokens.weight.dtype
    x = torch.randn(
        1, _PROBE_TOKENS, model.config.hidden_size, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    x, results = (x * _PROBE_SIZE).to(device, dtype), []

    def both(_: torch.Tensor, **arguments: Any) -> torch.Tensor:
        store, weights = Store(layer.attention.window, None), stack.watch.tensors()
        assert weights is not None
        results.append(model.layers[index](x.clone(), **arguments).float())
        results.append(Run(stack)(x, [arguments["position_embeddings"]], [store], None, 0, weights).float())
        return x

    positions = torch.arange(_PROBE_TOKENS, device=device)[None] * _PROBE_STRIDE
    layers = [both if each == index else unchanged for each in range(len(model.layers))]
    try:
        with evaluating(model.layers[index]), torch.autocast(device.type, enabled=False):
            StandIn(model, layers, unchanged).forward(
                inputs_embeds=x, attention_mask=torch.ones_like(positions), position_ids=positions, use_cache=False
            )
    except CannotCompileError as error:
        return str(error)

    theirs, ours = results
    is_exact = dtype == torch.float32 and not _rounds_activations(layer)
    rounding = 4 * torch.finfo(dtype).eps * theirs.norm(dim=2)
    allowed = (_EXACT if is_exact else _ROUNDED) * (theirs - x).norm(dim=2) + rounding
    agree = int(((ours - theirs).norm(dim=2) <= allowed).sum())  # a token's experts may differ where two nearly tie
    return None if 2 * agree > _PROBE_TOKENS else "a probe gave other results than its own forward"


def _rounds_activations(tree: Any) -> bool:
    return isinstance(tree, tuple) and (getattr(tree, "rounds", False) or any(map(_rounds_activations, tree)))
