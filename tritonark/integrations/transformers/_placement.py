"""Finds the layer of a model that each quantized tensor belongs to, from the names alone."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from tritonark.integrations._staging import TIED
from tritonark.integrations.transformers._matrices import Matrix, fields_of, required_fields
from tritonark.integrations.transformers._schemes import Scheme
from tritonark.models import _experts, _layers

_GATE, _UP, _DOWN = _ROLES = ("gate_proj", "up_proj", "down_proj")
_EXPERT_ROLES = {**{role: role for role in _ROLES}, "w1": _GATE, "w3": _UP, "w2": _DOWN}
_SAVED_ROLES = {"weight": ("weight",), "w1": (_layers.EXPERT_MATRICES[0], _UP), "w2": (_DOWN,)}
_FLOAT_MATRICES = ("weight", *_layers.EXPERT_MATRICES)
_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")

Slot = str | tuple[int, str]  # a layer's parameter, or an expert and one of _ROLES


class Placed(NamedTuple):
    """Where a checkpoint keeps one layer."""

    weights: list[list[list[Matrix]]]  # for each of the layer's weights, each expert's parts
    biases: list[list[str]]  # for each of those likewise, end to end; or nothing
    keys: list[str]  # all that must be read, the values first
    is_in_order: bool = True  # else outputs lie as in the float layer: see `_layers.in_order`

    @property
    def values(self) -> int:
        return sum(math.prod(matrix.shape) for experts in self.weights for parts in experts for matrix in parts)


def renamed(key: str, conversions: Sequence[Any]) -> str:
    return rename_source_key(key, [each for each in conversions if isinstance(each, WeightRenaming)], [])[0]


class _Names:
    """Translates a checkpoint's names to a model's, as transformers would."""

    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        self.modules: dict[str, torch.nn.Module] = dict(model.named_modules(remove_duplicate=False))
        self.tensors, self._prefix = set(model.state_dict()), f"{model.base_model_prefix}."
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        self._converters = [each for each in conversions if isinstance(each, WeightConverter)]

    def readings(self, key: str) -> list[str]:
        return [*self._with_prefixes(renamed(key, self._renamings)), *self._with_prefixes(key)]

    def _with_prefixes(self, name: str) -> tuple[str, ...]:
        return name, self._prefix + name, name.removeprefix(self._prefix)

    def converts(self, key: str) -> bool:
        """Whether transformers would make other tensors of it. A pattern may also match a name by chance."""
        name, pattern = rename_source_key(key, self._renamings, self._converters)
        return pattern is not None and not self.tensors.isdisjoint(self._with_prefixes(name))

    def slot_of(self, key: str) -> tuple[str, Slot] | None:
        """The layer, and the place in it, of the float matrix called `key`."""
        for name in self.readings(key):
            if name in self.tensors and not self.converts(key):
                layer, _, parameter = name.rpartition(".")
                return layer, parameter
            if (match := _ONE_EXPERT.fullmatch(name)) and match[3] in _EXPERT_ROLES:
                layer = match[1]
                if layer in self.modules and _layers.are_experts(self.modules[layer]):
                    return layer, (int(match[2]), _EXPERT_ROLES[match[3]])
        return None


def saved_layers(keys: Collection[str]) -> list[str]:
    """Those that are in tritonark's own form."""
    return [key.rsplit(".", 2)[0] for key in keys if key.endswith((".weight.format", ".w1.format"))]


def conversions_for(model: Any, keys: Collection[str], conversions: list[Any]) -> list[Any]:
    """A model that knows it is quantized saves under its own names, and marks each matrix that is gone.

    Those names need no conversion, unless another class loads them, as a multimodal model's text half does.
    """
    if not (marks := [key for layer in saved_layers(keys) for x in _FLOAT_MATRICES if (key := f"{layer}.{x}") in keys]):
        return conversions
    if any(map(_Names(model, ()).slot_of, marks)):
        return []
    return [each for each in conversions if isinstance(each, WeightRenaming)]


def _float_name(stem: str, scheme: Scheme | None, names: _Names) -> str:
    layer, _, last = stem.rpartition(".")
    if scheme is None:
        options = [f"{layer}.{name}" for name in _SAVED_ROLES.get(last, (last,))]
        return next(filter(names.slot_of, options), options[0])
    is_stacked = last in _layers.EXPERT_MATRICES and not names.slot_of(f"{stem}.weight")
    return stem if is_stacked else f"{stem}.weight"


