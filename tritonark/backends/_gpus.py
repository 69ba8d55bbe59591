"""What the kernels need to know about a GPU. Importing this imports no Triton."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

GPU_TYPES = ("cuda", "xpu")
_DPAS_LANES = 16  # Triton emits none for the A-series and Arrow Lake, whose units are 8 wide


class Gpu(NamedTuple):
    device_type: str  # "cuda" or "xpu"; any other device_type runs the portable twin of each vendor's trick
    number: int  # among its device_type
    capability: int  # NVIDIA's, such as 90; else 0
    processors: int  # multiprocessors, or Xe cores
    shared_bytes: int  # the most shared memory that a program may use
    name: str = ""
    matrix_units: bool = True  # that Triton uses

    @property
    def device(self) -> torch.device:
        return torch.device(self.device_type, self.number)

    @property
    def nvidia(self) -> bool:
        return self.device_type == "cuda"

    @property
    def intel(self) -> bool:
        return self.device_type == "xpu"

    @property
    def fp8(self) -> bool:
        return self.capability >= 89

    @property
    def int4_mma(self) -> bool:
        """Whether its matrix units multiply nibbles. From Hopper on, NVIDIA's do not."""
        return self.matrix_units if self.intel else self.nvidia and self.capability < 90

    @property
    def launches_early(self) -> bool:
        """Whether a kernel may start while the one before it finishes."""
        return self.nvidia and self.capability >= 90


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device's current stream goes into a graph."""
    runtime = getattr(torch, device.type)
    if not hasattr(runtime, "is_current_stream_capturing"):
        return False
    with runtime.device(device):
        return bool(runtime.is_current_stream_capturing())


def gpu_names() -> list[str]:
    return [
        f"{device_type}:{index}"
        for device_type in GPU_TYPES
        for index in range(getattr(torch, device_type).device_count())
    ]


@functools.cache
def describe(device_type: str, index: int) -> Gpu | str:
    """The GPU, or why the kernels cannot run on it. Triton's driver must be known to work."""
    if device_type == "xpu":
        return _describe_intel(index)
    if torch.version.hip:
        return "it has no kernels for AMD GPUs."
    nvidia: Any = torch.cuda.get_device_properties(index)
    if nvidia.major < 8:
        return f"{nvidia.name} has compute capability {nvidia.major}.{nvidia.minor}, and the kernels need 8.0."
    capability = 10 * nvidia.major + nvidia.minor
    return Gpu(
        device_type, index, capability, nvidia.multi_processor_count, nvidia.shared_memory_per_block_optin, nvidia.name
    )


def _describe_intel(index: int) -> Gpu | str:
    """Triton's target asks the driver. Without `ocloc`, torch's own flags can deny matrix units that a card has."""
    import triton

    intel = torch.xpu.get_device_properties(index)
    with torch.xpu.device(index):
        target = triton.runtime.driver.active.get_current_target().arch
    if not target.get("has_subgroup_matrix_multiply_accumulate"):
        return f"{intel.name} has no XMX matrix units, which the kernels need."
    # Older releases of torch do not tell the shared memory.
    cores, shared_bytes = intel.gpu_subslice_count, getattr(intel, "local_mem_size", 64 << 10)
    name = f"{intel.name}, {cores} Xe cores"  # models share names
    return Gpu("xpu", index, 0, cores, shared_bytes, name, min(target["sub_group_sizes"]) == _DPAS_LANES)
