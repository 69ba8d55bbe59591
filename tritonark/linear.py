"""Linear layers with 4-bit weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tritonark import _checks, _dispatch, _linear_checks
from tritonark._calls import PANELS_SCHEMA, LinearRun
from tritonark._gradients import for_inference
from tritonark.weights import Int4Weight
from tritonark.weights._panels import Panels

__all__ = ["w4a8_linear", "w4a16_linear"]

# Small models decode at the speed of their calls, so each kind of call is checked and planned only once.
_warm_calls: dict[object, tuple[LinearRun, tuple[int, ...]]] = {}
_MOST_WARM_CALLS = 4096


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
        try:
            panels = weight._panels
            kind = (
                (rounds, weight._shape, panels.slots, panels.block, panels.words.device),
                (x.shape, x.dtype, x.device, x.layout),
                None if bias is None else (bias.shape, bias.dtype, bias.device, bias.layout),
                _dispatch.kernels_for(x),
                torch.get_num_threads(),
            )
        except (AttributeError, RuntimeError):  # not a weight, or not a dense tensor: the checks say so
            _linear_checks.check_linear(x, weight, bias)
            raise
        if (warm := _warm_calls.get(kind)) is None:
            _linear_checks.check_linear(x, weight, bias)
            if len(_warm_calls) >= _MOST_WARM_CALLS:
                _warm_calls.clear()
            warm = _warm_calls[kind] = _bind(x, panels, rounds, {})
        run, shape = warm
        out = x.new_empty(*shape)
        run(x, panels, bias, out)
        return out
    _linear_checks.check_linear(x, weight, bias)
    settings = _checks.settings(config)
    return _op(x, bias, rounds, list(settings), list(settings.values()), *weight._panels)  # type: ignore[no-any-return]


def _bind(
    x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int]
) -> tuple[LinearRun, tuple[int, ...]]:
    return _dispatch.kernels_for(x).bind_linear(x, weight, rounds, settings), (*x.shape[:-1], weight.outputs)


def _run_op(
    x: torch.Tensor, bias: torch.Tensor | None, rounds: bool, keys: list[str], values: list[int], *fields: Any
) -> torch.Tensor:
    weight = Panels(*fields).contiguous()
    run, shape = _bind(x, weight, rounds, dict(zip(keys, values, strict=True)))
    out = x.new_empty(*shape)
    run(x, weight, bias, out)
    return out


_op = for_inference(
    _dispatch.register(
        "_linear",
        f"(Tensor x, Tensor? bias, bool rounds, str[] keys, int[] values, {PANELS_SCHEMA.format('w')}) -> Tensor",
        _run_op,
        lambda x, _bias, _rounds, _keys, _values, *fields: x.new_empty(*x.shape[:-1], Panels(*fields).outputs),
    )
)
