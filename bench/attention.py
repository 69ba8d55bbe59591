"""Times whole attention calls against PyTorch's SDPA, on the same inputs and threads."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import tritonark
from bench import runner
from bench.measure import checked_errors, median_seconds
from bench.results import Entrant, Result, rows_of
from tritonark.backends._isa import LEVELS
from tritonark.cli._s4_s8 import prepacked_calls
from tritonark.kernels._calls import DECODE_QUERIES
from tritonark.kernels.cpu._config import is_small

HALVED = "SDPA in bfloat16"
# The most that each call may differ from float32 SDPA on Gaussian inputs. S8 is given S4's integers.
BUDGETS = {"SDPA": 0.01, HALVED: 0.01, "unquantized": 0.01, "INT8": 0.02, "INT4": 0.2, "S8": 0.35, "S4": 0.35}
QK_DTYPES = {"INT8": "int8", "INT4": "int4", "unquantized": None}
DTYPES = (torch.float32, torch.bfloat16)


class Case(NamedTuple):
    dtype: torch.dtype
    dim: int
    queries: int = 4096
    keys: int = 4096
    causal: bool = False
    heads: int = 8
    kv_heads: int = 8

    def __str__(self) -> str:
        heads = self.heads if self.heads == self.kv_heads else f"{self.heads}/{self.kv_heads}"
        length = self.keys if self.queries == self.keys else f"{self.queries}x{self.keys}"
        name = str(self.dtype).removeprefix("torch.")
        return f"{name} H={heads} S={length} D={self.dim}{' causal' if self.causal else ''}"

    @property
    def operations(self) -> float:
        """Of each of the two products."""
        return 2 * self.heads * self.dim * (self.queries * self.keys - self.causal * self.keys * (self.keys - 1) / 2)


PREFILL = [
    *(Case(dtype, dim, causal=causal) for dtype, dim, causal in itertools.product(DTYPES, (64, 128), (False, True))),
    Case(torch.float32, 128, 4000, 4000, heads=6, kv_heads=6),
    Case(torch.float32, 80, 4321, 4321, causal=True, heads=3, kv_heads=3),
]
DECODE = [Case(dtype, dim, queries=1) for dtype, dim in itertools.product(DTYPES, (64, 128))]
OTHER = [
    case
    for dtype in DTYPES
    for case in (
        Case(dtype, 128, queries=1, heads=32),
        Case(dtype, 64, queries=1, keys=256),
        *(Case(dtype, 128, queries=queries) for queries in (4, 16)),
    )
]
SHORT = [
    case
    for dtype in DTYPES
    for case in (
        *(Case(dtype, 64, queries=length, keys=length) for length in (32, 64, 128, 256, 384, 512)),
        *(Case(dtype, dim, queries=queries) for dim in (64, 128) for queries in (17, 32, 48, 64)),
    )
]


def _needs(case: Case, name: str) -> dict[str, float]:
    """A call that rounds Q and K, or is given bfloat16, may multiply P and V in 16 bits."""
    from tritonark.kernels.cpu.attention._int16_pv import is_int16_faster

    isa = LEVELS[tritonark.backend_for("cpu").isa or ""]
    is_short = is_small(case.queries, case.keys, isa)
    unquantized = name == "unquantized" or case.queries <= DECODE_QUERIES or (is_short and name in QK_DTYPES)
    floats = "float32" if unquantized and case.dtype == torch.float32 else "bfloat16"
    floats = "int16" if is_int16_faster(isa) and not unquantized else floats
    needs = {"read": 2 * case.kv_heads * case.keys * case.dim * case.dtype.itemsize, floats: case.operations}
    scores = floats if unquantized else f"int{name[-1]}"
    return needs | {scores: needs.get(scores, 0) + case.operations}


def case_rows(case: Case, ours: Sequence[str], seconds: float, headlines: Sequence[str] = ()) -> Iterator[Result]:
    """S4 meets S8, and the rest meet SDPA. Calls that quantize float32 meet it in bfloat16 too, ready converted."""
    from bench import limits

    q = torch.randn(1, case.heads, case.queries, case.dim).to(case.dtype)
    k, v = cache = torch.randn(2, 1, case.kv_heads, case.keys, case.dim).to(case.dtype)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads)
    calls = {"SDPA": partial(sdpa, q, k, v)}
    for name in QK_DTYPES.keys() & ours:
        calls[name] = partial(tritonark.sageattn, q, k, v, is_causal=case.causal, qk_dtype=QK_DTYPES[name])
    if case.dtype == torch.float32 and case.queries > DECODE_QUERIES:
        calls[HALVED] = partial(sdpa, q.bfloat16(), k.bfloat16(), v.bfloat16())
    if "S4" in ours:
        calls |= prepacked_calls(q, k, v, is_causal=case.causal)
    results = ((name, call()) for name, call in calls.items())
    errors = checked_errors(str(case), results, sdpa(q.float(), k.float(), v.float()), BUDGETS.__getitem__)

    rivals = {"S4": ["S8"], "unquantized": ["SDPA"]}
    entrants = [
        Entrant(name, rivals.get(name, ["SDPA", HALVED]), _needs(case, name), name in headlines) for name in ours
    ]
    probes = limits.probes_for(*(entrant.needs for entrant in entrants), read=limits.reader(cache))
    times = median_seconds(dict(sorted(calls.items())) | limits.calls_of(probes), seconds)
    return rows_of(str(case), entrants, times, errors, limits.rates_of(probes, times))


def _suite(
    cases: Sequence[Case], ours: Sequence[str], headlines: Sequence[str], options: argparse.Namespace
) -> Iterator[Result]:
    for case in cases:
        alike = case.queries <= DECODE_QUERIES  # nothing is quantized, whatever the call asks for
        yield from case_rows(case, ["INT8"] if alike else ours, options.seconds, headlines)


SUITES = {
    "prefill": partial(_suite, PREFILL, [*QK_DTYPES, "S4"], ["INT8", "INT4"]),
    "decode": partial(_suite, DECODE, ["INT8"], ["INT8"]),
    "other": partial(_suite, OTHER, list(QK_DTYPES), []),
    "short": partial(_suite, SHORT, ["INT8"], []),
}

if __name__ == "__main__":
    runner.main(__doc__, SUITES)
