"""Linear layers with 4-bit weights."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.common import _checks
from tritonark.kernels._calls import LinearCall
from tritonark.linear import (
    _op,
    _tuning,  # noqa: F401  (it registers with the tuner)
    _validation,
)
from tritonark.weights import Int4Weight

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
    _validation.check_weight("weight", weight, 2)
    return _op.linear(LinearCall(x, bias, rounds, _checks.settings(config), weight._packed))[0]
