"""Mixture-of-experts layers with 4-bit weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from tritonark.autotune._lookup import launch_tuned
from tritonark.common import _checks
from tritonark.kernels import _dispatch
from tritonark.kernels._calls import PANELS_SCHEMA, MoeCall
from tritonark.kernels._shapes import MoeShape
from tritonark.linear import _graph_weights, _validation
from tritonark.plans import _warm_calls
from tritonark.plans._gradients import for_inference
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
    rounds = _validation.rounds(act_dtype)
    if config is None and _dispatch.is_unobserved(x, topk_weights, topk_ids):
        return _run(x, w1, w2, topk_weights, topk_ids, rounds, ())
    _validation.check_moe(x, w1, w2, topk_weights, topk_ids)
    settings = _checks.settings(config)
    arguments = (x, topk_weights, topk_ids, rounds, list(settings), list(settings.values()))
    return _op(*arguments, *w1._panels, *w2._panels)  # type: ignore[no-any-return]


def _run(
    x: torch.Tensor,
    w1: Int4Weight,
    w2: Int4Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    rounds: bool,
    settings: tuple[tuple[str, int], ...],
) -> torch.Tensor:
    try:
        setting = _warm_calls.setting_of(x)
        weights = [
            (w._shape, *w._panels[6:], w._panels.scales.dtype, w._panels.order is None, w.device) for w in (w1, w2)
        ]
        tensors = [(each.shape, each.dtype, each.device, each.layout) for each in (x, topk_weights, topk_ids)]
        kind = (rounds, settings, *weights, *tensors, setting)
    except _warm_calls.UNREADABLE:
        _validation.check_moe(x, w1, w2, topk_weights, topk_ids)
        raise
    run, kernels = _warm_calls.plans.get(kind), setting[0]
    if run is None:
        _validation.check_moe(x, w1, w2, topk_weights, topk_ids)
    first, second = arranged(w1._panels, kernels.layout), arranged(w2._panels, kernels.layout)
    call, out = MoeCall(x, topk_weights, topk_ids, rounds, first, second).flattened(), x.new_empty(x.shape)
    rows = out if out.ndim == 2 else out.view(-1, out.shape[-1])
    if run is None:
        launch = functools.partial(_first_run, kind, kernels, call, rows)
        launch_tuned(launch, dict(settings), MoeShape.of(call), kernels, x.device)
    else:
        run(call, rows)
    return out


def _first_run(
    kind: object, kernels: _dispatch.Kernels, call: MoeCall, out: torch.Tensor, settings: Mapping[str, int]
) -> None:
    run = kernels.bind_moe(call, settings)
    run(call, out)
    _warm_calls.remember(kind, run)


def _run_op(*arguments: Any) -> torch.Tensor:
    """A captured graph may be given anything, so this checks again."""
    x, topk_weights, topk_ids, rounds, keys, values, *fields = arguments
    w1, w2 = (_graph_weights.weight_of(half, True) for half in (fields[: len(fields) // 2], fields[len(fields) // 2 :]))
    return _run(x, w1, w2, topk_weights, topk_ids, rounds, tuple(zip(keys, values, strict=True)))


_op = for_inference(
    _dispatch.register(
        "_moe",
        "(Tensor x, Tensor topk_weights, Tensor topk_ids, bool rounds, str[] keys, int[] values, "
        f"{PANELS_SCHEMA.format('w1')}, {PANELS_SCHEMA.format('w2')}) -> Tensor",
        _run_op,
        lambda x, *_: x.new_empty(x.shape),
    )
)
