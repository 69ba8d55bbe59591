"""What the tile settings of all GPU kernels share."""

from __future__ import annotations

from collections.abc import Mapping

from tritonark.backends._gpus import Gpu

INTEL_THREADS = 32  # warps that an Xe core holds, with the large register file
FLAG = (0, 1)
COMMON_SETTINGS = {
    "warps": (1, 2, 4, 8, 16, 32),
    "stages": (1, 2, 3, 4, 5),
    "registers": (0, 128, 168, 256),
    "descriptors": FLAG,
}


def check_settings(settings: Mapping[str, int], known: Mapping[str, tuple[int, ...]]) -> None:
    for key, value in settings.items():
        if key not in known:
            raise ValueError(f"config has the key {key!r}; the GPU kernels take {', '.join(known)}")
        if value not in known[key]:
            raise ValueError(f"config[{key!r}] is {value}; it must be one of {', '.join(map(str, known[key]))}")


def is_like_hopper(gpu: Gpu) -> bool:
    """Later consumer GPUs have less than half its shared memory."""
    return gpu.capability >= 90 and gpu.shared_bytes >= 227 << 10
