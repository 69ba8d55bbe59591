"""Launches CPU kernels: one program per thread, each taking work items from a shared counter.

Triton deals programs to threads in equal runs, which suits neither causal blocks nor cores of unequal speed.
Going straight to the compiled launcher also skips Triton's per-call specialization, so no length compiles anything.
"""

from __future__ import annotations

import array
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple, get_type_hints

import torch
import triton
import triton.language as tl
from triton.backends.cpu.driver import CPULauncher, CPUUtils
from triton.compiler import CompiledKernel

from tritonark.backends._isa import Isa
from tritonark.common._sizes import round_up
from tritonark.kernels.cpu._compiler import compile_kernel

_NUMBER_TYPES = {int: "i64", float: "fp32"}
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
_CPU = torch.device("cpu")
LINE_WORDS = 16
_ELEMENTS_PER_THREAD = 1 << 15  # with less work than this, waking a thread costs more than it saves
_ALL_THREADS = SimpleNamespace(num_cpu_threads=0)
_ZERO = array.array("q", [0])
_KEPT_WORDS = 1 << 17
_compiling = threading.Lock()
_this_thread = threading.local()

# For the fields of named tuples that hold addresses, not tensors.
Bytes = Annotated[Any, "*u8"]
Floats = Annotated[Any, "*fp32"]
Int32s = Annotated[Any, "*i32"]
Int64s = Annotated[Any, "*i64"]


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
    """Reports `finished` items, then waits for `total`. Only a running program holds an item, so this ends."""
    done = tl.atomic_add(counter, finished, sem="acq_rel") + finished
    while done < total:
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


def _flatten(arguments: Iterable[Any], values: list[int | float], dtypes: list[torch.dtype]) -> None:
    for argument in arguments:
        if type(argument) in _NUMBER_TYPES:
            values.append(argument)
        elif isinstance(argument, tuple):
            _flatten(argument, values, dtypes)
        else:
            values.append(argument.data_ptr())
            dtypes.append(argument.dtype)


def _type_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return type(argument)(*map(_type_of, argument))
    return _NUMBER_TYPES.get(type(argument)) or _POINTER_TYPES[argument.dtype]


def _declared_types(group: Any) -> Any:
    hints = get_type_hints(group, include_extras=True).values()
    return group(*(getattr(hint, "__metadata__", ["i64"])[0] for hint in hints))


