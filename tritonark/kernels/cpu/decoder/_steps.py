"""Launches a decoder layer's small steps. What is absent is a null pointer, so that no family compiles its own."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, smallest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import LinearCall
from tritonark.kernels._decoder import Heads, Norm, Residual, Rotary, Router, can_share_input
from tritonark.kernels._gating import Gating
from tritonark.kernels._pages import strided
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._config import ITEMS_PER_THREAD
from tritonark.kernels.cpu._launch import program_count
from tritonark.kernels.cpu.decoder import _router, _rows
from tritonark.kernels.cpu.linear._steps import launch_joined


def _or_null(norm: Norm | None, dtype: torch.dtype) -> Norm:
    return norm or Norm(Buffer.null(dtype), 0.0, 0.0)


def _side(heads: Heads, pairs: int) -> _rows.Side:
    norm, slots = _or_null(heads.norm, heads.target.dtype), heads.slots or Buffer.null(torch.int64)
    return _rows.Side(strided(heads.parts), norm, strided(heads.target), slots, heads.target.shape[1], pairs)


class CpuDecoder:
    def __init__(self, isa: Isa) -> None:
        self._isa = isa

    def project(self, plan: Plan, calls: Sequence[LinearCall]) -> list[Buffer]:
        if not can_share_input(calls):
            return [self.project(plan, [call])[0] for call in calls]
        parts = [plan.empty(1, call.x.shape[0], call.weight.format.outputs) for call in calls]
        launch_joined(plan, calls, parts, self._isa)
        return parts

    def add_and_normalize(self, plan: Plan, residual: Residual) -> None:
        (rows, width), dtype = residual.stream.shape, residual.out.dtype
        given = residual._replace(closing=_or_null(residual.closing, dtype), opening=_or_null(residual.opening, dtype))
        _rows.add_and_normalize.launch(plan, program_count(rows, 4 * rows * width), (given, rows, width), (), self._isa)

    def rotate_heads(self, plan: Plan, rotary: Rotary) -> None:
        (rows, pairs), (_, heads, dim) = rotary.cos.shape, rotary.q.target.shape
        sides = _side(rotary.q, pairs), _side(rotary.k, pairs), _side(rotary.v, 0)
        arguments = *sides, _rows.Angles(rotary.cos, rotary.sin, rotary.cos.strides[0]), rows, dim
        _rows.rotate_heads.launch(plan, program_count(rows, 4 * rows * heads * dim), arguments, (), self._isa)

    def gate(self, plan: Plan, gates: Buffer, ups: Buffer, gating: Gating, out: Buffer) -> None:
        arguments = strided(gates), strided(ups), gating, out, *out.shape
        items = out.shape[0] * ceil_div(out.shape[1], _rows.GATE_COLUMNS.value)
        _rows.gate_rows.launch(plan, program_count(items, 8 * out.numel()), arguments, (), self._isa)

    def choose_experts(self, plan: Plan, x: Buffer, router: Router, weights: Buffer, ids: Buffer) -> None:
        (rows, width), experts = x.shape, router.weight.shape[0]
        programs = program_count(rows * experts, x.numel() * experts)
        splits = smallest(ceil_div(ITEMS_PER_THREAD * programs, rows), experts)
        tokens = _router.Tokens(x, plan.empty(rows, experts), weights, ids, rows, width, experts, splits)
        given = router._replace(bias=router.bias or Buffer.null(router.weight.dtype))
        _router.choose_experts.launch(plan, programs, (tokens, given), (), self._isa, rows)
