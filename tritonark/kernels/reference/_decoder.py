"""A decoder layer's small steps in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import LinearCall
from tritonark.kernels._decoder import Norm, Residual, Rotary, Router
from tritonark.kernels._gating import Gating
from tritonark.kernels._plan import Plan
from tritonark.kernels.reference.linear import _products


def _normalized(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    return x if norm is None else torch.rms_norm(x, x.shape[-1:], norm.weight.float() + norm.offset, norm.epsilon)


def _add_and_normalize(residual: Residual) -> None:
    branch = residual.multiplier * _normalized(residual.branch.float().sum(0), residual.closing)
    residual.stream.copy_(branch if residual.starts else residual.stream + branch)
    residual.out.copy_(_normalized(residual.stream, residual.opening))


def _rotate_heads(rotary: Rotary) -> None:
    cos, sin, pairs = rotary.cos[:, None], rotary.sin[:, None], rotary.cos.shape[1]
    for heads in rotary.q, rotary.k, rotary.v:
        x = _normalized(heads.parts.sum(0).unflatten(1, heads.target.shape[1:]), heads.norm)
        if heads is not rotary.v:
            first, second, rest = x.tensor_split([pairs, 2 * pairs], 2)
            x = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2)
        heads.target[slice(None) if heads.slots is None else heads.slots] = x.to(heads.target.dtype)


def _gate(gates: torch.Tensor, ups: torch.Tensor, gating: Gating, out: torch.Tensor) -> None:
    out.copy_(gating(torch.cat([gates.sum(0), ups.sum(0)], 1)))


def _choose_experts(x: torch.Tensor, router: Router, weights: torch.Tensor, ids: torch.Tensor) -> None:
    logits = x.float() @ router.weight.float().T + (0 if router.bias is None else router.bias)
    shares, chosen = logits.softmax(1).topk(router.top)
    weights.copy_(shares / shares.sum(1, keepdim=True) if router.renormalizes else shares)
    ids.copy_(chosen)


class TorchDecoder:
    def project(self, plan: Plan, calls: Sequence[LinearCall]) -> list[Buffer]:
        parts = [plan.empty(1, call.x.shape[0], call.weight.format.outputs) for call in calls]
        for call, out in zip(calls, parts, strict=True):
            plan.in_torch(_products.linear, call, out)
        return parts

    def add_and_normalize(self, plan: Plan, residual: Residual) -> None:
        plan.in_torch(_add_and_normalize, residual)

    def rotate_heads(self, plan: Plan, rotary: Rotary) -> None:
        plan.in_torch(_rotate_heads, rotary)

    def gate(self, plan: Plan, gates: Buffer, ups: Buffer, gating: Gating, out: Buffer) -> None:
        plan.in_torch(_gate, gates, ups, gating, out)

    def choose_experts(self, plan: Plan, x: Buffer, router: Router, weights: Buffer, ids: Buffer) -> None:
        plan.in_torch(_choose_experts, x, router, weights, ids)
