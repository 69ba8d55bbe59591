"""Times calls on a GPU against each other."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Mapping, Sequence
from functools import partial

import torch

import tritonark
from bench.measure import Call, median_seconds


def require_gpu(device: str) -> str:
    """Describes the GPU. Exits if the ops would use the PyTorch fallback."""
    backend = tritonark.backend_for(device)
    if backend.reason:
        raise SystemExit(f"The GPU kernels are unavailable: {backend.reason}")
    name, triton = getattr(torch, device).get_device_name(), importlib.import_module("triton")
    return f"Backend {backend.name} on {name}; torch {torch.__version__}, Triton {triton.__version__}"


def has_graphs(device: str) -> bool:
    """Not every torch has them for Intel GPUs, and none has been tried there."""
    return device == "cuda"


def _run(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _captured(calls: Sequence[Call]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _run(calls)
    return graph.replay


def gpu_seconds(turns: Mapping[str, Sequence[Call]], options: argparse.Namespace) -> dict[str, float]:
    """The median time of one call. A turn's calls run back to back, as one graph unless `options.eager`."""
    device, eager, seconds = options.device, options.eager, options.seconds
    runtime = getattr(torch, device)

    def to_the_end(run: Call) -> None:
        run()
        runtime.synchronize()

    runs = {name: partial(_run, calls) if eager else _captured(calls) for name, calls in turns.items()}
    times = median_seconds({name: partial(to_the_end, run) for name, run in runs.items()}, seconds)
    return {name: time / len(turns[name]) for name, time in times.items()}
