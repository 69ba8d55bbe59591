"""A linear call without its tensors: what the tuner, its cache and a file of shapes know of it.

Files store these fields by name: see `written` in autotune/_ops.py. docs/tuning.md describes each.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from tritonark.common._checks import DTYPE_NAMES
from tritonark.common._sizes import power_of_two
from tritonark.kernels._calls import LinearCall
from tritonark.weights._integers import INT8
from tritonark.weights._packed import PackedWeight


class LinearShape(NamedTuple):
    tokens: int
    in_features: int
    out_features: int
    group_size: int  # at most 128: kernels take a longer group in blocks
    dtype: str
    scale_dtype: str
    act_dtype: str | None = None
    act_order: bool = False
    weight_dtype: str = "int4"

    @classmethod
    def of(cls, call: LinearCall) -> LinearShape:
        x, weight = call.x, call.weight
        return cls(x.shape[:-1].numel(), weight.format.inputs, weight.format.outputs, *numerics(x, weight, call.rounds))

    @property
    def op(self) -> str:
        return "linear"

    @property
    def is_empty(self) -> bool:
        return not self.tokens

    @property
    def rows(self) -> int:
        """That one matrix multiplies."""
        return self.tokens

    def bucket(self) -> LinearShape:
        return self._replace(tokens=power_of_two(self.tokens))


def numerics(x: torch.Tensor, weight: PackedWeight, rounds: bool) -> tuple[int, str, str, str | None, bool, str]:
    act_dtype = "int8" if rounds else None
    return (
        weight.format.block,
        DTYPE_NAMES[x.dtype],
        DTYPE_NAMES[weight.scales.dtype],
        act_dtype,
        weight.order is not None and weight.format.coding != INT8,
        weight.format.weight_dtype,
    )