def _layout_of(layer: torch.nn.Module, name: str, slots: Collection[Slot]) -> list[list[list[tuple[Slot, torch.Size]]]]:
    """The slots that a layer needs filled and their shapes, arranged as `Placed.weights`."""
    if isinstance(layer, torch.nn.Embedding):
        return [[[("weight", layer.weight.shape)]]]
    if not (shapes := [matrix.shape for matrix in _layers.matrices_of(layer)]):
        if _layers.are_experts(layer):
            raise ValueError(f"this checkpoint cannot be served: {_experts.unserved(name, layer)}")
        raise ValueError(
            f"{name} is quantized, but it is a {type(layer).__name__}; only linear layers and embeddings can be"
        )
    if len(shapes) == 1:
        return [[[("weight", shapes[0])]]]
    design = _experts.design_of(layer)
    if all(isinstance(slot, str) for slot in slots):
        return [[[pair]] for pair in zip(design.matrices, shapes, strict=True)]
    count, down = shapes[1][0], shapes[1][1:]
    return [
        [[((expert, role), down[::-1]) for role in (_GATE, _UP)[-design.gating.parts :]] for expert in range(count)],
        [[((expert, _DOWN), down)] for expert in range(count)],
    ]


def _expert_biases(
    name: str, layer: torch.nn.Module, weights: list[list[list[Matrix]]], scheme: Scheme | None
) -> list[list[str]]:
    """The keys that experts with biases must have."""
    design, stems = _experts.design_of(layer), [[x.stem for parts in experts for x in parts] for experts in weights]
    if scheme is None:
        return [[f"{stems[0][0].removesuffix('.w1')}.bias{number}"] for number in (1, 2) if design.biases]
    if (is_stacked := len(weights[0][0][0].shape) == 3) and design.transposed and scheme.layout != "mxfp4":
        raise ValueError(f"{name} is stored as one quantized stack, which for its kind may or may not be transposed")
    return [[f"{stem}{'_' if is_stacked else '.'}bias" for stem in each] for each in stems if design.biases]


def _placed_experts(
    name: str, layer: torch.nn.Module, placed: Placed, present: Collection[str], scheme: Scheme | None
) -> Placed:
    biases = _expert_biases(name, layer, placed.weights, scheme)
    keys = list(dict.fromkeys([*placed.keys, *(key for each in biases for key in each)]))
    if missing := [key for key in keys if key not in present]:
        raise ValueError(f"the checkpoint lacks {', '.join(missing[:8])}")
    return Placed(placed.weights, biases, keys, scheme is None or len(placed.weights[0][0][0].shape) == 2)


def _mxfp4_layers(keys: Collection[str], scheme: Scheme, names: _Names) -> dict[str, Placed]:
    """gpt-oss has only its experts in MXFP4, and stacks them."""
    placed, ending = {}, f".{_DOWN}_blocks"
    for owner in (key.removesuffix(ending) for key in keys if key.endswith(ending)):
        name = next((each for each in names.readings(owner) if each in names.modules), None)
        if name is None or not _layers.are_experts(layer := names.modules[name]):
            raise ValueError(f"the checkpoint has {owner}{ending}, but the model has no experts of that name")
        weights = [[[Matrix(f"{owner}.{slot}", tuple(shape))]] for [[(slot, shape)]] in _layout_of(layer, name, ())]
        wanted = [f"{matrix.stem}_{field}" for [[matrix]] in weights for field in fields_of(scheme)]
        placed[name] = _placed_experts(name, layer, Placed(weights, [], wanted), keys, scheme)
    return placed


def _placed(
    name: str, layer: torch.nn.Module, stems: dict[Slot, str], fields: dict[str, set[str]], scheme: Scheme | None
) -> Placed:
    layout, unused = _layout_of(layer, name, stems), dict(stems)

    def matrix(slot: Slot, shape: torch.Size) -> Matrix:
        if (stem := unused.pop(slot, None)) is None:
            what = slot if isinstance(slot, str) else f"{slot[1]} of expert {slot[0]}"
            raise ValueError(f"the checkpoint has no quantized {what} for {name}; a layer must be quantized whole")
        if missing := [
            f"{stem}.{field}" for field in required_fields(scheme, stem, fields[stem]) if field not in fields[stem]
        ]:
            raise ValueError(f"the checkpoint lacks {', '.join(missing)}")
        if others := fields[stem] - {*fields_of(scheme, fields[stem]), "bias"}:
            raise ValueError(f"the checkpoint has {stem}.{min(others)}, which is no part of its 4-bit format")
        return Matrix(stem, tuple(shape))

    weights = [[[matrix(*pair) for pair in parts] for parts in experts] for experts in layout]
    if unused:
        raise ValueError(f"the checkpoint has {min(unused.values())}, for which {name} has no place")
    keys = [f"{stem}.{field}" for stem in stems.values() for field in (*fields_of(scheme, fields[stem]), "bias")]
    keys = [key for key in keys if (parts := key.rpartition("."))[2] in fields[parts[0]]]
    if len(weights) > 1:
        present = (
            {f"{stem}.{field}" for stem, own in fields.items() for field in own} if _layers.names_of(layer)[1] else keys
        )
        return _placed_experts(name, layer, Placed(weights, [], keys), present, scheme)
    owner = stems["weight"] if scheme else stems["weight"].removesuffix(".weight")
    if "bias" in fields[owner]:
        return Placed(weights, [[f"{owner}.bias"]], [*keys, f"{owner}.bias"])
    if getattr(layer, "bias", None) is not None:
        raise ValueError(f"the checkpoint lacks {owner}.bias")
    return Placed(weights, [], keys)


