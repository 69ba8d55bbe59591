"""The attention ops as PyTorch sees them. Each allocates its results and calls a backend."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonark import _attention_checks
from tritonark._calls import AttentionCall
from tritonark._dispatch import is_unobserved, kernels_for, register
from tritonark._gradients import for_inference
from tritonark._shapes import AttentionShape
from tritonark.autotune._lookup import launch_tuned

# Later fields of a call come last in the op and have defaults, so that graphs exported without them still run.
_FIELDS = AttentionCall._fields.index("fp8")


def _new_rows(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, rows_first: bool) -> torch.Tensor:
    """[batch, head, row, channel], contiguous in the caller's layout."""
    if rows_first:
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=like.device)
    return like.new_empty(*shape, dtype=dtype)


def _attention_results(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    q, _, v, *_, rows_first = arguments[: _FIELDS + 1]
    *rows, _ = q.shape
    return _new_rows(v, (*rows, v.shape[3]), v.dtype, rows_first), v.new_empty(*rows, dtype=torch.float32)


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
        call = _attention_checks.with_true_lengths(call, call.offsets)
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


def attention(call: AttentionCall, rows_first: bool, settings: dict[str, int]) -> tuple[torch.Tensor, torch.Tensor]:
    run = _attention if is_unobserved(*call[:4], call.q_scale, call.k_scale, call.offsets) else _op
    out, lse = run(*call[:_FIELDS], rows_first, list(settings), list(settings.values()), *call[_FIELDS:])
    return out, lse


def _quantize_results(x: torch.Tensor, bits: int, block_size: int, rows_first: bool) -> tuple[torch.Tensor, ...]:
    batch, heads, rows, dim = x.shape
    width, dtype = (dim // 2, torch.uint8) if bits == 4 else (dim, torch.int8)
    scales = x.new_empty((batch, heads, (rows + block_size - 1) // block_size, 1), dtype=torch.float32)
    return _new_rows(x, (batch, heads, rows, width), dtype, rows_first), scales


def _quantize_blocks(x: torch.Tensor, bits: int, block_size: int, rows_first: bool) -> tuple[torch.Tensor, ...]:
    integers, scales = _quantize_results(x, bits, block_size, rows_first)
    kernels_for(x).quantize_blocks(x, block_size, integers, scales)
    return integers, scales


quantize_blocks = for_inference(
    register(
        "_quantize_blocks",
        "(Tensor x, int bits, SymInt block_size, bool rows_first) -> (Tensor, Tensor)",
        _quantize_blocks,
        _quantize_results,
    )
)


def _converted(x: torch.Tensor, pack: bool) -> torch.Tensor:
    width, dtype = (x.shape[-1] // 2, torch.uint8) if pack else (x.shape[-1] * 2, torch.int8)
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


def _convert_nibbles(x: torch.Tensor, pack: bool) -> torch.Tensor:
    kernels = kernels_for(x)
    if pack and not kernels.waits:
        x = x.clamp(-8, 7)
    elif pack and x.numel():
        least, most = (int(extreme) for extreme in torch.aminmax(x))
        if least < -8 or most > 7:
            raise ValueError(f"x has values from {least} to {most}; they must lie from -8 to 7")
    result = _converted(x, pack)
    kernels.convert_nibbles(x.to(torch.int8) if pack else x, result)
    return result


convert_nibbles = register("_convert_nibbles", "(Tensor x, bool pack) -> Tensor", _convert_nibbles, _converted)
