"""Times launches."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Protocol

import torch

_BALLAST_WORDS = 1 << 25
_MOST_PASSES = 256


class Clock(Protocol):
    most_calls: int  # in one sample

    def seconds(self, launch: Callable[[], None], calls: int) -> float:
        """For one launch, out of `calls` in a row."""


class _HostClock:
    most_calls = 512

    def seconds(self, launch: Callable[[], None], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            launch()
        return (time.perf_counter() - start) / calls


class _GpuClock:
    """Python takes longer over a small launch than the GPU does, which would make all candidates look alike.

    So launches are queued while the GPU is kept busy, and then run back to back, as they would from a graph.
    """

    most_calls = 8

    def __init__(self, device: torch.device) -> None:
        self._runtime, self._device = getattr(torch, device.type), device
        self._ballast = torch.zeros(_BALLAST_WORDS, dtype=torch.int32, device=device)
        self._passes = 4.0  # over the ballast: as few as will keep the GPU busy

    def seconds(self, launch: Callable[[], None], calls: int) -> float:
        stream = self._runtime.current_stream(self._device)
        while True:
            start, end = (self._runtime.Event(enable_timing=True) for _ in range(2))
            for _ in range(math.ceil(self._passes)):
                self._ballast.neg_()
            launch()
            start.record(stream)
            for _ in range(calls):
                launch()
            end.record(stream)
            queued_in_time = not start.query()
            end.synchronize()
            if queued_in_time or self._passes >= _MOST_PASSES:
                self._passes *= 0.97
                return float(start.elapsed_time(end)) / 1e3 / calls
            self._passes = 1.5 * self._passes + 1


def clock_for(device: torch.device) -> Clock:
    return _HostClock() if device.type == "cpu" else _GpuClock(device)
