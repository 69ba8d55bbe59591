"""What calibration keeps of a layer's inputs, and how it then rounds that layer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn import Module

from tritonark.models import _experts, _layers
from tritonark.weights import Int4Weight, _gptq
from tritonark.weights._integers import Integers, joined, select_outputs
from tritonark.weights._rounding import Grid

_FLOATS_AT_ONCE = 1 << 24  # of the experts that are rounded together


def _rows(x: torch.Tensor) -> torch.Tensor:
    """Those that are finite, in float32."""
    rows = (
        (torch.cat(x.unbind()) if x.is_nested else x).flatten(0, -2 if x.ndim > 1 else 0).float().view(-1, x.size(-1))
    )
    return rows if (is_finite := rows.sum(1).isfinite()).all() else rows[is_finite]


class LinearStatistics:
    def __init__(self, layer: Module) -> None:
        [self.matrix] = _layers.matrices_of(layer)
        self.hessian: torch.Tensor | None = None
        self.count = 0

    def add(self, x: torch.Tensor, *_: Any) -> None:
        rows = _rows(x)
        products, self.count = rows.T @ rows, self.count + len(rows)
        self.hessian = products if self.hessian is None else self.hessian.add_(products)

    def is_like(self, other: LinearStatistics) -> bool:
        assert self.hessian is not None and other.hessian is not None
        alike = self.matrix.dtype == other.matrix.dtype and self.hessian.device == other.hessian.device
        return alike and self.count == other.count and torch.equal(self.hessian, other.hessian)


def fit_together(layers: Sequence[LinearStatistics], grid: Grid) -> list[Int4Weight]:
    """Layers that had the same inputs, as Q, K and V do."""
    matrix, hessian = torch.cat([each.matrix.detach() for each in layers]), layers[0].hessian
    assert hessian is not None
    integers = _gptq.fit(matrix[None], hessian[None], hessian.new_tensor([layers[0].count]), grid)
    outputs = torch.arange(len(matrix), device=matrix.device).split([len(each.matrix) for each in layers])
    return [Int4Weight._of(select_outputs(integers, own), False) for own in outputs]


class ExpertStatistics:
    """Keeps the rows themselves, which are far smaller than every expert's Hessians."""

    def __init__(self, layer: Module) -> None:
        self._matrices, self._design = [x.detach() for x in _layers.matrices_of(layer)], _experts.design_of(layer)
        self._bias = getattr(layer, self._design.biases[0]) if self._design.biases else None
        self._calls: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        self.count = 0

    def add(self, x: torch.Tensor, ids: Any = None, weights: Any = None) -> None:
        x = x.flatten(0, -2)
        if ids is None:  # see `Int4Experts.forward`
            experts, chosen = len(self._matrices[0]), x.any(1)
            ids = torch.arange(experts, device=x.device).repeat_interleave(len(x) // experts)[chosen]
            x, weights = x[chosen], torch.ones_like(ids)
        self._calls.append((x.clone(), *(each.reshape(len(x), -1 if len(x) else 1) for each in (ids, weights))))  # type: ignore[arg-type]
        self.count += len(x)

    def _inputs_of(self, expert: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Of its two products. Each row counts as much as the routing weighs it."""
        parts = [
            (x[chosen[0]], weights[chosen])
            for x, ids, weights in self._calls
            for chosen in [torch.where(ids == expert)]
        ]
        x, weights = (torch.cat(each).float() for each in zip(*parts, strict=True))
        both = x @ self._matrices[0][expert].float().T
        inner = self._design.gating(both if self._bias is None else both + self._bias[expert])
        return _rows(x * weights[:, None]), _rows(inner * weights[:, None])

    def _fitted(self, experts: range, grid: Grid) -> Iterator[Integers]:
        for matrix, inputs in zip(self._matrices, zip(*map(self._inputs_of, experts), strict=True), strict=True):
            hessians = torch.stack([rows.T @ rows for rows in inputs])
            yield _gptq.fit(
                matrix[experts.start : experts.stop], hessians, hessians.new_tensor([*map(len, inputs)]), grid
            )

    def fit(self, grid: Grid) -> list[Int4Weight]:
        experts = len(self._matrices[0])
        step = max(1, _FLOATS_AT_ONCE // max(x.shape[2] * sum(x.shape[1:]) for x in self._matrices))
        runs = [[*self._fitted(range(first, min(first + step, experts)), grid)] for first in range(0, experts, step)]
        return [Int4Weight._of(joined([[run] for run in each]), True) for each in zip(*runs, strict=True)]
