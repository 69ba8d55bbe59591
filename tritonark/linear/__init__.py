"""Linear layers with 4-bit weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from tritonark.autotune._lookup import launch_tuned
from tritonark.common import _checks
from tritonark.kernels import _dispatch
from tritonark.kernels._calls import PANELS_SCHEMA
from tritonark.kernels._shapes import LinearShape
from tritonark.linear import _graph_weights, _validation
from tritonark.plans import _warm_calls
from tritonark.plans._gradients import for_inference
from tritonark.weights import Int4Weight
from tritonark.weights._layouts import arranged
from tritonark.weights._panels import Panels

__all__ = ["w4a8_linear", "w4a16_linear"]


def w4a16_linear(
    x: torch.Tensor, weight: Int4Weight, bias: torch.Tensor | None = None, *, config: Mapping[str, int] | None = None
) -> torch.Tensor:
    """`x @ weight.dequantize().T + bias`, summed in float32 and returned in `x`'s dtype.

    Args:
        x: [..., K], in float16, bfloat16 or float32.
        weight: [N, K].
        bias: [N], in `x`'s dtype or float32.
        config: tile settings, for experts and tests. Its keys may change between releases.
    """
    return _linear(x, weight, bias, False, config)


def w4a8_linear(
    x: torch.Tensor, weight: Int4Weight, bias: torch.Tensor | None = None, *, config: Mapping[str, int] | None = None
) -> torch.Tensor:
    """`w4a16_linear` after rounding `x` to 8 bits, which is faster.

    Rounding is symmetric. Each row of `x` gets a scale for each of the weight's groups, or for every 128 inputs of a
    longer group. A row that holds NaN or infinity gives NaN.
    """
    return _linear(x, weight, bias, True, config)


def _linear(
    x: torch.Tensor, weight: Int4Weight, bias: torch.Tensor | None, rounds: bool, config: Mapping[str, int] | None
) -> torch.Tensor:
    if config is None and _dispatch.is_unobserved(x, bias):
        return _run(x, weight, bias, rounds, ())
    _validation.check_linear(x, weight, bias)
    settings = _checks.settings(config)
    out: torch.Tensor = _op(x, bias, rounds, list(settings), list(settings.values()), *weight._panels)
    return out


def _run(
    x: torch.Tensor, weight: Int4Weight, bias: torch.Tensor | None, rounds: bool, settings: tuple[tuple[str, int], ...]
) -> torch.Tensor:
    try:
        panels, setting = weight._panels, _warm_calls.setting_of(x)
        kind = (
            (rounds, settings, weight._shape, panels.slots, panels.block, panels.scales.dtype, panels.words.device),
            (x.shape, x.dtype, x.device, x.layout, panels.order is None),
            None if bias is None else (bias.shape, bias.dtype, bias.device, bias.layout),
            setting,
        )
    except _warm_calls.UNREADABLE:
        _validation.check_linear(x, weight, bias)
        raise
    warm, kernels = _warm_calls.plans.get(kind), setting[0]
    if warm is None or panels.layout != kernels.layout:
        _validation.check_linear(x, weight, bias)
        panels = arranged(panels, kernels.layout)
    if warm is None:
        out = x.new_empty(*x.shape[:-1], panels.outputs)
        launch = functools.partial(_first_run, kind, kernels, x, panels, bias, rounds, out)
        launch_tuned(launch, dict(settings), LinearShape.of(x, panels, rounds), kernels, x.device)
        return out
    run, shape = warm
    out = x.new_empty(*shape)
    run(x, panels, bias, out)
    return out


def _first_run(
    kind: object,
    kernels: _dispatch.Kernels,
    x: torch.Tensor,
    weight: Panels,
    bias: torch.Tensor | None,
    rounds: bool,
    out: torch.Tensor,
    settings: Mapping[str, int],
) -> None:
    run = kernels.bind_linear(x, weight, rounds, settings)
    run(x, weight, bias, out)
    _warm_calls.remember(kind, (run, tuple(out.shape)))


def _run_op(
    x: torch.Tensor, bias: torch.Tensor | None, rounds: bool, keys: list[str], values: list[int], *fields: Any
) -> torch.Tensor:
    """A captured graph may be given anything, so this checks again."""
    return _run(x, _graph_weights.weight_of(fields, False), bias, rounds, tuple(zip(keys, values, strict=True)))


_op = for_inference(
    _dispatch.register(
        "_linear",
        f"(Tensor x, Tensor? bias, bool rounds, str[] keys, int[] values, {PANELS_SCHEMA.format('w')}) -> Tensor",
        _run_op,
        lambda x, _bias, _rounds, _keys, _values, *fields: x.new_empty(*x.shape[:-1], Panels(*fields).outputs),
    )
)