def _leaves(tree: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(leaf for node in tree for leaf in (_leaves(node) if isinstance(node, tuple) else [node]))


@functools.cache
def _launcher(types: tuple[str, ...]) -> Callable[..., None]:
    source = SimpleNamespace(signature=dict(enumerate(types)))
    launch: Callable[..., None] = CPULauncher(source, None).launch
    return launch


Launch = Callable[[int, int, Sequence[float]], None]  # programs, extra counters, and the arguments' fields, flat


@functools.cache
def _math_library() -> ctypes.CDLL:
    """A cached kernel seeks this in the environment that compiled it, which may be gone, unless it is loaded."""
    return ctypes.CDLL(str(Path(triton.__file__).parent / "_C" / "libsleef.so"))


def _runnable(kernel: CompiledKernel, types: tuple[str, ...]) -> Launch:
    _math_library()
    library, address, *_ = CPUUtils().load_binary(kernel.name, kernel.kernel, 0, 0)
    start = _launcher(types)

    def launch(programs: int, tallies: int, numbers: Sequence[float], _keep_loaded: object = library) -> None:
        counters = _ZERO * (1 + tallies)
        start(programs, 1, 1, 0, address, _ALL_THREADS, None, None, None, counters.buffer_info()[0], *numbers)

    return launch


class Kernel:
    """Decorates a jitted function whose parameters are: a counter, run-time arguments, constexprs, then `ISA`.

    A run-time argument is a tensor, an int (passed in 64 bits), a float, or a named tuple of those.
    """

    def __init__(self, function: triton.JITFunction) -> None:
        self._function = function
        self._loaded: dict[Hashable, Launch] = {}
        self.compiled: list[CompiledKernel] = []

    def launch(
        self, programs: int, arguments: Sequence[Any], constants: tuple[Hashable, ...], isa: Isa, tallies: int = 0
    ) -> None:
        """The kernel gets `tallies` more counters for its own use, through `tally`."""
        launch, numbers = self._for_arguments(arguments, constants, isa)
        launch(programs, tallies, numbers)

    def repeatable(
        self,
        programs: int,
        arguments: Sequence[Any],
        constants: tuple[Hashable, ...],
        isa: Isa,
        tallies: int,
        changing: Sequence[torch.Tensor | None],
    ) -> Callable[..., None]:
        """`launch` for later, with other tensors in place of the `changing` ones. Each of those is in `arguments` once.

        All others must outlive the result.
        """
        launch, numbers = self._for_arguments(arguments, constants, isa)
        leaves = _leaves(arguments)
        places = [(place, i) for i, x in enumerate(changing) for place, leaf in enumerate(leaves) if leaf is x]
        assert len(places) == sum(x is not None for x in changing)

        def repeat(*tensors: torch.Tensor) -> None:
            present = numbers.copy()
            for place, i in places:
                present[place] = tensors[i].data_ptr()
            launch(programs, tallies, present)

        return repeat

    def _for_arguments(
        self, arguments: Sequence[Any], constants: tuple[Hashable, ...], isa: Isa
    ) -> tuple[Launch, list[int | float]]:
        numbers: list[int | float] = []
        dtypes: list[torch.dtype] = []
        _flatten(arguments, numbers, dtypes)
        key = (isa, constants, *dtypes)
        return self._loaded.get(key) or self._load(key, [_type_of(each) for each in arguments], constants, isa), numbers

    def bind(self, constants: tuple[Hashable, ...], isa: Isa) -> Launch:
        """A quicker way to launch, if each argument is a named tuple of ints and addresses."""
        if launch := self._loaded.get((isa, constants)):
            return launch
        groups = list(get_type_hints(self._function.fn).values())[1 : -2 - len(constants)]
        return self._load((isa, constants), [_declared_types(group) for group in groups], constants, isa)

    def _load(self, key: Hashable, types: list[Any], constants: tuple[Hashable, ...], isa: Isa) -> Launch:
        with _compiling:
            if key not in self._loaded:
                types, names = ["*i64", *types], self._function.arg_names
                constexprs = dict(zip(names[len(types) :], (*constants, isa), strict=True))
                kernel = compile_kernel(self._function, dict(zip(names, types, strict=False)), constexprs, isa)
                self.compiled.append(kernel)
                self._loaded[key] = _runnable(kernel, _leaves(types))
        return self._loaded[key]


def program_count(items: int, elements: int) -> int:
    """How many threads to spend on `items` work items that handle about `elements` values in all."""
    # In a new Python thread, this query is also what makes OpenMP follow `torch.set_num_threads`.
    return max(1, min(torch.get_num_threads(), items, elements // _ELEMENTS_PER_THREAD))


def allocate_scratch(programs: int, sizes: Areas) -> Scratch:
    """Private memory for each program, in cache-line-aligned areas of the given numbers of words."""
    *offsets, end = itertools.accumulate([round_up(size, LINE_WORDS) for size in sizes], initial=0)
    return Scratch(empty(programs, end), end, type(sizes)(*offsets))


def borrow_scratch(words: int) -> torch.Tensor:
    """At least `words` words, valid until this thread next asks. Short calls cannot afford to allocate."""
    if words > _KEPT_WORDS:
        return empty(words)
    try:
        memory: torch.Tensor = _this_thread.memory
    except AttributeError:
        memory = _this_thread.memory = empty(_KEPT_WORDS)
    return memory


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Uninitialized CPU memory, whatever torch's default dtype and device are."""
    return torch.empty(*shape, dtype=dtype, device=_CPU)
