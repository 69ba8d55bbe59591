"""Whole attention calls on a GPU, against each of PyTorch's SDPA backends, SageAttention and ARK."""

from __future__ import annotations

import argparse
import importlib.util
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import tritonark
from bench.gpu_timing import gpu_seconds
from bench.measure import Call, print_row, relative_error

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
        return f"{f'B={self.batch} ' * (self.batch > 1)}H={heads} S={length}{' causal' * self.causal}"

    @property
    def operations(self) -> float:
        pairs = self.queries * self.keys - self.causal * self.queries * (self.queries - 1) / 2
        return 4 * self.batch * self.heads * pairs * self.dim


_SHAPES = [
    Case(10240, 10240, 40, 40),
    *[Case(length, length, 16, 16) for length in (4096, 8192, 16384)],
    *[Case(4096, keys, 96, 8) for keys in (4096, 8192, 16384, 32768)],
]
PREFILL = [case._replace(causal=causal) for causal in (False, True) for case in _SHAPES]
DECODE = [Case(1, 4096, 32, 8), Case(1, 65536, 32, 8), Case(1, 4096, 32, 8, batch=32), Case(64, 32768, 32, 8)]


def _sdpa(backend: SDPBackend, case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    shifted = case.causal and case.queries != case.keys
    options = {"attn_mask": causal_lower_right(case.queries, case.keys)} if shifted else {"is_causal": case.causal}
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=case.heads != case.kv_heads, **options)


def _serves(call: Call) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            call()
        except (RuntimeError, ValueError, AssertionError):  # each has its own way to refuse
            return False
    return True


def calls_of(case: Case, dtype: torch.dtype, device: str) -> dict[str, Call]:
    """The contenders that serve this case, after checking each one's result."""
    q = torch.randn(case.batch, case.heads, case.queries, case.dim, dtype=dtype, device=device)
    k, v = torch.randn(2, case.batch, case.kv_heads, case.keys, case.dim, dtype=dtype, device=device)
    q4, k4, *scales = tritonark.quantize_qk(q, k, "int4")
    band = {"is_causal": case.causal, "causal_align": "bottom_right"}
    calls = {
        "INT8": partial(tritonark.sageattn, q, k, v, **band),
        "INT4": partial(tritonark.sageattn, q, k, v, qk_dtype="int4", **band),
        "S8": partial(tritonark.sage_s8, tritonark.unpack_int4(q4), tritonark.unpack_int4(k4), v, *scales, **band),
        "S4": partial(tritonark.sage_s4, q4, k4, v, *scales, **band),
    }
    optional = {name: partial(_sdpa, backend, case, q, k, v) for name, backend in SDPA_BACKENDS.items()}
    optional["FP8"] = partial(calls["INT8"], pv_dtype="fp8")
    peer, module = PEER_MODULES.get(device, ("", "missing"))
    if importlib.util.find_spec(module):  # SageAttention changes its K
        optional[peer] = partial(importlib.import_module(module).sageattn, q, k.clone(), v, is_causal=case.causal)
    calls |= {name: call for name, call in optional.items() if _serves(call)}

    rows = torch.linspace(0, case.queries - 1, min(CHECKED_ROWS, case.queries), device=device).long()
    mask = torch.arange(case.keys, device=device) <= (rows[:, None] + case.keys - case.queries) if case.causal else None
    expected = F.scaled_dot_product_attention(q[:, :, rows].float(), k.float(), v.float(), mask, enable_gqa=True)
    for name, call in calls.items():
        if not (error := relative_error(call()[:, :, rows], expected)) <= (budget := BUDGETS.get(name, SDPA_BUDGET)):
            raise SystemExit(f"{case}: {name} is off by {error:.3g}, over its budget of {budget}")
    return calls


def print_attention(cases: Sequence[Case], options: argparse.Namespace) -> None:
    peer = PEER_MODULES.get(options.device, ("a peer",))[0]
    ours = ["INT8", "FP8", "INT4"]
    print_row(
        "Case",
        "Fastest SDPA, ms",
        "Its TOPS",
        "INT8 TOPS",
        *ours,
        f"{peer} TOPS",
        "INT8 over it",
        "S4 over S8",
        header=True,
    )
    for case in cases:
        calls, streak = calls_of(case, options.dtype, options.device), 1 if case.queries > 1024 else 20
        times = gpu_seconds({name: [call] * streak for name, call in calls.items()}, options)
        fastest = min((name for name in SDPA_BACKENDS if name in times), key=times.__getitem__)
        tops = {name: f"{case.operations / time / 1e12:.0f}" for name, time in times.items()}
        pairs = [*[(name, fastest) for name in ours], ("INT8", peer), ("S4", "S8")]
        *ratios, over_peer, packed = (f"{times[b] / times[a]:.2f}x" if {a, b} <= set(times) else "-" for a, b in pairs)
        print_row(
            case,
            f"{times[fastest] * 1e3:.3g} {fastest}",
            tops[fastest],
            tops["INT8"],
            *ratios,
            tops.get(peer, "-"),
            over_peer,
            packed,
        )
