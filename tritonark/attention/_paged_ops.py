"""The ops behind `sageattn_paged` and `KVCache.write`."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

import torch

from tritonark.attention import _paged_checks
from tritonark.attention._op import see_nothing
from tritonark.common import _checks
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import PagedCall, WriteCall
from tritonark.kernels._interface import Kernels, kernels_on
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.plans._op import EVERY_AXIS, Op
from tritonark.plans._registration import register

_PAGED = ("k_pages", "v_pages", "k_scales", "v_scales")
_LENGTH_AXES: Mapping[str, Container[int]] = {
    **dict.fromkeys((*_PAGED, "q", "k", "v", "out"), (0,)),
    **dict.fromkeys(("block_table", "seqlens", "cu_seqlens_q", "key_mask", "slots"), EVERY_AXIS),
    "lse": (1,),
}


class PagedAttention(Op[PagedCall]):
    record, results = PagedCall, ("out", "lse")

    def check(self, call: PagedCall) -> None:
        _paged_checks.check_paged(call)

    def allocate(self, call: PagedCall) -> list[torch.Tensor]:
        rows, heads, _ = call.q.shape
        return [call.q.new_empty(rows, heads, call.value_dim), call.q.new_empty(heads, rows, dtype=torch.float32)]

    def length_axes(self, call: PagedCall) -> Mapping[str, Container[int]]:
        return _LENGTH_AXES

    def bind(
        self, plan: Plan, kernels: Kernels, call: PagedCall, settings: Settings, results: Sequence[Buffer]
    ) -> None:
        if results[1].numel() and call.seqlens.shape[0]:
            kernels.paged_attention(plan, call, kernels.check_pages(plan, call), *results)
        else:
            plan.in_torch(see_nothing, *results)

    def run(self, call: PagedCall) -> list[torch.Tensor]:
        """Where reading them costs no wait, lengths and tables are checked here. A GPU has a kernel for that."""
        if not kernels_on(call.k_pages.device).waits:
            return Op.run(self, call)
        self.check(call)
        out, lse = Op.run(self, _paged_checks.with_true_lengths(call))
        if call.cu_seqlens_q is not None:
            starts = call.cu_seqlens_q.tolist()
            for outside in (slice(0, starts[0]), slice(starts[-1], len(out))):
                if outside.start < outside.stop:
                    see_nothing(out[outside], lse[:, outside])
        return [out, lse]


class WritePages(Op[WriteCall]):
    record, results, written = WriteCall, (), _PAGED

    def check(self, call: WriteCall) -> None:
        _paged_checks.check_write(call)

    def allocate(self, call: WriteCall) -> list[torch.Tensor]:
        return []

    def length_axes(self, call: WriteCall) -> Mapping[str, Container[int]]:
        return _LENGTH_AXES

    def bind(
        self, plan: Plan, kernels: Kernels, call: WriteCall, settings: Settings, results: Sequence[Buffer]
    ) -> None:
        if call.k.shape[0]:
            kernels.write_pages(plan, call)

    def run(self, call: WriteCall) -> list[torch.Tensor]:
        if kernels_on(call.k_pages.device).waits:
            _checks.tensor("slots", call.slots, _checks.INDICES, call.k_pages.device)
            _paged_checks.check_slots(call)
        return Op.run(self, call)


paged_attention = register("_paged_attention", PagedAttention())
write_pages = register("_write_pages", WritePages())
