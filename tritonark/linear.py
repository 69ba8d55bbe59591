"""Linear layers with 4-bit weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from tritonark import _checks, _dispatch, _linear_checks
from tritonark._calls import PANELS_SCHEMA
from tritonark._gradients import for_inference
from tritonark.weights import Int4Weight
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
    _linear_checks.check_linear(x, weight, bias)
    settings, panels = _checks.settings(config), weight._panels
    if _dispatch.is_unobserved(x, bias):
        return _run(x, panels, bias, rounds, settings)
    return _op(x, bias, rounds, list(settings), list(settings.values()), *panels)[0]  # type: ignore[no-any-return]


def _run(
    x: torch.Tensor, weight: Panels, bias: torch.Tensor | None, rounds: bool, settings: Mapping[str, int]
) -> torch.Tensor:
    out = _new_output(x, weight.outputs)
    _dispatch.kernels_for(x).linear(x, weight, bias, rounds, settings, out)
    return out


def _new_output(x: torch.Tensor, outputs: int) -> torch.Tensor:
    *rows, _ = x.shape
    return x.new_empty(*rows, outputs)


def _run_op(
    x: torch.Tensor, bias: torch.Tensor | None, rounds: bool, keys: list[str], values: list[int], *panels: Any
) -> list[torch.Tensor]:
    return [_run(x, Panels(*panels).contiguous(), bias, rounds, dict(zip(keys, values, strict=True)))]


_op = for_inference(
    _dispatch.register(
        "_linear",
        f"(Tensor x, Tensor? bias, bool rounds, str[] keys, int[] values, {PANELS_SCHEMA.format('w')}) -> Tensor[]",
        _run_op,
        lambda x, _bias, _rounds, _keys, _values, *panels: [_new_output(x, Panels(*panels).outputs)],
    )
)
