"""Tensor-parallel linear layers and ring attention, on `torch.distributed`."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import torch.distributed as dist

from tritonark.attention import sageattn
from tritonark.attention._merge import merge_attention
from tritonark.common import _checks
from tritonark.common._autocast import autocast, autocast_dtype
from tritonark.distributed import _ring
from tritonark.linear import _validation
from tritonark.nn import Int4Linear
from tritonark.plans._gradients import for_inference
from tritonark.weights import Int4Weight

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "ring_attention"]


class ColumnParallelLinear(Int4Linear):
    """Keeps this rank's share of the outputs of a whole `weight` [N, K] and `bias`. Every rank takes the whole input.

    Args:
        group: the ranks that share the layer. The default is all of them.
        parts: the outputs are this many equal parts, such as gate and up, and a rank gets its share of each.
        gather_output: returns all N outputs on every rank, in the whole layer's order.
    """

    def __init__(
        self,
        weight: Int4Weight,
        bias: torch.Tensor | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        parts: int = 1,
        gather_output: bool = False,
        act_dtype: str | None = None,
    ) -> None:
        rank, ranks = _place_in(group)
        _validation.check_weight("weight", weight, 2)
        share = weight.shard("out", rank, ranks, parts=parts)
        if bias is not None:
            _validation.check_bias(bias, weight._packed, _checks.FLOATS)
            bias = bias.reshape(parts, ranks, -1)[:, rank].flatten()
        super().__init__(share, bias, act_dtype=act_dtype)
        self._group, self._parts, self._gathers = group, parts, _checks.flag("gather_output", gather_output)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # The input's gradient would lack the other ranks' shares.
        out: torch.Tensor = for_inference(self._multiply)(autocast(input), autocast(self.bias))
        if not self._gathers:
            return out
        shares = [torch.empty_like(out) for _ in range(dist.get_world_size(self._group))]
        dist.all_gather(shares, out.detach(), self._group)
        shares[dist.get_rank(self._group)] = out  # so that a backward pass is still refused
        return torch.stack([share.unflatten(-1, (self._parts, -1)) for share in shares], -2).flatten(-3)


class RowParallelLinear(Int4Linear):
    """Keeps this rank's share of the inputs of a whole `weight` [N, K]. Every rank gets the whole output.

    It takes that share of the input, as a `ColumnParallelLinear` gives it. The ranks' sums and the bias are added in
    float32, and rounded once to the input's dtype, or autocast's.
    """

    def __init__(
        self,
        weight: Int4Weight,
        bias: torch.Tensor | None = None,
        *,
        group: dist.ProcessGroup | None = None,
        act_dtype: str | None = None,
    ) -> None:
        rank, ranks = _place_in(group)
        _validation.check_weight("weight", weight, 2)
        super().__init__(weight.shard("in", rank, ranks), bias, act_dtype=act_dtype)
        self._group = group

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        _checks.tensor("input", input, _checks.FLOATS)
        out: torch.Tensor = for_inference(self._multiply)(input.float(), None)
        dist.all_reduce(out.detach(), group=self._group)
        return (out if self.bias is None else out + self.bias).to(autocast_dtype(input) or input.dtype)


def ring_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    qk_dtype: str | None = "int8",
    pv_dtype: str | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    group: dist.ProcessGroup | None = None,
) -> Any:
    """`sageattn` over a sequence that lies on the ranks of `group` in their order. Every rank must call it.

    Each passes its own rows, however many, and gets the results for its own queries. K and V go from rank to rank
    while attention runs, so no rank holds them whole. A causal call needs as many queries as keys on each rank.
    """
    _place_in(group)
    options: dict[str, Any] = {"qk_dtype": qk_dtype, "pv_dtype": pv_dtype, "softcap": softcap}
    _ring.check_own(q, k, v, tensor_layout, sm_scale=sm_scale, sinks=sinks, **options)
    is_causal, return_lse = _checks.flag("is_causal", is_causal), _checks.flag("return_lse", return_lse)

    ring = _ring.Ring.of((q, k, v), tensor_layout, is_causal, group)
    q, k, v = (ring.traded(x, ring.axis) for x in (q, k, v))
    results: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    for source, keys, values in ring.circulate(k, v):
        pairs = zip(ring.chunks(keys, source).items(), ring.chunks(values, source).values(), strict=True)
        for (ours, queries), ((theirs, k), v) in itertools.product(ring.chunks(q, ring.rank).items(), pairs):
            if is_causal and theirs > ours:
                continue
            on_diagonal = is_causal and theirs == ours
            own_sinks = None if ours in results else sinks  # they join each row's softmax once
            out, lse = sageattn(queries, k, v, tensor_layout, on_diagonal, sm_scale, True, sinks=own_sinks, **options)
            out = out.float()  # so the running result is not rounded at each step
            if earlier := results.get(ours):
                out, lse = merge_attention((earlier[0], out), (earlier[1], lse), tensor_layout)
            results[ours] = out, lse
    outs, lses = zip(*results.values(), strict=True)
    out = ring.traded(torch.cat(outs, ring.axis).to(q.dtype), ring.axis, back=True)
    lse = ring.traded(torch.cat(lses, 2), 2, back=True)
    return (out, lse) if return_lse else out


def _place_in(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if not dist.is_initialized():
        raise RuntimeError("there is no process group; call torch.distributed.init_process_group first")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group is {group!r}; it must be None, or a process group that this process belongs to")
    return dist.get_rank(group), dist.get_world_size(group)
