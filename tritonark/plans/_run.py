"""Runs a plan with one call's sizes and tensors."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tritonark.kernels._plan import Plan

Maker = Callable[[torch.Tensor], torch.Tensor]  # gives memory on the device of a call's first tensor

_KEPT_BYTES = 1 << 22
_this_thread = threading.local()


def _scratch_maker(nbytes: int, like: torch.Tensor) -> Maker:
    """On a GPU, torch's allocator orders its reuse with the stream, and with any graph that is being captured."""
    if like.is_cpu and nbytes <= _KEPT_BYTES:
        return kept_scratch
    return operator.methodcaller("new_empty", -(-nbytes // like.itemsize))


def kept_scratch(like: torch.Tensor) -> torch.Tensor:
    """For a CPU, where a short call cannot afford to allocate. It is valid until this thread's next call."""
    try:
        memory: torch.Tensor = _this_thread.memory
    except AttributeError:
        memory = _this_thread.memory = like.new_empty(_KEPT_BYTES, dtype=torch.uint8)
    return memory


def _maker_of(result: torch.Tensor, like: torch.Tensor) -> Maker:
    dtype = {} if result.dtype == like.dtype else {"dtype": result.dtype}  # which takes time to read
    return operator.methodcaller("new_empty_strided", tuple(result.shape), result.stride(), **dtype)


class Sized:
    """A plan with its formulas evaluated. All that it lacks is addresses."""

    def __init__(self, bound: Bound, values: list[int], like: torch.Tensor, results: Sequence[torch.Tensor]) -> None:
        self.plan, self.values, self._tensors_of = bound.plan, values, bound.tensors_of
        self._stages = [stage(values) for stage in bound.stages]
        self._makers = [_maker_of(x, like) for x in results]
        self._makers += [_scratch_maker(values[place], like) for place in bound.scratch]
        self._results = slice(bound.plan.first_scratch - len(results), bound.plan.first_scratch)

    def run(self, call: Any, addresses: list[int], results: Sequence[torch.Tensor] = ()) -> list[torch.Tensor]:
        """`addresses` has 0, and then one for each of the call's tensors. Fills `results`, or new ones."""
        memories, makers = [None, *self._tensors_of(call)], self._makers
        if results:
            memories += results
            addresses += [x.data_ptr() for x in results]
            makers = makers[len(results) :]
        for make in makers:
            memories.append(x := make(call[0]))
            addresses.append(x.data_ptr())
        for stage in self._stages:
            stage(memories, addresses)
        return memories[self._results]  # type: ignore[return-value]


class Bound:
    """A plan whose steps are gathered into stages, each of which one runner takes at once."""

    def __init__(self, plan: Plan, tensors_of: Callable[[Any], Sequence[Any]]) -> None:
        self.plan, self.tensors_of = plan, tensors_of
        self.stages = plan.stages()
        self.scratch = [plan.formulas.place_of(nbytes) for nbytes in plan.scratch]

    def sized(self, sizes: Sequence[int], like: torch.Tensor, results: Sequence[torch.Tensor]) -> Sized | None:
        """None if the sizes break one of the plan's conditions."""
        values = self.plan.formulas.evaluate(sizes)
        return None if values is None else Sized(self, values, like, results)
