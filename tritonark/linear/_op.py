"""The op behind `w4a16_linear`, `w4a8_linear` and `Int4Linear`."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch

from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import LinearCall
from tritonark.kernels._interface import Kernels
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.linear._backward import WithGradients
from tritonark.linear._shape import LinearShape
from tritonark.linear._validation import check_linear
from tritonark.plans._op import Op
from tritonark.plans._registration import register
from tritonark.weights import _layouts
from tritonark.weights._packed import PackedWeight


def in_layout(plan: Plan, weight: PackedWeight, layout: int) -> PackedWeight:
    """The weight as kernels read it. It is copied only if its tensors were moved to another kind of device by hand."""
    if weight.format.layout == layout:
        return weight
    format = weight.format._replace(layout=layout)
    forms = _layouts.forms_of(format, weight.scales.dtype)
    words, scales, zeros = (plan.empty(format.experts, *shape, dtype=dtype) for dtype, shape in forms)
    copy = PackedWeight(words, scales, zeros, weight.order, format)
    plan.in_torch(_rearrange, weight, copy)
    return copy


def _rearrange(weight: PackedWeight, copy: PackedWeight) -> None:
    arranged = _layouts.arranged(weight, copy.format.layout)
    for target, source in zip(copy.tensors[:3], arranged.tensors, strict=False):
        target.copy_(source)


class Linear(Op[LinearCall]):
    record = LinearCall

    def check(self, call: LinearCall) -> None:
        check_linear(call)

    def allocate(self, call: LinearCall) -> list[torch.Tensor]:
        return [call.x.new_empty(*call.x.shape[:-1], call.weight.format.outputs)]

    def length_axes(self, call: LinearCall) -> Mapping[str, Container[int]]:
        return dict.fromkeys(("x", "out"), range(call.x.ndim - 1))

    def shape_of(self, call: LinearCall) -> LinearShape:
        return LinearShape.of(call)

    def bind(
        self, plan: Plan, kernels: Kernels, call: LinearCall, settings: Settings, results: Sequence[Buffer]
    ) -> None:
        if kernels.space:
            kernels.space.check("linear", settings)
        if results[0].numel():
            bias, weight = call.bias and plan.contiguous(call.bias), in_layout(plan, call.weight, kernels.layout)
            call = call._replace(x=plan.matrix(call.x), bias=bias, weight=weight)
            kernels.linear(plan, call, settings, plan.matrix(results[0]))


LINEAR = Linear()
linear = register("_linear", LINEAR, WithGradients, config="", weight="w_")
