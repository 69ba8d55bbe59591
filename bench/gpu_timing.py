"""Times calls on a GPU against each other."""

from __future__ import annotations

import argparse
import importlib
import statistics
import warnings
from collections.abc import Mapping, Sequence
from functools import partial

import torch

import tritonark
from bench.measure import Call, median_seconds


def require_gpu(device: str) -> str:
    """Describes the GPU. Exits if the ops would use the PyTorch fallback."""
    if not getattr(torch, device).is_available():
        raise SystemExit(f"torch {torch.__version__} finds no {device} device")
    backend = tritonark.backend_for(device)
    if backend.reason:
        raise SystemExit(f"The GPU kernels are unavailable: {backend.reason}")
    name, triton = getattr(torch, device).get_device_name(), importlib.import_module("triton")
    return f"Backend {backend.name} on {name}; torch {torch.__version__}, Triton {triton.__version__}"


def has_graphs(device: str) -> bool:
    """Not every torch has them for Intel GPUs, and none has been tried there."""
    return device == "cuda"


def serves(call: Call) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            call()
        except (RuntimeError, ValueError, AssertionError):  # each has its own way to refuse
            return False
    return True


def _run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _captured(calls: Sequence[Call]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _run(calls)
    return graph.replay


def _timed(run: Call, device: str) -> float:
    start, end = (getattr(torch, device).Event(enable_timing=True) for _ in range(2))
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def gpu_seconds(turns: Mapping[str, Sequence[Call]], options: argparse.Namespace) -> dict[str, float]:
    """The median time of one call. Contenders take turns, in a new order each round.

    A turn's calls run back to back, as one graph unless `options.eager`. They run twice, and the GPU's own clock times
    the second run, so that it does not start on an idle GPU.
    """
    runs = {name: partial(_run, calls) if options.eager else _captured(calls) for name, calls in turns.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}

    def take_turn(name: str) -> None:
        runs[name]()
        samples[name].append(_timed(runs[name], options.device) / len(turns[name]))

    median_seconds({name: partial(take_turn, name) for name in runs}, options.seconds)
    return {name: statistics.median(times) for name, times in samples.items()}
