"""Small calls of every public op, each beside its definition in float64 on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import tritonark
from tritonark import Int4Weight
from tritonark.attention._sdpa import as_pytorch

_Results = tuple[torch.Tensor, torch.Tensor]  # ours, and the exact one


class Inputs:
    """Lengths fill no tile evenly."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator("cpu").manual_seed(0)
        self.q, self.k, self.v = self.normal(1, 4, 333, 64), self.normal(1, 2, 333, 64), self.normal(1, 2, 333, 64)

    def normal(self, *shape: int) -> torch.Tensor:
        dtype = torch.float32 if self.device.type == "cpu" else torch.float16
        return torch.randn(shape, generator=self._generator, device="cpu").to(self.device, dtype)

    def weight(self, *shape: int) -> tuple[Int4Weight, torch.Tensor]:
        weight = Int4Weight.quantize(self.normal(*shape).cpu() / shape[-1] ** 0.5)
        return weight.to(self.device), weight.dequantize(torch.float64)


def _exact(x: torch.Tensor) -> torch.Tensor:
    return x.cpu().double()


def _sdpa(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool = False) -> torch.Tensor:
    q, k, v = _exact(q), _exact(k).repeat_interleave(2, 1), _exact(v).repeat_interleave(2, 1)
    scores: torch.Tensor = q @ k.mT / q.shape[3] ** 0.5
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool() & is_causal, -torch.inf).softmax(3) @ v


def _attention(x: Inputs, queries: int = 333, is_causal: bool = False, **options: Any) -> _Results:
    q = x.q[:, :, :queries]
    return tritonark.sageattn(q, x.k, x.v, is_causal=is_causal, **options), _sdpa(q, x.k, x.v, is_causal)


def _sparse(x: Inputs) -> _Results:
    """With a cap and sinks too."""
    kept, sinks = tritonark.select_blocks(x.q, x.k, 0.6), x.normal(4) + 4
    seen = kept.cpu().repeat_interleave(128, 2).repeat_interleave(64, 3)[..., :333, :333]
    k, v = (_exact(each).repeat_interleave(2, 1) for each in (x.k, x.v))
    weights = (2 * torch.tanh(_exact(x.q) @ k.mT / 16)).exp() * seen
    exact = weights @ v / (weights.sum(3, keepdim=True) + _exact(sinks).exp()[:, None, None])
    return tritonark.sageattn(x.q, x.k, x.v, softcap=2.0, sinks=sinks, block_mask=kept), exact


def _drop_in(x: Inputs) -> _Results:
    return as_pytorch(x.q, x.k, x.v, enable_gqa=True), _sdpa(x.q, x.k, x.v)


def _varlen(x: Inputs) -> _Results:
    q, k, v = (each[0].transpose(0, 1) for each in (x.q, x.k, x.v))
    offsets = torch.tensor([0, 100, 333], device=x.device)
    out = tritonark.sageattn_varlen(q, k, v, offsets, offsets, 233, 233)
    parts = [_sdpa(x.q[:, :, rows], x.k[:, :, rows], x.v[:, :, rows]) for rows in (slice(100), slice(100, None))]
    return out.transpose(0, 1), torch.cat(parts, 2)[0]


def _paged(x: Inputs, kv_dtype: Any) -> _Results:
    """Against what the pages hold, once that is known to lie near the inputs."""
    k, v, slots = x.k[0].transpose(0, 1), x.v[0].transpose(0, 1), torch.arange(x.k.shape[2], device=x.device)
    cache = tritonark.KVCache.empty(32, 16, *k.shape[1:], dtype=k.dtype, device=x.device, kv_dtype=kv_dtype)
    cache.write(k, v, slots)
    held = [each.transpose(0, 1)[None] for each in cache.read(slots, torch.float32)]
    if not all(
        (ours - given).norm() < 0.12 * given.float().norm()
        for ours, given in zip(held, (x.k[:1], x.v[:1]), strict=True)
    ):
        raise ArithmeticError("KVCache.write stored other values")
    out = tritonark.sageattn_paged(x.q[:1, :, 0], cache, slots[None, :32], slots[-1:] + 1)
    return out[:, :, None], _sdpa(x.q[:1, :, :1], held[0], held[1])


def _merged(x: Inputs) -> _Results:
    halves = zip(x.k.chunk(2, 2), x.v.chunk(2, 2), strict=True)
    outputs, lses = zip(*(tritonark.sageattn(x.q, k, v, return_lse=True) for k, v in halves), strict=True)
    return tritonark.merge_attention(outputs, lses)[0], _sdpa(x.q, x.k, x.v)