def place(model: Any, keys: Collection[str], scheme: Scheme | None, conversions: Sequence[Any]) -> dict[str, Placed]:
    """The quantized layers, by name. Each is whole, and no quantized tensor is left over."""
    names = _Names(model, conversions)
    is_mxfp4 = scheme is not None and scheme.layout == "mxfp4"
    placed = _mxfp4_layers(keys, scheme, names) if scheme and is_mxfp4 else _layers_of(model, keys, scheme, names)
    if not placed:
        raise ValueError(
            f"the checkpoint is labelled as quantized, but no tensor's name ends in {fields_of(scheme)[0]}"
        )
    _refuse_strays(set(keys).difference(*(layer.keys for layer in placed.values())), placed, names)
    return placed | _tied_to(placed, model, keys, names)


def tied_embeddings(model: Any, keys: Collection[str], conversions: Sequence[Any]) -> list[str]:
    """Those whose rows are in the quantized output head."""
    if not (stems := [key.removesuffix(TIED) for key in keys if key.endswith(TIED)]):
        return []
    names = _Names(model, conversions)
    return [place[0] for stem in stems if (place := names.slot_of(f"{stem}.weight"))]


def _layers_of(model: Any, keys: Collection[str], scheme: Scheme | None, names: _Names) -> dict[str, Placed]:
    quantized = fields_of(scheme)
    fields: dict[str, set[str]] = defaultdict(set)
    for stem, _, field in (key.rpartition(".") for key in keys):
        fields[stem].add(field)

    layers: dict[str, dict[Slot, str]] = defaultdict(dict)
    for stem in sorted(fields):
        found = [f"{stem}.{field}" for field in quantized if field in fields[stem]]
        if not found or names.tensors.intersection(names.readings(found[0])):
            continue
        if place := names.slot_of(_float_name(stem, scheme, names)):
            if (other := layers[place[0]].setdefault(place[1], stem)) != stem:
                raise ValueError(f"the checkpoint has both {other} and {stem}, which are the same matrix")
        elif names.converts(_float_name(stem, scheme, names)):
            raise ValueError(
                f"the checkpoint has a quantized {stem}, which transformers splits, joins or reorders as it loads "
                f"{type(model).__name__}; that is served only in floats. Quantize the float model with quantize_model"
            )
        elif not any(re.search(pattern, found[0]) for pattern in model._keys_to_ignore_on_load_unexpected or ()):
            is_activation = found == [f"{stem}.scales"] and scheme is not None and scheme.layout == "awq"
            raise ValueError(
                f"the checkpoint has {found[0]}, but {type(model).__name__} has no linear layer or expert of that name"
                + ". AWQ's scaled activations are not served" * is_activation
            )
    return {name: _placed(name, names.modules[name], stems, fields, scheme) for name, stems in layers.items()}


def _tied_to(placed: dict[str, Placed], model: Any, keys: Collection[str], names: _Names) -> dict[str, Placed]:
    """Blocks that a model uses several times are stored once, under their first name."""
    ties = {x.removesuffix(".weight"): y.removesuffix(".weight") for x, y in model.all_tied_weights_keys.items()}
    ties = {x: y for x, y in ties.items() if y in placed and isinstance(names.modules[y], torch.nn.Linear)}
    stored = {reading for key in keys for reading in names.readings(key)} if ties else set()
    return {
        target: placed[source]
        for target, source in ties.items()
        if isinstance(names.modules.get(target), torch.nn.Linear)
        and target not in placed
        and f"{target}.weight" not in stored
    }


def _refuse_strays(keys: Collection[str], layers: Collection[str], names: _Names) -> None:
    """transformers is told to pass over all that lies under a quantized layer, so it will not report these."""
    for key in sorted(keys):
        readings = names.readings(key)
        for parts in (reading.split(".") for reading in [x for x in readings if x in names.tensors][:1] or readings):
            for depth in range(1, len(parts)):
                if ".".join(parts[:depth]) in layers and ".".join(parts[depth:]) not in _FLOAT_MATRICES:
                    raise ValueError(f"the checkpoint has {key}, for which a 4-bit layer has no place")
