"""Makes weights of the tensors that a compiled graph passes to an op."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tritonark.plans import _warm_calls
from tritonark.weights import Int4Weight
from tritonark.weights._panels import Panels


def weight_of(fields: Sequence[Any], has_experts: bool) -> Int4Weight:
    """Checking the tensors takes longer than a small product, so each kind of them is checked once."""
    tensors = fields[:3] if fields[3] is None else fields[:4]
    kind = (has_experts, *fields[4:], *[(x.shape, x.dtype, x.device, x.is_contiguous()) for x in tensors])
    if shape := _warm_calls.plans.get(kind):
        return Int4Weight._around(tuple.__new__(Panels, fields), shape, fields[7])
    weight = Int4Weight._from_graph(fields, has_experts)
    if all(x.is_contiguous() for x in tensors):
        _warm_calls.remember(kind, weight._shape)
    return weight
