"""Compiles GPU kernels, and adds their launches to a plan.

A kernel takes buffers, numbers and named tuples of those, and last `META`, a named tuple of constants or None.
Unlike `kernel[grid](...)`, this never specializes on a number's value, so a new length compiles nothing. Every int
arrives as int64. A field called `pitch` must be a multiple of 16 bytes of its tuple's first buffer. An empty tuple
stands for a group of arguments that a variant does not use, and takes no parameter.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest, smallest
from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._hashing import with_stable_hash
from tritonark.kernels._plan import Plan, mapped
from tritonark.kernels._space import UnfitConfigError
from tritonark.kernels.gpu._int4_mma import use_int4_mma
from tritonark.kernels.gpu._runners import CudaRunner, Loaded, TritonRunner, runner_for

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
    int4_mma: bool = False  # its int8 dots are of packed nibbles: see _int4_mma.py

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


def _type_of(value: Any) -> str:
    if isinstance(value, Buffer):
        return _POINTERS[value.dtype]
    return "fp32" if isinstance(value, float) else "i64"


def _divisors(values: tuple[Any, ...]) -> Iterator[tuple[tuple[int, ...], int]]:
    """What the compiler may assume to divide each argument."""
    for position, value in enumerate(values):
        if isinstance(value, tuple):
            yield from (((position, *path), divisor) for path, divisor in _divisors(value))
        elif isinstance(value, Buffer) and value.aligned:
            yield (position,), ALIGNMENT
    if "pitch" in (fields := getattr(values, "_fields", ())):
        yield (fields.index("pitch"),), ALIGNMENT // values[0].itemsize


def signature_of(arguments: tuple[Any, ...]) -> Hashable:
    """All that a compile depends on, of a kernel's arguments."""
    return tuple(mapped(_type_of, arguments)), *_divisors(arguments)


class _Constants:
    """`META`, with fields that are constexprs, which some Triton releases do not make of attributes by themselves."""

    def __init__(self, meta: Hashable | None) -> None:
        self._name = repr(meta)
        self.__dict__.update({name: tl.constexpr(value) for name, value in getattr(meta, "_asdict", dict)().items()})

    def __repr__(self) -> str:
        """Triton's cache goes by this."""
        return self._name


@triton.jit
def await_earlier_kernels(EARLY: tl.constexpr) -> None:
    """A kernel that was launched early must call this before it makes a descriptor, or touches memory in use."""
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
    return smallest(too_much, _UNASKED_SHARED)


class _Rehearsal(Plan):
    """A plan that is filled only to learn which variants it needs."""

    is_rehearsal = True

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.formulas, plan.first_scratch)
        self.missing: dict[Hashable, Callable[[], object]] = {}


def compiling_together(add_steps: Callable[..., None], plan: Plan, *arguments: Any) -> None:
    """`add_steps(plan, *arguments)`, once its kernels have compiled side by side into Triton's cache.

    A compile that fails there fails again in its turn, and raises then.
    """
    add_steps(rehearsal := _Rehearsal(plan), *arguments)
    if len(rehearsal.missing) > 1:
        with ThreadPoolExecutor(len(rehearsal.missing)) as pool:
            for compile_variant in rehearsal.missing.values():
                pool.submit(compile_variant)
    add_steps(plan, *arguments)


class Variant:
    """A kernel with its constants and options, on one GPU."""

    def __init__(self, function: Any, gpu: Gpu, meta: Hashable, options: Options) -> None:
        self.function, self.gpu, self.meta, self.options = function, gpu, _Constants(meta), options
        self._loaded: dict[Hashable, tuple[Any, TritonRunner | CudaRunner]] = {}

    def launch(self, plan: Plan, programs: int, *arguments: Any) -> None:
        """Compiles the kernel for these arguments, and adds its launch to `plan`."""
        if not programs:
            return
        if programs >= 1 << 31:
            raise ValueError(f"this call needs {programs} programs, more than a GPU can launch; split its batch")
        key = signature_of(arguments)
        if isinstance(plan, _Rehearsal):
            if key not in self._loaded:
                plan.missing[self, key] = functools.partial(self._compile, self.source(arguments))
            return
        if key not in self._loaded:
            self._loaded[key] = self._load(arguments)
        compiled, runner = self._loaded[key]
        shared = compiled.metadata.shared
        shared = largest(shared, shared_to_spread(programs, self.gpu)) if self.options.spread else shared
        runner.add(plan, Loaded(self, compiled, shared), programs, arguments)

    def source(self, arguments: tuple[Any, ...]) -> Any:
        types = dict(zip(self.function.arg_names, (*mapped(_type_of, arguments), "constexpr"), strict=True))
        attributes = {path: [["tt.divisibility", divisor]] for path, divisor in _divisors(arguments)}
        return triton.compiler.ASTSource(self.function, types, {"META": self.meta}, attributes)

    def compile(self, source: Any, target: Any = None) -> Any:
        """For the current device, unless a `target` is given."""
        options = self.options.for_compiler(self.gpu)
        compiled = triton.compile(source, target, options)
        if self.options.int4_mma:
            use_int4_mma(compiled, options)
        return compiled

    def _compile(self, source: Any) -> Any:
        with getattr(torch, self.gpu.device_type).device(self.gpu.number):
            return self.compile(source)

    def _load(self, arguments: tuple[Any, ...]) -> tuple[Any, TritonRunner | CudaRunner]:
        compiled = self._compile(self.source(arguments))
        with getattr(torch, self.gpu.device_type).device(self.gpu.number):
            if compiled.metadata.shared > self.gpu.shared_bytes:
                raise UnfitConfigError(
                    f"this config needs {compiled.metadata.shared} bytes of shared memory and the GPU has "
                    f"{self.gpu.shared_bytes}; use smaller blocks or fewer stages"
                )
            runner = runner_for(compiled, arguments, self.gpu)
            runner.load(compiled)
        return compiled, runner


@functools.cache
def _variant(kernel: Kernel, gpu: Gpu, meta: Hashable, options: Options) -> Variant:
    return Variant(kernel.function, gpu, meta, options)


class Kernel:
    """Marks a jitted function as one that the host launches."""

    def __init__(self, function: Any) -> None:
        self.function = with_stable_hash(function)

    def on(self, gpu: Gpu, meta: Hashable, options: Options = Options()) -> Variant:  # noqa: B008
        return _variant(self, gpu, meta, options)
