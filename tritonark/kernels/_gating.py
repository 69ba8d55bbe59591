"""What lies between an expert's two products, as numbers, so that one compiled kernel serves every activation.

With `gate` at most `limit`, and `up` within it:

    SIGMOID        gate * sigmoid(slope * gate + cubic * gate ** 3) * (up + offset)
    NORMAL         gate * Phi(gate) * up, where Phi is the normal distribution
    SQUARED_RELU   max(gate, 0) ** 2, with no `up`

SIGMOID gives SwiGLU, gpt-oss's clamped form of it, and GeGLU with the tanh approximation. NORMAL is exact GeGLU.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from tritonark.kernels._calls import MoeCall

NONE, SIGMOID, NORMAL, SQUARED_RELU = range(4)
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)  # since (1 + tanh(x)) / 2 is sigmoid(2 x)


class Gating(NamedTuple):
    kind: Any = NONE
    slope: Any = 1.0
    cubic: Any = 0.0
    offset: Any = 0.0
    limit: Any = math.inf
    step: Any = 1  # from one gate to the next

    @property
    def parts(self) -> int:
        """Of w1's outputs, for each input of w2."""
        return 1 if self.kind == SQUARED_RELU else 2

    def __call__(self, both: torch.Tensor) -> torch.Tensor:
        """On [..., w1's outputs], in PyTorch."""
        if self.kind == SQUARED_RELU:
            return both.relu().square()
        gate, up = both.chunk(2, -1) if self.step == 1 else (both[..., ::2], both[..., 1::2])
        gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        argument = gate * (self.slope + self.cubic * gate * gate)
        share = torch.special.ndtr(gate) if self.kind == NORMAL else argument.sigmoid()
        return torch.mul(gate * share, up + self.offset)


ACTIVATIONS = {
    "silu": Gating(SIGMOID),
    "gelu": Gating(NORMAL),
    "gelu_tanh": Gating(SIGMOID, _TANH_SLOPE, 0.044715 * _TANH_SLOPE),
    "gpt_oss": Gating(SIGMOID, 1.702, offset=1.0, limit=7.0),
    "relu2": Gating(SQUARED_RELU),
}


def gating_for(activation: str, alpha: float | None, limit: float | None, interleaved: bool = False) -> Gating:
    own = ACTIVATIONS[activation]
    return own._replace(slope=alpha or own.slope, limit=limit or own.limit, step=1 + interleaved)


def gating_of(call: MoeCall) -> Gating:
    return gating_for(call.activation, call.alpha, call.limit, call.interleaved)