def _prepacked(x: Inputs, qk_dtype: str) -> _Results:
    """Against the integers that it was given, once those are known to lie near the inputs."""
    q, k, *scales = tritonark.quantize_qk(x.q, x.k, qk_dtype)
    integers = [tritonark.unpack_int4(each) if qk_dtype == "int4" else each for each in (q, k)]
    steps = [_exact(scale).repeat_interleave(64, 2)[:, :, :333] for scale in scales]
    rounded = [_exact(whole) * step for whole, step in zip(integers, steps, strict=True)]
    if not ((rounded[0] - _exact(x.q)).abs() <= 0.501 * steps[0]).all():
        raise ArithmeticError("quantize_qk is more than half a step away")
    if qk_dtype == "int8":
        return tritonark.sage_s8(q, k, x.v, *scales), _sdpa(rounded[0], rounded[1], x.v)
    return tritonark.sage_s4(tritonark.pack_int4(integers[0]), k, x.v, *scales), _sdpa(rounded[0], rounded[1], x.v)


def _linear(x: Inputs, op: Callable[..., torch.Tensor], tokens: int) -> _Results:
    rows, bias, (weight, exact) = x.normal(tokens, 1024), x.normal(200), x.weight(200, 1024)
    return op(rows, weight, bias), F.linear(_exact(rows), exact, _exact(bias))


def _moe(x: Inputs, act_dtype: str | None) -> _Results:
    rows, (w1, exact_w1), (w2, exact_w2) = x.normal(21, 256), x.weight(4, 256, 256), x.weight(4, 256, 128)
    weights, ids = x.normal(21, 4).softmax(1).topk(2)
    gate, up = torch.einsum("th,tkih->tki", _exact(rows), exact_w1[ids.cpu()]).chunk(2, 2)
    exact = torch.einsum("tk,tki,tkhi->th", _exact(weights), F.silu(gate) * up, exact_w2[ids.cpu()])
    return tritonark.fused_moe(rows, w1, w2, weights, ids, act_dtype=act_dtype), exact


class Check(NamedTuple):
    name: str
    budget: float  # of relative RMS error; docs/accuracy.md gives those of quantizing
    run: Callable[[Inputs], _Results]

    def error(self, device: torch.device) -> float:
        ours, exact = self.run(Inputs(device))
        return float((_exact(ours) - exact).norm() / exact.norm())


_ROUNDING, _BFLOAT16_PV = 0.002, 0.005
_with = functools.partial
FP8 = Check("sageattn, int8, fp8", 0.045, _with(_attention, pv_dtype="fp8"))
CHECKS = (
    Check("sageattn, int8, causal", 0.015, _with(_attention, is_causal=True)),
    Check("sageattn, int4", 0.18, _with(_attention, qk_dtype="int4")),
    Check("sageattn, unquantized", _ROUNDING, _with(_attention, qk_dtype=None)),
    Check("sageattn, one query", _ROUNDING, _with(_attention, queries=1)),
    Check("sageattn, int8 P.V", 0.025, _with(_attention, pv_dtype="int8")),
    Check("select_blocks, softcap, sinks", 0.015, _sparse),
    Check("sageattn_varlen", 0.015, _varlen),
    Check("KVCache, sageattn_paged", _ROUNDING, _with(_paged, kv_dtype=("int8", "int4"))),
    Check("scaled_dot_product_attention", 0.015, _drop_in),
    Check("merge_attention", 0.015, _merged),
    Check("quantize_qk, sage_s8", _BFLOAT16_PV, _with(_prepacked, qk_dtype="int8")),
    Check("pack_int4, unpack_int4, sage_s4", _BFLOAT16_PV, _with(_prepacked, qk_dtype="int4")),
    Check("w4a16_linear, 1 token", _ROUNDING, _with(_linear, op=tritonark.w4a16_linear, tokens=1)),
    Check("w4a16_linear, 150 tokens", _ROUNDING, _with(_linear, op=tritonark.w4a16_linear, tokens=150)),
    Check("w4a8_linear, 1 token", 0.015, _with(_linear, op=tritonark.w4a8_linear, tokens=1)),
    Check("w4a8_linear, 150 tokens", 0.015, _with(_linear, op=tritonark.w4a8_linear, tokens=150)),
    Check("fused_moe", _ROUNDING, _with(_moe, act_dtype=None)),
    Check("fused_moe, int8", 0.02, _with(_moe, act_dtype="int8")),
)
