"""Times whole attention calls against PyTorch's SDPA, on the same inputs and threads. Prints Markdown tables."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import tritonark
from bench.measure import Call, median_seconds, print_row, relative_error, require_native

# The most that each call may differ from float32 SDPA on Gaussian inputs. s8 is given s4's integers.
BUDGETS = {"torch": 0.01, "unquantized": 0.01, "int8": 0.02, "int4": 0.2, "s8": 0.35, "s4": 0.35}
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


SUITES = {
    "prefill": [
        Case(dtype, dim, causal=causal) for dtype, dim, causal in itertools.product(DTYPES, (64, 128), (False, True))
    ],
    "decode": [Case(dtype, dim, queries=1) for dtype, dim in itertools.product(DTYPES, (64, 128))],
    "other": [
        case
        for dtype in DTYPES
        for case in (
            Case(dtype, 128, queries=1, heads=32),
            Case(dtype, 64, queries=1, keys=256),
            Case(dtype, 128, queries=4),
            Case(dtype, 128, queries=16),
            Case(dtype, 128, queries=17),
            Case(dtype, 128, queries=64),
            Case(dtype, 64, queries=64, keys=64),
            Case(dtype, 64, queries=256, keys=256),
        )
    ],
}


def calls_of(case: Case, prepacked: bool) -> dict[str, Call]:
    """The contenders, after checking each one's result."""
    torch.manual_seed(0)
    q = torch.randn(1, case.heads, case.queries, case.dim).to(case.dtype)
    k, v = torch.randn(2, 1, case.kv_heads, case.keys, case.dim).to(case.dtype)
    sdpa = partial(F.scaled_dot_product_attention, is_causal=case.causal, enable_gqa=case.heads != case.kv_heads)
    calls: dict[str, Call] = {"torch": partial(sdpa, q, k, v)}
    for qk_dtype in ("int8", "int4", None):
        calls[qk_dtype or "unquantized"] = partial(
            tritonark.sageattn, q, k, v, is_causal=case.causal, qk_dtype=qk_dtype
        )
    if prepacked:
        q4, k4, *scales = tritonark.quantize_qk(q, k, "int4")
        q8, k8 = tritonark.unpack_int4(q4), tritonark.unpack_int4(k4)
        calls["s8"] = partial(tritonark.sage_s8, q8, k8, v, *scales, is_causal=case.causal)
        calls["s4"] = partial(tritonark.sage_s4, q4, k4, v, *scales, is_causal=case.causal)
    expected = sdpa(q.float(), k.float(), v.float())
    for name, call in calls.items():
        if not (error := relative_error(call(), expected)) <= BUDGETS[name]:
            raise SystemExit(f"{case}: {name} is off by {error:.3g}, over its budget of {BUDGETS[name]}")
    return calls


def print_table(cases: Sequence[Case], seconds: float, prepacked: bool) -> None:
    columns = ["Case", "SDPA, ms", "INT8", "INT4", "Unquantized", *["S4 over S8"] * prepacked]
    print_row(*columns, header=True)
    for case in cases:
        times = median_seconds(calls_of(case, prepacked), seconds)
        ratios = [times["torch"] / times[name] for name in ("int8", "int4", "unquantized")]
        ratios += [times["s8"] / times["s4"]] if prepacked else []
        print_row(case, f"{times['torch'] * 1e3:.3g}", *(f"{x:.2f}x" for x in ratios))


FIRST_CALL = """
import time, torch, tritonark
q = torch.randn(1, 8, 4096, 128)
start = time.perf_counter()
tritonark.sageattn(q, q, q, qk_dtype="int4")
print(time.perf_counter() - start)
"""


def print_first_call() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for state in ("empty", "filled"):
            environment = {**os.environ, "TRITON_CACHE_DIR": cache}
            seconds = float(subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment))
            print(f"First INT4 call of a process, kernel cache {state}: {seconds:.1f} s")


def main() -> None:
    names = [*SUITES, "first-call"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=names, help="may be repeated; the default is all")
    parser.add_argument("--seconds", type=float, default=5, help="least time to spend on each case")
    arguments = parser.parse_args()
    print(require_native())
    for name in arguments.suite or names:
        print(f"\n{name}\n")
        if name == "first-call":
            print_first_call()
        else:
            print_table(SUITES[name], arguments.seconds, prepacked=name == "prefill")


if __name__ == "__main__":
    main()
