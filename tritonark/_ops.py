"""The ops as PyTorch sees them, so that they compile and trace. Each allocates its results and calls a backend."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch

from tritonark import _attention_checks
from tritonark._calls import AttentionCall
from tritonark._gradients import for_inference
from tritonark._isa import LEVELS
from tritonark.backends import Backend, backend_for
from tritonark.reference._backend import TorchKernels

_LIBRARY = torch.library.Library("tritonark", "FRAGMENT")


class Kernels(Protocol):
    """What a backend provides. Each method fills the tensors that it is given last."""

    def attention(
        self, call: AttentionCall, settings: Mapping[str, int], out: torch.Tensor, lse: torch.Tensor
    ) -> None: ...

    def quantize_blocks(
        self, x: torch.Tensor, block_size: int, integers: torch.Tensor, scales: torch.Tensor
    ) -> None: ...

    def convert_nibbles(self, source: torch.Tensor, target: torch.Tensor) -> None: ...


@functools.cache
def _kernels_of(backend: Backend) -> Kernels:
    if backend.isa is None:
        warnings.warn(f"tritonark is using its slow PyTorch fallback: {backend.reason}", RuntimeWarning, stacklevel=2)
        return TorchKernels()
    from tritonark.kernels.cpu._backend import CpuKernels  # imports Triton

    return CpuKernels(LEVELS[backend.isa])


def _kernels(x: torch.Tensor) -> Kernels:
    return _kernels_of(backend_for(x.device))


def _register(name: str, schema: str, run: Callable[..., Any], allocate: Callable[..., Any]) -> Callable[..., Any]:
    _LIBRARY.define(name + schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tritonark::{name}", allocate, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.tritonark, name).default
    return op


def _new_rows(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype, rows_first: bool) -> torch.Tensor:
    """[batch, head, row, channel], contiguous in the caller's layout."""
    if rows_first:
        return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=like.device)
    return like.new_empty(*shape, dtype=dtype)


def _attention_results(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    q, _, v, *_, rows_first, _keys, _values = arguments
    *rows, _ = q.shape
    return _new_rows(v, (*rows, v.shape[3]), v.dtype, rows_first), v.new_empty(*rows, dtype=torch.float32)


def _attention(*arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    *fields, _rows_first, keys, values = arguments
    call = AttentionCall(*fields)
    out, lse = _attention_results(*arguments)
    if call.offsets is not None:
        first, end = call.offsets[0, 0].item(), call.offsets[0, -1].item()
        call = _attention_checks.with_true_lengths(call, call.offsets)
        if (first, end) != (0, out.shape[2]):
            out.zero_()
            lse.fill_(-torch.inf)
    _kernels(call.q).attention(call, dict(zip(keys, values, strict=True)), out, lse)
    return out, lse


attention = for_inference(
    _register(
        "_attention",
        "(Tensor q, Tensor k, Tensor v, Tensor? mask, SymInt max_queries, SymInt max_keys, float scale, SymInt left, "
        "SymInt right, str? align, int bits, bool smooth_k, Tensor? q_scale, Tensor? k_scale, SymInt block_size, "
        "Tensor? offsets, bool rows_first, str[] config_keys, int[] config_values) -> (Tensor, Tensor)",
        _attention,
        _attention_results,
    )
)


def _quantize_results(x: torch.Tensor, bits: int, block_size: int, rows_first: bool) -> tuple[torch.Tensor, ...]:
    batch, heads, rows, dim = x.shape
    width, dtype = (dim // 2, torch.uint8) if bits == 4 else (dim, torch.int8)
    scales = x.new_empty((batch, heads, (rows + block_size - 1) // block_size, 1), dtype=torch.float32)
    return _new_rows(x, (batch, heads, rows, width), dtype, rows_first), scales


def _quantize_blocks(x: torch.Tensor, bits: int, block_size: int, rows_first: bool) -> tuple[torch.Tensor, ...]:
    integers, scales = _quantize_results(x, bits, block_size, rows_first)
    _kernels(x).quantize_blocks(x, block_size, integers, scales)
    return integers, scales


quantize_blocks = for_inference(
    _register(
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
    if pack and x.numel():
        least, most = (int(extreme) for extreme in torch.aminmax(x))
        if least < -8 or most > 7:
            raise ValueError(f"x has values from {least} to {most}; they must lie from -8 to 7")
    result = _converted(x, pack)
    _kernels(x).convert_nibbles(x.to(torch.int8) if pack else x, result)
    return result


convert_nibbles = _register("_convert_nibbles", "(Tensor x, bool pack) -> Tensor", _convert_nibbles, _converted)
