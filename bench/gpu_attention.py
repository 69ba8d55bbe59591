"""Whole attention calls on a GPU, against each of PyTorch's SDPA backends, SageAttention and ARK."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import tritonark
from bench import gpu_limits
from bench.gpu_timing import gpu_seconds, serves
from bench.measure import Call, checked_errors
from bench.results import Entrant, Result, rows_of
from tritonark.cli._s4_s8 import prepacked_calls
from tritonark.kernels._calls import DECODE_QUERIES

# The most that each call may differ from float32 SDPA on Gaussian inputs. S8 is given S4's integers.
BUDGETS = {"INT8": 0.015, "FP8": 0.045, "INT4": 0.18, "S8": 0.35, "S4": 0.35, "SageAttention": 0.03, "ARK": 0.03}
SDPA_BUDGET = 0.01
SDPA_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "oneDNN": SDPBackend.OVERRIDEABLE,
}
PEER_MODULES = {"cuda": ("SageAttention", "sageattention"), "xpu": ("ARK", "auto_round_kernel")}
CHECKED_ROWS = 64


class Case(NamedTuple):
    queries: int
    keys: int
    heads: int
    kv_heads: int
    causal: bool = False
    batch: int = 1
    dim: int = 128

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        length = self.keys if self.queries == self.keys else f"{self.queries}x{self.keys}"
        return f"{f'B={self.batch} ' * (self.batch > 1)}H={heads} S={length} D={self.dim}{' causal' * self.causal}"

    @property
    def operations(self) -> float:
        pairs = self.queries * self.keys - self.causal * self.queries * (self.queries - 1) / 2
        return 4 * self.batch * self.heads * pairs * self.dim


_SHAPES = [
    *[Case(length, length, 16, 16) for length in (4096, 8192, 16384)],
    Case(10240, 10240, 40, 40),
    Case(32760, 32760, 12, 12),
    *[Case(length, length, 10, 10, batch=2, dim=64) for length in (4096, 8192, 16384)],
    *[Case(4096, keys, 96, 8) for keys in (4096, 16384)],
]
PREFILL = [case._replace(causal=causal) for causal in (False, True) for case in _SHAPES]
EAGER = [case for case in _SHAPES if case.keys <= 8192 and case.heads == case.kv_heads]
DECODE = [Case(1, 4096, 32, 8), Case(1, 65536, 32, 8), Case(1, 4096, 32, 8, batch=32), Case(64, 32768, 32, 8)]


def _sdpa(backend: SDPBackend, case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    shifted = case.causal and case.queries != case.keys
    options = {"attn_mask": causal_lower_right(case.queries, case.keys)} if shifted else {"is_causal": case.causal}
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=case.heads != case.kv_heads, **options)


def calls_of(case: Case, dtype: torch.dtype, device: str) -> tuple[dict[str, Call], dict[str, float]]:
    """The contenders that serve this case, and their errors."""
    q = torch.randn(case.batch, case.heads, case.queries, case.dim, dtype=dtype, device=device)
    k, v = torch.randn(2, case.batch, case.kv_heads, case.keys, case.dim, dtype=dtype, device=device)
    band = {"is_causal": case.causal, "causal_align": "bottom_right"}
    calls = {
        "INT8": partial(tritonark.sageattn, q, k, v, **band),
        "INT4": partial(tritonark.sageattn, q, k, v, qk_dtype="int4", **band),
        **prepacked_calls(q, k, v, **band),
    }
    optional = {name: partial(_sdpa, backend, case, q, k, v) for name, backend in SDPA_BACKENDS.items()}
    optional["FP8"] = partial(calls["INT8"], pv_dtype="fp8")
    peer, module = PEER_MODULES.get(device, ("", "missing"))
    if importlib.util.find_spec(module):  # SageAttention changes its K
        optional[peer] = partial(importlib.import_module(module).sageattn, q, k.clone(), v, is_causal=case.causal)
    calls |= {name: call for name, call in optional.items() if serves(call)}

    rows = torch.linspace(0, case.queries - 1, min(CHECKED_ROWS, case.queries), device=device).long()
    mask = torch.arange(case.keys, device=device) <= (rows[:, None] + case.keys - case.queries) if case.causal else None
    expected = F.scaled_dot_product_attention(q[:, :, rows].float(), k.float(), v.float(), mask, enable_gqa=True)
    results = ((name, call()[:, :, rows]) for name, call in calls.items())
    return calls, checked_errors(str(case), results, expected, lambda name: BUDGETS.get(name, SDPA_BUDGET))


def _entrants(case: Case, peer: str) -> list[Entrant]:
    """FP8 products are taken to be as fast as int8's. SDPA is slow where a band is shifted, so that is no headline."""
    half, read = case.operations / 2, {"read": 4 * case.batch * case.kv_heads * case.keys * case.dim}
    sdpa = list(SDPA_BACKENDS)
    if case.queries <= DECODE_QUERIES:
        return [Entrant("INT8", [*sdpa, peer], read | {"floats": 2 * half})]
    mixed, headline = read | {"int8": half, "floats": half}, case.queries == case.keys
    return [
        Entrant("INT8", sdpa, mixed, headline, [peer]),
        Entrant("FP8", sdpa, read | {"int8": 2 * half}, headline),
        Entrant("INT4", sdpa, mixed, headline),
        Entrant("S4", ["S8"], mixed),
    ]


def attention_rows(cases: Sequence[Case], options: argparse.Namespace) -> Iterator[Result]:
    peer, module = PEER_MODULES.get(options.device, ("a peer", "missing"))
    if importlib.util.find_spec(module) is None:
        yield f"Not compared, because not installed: {peer}."
    yield gpu_limits.describe(rates := gpu_limits.measure_rates(options))
    for case in cases:
        (calls, errors), streak = calls_of(case, options.dtype, options.device), 1 if case.queries > 1024 else 20
        times = gpu_seconds({name: [call] * streak for name, call in calls.items()}, options)
        yield from rows_of(str(case), _entrants(case, peer), times, errors, rates)
