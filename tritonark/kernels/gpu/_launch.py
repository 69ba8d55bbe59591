"""Compiles and launches GPU kernels.

A kernel takes tensors, numbers and named tuples of those, and last a `META`, a named tuple of constants or None.
Unlike `kernel[grid](...)`, this never specializes on a number's value, so a new length compiles nothing. Every int
arrives as int64. A field called `pitch` must be a multiple of 16 bytes of its tuple's first tensor.
"""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div
from tritonark.kernels._space import UnfitConfigError

ALIGNMENT = 16  # bytes

# NVIDIA's shared memory: what each program holds besides its own, its granule, and the most that needs no opting in.
_RESERVED_SHARED, _SHARED_STEP, _UNASKED_SHARED = 1 << 10, 128, 48 << 10

_POINTERS = {
    torch.bool: "*u1",
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int16: "*i16",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float8_e4m3fn: "*fp8e4nv",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
}


class Options(NamedTuple):
    warps: int = 4
    stages: int = 1
    registers: int = 0  # NVIDIA: the most for each thread. Intel: 256 asks for the large register file
    early: bool = False  # see `await_earlier_kernels`
    spread: bool = False  # see `shared_to_spread`

    @classmethod
    def for_tile(cls, elements: int, per_thread: int, gpu: Gpu) -> Options:
        """For a kernel with no dot. `per_thread` is for NVIDIA, whose threads have several times the registers."""
        if gpu.intel:
            return cls(min(max(elements // 256, 4), 32), registers=256 * (elements > 4096))
        return cls(min(max(elements // (32 * per_thread), 4), 16))

    def for_compiler(self, gpu: Gpu) -> dict[str, Any]:
        """Kernels spell out each fused multiply-add, since `a * b - max(a * b)` must be exactly zero at the maximum."""
        options: dict[str, Any] = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}
        if gpu.intel and self.registers > 128:
            options["grf_mode"] = "256"
        elif gpu.nvidia and self.registers:
            options["maxnreg"] = min(self.registers, 255, 2048 // self.warps)
        if self.early:
            options["launch_pdl"] = True
        return options


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_type_of, value))
    if isinstance(value, torch.Tensor):
        return _POINTERS[value.dtype]
    return "fp32" if isinstance(value, float) else "i64"


def _divisors(values: tuple[Any, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """What the compiler may assume to divide each argument."""
    for position, value in enumerate(values):
        if isinstance(value, tuple):
            yield from (((position, *path), divisor) for path, divisor in _divisors(value))
        elif isinstance(value, torch.Tensor) and value.data_ptr() % ALIGNMENT == 0:
            yield (position,), ALIGNMENT
    if "pitch" in (fields := getattr(values, "_fields", ())):
        yield (fields.index("pitch"),), ALIGNMENT // values[0].element_size()


def _addresses(values: tuple[Any, ...], kinds: list[Any]) -> tuple[Any, ...]:
    """The values with an address for each tensor. Adds to `kinds` all that a compiled kernel assumes about them."""
    plain = list(values)
    for position, value in enumerate(values):
        if type(value) is not int:
            if isinstance(value, tuple):
                plain[position] = _addresses(value, kinds)
            elif type(value) is not float:
                plain[position] = address = value.data_ptr()
                kinds += value.dtype, address % ALIGNMENT == 0
    return tuple(plain)


class _Constants:
    """A plan whose fields are constexprs, which some Triton releases do not make of attributes by themselves."""

    def __init__(self, meta: Hashable | None) -> None:
        self._name = repr(meta)
        self.__dict__.update({name: tl.constexpr(value) for name, value in getattr(meta, "_asdict", dict)().items()})

    def __repr__(self) -> str:
        """Triton's cache goes by this."""
        return self._name


@triton.jit
def await_earlier_kernels(EARLY: tl.constexpr) -> None:
    """A kernel that was launched early must call this before it touches memory, or makes a descriptor."""
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def admit_next_kernel(EARLY: tl.constexpr) -> None:
    """Once every program has called this or ended, the next kernel may start, if that is launched early."""
    if EARLY:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


def shared_to_spread(programs: int, gpu: Gpu) -> int:
    """Shared memory for each program to claim, so that no multiprocessor has room for more than its share of them.

    Programs that start early crowd onto the multiprocessors that are free first, and then all wait for the fullest.
    """
    share = ceil_div(programs, gpu.processors)
    too_much = (gpu.shared_bytes + _RESERVED_SHARED) // (share + 1) + _SHARED_STEP - _RESERVED_SHARED
    return min(too_much, _UNASKED_SHARED)


class Variant:
    """A kernel with its plan, on one GPU. Call it with the number of programs and the arguments."""

    def __init__(self, function: Any, gpu: Gpu, meta: Hashable, options: Options) -> None:
        self.function, self.gpu, self.meta, self.options = function, gpu, _Constants(meta), options
        self._runtime: Any = getattr(torch, gpu.device_type, None)
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, programs: int, *arguments: Any) -> None:
        if not programs:
            return
        if programs >= 1 << 31:
            raise ValueError(f"this call needs {programs} programs, more than a GPU can launch; split its batch")
        if self._runtime.current_device() == self.gpu.number:
            self._launch(programs, arguments)
        else:
            with self._runtime.device(self.gpu.number):
                self._launch(programs, arguments)

    def source(self, arguments: tuple[Any, ...]) -> Any:
        types = dict(zip(self.function.arg_names, (*map(_type_of, arguments), "constexpr"), strict=True))
        attributes = {path: [["tt.divisibility", divisor]] for path, divisor in _divisors(arguments)}
        return triton.compiler.ASTSource(self.function, types, {"META": self.meta}, attributes)

    def _launch(self, programs: int, arguments: tuple[Any, ...]) -> None:
        """On the current device's current stream."""
        kinds: list[Any] = []
        addresses = _addresses(arguments, kinds)
        if (kernel := self._compiled.get(key := tuple(kinds))) is None:
            kernel = self._compiled[key] = self._compile(arguments)
        # As `kernel[grid](...)` does, less its hooks and its checks of pointers, which are slow.
        run, stream = kernel.run, triton.runtime.driver.active.get_current_stream(self.gpu.number)
        metadata = kernel.packed_metadata
        if self.options.spread:
            warps, clusters, shared, *rest = metadata
            metadata = (warps, clusters, max(shared, shared_to_spread(programs, self.gpu)), *rest)
        launch = (programs, 1, 1, stream, kernel.function, metadata, None, None, None, *addresses, self.meta)
        if getattr(kernel.metadata, "global_scratch_size", 0):
            contextvars.Context().run(self._run_with_allocator, run, launch)
        else:
            run(*launch)

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        compiled = triton.compile(self.source(arguments), options=self.options.for_compiler(self.gpu))
        if compiled.metadata.shared > self.gpu.shared_bytes:
            raise UnfitConfigError(
                f"this config needs {compiled.metadata.shared} bytes of shared memory and the GPU has "
                f"{self.gpu.shared_bytes}; use smaller blocks or fewer stages"
            )
        return compiled

    def _run_with_allocator(self, run: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """NVIDIA's descriptors need memory. This runs in a context of its own, so the user's allocator stays set."""
        held = []  # Triton does not keep the memory alive until the launch in every release

        def allocate(size: int, _alignment: int, _stream: int | None) -> torch.Tensor:
            held.append(torch.empty(size, dtype=torch.int8, device=self.gpu.device_type))
            return held[-1]

        triton.set_allocator(allocate)
        run(*arguments)


@functools.cache
def _variant(kernel: Kernel, gpu: Gpu, meta: Hashable, options: Options) -> Variant:
    return Variant(kernel.function, gpu, meta, options)


class Kernel:
    """Marks a jitted function as one that the host launches."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def on(self, gpu: Gpu, meta: Hashable, options: Options = Options()) -> Variant:  # noqa: B008
        return _variant(self, gpu, meta, options)
