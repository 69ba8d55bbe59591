"""A plan: the steps of a call, the scratch that they need, and where each argument comes from.

A backend fills one in by running its launching code once, on buffers and symbols in place of tensors and lengths.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from tritonark.common._formulas import Formulas, Symbol
from tritonark.common._sizes import largest, round_up
from tritonark.kernels._buffers import Buffer, dense_strides

_AREA_STEP = 256  # bytes: whole cache lines on every device

Stage = Callable[[list[Any], list[int]], None]  # runs steps, given each memory's tensor and address


class Runner(Protocol):
    def bind(self, steps: Sequence[Step], plan: Plan) -> Callable[[list[int]], Stage]:
        """For steps that follow each other. The result takes the values of the formulas."""


class Step(NamedTuple):
    runner: Runner
    function: Any  # a compiled kernel, in the form that its runner knows, or a PyTorch function
    programs: int
    arguments: tuple[Any, ...]  # buffers, numbers, and named tuples of those


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to all but its tuples."""
    if not isinstance(tree, tuple):
        return function(tree)
    return tuple.__new__(type(tree), [mapped(function, node) for node in tree])


def leaves(tree: Any) -> list[Any]:
    return [leaf for node in tree for leaf in leaves(node)] if isinstance(tree, tuple) else [tree]


def evaluated(tree: Any, values: list[int]) -> Any:
    """With an int for each symbol."""

    def value_of(leaf: Any) -> Any:
        if isinstance(leaf, Buffer):
            shape, strides, offset = mapped(value_of, (leaf.shape, leaf.strides, leaf.offset))
            return Buffer(leaf.memory, leaf.dtype, shape, strides, offset, leaf.aligned)
        return int(values[leaf.place]) if isinstance(leaf, Symbol) else leaf

    return mapped(value_of, tree)


def with_tensors(tree: Any, memories: Sequence[Any]) -> Any:
    """With a tensor for each of its evaluated buffers."""

    def tensor_of(leaf: Any) -> Any:
        if not isinstance(leaf, Buffer):
            return leaf
        if (memory := memories[leaf.memory]) is None:
            return torch.empty(0, dtype=leaf.dtype, device="cpu")
        start = (memory.storage_offset() * memory.itemsize + leaf.offset) // leaf.itemsize
        return memory.new_empty(0, dtype=leaf.dtype).set_(memory.untyped_storage(), start, leaf.shape, leaf.strides)

    return mapped(tensor_of, tree)


class _InTorch:
    """Runs the steps that are PyTorch functions."""

    def bind(self, steps: Sequence[Step], plan: Plan) -> Callable[[list[int]], Stage]:
        def sized(values: list[int]) -> Stage:
            calls = [(step.function, evaluated(step.arguments, values)) for step in steps]

            def run(memories: list[Any], _addresses: list[int]) -> None:
                for function, arguments in calls:
                    function(*with_tensors(arguments, memories))

            return run

        return sized


IN_TORCH = _InTorch()


class Plan:
    is_rehearsal = False  # one that will never run
    is_provisional = False  # a later call could bind a better one, so this is not kept

    def __init__(self, formulas: Formulas, memories: int) -> None:
        """`memories` counts those that come before scratch."""
        self.formulas, self.first_scratch = formulas, memories
        self.steps: list[Step] = []
        self.scratch: list[int] = []  # the bytes of each allocation
        self._used = 0

    def stages(self) -> list[Callable[[list[int]], Stage]]:
        """Gathers the steps into runs that one runner takes at once. Each wants the values of the formulas."""
        runs = itertools.groupby(self.steps, lambda step: step.runner)
        return [runner.bind(list(steps), self) for runner, steps in runs]

    def in_torch(self, function: Callable[..., object], *arguments: Any) -> None:
        """Adds a step that calls `function` with tensors for buffers. It must write its results into some of them."""
        self.steps.append(Step(IN_TORCH, function, 0, arguments))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Buffer:
        """Contiguous scratch memory, which may hold anything."""
        memory, offset = self._area(math.prod(shape, start=dtype.itemsize))
        return Buffer(memory, dtype, shape, dense_strides(shape), offset)

    def _area(self, nbytes: int) -> tuple[int, int]:
        """All areas share one allocation."""
        offset = self._used
        self._used += round_up(nbytes, _AREA_STEP)
        self.scratch = [largest(*self.scratch, self._used)]
        return self.first_scratch, offset

    @contextlib.contextmanager
    def temporary_scratch(self) -> Iterator[None]:
        """Later steps may reuse the scratch that is taken within this."""
        used = self._used
        yield
        self._used = used

    def contiguous(self, x: Buffer, dtype: torch.dtype | None = None) -> Buffer:
        """`x`, or a copy if it is strided or has another dtype."""
        if dtype in (None, x.dtype) and x.is_contiguous():
            return x
        copy = self.empty(*x.shape, dtype=dtype or x.dtype)
        self.in_torch(torch.Tensor.copy_, copy, x)
        return copy

    def matrix(self, x: Buffer) -> Buffer:
        """[all the leading axes, the last], copied only if it must be."""
        return x.as_matrix() or self.matrix(self.contiguous(x))
