"""Rounds a weight so that its outputs change least, by GPTQ (Frantar et al., arXiv:2210.17323).

The error of a row's outputs is e H e, where e is the error of its weights and H, the *Hessian*, holds the mean products
of the layer's inputs. Inputs are rounded one after another, largest first, and those still to come make up for each
one's error. Scales and zero points are chosen beforehand, so the result needs no reordering.
"""

from __future__ import annotations

import torch

from tritonark.weights._integers import Integers, coding_of, pack, regular_groups
from tritonark.weights._rounding import Grid, divisors_of, levels_for

_BLOCK = 64  # inputs whose errors reach the later ones in one product
_DAMPING = 0.01  # of the diagonal's mean
_DOUBT = 0.25  # see `_steadied`
_VALUES_AT_ONCE = 1 << 20


def _steadied(hessians: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """[E, K, K] with a mean diagonal of about 1, from sums over `counts` [E] rows.

    Few rows show correlations that are not there, so those shrink by rows / (rows + _DOUBT * K). With no rows, or none
    that are finite, what is left is the identity, and so rounding to nearest.
    """
    inputs, sizes = hessians.shape[1], hessians.diagonal(0, 1, 2).mean(1)
    is_known = (hessians.isfinite().all(2).all(1) & sizes.isfinite() & (sizes > 0))[:, None, None]
    hessians = torch.where(is_known, hessians / sizes[:, None, None], 0)
    diagonal, trust = hessians.diagonal(0, 1, 2).clone(), counts / (counts + _DOUBT * inputs)
    hessians *= trust[:, None, None]
    hessians.diagonal(0, 1, 2).copy_(diagonal + _DAMPING + 1 / (counts[:, None] + 1))
    return hessians


def _feedback(hessians: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """H = U D U.T with U unit upper triangular. Returns U, and D: what each input's own rounding error costs.

    A Hessian that float32 cannot factor is replaced by its diagonal.
    """
    lower, failed = torch.linalg.cholesky_ex(hessians.flip(1, 2))
    is_sound = ((failed == 0) & lower.isfinite().all(2).all(1))[:, None, None]
    upper = torch.where(is_sound, lower.flip(1, 2), hessians.diagonal(0, 1, 2).sqrt().diag_embed())
    roots = upper.diagonal(0, 1, 2)
    return upper / roots[:, None], roots.square()


def _round_in_turn(
    weight: torch.Tensor, feedback: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, top: int
) -> torch.Tensor:
    """All but `feedback` are [E, K, N], with inputs in the order of their turns."""
    targets, values, divisors = weight.clone(), torch.empty_like(weight), divisors_of(scales)
    for start in range(0, weight.shape[1], _BLOCK):
        block = slice(start, end := min(start + _BLOCK, weight.shape[1]))
        errors = torch.empty_like(weight[:, block])
        for turn in range(start, end):
            value = torch.addcdiv(zeros[:, turn], targets[:, turn], divisors[:, turn]).round_().clamp_(0, top)
            values[:, turn] = value
            errors[:, turn - start] = error = torch.addcmul(weight[:, turn], zeros[:, turn] - value, scales[:, turn])
            targets[:, turn + 1 : end].addcmul_(feedback[:, turn, turn + 1 : end, None], error[:, None])
        targets[:, end:].baddbmm_(feedback[:, block, end:].mT, errors)
    return values


def _levels(weight: torch.Tensor, importance: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    step, own = max(1, _VALUES_AT_ONCE // (len(weight) * weight.shape[2])), grid.grouped(importance)[:, None]
    parts = [levels_for(grid.grouped(rows), weight.dtype, grid, own) for rows in weight.split(step, 1)]
    return torch.cat([scales for scales, _ in parts], 1), torch.cat([zeros for _, zeros in parts], 1)


def fit(weight: torch.Tensor, hessians: torch.Tensor, counts: torch.Tensor, grid: Grid) -> Integers:
    """`weight` is [E, N, K]. `hessians` are float32 [E, K, K]: sums over `counts` [E] rows of inputs."""
    experts, _, inputs = weight.shape
    hessians = _steadied(hessians, counts)
    order = hessians.diagonal(0, 1, 2).argsort(dim=1, descending=True, stable=True)
    places, each = order.argsort(1), torch.arange(experts, device=weight.device)[:, None]
    feedback, costs = _feedback(hessians[each[..., None], order[..., None], order[:, None]])

    scales, zeros = _levels(weight, costs[each, places], grid)
    groups = regular_groups(inputs, grid.group_size, weight.device)[order]
    by_turn = weight.mT[each, order].float(), feedback, scales.mT[each, groups].float(), zeros.mT[each, groups]
    values = _round_in_turn(*by_turn, grid.top)[each, places].mT.nan_to_num().to(torch.uint8)
    return Integers(
        pack(values, grid.bits), scales, zeros.to(torch.uint8), None, inputs, grid.group_size, coding_of(grid.bits)
    )
