"""Tunes one shape: searches on scratch tensors, and saves the winner."""

from __future__ import annotations

import datetime
import json
import os
import threading

import torch

from tritonark.autotune import _cache
from tritonark.autotune._cache import Entry
from tritonark.autotune._clocks import clock_for
from tritonark.autotune._ops import OPS, Trial, written
from tritonark.autotune._search import Progress, search
from tritonark.backends._first_use import freed_in_children
from tritonark.kernels._interface import Kernels
from tritonark.kernels._space import Shape, Space

_MOST_COMPILERS = 8

searching = freed_in_children(threading.RLock())  # two searches at once would time each other


def trial_of(shape: Shape, kernels: Kernels, space: Space, device: torch.device) -> Trial:
    return OPS[shape.op].trial(space.stand_in(shape), kernels, device)


def tune(
    shape: Shape,
    kernels: Kernels,
    space: Space,
    device: torch.device,
    budget: float,
    trial: Trial | None = None,
    progress: Progress = lambda _: None,
) -> Entry:
    trial = trial or trial_of(shape, kernels, space, device)
    candidates, bucket, machine = space.candidates(shape), written(space.bucket(shape)), space.machine()
    compilers = min(os.cpu_count() or 1, _MOST_COMPILERS) if space.compiles_configs and device.type != "cpu" else 1
    outcome = search(trial, candidates, clock_for(device), budget, compilers, progress)
    if outcome.default_seconds is None:
        _cache.warn(
            f"found that its default config fails for {json.dumps(bucket)} on {machine.device}. Please report it"
        )
    measured = {
        "date": datetime.date.today().isoformat(),
        "torch": str(torch.__version__),
        "microseconds": _microseconds(outcome.seconds),
        "default_microseconds": outcome.default_seconds and _microseconds(outcome.default_seconds),
        "timed": outcome.timed,
        "untried": outcome.untried,
        "failed": [{"config": settings, "error": error} for settings, error in outcome.failed],
        "wrong": outcome.wrong,
    }
    if (stand_in := space.stand_in(shape)) != shape:
        measured["stand_in"] = written(stand_in)
    entry = Entry(bucket, machine, outcome.winner, measured)
    _cache.store_or_warn(entry)
    return entry


def _microseconds(seconds: float) -> float:
    return round(seconds * 1e6, 2)
