"""Lets PEFT's adapters attach to `Int4Linear`, and refuses those that would have to change a 4-bit weight.

PEFT has no registry of layers: it wraps those that are a `torch.nn.Linear`. Programs tell float layers from ours by
the same test, so ours pass it only while PEFT injects an adapter.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import wrapt
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

from tritonark.models._layers import EXPERT_MATRICES
from tritonark.models._quantize import around_conversion
from tritonark.nn import Int4Experts, Int4Linear


class _Linear(Int4Linear, torch.nn.Linear):  # type: ignore[misc]
    pass


def _refuse_experts(_: object) -> NoReturn:
    raise ValueError(
        "this adapter targets a mixture's experts, and 4-bit experts take no adapter. Leave them out of the adapter's "
        "targets, merge it before quantizing, or keep them in floats by adding 'experts' to quantize_model's skip"
    )


class _Experts(Int4Experts):
    """It lists the float matrices as parameters, or PEFT would pass over an adapter for them."""

    gate_up_proj = down_proj = property(_refuse_experts)


@contextlib.contextmanager
def _as_float_layers(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in model.modules():
            if (kind := type(layer)) in (Int4Linear, Int4Experts):  # a subclass may hold only a share of its layer
                stack.callback(setattr, layer, "__class__", kind)
                layer.__class__ = _Linear if kind is Int4Linear else _Experts
            for name in EXPERT_MATRICES if kind is Int4Experts else ():
                stack.callback(layer._parameters.pop, name)
                layer._parameters[name] = torch.nn.Parameter(torch.empty(0, 0, 0), requires_grad=False)
        yield


def _check_targets(model: torch.nn.Module, config: Any) -> None:
    layers = [f".{name}.weight" for name, layer in model.named_modules() if isinstance(layer, Int4Linear)]
    for target in getattr(config, "target_parameters", None) or ():
        if any(name.replace(".base_layer", "").endswith(f".{target}") for name in layers):
            raise ValueError(f"target_parameters has {target!r}, a 4-bit weight; name its layer in target_modules")


def _place_adapters(model: Any) -> None:
    """An offloaded layer's adapter stays on its device. transformers would load it to where the layer's weight is."""
    for name, wrapper in model.named_modules() if hasattr(model, "hf_device_map") else ():
        if isinstance(wrapper, BaseTunerLayer) and getattr(layer := wrapper.get_base_layer(), "_offloaded", None):
            parts = [part for part, child in model.get_submodule(name).named_children() if child is not layer]
            model.hf_device_map.update({f"{name}.{part}": layer.weight.device for part in parts})


@wrapt.patch_function_wrapper(BaseTuner, "inject_adapter")
def _inject_adapter(inject: Callable[..., None], tuner: Any, arguments: Any, keywords: Any) -> None:
    given = dict(zip(("model", "adapter_name"), arguments, strict=False)) | keywords
    _check_targets(given["model"], tuner.peft_config[given["adapter_name"]])
    with _as_float_layers(given["model"]):
        inject(*arguments, **keywords)
    _place_adapters(given["model"])


@around_conversion
@contextlib.contextmanager
def _kept_adapters(model: torch.nn.Module, layers: set[torch.nn.Module]) -> Iterator[None]:
    wrappers = {name: x for name, x in model.named_modules() if isinstance(x, BaseTunerLayer)}
    wrappers = {name: x for name, x in wrappers.items() if x.get_base_layer() in layers}
    for name, wrapper in wrappers.items():
        if hasattr(wrapper, "parameter_name"):
            raise ValueError(
                f"{name} has an adapter on its {wrapper.parameter_name}, which must then stay in floats; merge the "
                f"adapter first, or add {name.rpartition('.')[2]!r} to skip"
            )
    yield
    for name, wrapper in wrappers.items():
        if getattr(wrapper, "fan_in_fan_out", False):  # GPT-2's weights were transposed
            for module in model.get_submodule(name).modules():
                if "fan_in_fan_out" in vars(module):
                    vars(module)["fan_in_fan_out"] = False


# DoRA and PiSSA read a quantized layer's values by `dequantize`, if it has a `W_q`.
Int4Linear.W_q = Int4Linear.weight  # type: ignore[attr-defined]
Int4Linear.dequantize = lambda layer: layer.weight._floats()  # type: ignore[attr-defined]
