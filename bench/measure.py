"""Times calls against each other and compares their results."""

from __future__ import annotations

import argparse
import importlib.metadata
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

import tritonark

Call = Callable[[], Any]


def at_least(least: int) -> Callable[[str], int]:
    """A type for argparse."""

    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


def require_native() -> str:
    """Describes the machine. Exits if the ops would use the PyTorch fallback."""
    backend = tritonark.backend_for("cpu")
    if backend.reason:
        raise SystemExit(f"The native backend is unavailable: {backend.reason}")
    from tritonark.backends._cpu import host_name

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Backend {backend.name}, instruction set {backend.isa}, {torch.get_num_threads()} threads on "
        f"{model[1] if model else platform.machine()} ({host_name()}); torch {torch.__version__}, "
        f"fbtriton {importlib.metadata.version('fbtriton')}"
    )


def median_seconds(
    calls: Mapping[str, Call],
    seconds: float,
    least_rounds: int = 7,
    streak: int = 1,
    before_turn: Callable[[str], None] | None = None,
) -> dict[str, float]:
    """Calls take turns, in a new order each round, so that drift and cache state favour none.

    A turn is `streak` calls in a row, each timed.
    """
    names, order = list(calls), random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for call in calls.values():
        call()
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < least_rounds or time.perf_counter() < deadline:
        for name in order.sample(names, len(names)):
            if before_turn:
                before_turn(name)
            for _ in range(streak):
                start = time.perf_counter()
                calls[name]()
                samples[name].append(time.perf_counter() - start)
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Root mean square, relative to the expected values'."""
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def checked_errors(
    case: str, results: Iterable[tuple[str, torch.Tensor]], expected: torch.Tensor, budget: Callable[[str], float]
) -> dict[str, float]:
    """Each contender's error. Exits if one is over its budget, since a wrong result must not be timed."""
    errors = {name: relative_error(result, expected) for name, result in results}
    for name, error in errors.items():
        if not error <= budget(name):
            raise SystemExit(f"{case}: {name} is off by {error:.3g}, over its budget of {budget(name)}")
    return errors


def cosine(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float(torch.cosine_similarity(actual.double().flatten(), expected.double().flatten(), 0))


def print_row(*cells: object, header: bool = False) -> None:
    print(f"| {' | '.join(map(str, cells))} |" + f"\n|{'---|' * len(cells)}" * header, flush=True)
