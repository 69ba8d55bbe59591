"""An MoE call without its tensors: what the tuner, its cache and a file of shapes know of it.

Files store these fields by name: see `written` in autotune/_ops.py. docs/tuning.md describes each.
"""

from __future__ import annotations

from typing import NamedTuple

from tritonark.common._sizes import ceil_div, power_of_two
from tritonark.kernels._calls import MoeCall
from tritonark.linear._shape import numerics


class MoeShape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    group_size: int
    dtype: str
    scale_dtype: str
    act_dtype: str | None = None
    act_order: bool = False
    weight_dtype: str = "int4"
    gated: bool = True
    biased: bool = False

    @classmethod
    def of(cls, call: MoeCall) -> MoeShape:
        tokens, top_k = call.x.shape[:-1].numel(), call.topk_ids.shape[-1]
        hidden, inner = call.w1.format.inputs, call.w2.format.inputs
        gated, biased = call.w1.format.outputs != inner, call.bias1 is not None or call.bias2 is not None
        own = numerics(call.x, call.w1, call.rounds)
        return cls(tokens, call.w1.format.experts, top_k, hidden, inner, *own, gated, biased)

    @property
    def op(self) -> str:
        return "moe"

    @property
    def is_empty(self) -> bool:
        return not (self.tokens and self.top_k)

    @property
    def rows(self) -> int:
        """That one expert multiplies, on average."""
        return ceil_div(self.tokens * self.top_k, self.experts)

    def bucket(self) -> MoeShape:
        return self._replace(tokens=power_of_two(self.tokens))
