"""Mixture-of-experts layers with 4-bit weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from tritonark import _checks, _dispatch, _linear_checks
from tritonark._calls import PANELS_SCHEMA, MoeCall
from tritonark._gradients import for_inference
from tritonark._shapes import MoeShape
from tritonark.autotune._lookup import launch_tuned
from tritonark.weights import Int4Weight
from tritonark.weights._layouts import arranged

__all__ = ["fused_moe"]


def fused_moe(
    x: torch.Tensor,
    w1: Int4Weight,
    w2: Int4Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    act_dtype: str | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """For each token, the sum over its experts of `weight * down(silu(gate(x)) * up(x))`, in `x`'s shape and dtype.

    Args:
        x: [..., H], in float16, bfloat16 or float32.
        w1: [E, 2 * I, H], the gate's rows and then the up projection's.
        w2: [E, H, I], the down projection.
        topk_weights: [..., k], in any of `x`'s three dtypes. They are used as given, not normalized.
        topk_ids: [..., k], int32 or int64. An id outside 0 to E - 1, such as -1 or E, is skipped.
        act_dtype: None for W4A16, or "int8" to round the inputs of both products as `w4a8_linear` does.
        config: tile settings, for experts and tests. Its keys may change between releases.
    """
    rounds = _linear_checks.rounds(act_dtype)
    _linear_checks.check_moe(x, w1, w2, topk_weights, topk_ids)
    settings = _checks.settings(config)
    if _dispatch.is_unobserved(x, topk_weights, topk_ids):
        return _run(MoeCall(x, topk_weights, topk_ids, rounds, w1._panels, w2._panels), settings)
    arguments = (x, topk_weights, topk_ids, rounds, list(settings), list(settings.values()))
    return _op(*arguments, *w1._panels, *w2._panels)  # type: ignore[no-any-return]


def _run(call: MoeCall, settings: Mapping[str, int]) -> torch.Tensor:
    out = call.x.new_empty(call.x.shape)
    kernels = _dispatch.kernels_for(out)
    call = MoeCall(*call[:4], arranged(call.w1, kernels.layout), arranged(call.w2, kernels.layout)).flattened()
    launch = functools.partial(kernels.moe, call, out=out.view(-1, out.shape[-1]))
    launch_tuned(launch, settings, MoeShape.of(call), kernels, out.device)
    return out


def _run_op(*arguments: Any) -> torch.Tensor:
    """A captured graph may be given anything, so this checks again."""
    x, topk_weights, topk_ids, rounds, keys, values, *fields = arguments
    w1, w2 = (Int4Weight._from_graph(half, True) for half in (fields[: len(fields) // 2], fields[len(fields) // 2 :]))
    _linear_checks.check_moe(x, w1, w2, topk_weights, topk_ids)
    return _run(
        MoeCall(x, topk_weights, topk_ids, rounds, w1._panels, w2._panels), dict(zip(keys, values, strict=True))
    )


_op = for_inference(
    _dispatch.register(
        "_moe",
        "(Tensor x, Tensor topk_weights, Tensor topk_ids, bool rounds, str[] keys, int[] values, "
        f"{PANELS_SCHEMA.format('w1')}, {PANELS_SCHEMA.format('w2')}) -> Tensor",
        _run_op,
        lambda x, *_: x.new_empty(x.shape),
    )
)
