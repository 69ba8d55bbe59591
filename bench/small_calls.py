"""What a call costs beyond its arithmetic: when it is warm, when a cache grows under it, and in a new process."""

from __future__ import annotations

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tritonark
from bench import runner
from bench.measure import Call, checked_errors, median_seconds
from bench.results import Entrant, Result, Row, rows_of
from tritonark.plans import _op

BUDGET = 0.02  # the most that a call may differ from float64 on Gaussian inputs
STREAK = 50  # calls in a turn: too few to fill a GPU's queue
DECODE_STEPS = 5000


def _host_rows(
    case: str, calls: Mapping[str, Call], expected: torch.Tensor, options: argparse.Namespace
) -> Iterator[Row]:
    """The last call is PyTorch's. A GPU is idle when a turn starts, and nothing waits for it during one."""
    *ours, peer = calls
    errors = checked_errors(case, ((name, call()) for name, call in calls.items()), expected, lambda _: BUDGET)
    runtime = getattr(torch, options.device)
    times = median_seconds(calls, min(options.seconds, 3), streak=STREAK, before_turn=lambda _: runtime.synchronize())
    return rows_of(case, [Entrant(name, [peer], {}) for name in ours], times, errors, {})


def _linear_rows(rows: int, inputs: int, outputs: int, options: argparse.Namespace) -> Iterator[Row]:
    on_cpu = options.device == "cpu"
    like = {"device": options.device, "dtype": torch.float32 if on_cpu else options.dtype}
    dense, x = torch.nn.Linear(inputs, outputs, **like), torch.randn(rows, inputs, **like)
    weight = tritonark.Int4Weight.quantize(dense.weight)
    dense.weight.copy_(weight.dequantize(x.dtype))
    layers = {
        "Int4Linear": tritonark.nn.Int4Linear(weight, dense.bias),
        "Int4Linear, W4A8": tritonark.nn.Int4Linear(weight, dense.bias, act_dtype="int8"),
        "nn.Linear": dense,
    }
    calls = {name: partial(layer, x) for name, layer in layers.items()}
    expected = F.linear(x.double(), weight.dequantize(torch.float64), dense.bias.double())
    case = f"{inputs} x {outputs}, M={rows}{', float32' * on_cpu}"
    return _host_rows(case, calls, expected, options)


def _attention_rows(batch: int, heads: int, queries: int, keys: int, options: argparse.Namespace) -> Iterator[Row]:
    new = partial(torch.randn, device=options.device, dtype=options.dtype)
    q, (k, v) = new(batch, heads, queries, 64), new(2, batch, heads, keys, 64)
    calls = {
        "INT8": partial(tritonark.sageattn, q, k, v),
        "SDPA": partial(F.scaled_dot_product_attention, q, k, v),
    }
    case, expected = f"B={batch} H={heads} S={queries}x{keys} D=64", F.scaled_dot_product_attention(*_float64(q, k, v))
    return _host_rows(case, calls, expected, options)


def _float64(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [x.double() for x in tensors]


def _growing_rows(options: argparse.Namespace) -> Iterator[Result]:
    """Each step sees one more key than the last, so no two of them have the same sizes."""
    new = partial(torch.randn, device=options.device, dtype=options.dtype)
    q, (k, v) = new(1, 8, 1, 64), new(2, 1, 2, DECODE_STEPS, 64)
    steps = [(q, k[:, :, :length], v[:, :, :length]) for length in range(1, DECODE_STEPS + 1)]
    _op.forget_plans()
    with mock.patch.object(_op, "Bound", wraps=_op.Bound) as bound:
        for step in steps:
            tritonark.sageattn(*step)
    yield f"Plans bound by {DECODE_STEPS} decoding steps on a growing cache: {bound.call_count}."

    def stepping(attend: partial[torch.Tensor]) -> Call:
        upcoming = itertools.cycle(steps)
        return lambda: attend(*next(upcoming))

    sdpa = partial(F.scaled_dot_product_attention, enable_gqa=True)
    calls = {"INT8": stepping(partial(tritonark.sageattn)), "SDPA": stepping(sdpa)}
    case, expected = f"H=8/2 S=1x(1 to {DECODE_STEPS}) D=64", sdpa(*_float64(*steps[0]))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]):
        rows = list(_host_rows(case, calls, expected, options))  # cuDNN would build a graph for each length
    yield from rows


@torch.no_grad()
def tiny_rows(options: argparse.Namespace) -> Iterator[Result]:
    on_cpu = options.device == "cpu"
    yield "The cost of a warm call." if on_cpu else "The host's time for a warm call, without waiting for the GPU."
    for layer in [(1, 128, 64)] if on_cpu else [(1, 4096, 4096), (16, 4096, 4096)]:
        yield from _linear_rows(*layer, options)
    for problem in [(1, 2, 1, 16)] if on_cpu else [(1, 8, 1, 1024), (1, 8, 64, 64), (2, 20, 1024, 1024)]:
        yield from _attention_rows(*problem, options)
    yield from _growing_rows(options)


FIRST_CALL = """
import sys, time, torch, tritonark
device, qk_dtype = sys.argv[1:]
q = torch.randn(1, 8, 1024, 64, device=device, dtype=torch.float32 if device == "cpu" else torch.float16)
start = time.perf_counter()
tritonark.sageattn(q, q, q, qk_dtype=qk_dtype).cpu()
print(time.perf_counter() - start)
"""


def first_call(options: argparse.Namespace) -> Iterator[Result]:
    for qk_dtype in ("int8", "int4"):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", FIRST_CALL, options.device, qk_dtype]
            environment = {**os.environ, "TRITON_CACHE_DIR": cache}
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        yield (
            f"A process's first {qk_dtype.upper()} call at H=8 S=1024 D=64 takes {cold:.1f} s with an empty kernel "
            f"cache, and {warm:.1f} s with a filled one."
        )


SUITES = {"tiny": tiny_rows, "first-call": first_call}

if __name__ == "__main__":
    runner.main(__doc__, SUITES)
