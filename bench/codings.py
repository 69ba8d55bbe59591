"""Times linear layers on MXFP4 and 8-bit weights against INT4 ones, on any device."""

from __future__ import annotations

import argparse
import copy
import itertools
from collections.abc import Iterator, Mapping
from functools import partial

import torch

import tritonark
from bench import gpu_limits, linear, runner
from bench.gpu_timing import gpu_seconds
from bench.measure import Call, checked_errors
from bench.results import Entrant, Result, rows_of
from tritonark import Int4Weight

OPS = {"W4A16": (tritonark.w4a16_linear, 0.005), "W4A8": (tritonark.w4a8_linear, 0.015)}  # and their budgets
ROWS = (1, 16, 512)
INT4, INT4_32 = "INT4, group 128", "INT4, group 32"


def _weights(size: int, options: argparse.Namespace) -> dict[str, Int4Weight]:
    with torch.device(options.device):
        floats = torch.randn(size, size).bfloat16()
        blocks, scales = torch.randint(256, (size, size // 32, 16)), torch.randint(120, 124, (size, size // 32))
    return {
        INT4: Int4Weight.quantize(floats),
        INT4_32: Int4Weight.quantize(floats, 32),
        "MXFP4": Int4Weight.from_mxfp4(blocks.to(torch.uint8), scales.to(torch.uint8)),
        "INT8": Int4Weight.quantize(floats, bits=8),
    }


def _times_and_rates(
    turns: Mapping[str, list[Call]], nbytes: int, rows: int, options: argparse.Namespace
) -> tuple[dict[str, float], Mapping[str, float]]:
    if options.device != "cpu":
        return gpu_seconds(turns, options), {}
    from bench import limits

    readers = [limits.new_reader(nbytes) for _ in range(linear.copies_for(nbytes))]
    probes = {"read": limits.Probe(linear.in_turn(reader.call for reader in readers), readers[0].amount)}
    calls = {name: linear.in_turn(each) for name, each in turns.items()}
    times = linear.timed(calls | limits.calls_of(probes), rows, options.seconds)
    return times, limits.rates_of(probes, times)


def coding_rows(options: argparse.Namespace) -> Iterator[Result]:
    """Inputs are in bfloat16. MXFP4 meets INT4 with groups of its own size."""
    size = 4096 if options.device == "cpu" else 8192
    weights, rates = _weights(size, options), {} if options.device == "cpu" else gpu_limits.measure_rates(options)
    copies = {name: [copy.deepcopy(x) for _ in range(linear.copies_for(x.nbytes))] for name, x in weights.items()}
    for rows, (mode, (op, budget)) in itertools.product(ROWS, OPS.items()):
        x, case, errors = (
            torch.randn(rows, size, device=options.device).bfloat16(),
            f"{size} x {size}, M={rows}, {mode}",
            {},
        )
        for name, weight in weights.items():
            expected = x.float() @ weight.dequantize().T
            errors |= checked_errors(case, [(name, op(x, weight))], expected, lambda _, budget=budget: budget)
        turns = {name: [partial(op, x, weight) for weight in each] for name, each in copies.items()}
        times, own_rates = _times_and_rates(turns, weights["INT8"].nbytes, rows, options)
        reads = {name: {"read": weights[name].nbytes} if rows == 1 else {} for name in weights}
        entrants = [Entrant("MXFP4", [INT4_32], reads["MXFP4"], others=[INT4]), Entrant("INT8", [INT4], reads["INT8"])]
        yield from rows_of(case, entrants, times, errors, {**rates, **own_rates})


SUITES = {"codings": coding_rows}

if __name__ == "__main__":
    runner.main(__doc__, SUITES)
