"""What Triton's LLVM says of this CPU. Importing this imports Triton's CPU backend."""

from __future__ import annotations

import functools

import triton.backends.cpu.compiler  # noqa: F401
from triton._C.libtriton import cpu


@functools.cache
def host_features() -> frozenset[str]:
    """What this CPU and operating system can run. Asks Linux for leave to use AMX, where there is any."""
    features = frozenset(cpu.llvm.get_cpu_features())
    return features - {"amx-tile"} if "amx-tile" in features and not cpu.enable_amx() else features


def host_name() -> str:
    """LLVM's name for this CPU's core, such as "znver4"."""
    return str(cpu.llvm.get_cpu_name())
