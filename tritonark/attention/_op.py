"""The op behind `sageattn` and its relatives."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch

from tritonark.attention import _validation
from tritonark.attention._shape import AttentionShape
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import AttentionCall, canonical
from tritonark.kernels._interface import Kernels, kernels_on
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.plans._op import EVERY_AXIS, Op
from tritonark.plans._registration import register


def new_rows(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, rows_first: bool) -> torch.Tensor:
    """With `rows_first`, [batch, head, row, channel] lies in memory as [batch, row, head, channel]."""
    if rows_first:
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=like.device)
    return like.new_empty(*shape, dtype=dtype)


def see_nothing(out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor | None = None) -> None:
    out.zero_()
    lse[:] = -torch.inf if sinks is None else sinks[:, None]


class Attention(Op[AttentionCall]):
    record, results = AttentionCall, ("out", "lse")

    def check(self, call: AttentionCall) -> None:
        _validation.check_call(call)

    def allocate(self, call: AttentionCall) -> list[torch.Tensor]:
        (batch, second, third, _), v = call.q.shape, call.v
        heads, queries = (second, third) if call.layout == "HND" else (third, second)
        out = new_rows(v, (batch, second, third, v.shape[3]), v.dtype, call.rows_first)
        return [out, v.new_empty(batch, heads, queries, dtype=torch.float32)]

    def length_axes(self, call: AttentionCall) -> Mapping[str, Container[int]]:
        return _LENGTH_AXES[call.layout]

    def shape_of(self, call: AttentionCall) -> AttentionShape:
        return AttentionShape.of(canonical(call))

    def bind(
        self, plan: Plan, kernels: Kernels, call: AttentionCall, settings: Settings, results: Sequence[Buffer]
    ) -> None:
        if call.fp8 and not kernels.fp8:
            raise ValueError("pv_dtype is 'fp8', but there is no FP8 kernel for these tensors' device; use None")
        if kernels.space:
            kernels.space.check("attention", settings)
        out, lse = results
        out, call = out if call.layout == "HND" else out.transpose(1, 2), canonical(call)
        if lse.numel() and call.k.shape[2]:
            kernels.attention(plan, call, settings, out, lse)
        else:
            plan.in_torch(see_nothing, out, lse, call.sinks)

    def run(self, call: AttentionCall) -> list[torch.Tensor]:
        """Where reading them costs no wait, a packed call's offsets are checked here. A GPU has a kernel for that."""
        if call.offsets is None or not kernels_on(call.q.device).waits:
            return Op.run(self, call)
        self.check(call)  # first, so that a wrong shape is not blamed on the offsets
        out, lse = Op.run(self, _validation.with_true_lengths(call))
        starts = call.offsets[0].tolist()
        first, end = starts[0], starts[-1]
        if (first, end) != (0, lse.shape[2]):
            rows = out if call.layout == "HND" else out.transpose(1, 2)
            for outside in (slice(first), slice(end, None)):
                see_nothing(rows[:, :, outside], lse[:, :, outside])
        return [out, lse]


_LENGTH_AXES: dict[str, Mapping[str, Container[int]]] = {
    layout: {
        **dict.fromkeys(("q", "k", "v", "out"), (0, rows)),
        **dict.fromkeys(("q_scale", "k_scale", "lse"), (0, 2)),
        **dict.fromkeys(("mask", "offsets", "block_mask"), EVERY_AXIS),
    }
    for layout, rows in (("HND", 2), ("NHD", 1))
}
ATTENTION = Attention()
attention = register("_attention", ATTENTION)
