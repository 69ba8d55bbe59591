"""Starts compiled GPU kernels on their device's current stream.

Triton's own launcher takes one kernel at a time, and serves any GPU. On NVIDIA, `_cuda_runner.c` queues a whole run
of launches in one native call.
"""

from __future__ import annotations

import contextvars
import ctypes
import functools
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton

from tritonark.backends import _toolchain
from tritonark.backends._gpus import Gpu
from tritonark.backends._libraries import library_from, not_cached
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._native import NativeRunner, Pack
from tritonark.kernels._plan import Plan, Stage, Step, evaluated, leaves
from tritonark.kernels._space import UnfitConfigError

_NEWEST_KNOWN_TRITON = (3, 9)  # from 3.6 to this, a kernel ends in two parameters of Triton's own
_WARP = 32


class Loaded(NamedTuple):
    """A step's function."""

    variant: Any
    compiled: Any  # Triton's
    shared_bytes: int


def _placer(tree: Any) -> Callable[[list[int]], tuple[Any, ...]]:
    """A function that puts addresses in place of a tuple's evaluated buffers, at any depth."""
    buffers = [(place, x.memory, x.offset) for place, x in enumerate(tree) if isinstance(x, Buffer)]
    tuples = [(place, _placer(x)) for place, x in enumerate(tree) if isinstance(x, tuple)]

    def placed(addresses: list[int]) -> tuple[Any, ...]:
        values = list(tree)
        for place, memory, offset in buffers:
            values[place] = addresses[memory] + offset
        for place, inner in tuples:
            values[place] = inner(addresses)
        return tuple(values)

    return placed


class TritonRunner:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._runtime = gpu, getattr(torch, gpu.device_type)

    def add(self, plan: Plan, loaded: Loaded, programs: int, arguments: tuple[Any, ...]) -> None:
        plan.steps.append(Step(self, loaded, programs, arguments))

    def bind(self, steps: Sequence[Step], plan: Plan) -> Callable[[list[int]], Stage]:
        def sized(values: list[int]) -> Stage:
            launches = [self._launcher(*evaluated(step[1:], values)) for step in steps]

            def run(memories: list[Any], addresses: list[int]) -> None:
                if self._runtime.current_device() != self._gpu.number:
                    with self._runtime.device(self._gpu.number):
                        return run(memories, addresses)
                stream = triton.runtime.driver.active.get_current_stream(self._gpu.number)
                for launch in launches:
                    launch(stream, addresses)

            return run

        return sized

    def _launcher(self, loaded: Loaded, programs: int, arguments: tuple[Any, ...]) -> Callable[[int, list[int]], None]:
        """As `kernel[grid](...)` launches, less its hooks and its checks of pointers, which are slow."""
        kernel, placed, meta = loaded.compiled, _placer(arguments), loaded.variant.meta
        run, metadata = kernel.run, kernel.packed_metadata
        if loaded.shared_bytes != kernel.metadata.shared:
            metadata = (*metadata[:2], loaded.shared_bytes, *metadata[3:])
        if getattr(kernel.metadata, "global_scratch_size", 0):
            run = functools.partial(self._run_with_allocator, run)
        return lambda stream, addresses: run(
            programs, 1, 1, stream, kernel.function, metadata, None, None, None, *placed(addresses), meta
        )

    def _run_with_allocator(self, run: Callable[..., None], *arguments: Any) -> None:
        """NVIDIA's descriptors need memory. This runs in a context of its own, so the user's allocator stays set."""
        held = []  # Triton does not keep the memory alive until the launch in every release

        def allocate(size: int, _alignment: int, _stream: int | None) -> torch.Tensor:
            held.append(torch.empty(size, dtype=torch.int8, device=self._gpu.device_type))
            return held[-1]

        context = contextvars.Context()
        context.run(triton.set_allocator, allocate)
        context.run(run, *arguments)

    def load(self, compiled: Any) -> None:
        """On the current device. Triton may build a launcher for the kernel's signature."""
        try:
            _ = compiled.run
        except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
            if obstacle := _toolchain.gpu_obstacle(self._gpu.device_type):
                raise not_cached(obstacle) from error
            raise


class CudaRunner(NativeRunner):
    def __init__(self, gpu: Gpu) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
        headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
        self._run = library_from(Path(__file__).with_name("_cuda_runner.c"), f"-I{headers}").tritonark_run
        self._device, self._stream_on = gpu.number, triton.runtime.driver.active.get_current_stream
        self._functions: dict[Any, int] = {}

    def load(self, compiled: Any) -> None:
        """On the current device. Triton's own way would also build a launcher for the kernel's signature."""
        load_binary = triton.runtime.driver.active.utils.load_binary
        _, function, _, _, most = load_binary(compiled.name, compiled.kernel, compiled.metadata.shared, self._device)
        if (threads := _WARP * compiled.metadata.num_warps) > most:
            raise UnfitConfigError(f"this config needs {threads} threads and has registers for {most}; use fewer warps")
        self._functions[compiled] = function

    def add(self, plan: Plan, loaded: Loaded, programs: int, arguments: tuple[Any, ...]) -> None:
        """Triton's two parameters point to memory for descriptors, and to a profiler's."""
        nothing, size = Buffer.null(torch.uint8), loaded.compiled.metadata.global_scratch_size
        descriptors = plan.empty(programs * size, dtype=torch.uint8) if size else nothing
        plan.steps.append(Step(self, loaded, programs, (*arguments, descriptors, nothing)))

    def header(self, step: Step) -> tuple[int, ...]:
        variant, compiled, shared_bytes = step.function
        threads = _WARP * compiled.metadata.num_warps
        return self._functions[compiled], step.programs, threads, shared_bytes, int(variant.options.early)

    def start(self, table: bytes, memories: bytes, pack: Pack, _tensors: object, addresses: list[int]) -> None:
        device = self._device
        if status := self._run(table, memories, pack(*addresses), device, ctypes.c_void_p(self._stream_on(device))):
            self._driver.cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
            raise RuntimeError(f"a kernel failed to launch, with CUDA error {status}: {(text.value or b'').decode()}")


def has_known_parameters(compiled: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether an NVIDIA kernel takes our arguments and Triton's two. An instrumented one needs Triton's launcher."""
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    parameters = re.findall(rf"\.param .* {compiled.name}_param_\d+", compiled.asm.get("ptx", ""))
    return (
        version <= _NEWEST_KNOWN_TRITON
        and len(parameters) == len(leaves(arguments)) + 2
        and not compiled.metadata.profile_scratch_size
    )


@functools.cache
def _runner_on(gpu: Gpu, natively: bool) -> TritonRunner | CudaRunner:
    return CudaRunner(gpu) if natively else TritonRunner(gpu)


def runner_for(compiled: Any, arguments: tuple[Any, ...], gpu: Gpu) -> TritonRunner | CudaRunner:
    return _runner_on(gpu, gpu.nvidia and sys.platform == "linux" and has_known_parameters(compiled, arguments))
