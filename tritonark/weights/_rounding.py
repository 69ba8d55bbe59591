"""Rounds float weights to the nearest level of each group. The levels span the group, or a range that is searched."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tritonark.weights._integers import WHOLE_ROW, Integers, coding_of, group_count, pack, word_count

_VALUES_AT_ONCE = 1 << 20
_SHRINKS = (0.92, 0.84, 0.76)  # of a group's range, at 4 bits
_STEPS = (0.24, 0.12, 0.06, 0.03)  # then tried either way from the best, for each end of the range


class Grid(NamedTuple):
    """How a weight is to be rounded."""

    group_size: int
    symmetric: bool
    bits: int = 4

    @property
    def top(self) -> int:
        return int(2**self.bits - 1)

    def size_for(self, inputs: int) -> int:
        return inputs if self.group_size == WHOLE_ROW else min(self.group_size, inputs)

    def grouped(self, x: torch.Tensor) -> torch.Tensor:
        """[..., K] to float32 [..., groups, size], padded with zeros."""
        size = self.size_for(x.shape[-1])
        return torch.unflatten(F.pad(x.float(), (0, -x.shape[-1] % size)), -1, (-1, size))


def divisors_of(scales: torch.Tensor) -> torch.Tensor:
    return torch.where(scales == 0, 1, scales.float())


def nearest(groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, grid: Grid) -> torch.Tensor:
    return (groups / divisors_of(scales)[..., None]).round_().add_(zeros[..., None]).clamp_(0, grid.top)


def _round_up_to(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A scale that was rounded down would clip its group's extremes."""
    rounded = x.to(dtype)
    return torch.where(rounded < x, rounded.nextafter(torch.full_like(rounded, torch.inf)), rounded)


def _levels(ends: torch.Tensor, dtype: torch.dtype, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    """The scales and zero points that span those ends. They are found on the CPU: some Intel GPUs have no float64."""
    low, (below, above) = ends[0], ends.cpu().double()
    if not (above - below).isfinite().all():
        raise ValueError("weight holds NaN or infinity; it must be finite")
    span = 2 * torch.maximum(above, -below) if grid.symmetric else above - below
    scales = _round_up_to(span / grid.top, dtype).to(low.device)
    if grid.symmetric:
        return scales, torch.full_like(low, 2 ** (grid.bits - 1))
    return scales, (-low / divisors_of(scales)).round().clamp_(0, grid.top)


def levels_for(
    groups: torch.Tensor, dtype: torch.dtype, grid: Grid, importance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """With `importance`, grouped likewise, each range is the one with the least squared error, weighted by that."""
    ends = torch.stack([groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)])
    if importance is None:
        return _levels(ends, dtype, grid)
    unit = divisors_of(ends.abs().amax(0))  # so that squares stay in range

    def loss_of(shares: torch.Tensor) -> torch.Tensor:
        scales, zeros = _levels(ends * shares, dtype, grid)
        errors = nearest(groups, scales, zeros, grid).sub_(zeros[..., None]).mul_(scales[..., None]).sub_(groups)
        return errors.div_(unit[..., None]).square_().mul_(importance).sum(-1)

    def better(best: torch.Tensor, least: torch.Tensor, shares: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        loss = loss_of(shares)
        return torch.where(loss < least, shares, best), loss.minimum(least)

    best, fineness = torch.ones_like(ends), 15 / grid.top
    least = loss_of(best)
    for shrink in _SHRINKS:
        best, least = better(best, least, torch.full_like(best, 1 - (1 - shrink) * fineness))
    for step, end, sign in itertools.product(_STEPS, torch.eye(2, device=ends.device), (-1, 1)):
        move = end.view(2, *[1] * unit.ndim) * (sign * step * fineness)
        best, least = better(best, least, best + move)
    return _levels(ends * best, dtype, grid)


def quantize(weight: torch.Tensor, grid: Grid, importance: torch.Tensor | None = None) -> Integers:
    """`weight` is [E, N, K], and `importance` [E, K]. A few rows are read at a time, so no float32 copy is made."""
    experts, outputs, inputs = weight.shape
    words = weight.new_empty(experts, outputs, word_count(inputs, grid.bits), dtype=torch.int32)
    scales = weight.new_empty(experts, outputs, group_count(inputs, grid.group_size))
    zeros, step = torch.empty_like(scales, dtype=torch.uint8), max(1, _VALUES_AT_ONCE // inputs)
    for expert in range(0 if weight.is_meta else experts):
        own = None if importance is None else grid.grouped(importance[expert] / divisors_of(importance[expert].max()))
        for first in range(0, outputs, step):
            rows = (expert, slice(first, first + step))
            groups = grid.grouped(weight[rows])
            scales[rows], zeros[rows] = levels = levels_for(groups, weight.dtype, grid, own)
            words[rows] = pack(nearest(groups, *levels, grid).flatten(1)[:, :inputs].to(torch.uint8), grid.bits)
    return Integers(words, scales, zeros, None, inputs, grid.group_size, coding_of(grid.bits))
