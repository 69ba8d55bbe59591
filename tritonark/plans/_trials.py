"""Lets the tuner try an op's plans on scratch tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Generic

import torch

from tritonark.kernels._interface import Kernels
from tritonark.kernels._space import Settings
from tritonark.plans._op import Call, Op
from tritonark.plans._run import Sized


class PlanTrial(Generic[Call]):
    """The part of a `Trial` that every op shares. It never looks up a config."""

    def __init__(self, op: Op[Call], kernels: Kernels, call: Call) -> None:
        self.op, self.kernels, self.call = op, kernels, call
        with torch.inference_mode(False):  # so that they can be refilled in any mode
            self.results = op.allocate(call)

    def timed_calls(self) -> Sequence[Call]:
        """These take turns. They differ from `call` only in their values."""
        return [self.call]

    @functools.cached_property
    def _turns(self) -> itertools.cycle[Call]:
        return itertools.cycle(self.timed_calls())

    def bind(self, settings: Settings, call: Call | None = None) -> Sized:
        """For this trial's call, or for another."""
        results = self.results if call is None else self.op.allocate(call)
        return self.op.sized(call or self.call, self.kernels, settings, results)

    def launcher(self, settings: Settings) -> Callable[[], None]:
        sized, turns = self.bind(settings), self._turns
        return lambda: self._run(sized, next(turns))

    def fill_results(self, settings: Settings) -> list[torch.Tensor]:
        """Whatever the plan leaves unwritten is NaN."""
        for x in self.results:
            x.fill_(torch.nan)
        self._run(self.bind(settings), self.call)
        return self.results

    def _run(self, sized: Sized, call: Call) -> None:
        tensors = self.op.tensors_of(call)
        sized.run(call, [0, *[0 if x is None else x.data_ptr() for x in tensors]], self.results)
