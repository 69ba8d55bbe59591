"""Launches a decoder layer's small steps. A model's widths are compiled in, and no length is."""

from __future__ import annotations

from collections.abc import Sequence

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, power_of_two
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import LinearCall
from tritonark.kernels._decoder import Heads, Residual, Rotary, Router
from tritonark.kernels._gating import Gating
from tritonark.kernels._pages import strided
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Options
from tritonark.kernels.gpu.decoder import _router, _rows
from tritonark.kernels.gpu.linear._config import MOST_SPLITS
from tritonark.kernels.gpu.linear._steps import launch_projections

_GATE_WIDTH = 512
_LOADS_AT_ONCE = 1 << 15  # floats, which take half of an NVIDIA multiprocessor's registers


def _parts(x: Buffer) -> _rows.Parts:
    return _rows.Parts(x, *x.shape[:2])


def _side(heads: Heads) -> _rows.Side:
    slots = () if heads.slots is None else (heads.slots,)
    return _rows.Side(_parts(heads.parts), heads.norm or (), strided(heads.target), slots, heads.target.shape[1])


class GpuDecoder:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._early = gpu, gpu.launches_early

    def _meta(self, channels: int, width: int, *parts: Buffer) -> _rows.Meta:
        unrolled = 1 if self._gpu.intel else max(min(MOST_SPLITS, _LOADS_AT_ONCE // width), 1)
        return _rows.Meta(channels, width, unrolled, self._early, *(x.strides[1] for x in parts))

    def project(self, plan: Plan, calls: Sequence[LinearCall]) -> list[Buffer]:
        return launch_projections(plan, calls, self._gpu)

    def add_and_normalize(self, plan: Plan, residual: Residual) -> None:
        rows, channels = residual.stream.shape
        meta = self._meta(channels, power_of_two(channels), residual.branch)
        options = Options.for_tile(meta.width, 8, self._gpu)._replace(early=self._early)
        norms = {"closing": residual.closing or (), "opening": residual.opening or ()}
        given = residual._replace(branch=_parts(residual.branch), **norms)
        _rows.add_and_normalize.on(self._gpu, meta, options).launch(plan, rows, given)

    def rotate_heads(self, plan: Plan, rotary: Rotary) -> None:
        (rows, pairs), dim, sides = rotary.cos.shape, rotary.q.target.shape[2], (rotary.q, rotary.k, rotary.v)
        meta = self._meta(dim, power_of_two(dim), *(side.parts for side in sides))
        kernel = _rows.rotate_heads.on(self._gpu, meta, Options(4, early=self._early))
        angles = _rows.Angles(rotary.cos, rotary.sin, rotary.cos.strides[0], pairs)
        kernel.launch(plan, rows * sum(side.target.shape[1] for side in sides), *map(_side, sides), angles)

    def gate(self, plan: Plan, gates: Buffer, ups: Buffer, gating: Gating, out: Buffer) -> None:
        rows, channels = out.shape
        meta = self._meta(channels, _GATE_WIDTH, gates, ups)
        kernel = _rows.gate_rows.on(self._gpu, meta, Options(4, early=self._early))
        kernel.launch(plan, rows * ceil_div(channels, _GATE_WIDTH), _parts(gates), _parts(ups), gating, out)

    def choose_experts(self, plan: Plan, x: Buffer, router: Router, weights: Buffer, ids: Buffer) -> None:
        (rows, channels), experts, tile = x.shape, router.weight.shape[0], _router.TILE.value
        depth, logits = 32 if self._gpu.intel else 256 // x.itemsize, plan.empty(rows, experts)
        choice = router.top, router.renormalizes, router.bias is not None
        meta = _router.Meta(channels, depth, experts, power_of_two(experts), *choice)
        score = _router.score_experts.on(self._gpu, meta, Options(4, 1 if self._gpu.intel else 4))
        score.launch(plan, ceil_div(rows, tile) * ceil_div(experts, tile), x, router.weight, rows, logits)
        choose = _router.choose_experts.on(self._gpu, meta, Options(1))
        choose.launch(plan, rows, logits, router.bias or logits, weights, ids)
