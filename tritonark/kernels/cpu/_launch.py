"""Launches CPU kernels: one program per thread, each taking work items from a shared counter.

Equal runs of programs for each thread, as Triton deals them, suit neither causal blocks nor cores of unequal speed.
No number's value is compiled in, so no length compiles anything.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.compiler import ASTSource

from tritonark.backends._first_use import freed_in_children
from tritonark.backends._isa import Isa
from tritonark.backends._libraries import CPU_RUNNER, library_from
from tritonark.common._sizes import largest, round_up, smallest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._hashing import with_stable_hash
from tritonark.kernels._native import NativeRunner, Pack
from tritonark.kernels._plan import Plan, Step, mapped
from tritonark.kernels.cpu._compiler import entry_of
from tritonark.kernels.cpu._instructions import effect

_POINTER_TYPES = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.bool: "*i8",
}
LINE_WORDS = 16
_LINE_COUNTERS = 8
_ELEMENTS_PER_THREAD = 1 << 15  # with less work than this, waking a thread costs more than it saves
_SPINS = tl.constexpr(1 << 10)  # a few microseconds


@triton.jit
def next_item(counter: tl.tensor) -> tl.tensor:
    return tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def tally(counter: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Counts one arrival, and returns how many came before. What those wrote is then visible."""
    return tl.atomic_add(counter + 1 + index, 1, sem="acq_rel")


@triton.jit
def claim(counter: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The start and end of a run of items. Runs shrink as the work runs out, so that programs finish together."""
    left = total - tl.atomic_add(counter, 0, sem="relaxed")
    size = tl.maximum(1, left // (2 * tl.num_programs(0) - 1))
    start = tl.atomic_add(counter, size, sem="relaxed")
    return start, tl.minimum(start + size, total)


@triton.jit
def wait_for_all(counter: tl.tensor, finished: tl.tensor, total: tl.tensor) -> None:
    """Reports `finished` items, then waits for `total`. Only a running program holds an item, so this ends.

    A program that has to wait long gives its core away, in case the one that it waits for has none.
    """
    spins = tl.zeros([], tl.int64)
    done = tl.atomic_add(counter, finished, sem="acq_rel") + finished
    while done < total:
        if spins > _SPINS:
            effect("yield", counter)
        spins += 1
        done = tl.atomic_add(counter, 0, sem="acquire")


Areas = Any  # a kernel's own named tuple, with a field for each area of its scratch memory


class Scratch(NamedTuple):
    memory: tl.tensor  # float32 [programs, words]
    words: tl.tensor
    offsets: Areas


@triton.jit
def own_areas(scratch: Scratch) -> tl.tuple:
    """A pointer to each of this program's areas."""
    base = scratch.memory + tl.program_id(0) * scratch.words
    return [base + offset for offset in scratch.offsets]


def _type_of(argument: Any) -> str:
    if isinstance(argument, Buffer):
        return _POINTER_TYPES[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i64"


class Loaded(NamedTuple):
    """A step's function."""

    name: str
    constants: tuple[Hashable, ...]
    entry: int
    counters: int
    overlaps: bool


class _Runner(NativeRunner):
    def __init__(self) -> None:
        self._run = library_from(CPU_RUNNER, "-fopenmp").tritonark_run

    def header(self, step: Step) -> tuple[int, ...]:
        loaded = step.function
        return loaded.entry, step.programs, round_up(loaded.counters, _LINE_COUNTERS), int(loaded.overlaps)

    def start(self, table: bytes, memories: bytes, pack: Pack, _tensors: object, addresses: list[int]) -> None:
        """ctypes releases the GIL for the call."""
        if self._run(table, memories, pack(*addresses)):
            raise MemoryError


_runner = functools.cache(_Runner)
_compiling = freed_in_children(threading.Lock())


class Kernel:
    """Decorates a jitted function whose parameters are: a counter, run-time arguments, constexprs, then `ISA`.

    A run-time argument is a buffer, an int (passed in 64 bits), a float, or a named tuple of those.
    """

    def __init__(self, function: triton.JITFunction) -> None:
        self._function = with_stable_hash(function)
        self._entries: dict[Hashable, int] = {}

    def launch(
        self,
        plan: Plan,
        programs: int,
        arguments: tuple[Any, ...],
        constants: tuple[Hashable, ...],
        isa: Isa,
        tallies: int = 0,
        overlaps: bool = False,
    ) -> None:
        """Adds a launch to `plan`. The kernel gets `tallies` more counters for its own use, through `tally`.

        If it `overlaps` the launch before, which must have as many programs, each starts as soon as its namesake ends.
        """
        types, names = ("*i64", *mapped(_type_of, arguments)), self._function.arg_names
        with _compiling:
            if (key := (isa, constants, types)) not in self._entries:
                signature = dict.fromkeys(names, "constexpr") | dict(zip(names, types, strict=False))
                constexprs = dict(zip(names[len(types) :], (*constants, isa), strict=True))
                self._entries[key] = entry_of(ASTSource(self._function, signature, constexprs), isa)
            runner = _runner()
        loaded = Loaded(self._function.__name__, constants, self._entries[key], 1 + tallies, overlaps)
        plan.steps.append(Step(runner, loaded, programs, arguments))


def program_count(items: int, elements: int) -> int:
    """How many threads to spend on `items` work items that handle about `elements` values in all."""
    return largest(1, smallest(torch.get_num_threads(), items, elements // _ELEMENTS_PER_THREAD))


def allocate_scratch(plan: Plan, programs: int, sizes: Areas) -> Scratch:
    """Private memory for each program, in cache-line-aligned areas of the given numbers of words."""
    *offsets, end = itertools.accumulate([round_up(size, LINE_WORDS) for size in sizes], initial=0)
    return Scratch(plan.empty(programs, end), end, type(sizes)(*offsets))
