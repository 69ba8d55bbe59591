"""The op behind `fused_moe` and `Int4Experts`."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch

from tritonark.common._sizes import ceil_div, smallest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import MoeCall
from tritonark.kernels._interface import Kernels
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.linear._op import in_layout
from tritonark.moe._shape import MoeShape
from tritonark.moe._validation import check_moe
from tritonark.plans._op import Op
from tritonark.plans._registration import register


class Moe(Op[MoeCall]):
    record = MoeCall

    def check(self, call: MoeCall) -> None:
        check_moe(call)

    def allocate(self, call: MoeCall) -> list[torch.Tensor]:
        return [call.x.new_empty(call.x.shape)]

    def length_axes(self, call: MoeCall) -> Mapping[str, Container[int]]:
        return dict.fromkeys(("x", "topk_weights", "topk_ids", "out"), range(call.x.ndim - 1))

    def shape_of(self, call: MoeCall) -> MoeShape:
        return MoeShape.of(call)

    def bind(self, plan: Plan, kernels: Kernels, call: MoeCall, settings: Settings, results: Sequence[Buffer]) -> None:
        """A long input is taken in pieces, which share their scratch."""
        if kernels.space:
            kernels.space.check("moe", settings)
        if not call.topk_ids.numel():
            plan.in_torch(torch.Tensor.zero_, *results)
            return
        matrices = [plan.matrix(x) for x in (call.x, call.topk_weights, call.topk_ids, *results)]
        call = call._replace(w1=in_layout(plan, call.w1, kernels.layout), w2=in_layout(plan, call.w2, kernels.layout))
        tokens, step = matrices[0].shape[0], kernels.moe_tokens(call)
        for first in range(0, int(ceil_div(tokens, step)) * step, step):
            x, weights, ids, out = (each.narrow(0, first, smallest(tokens - first, step)) for each in matrices)
            with plan.temporary_scratch():
                kernels.moe(plan, call._replace(x=x, topk_weights=weights, topk_ids=ids), settings, out)


MOE = Moe()
moe = register("_moe", MOE, config="")
