"""The attention op as PyTorch sees it. It allocates its results and calls a backend."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonark.attention import _validation
from tritonark.autotune._lookup import launch_tuned, settings_for
from tritonark.kernels._calls import AttentionCall, AttentionRun
from tritonark.kernels._dispatch import is_unobserved, kernels_for, register
from tritonark.kernels._shapes import AttentionShape
from tritonark.plans._gradients import for_inference

# Later fields of a call come last in the op and have defaults, so that graphs exported without them still run.
_FIELDS = AttentionCall._fields.index("fp8")


def new_rows(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, rows_first: bool) -> torch.Tensor:
    """[batch, head, row, channel], contiguous in the caller's layout."""
    if rows_first:
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=like.device)
    return like.new_empty(*shape, dtype=dtype)


def _attention_results(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    q, _, v, *_, rows_first = arguments[: _FIELDS + 1]
    *rows, _ = q.shape
    return new_rows(v, (*rows, v.shape[3]), v.dtype, rows_first), v.new_empty(*rows, dtype=torch.float32)


def _attention(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    _rows_first, keys, values, *later_fields = arguments[_FIELDS:]
    call = AttentionCall(*arguments[:_FIELDS], *later_fields)
    kernels = kernels_for(call.q)
    if call.fp8 and not kernels.fp8:
        raise ValueError(
            f"pv_dtype is 'fp8', but there is no FP8 kernel for this {call.q.device.type} device; use None"
        )
    out, lse = _attention_results(*arguments)
    if call.offsets is not None and kernels.waits:
        first, end = call.offsets[0, 0].item(), call.offsets[0, -1].item()
        call = _validation.with_true_lengths(call, call.offsets)
        if (first, end) != (0, out.shape[2]):
            out.zero_()
            lse.fill_(-torch.inf)
    launch = functools.partial(kernels.attention, call, out=out, lse=lse)
    launch_tuned(launch, dict(zip(keys, values, strict=True)), AttentionShape.of(call), kernels, out.device)
    return out, lse


_op = for_inference(
    register(
        "_attention",
        "(Tensor q, Tensor k, Tensor v, Tensor? mask, SymInt max_queries, SymInt max_keys, float scale, SymInt left, "
        "SymInt right, str? align, int bits, bool smooth_k, Tensor? q_scale, Tensor? k_scale, SymInt block_size, "
        "Tensor? offsets, bool rows_first, str[] config_keys, int[] config_values, bool fp8=False) -> (Tensor, Tensor)",
        _attention,
        _attention_results,
    )
)


def bound(call: AttentionCall, out: torch.Tensor, lse: torch.Tensor) -> AttentionRun | None:
    """A quicker way for more calls like one that has just been made, if there is one."""
    kernels = kernels_for(out)
    return kernels.bind_attention(call, settings_for(AttentionShape.of(call), kernels, out.device), out, lse)


def attention(call: AttentionCall, rows_first: bool, settings: dict[str, int]) -> tuple[torch.Tensor, torch.Tensor]:
    run = _attention if is_unobserved(*call[:4], call.q_scale, call.k_scale, call.offsets) else _op
    out, lse = run(*call[:_FIELDS], rows_first, list(settings), list(settings.values()), *call[_FIELDS:])
    return out, lse
