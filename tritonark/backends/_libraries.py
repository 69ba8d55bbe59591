"""Shared libraries that are built once and kept in Triton's cache. Importing this imports Triton."""

from __future__ import annotations

import contextlib
import ctypes
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from tritonark.backends import _kernel_cache, _toolchain

CPU_RUNNER = Path(__file__).parents[1] / "kernels" / "cpu" / "_runner.c"  # which every CPU kernel needs
_NAME = "tritonark.so"


def not_cached(obstacle: str) -> _toolchain.CannotCompileError:
    return _toolchain.CannotCompileError(
        f"{_kernel_cache.folder()} has no sound copy of a kernel that this call needs, and it cannot be compiled here: "
        f"{obstacle} Or point {_kernel_cache.VARIABLE} at a cache that was warmed up for this call."
    )


def _loaded(key: str) -> ctypes.CDLL | None:
    if (path := _kernel_cache.entry_for(key).get_file(_NAME)) and _kernel_cache.is_whole(path):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(path)
    return None


def cached_library(key: str, build: Callable[[], bytes], gpu: bool = False) -> ctypes.CDLL:
    """The shared library that the cache holds for `key`. It is built if that is missing or does not load."""
    if library := _loaded(key):
        return library
    if obstacle := _toolchain.obstacle(gpu):
        raise not_cached(obstacle)
    try:
        tempfile.gettempdir()
    except OSError:
        raise not_cached("the compiler needs a temporary folder. Point TMPDIR at one that can be written.") from None
    path = _kernel_cache.entry_for(key).put(build(), _NAME)
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise OSError(
            f"a kernel that was just compiled does not load ({error}). If its folder is mounted noexec, point "
            f"{_kernel_cache.VARIABLE} at one that is not."
        ) from error


def _key_of(source: Path) -> str:
    return f"{platform.machine()} {source.read_text(encoding='utf-8')}"


def is_built(source: Path) -> bool:
    return _loaded(_key_of(source)) is not None


def library_from(source: Path, *flags: str) -> ctypes.CDLL:
    def build() -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            target, compiler = Path(folder, "library.so"), _toolchain.compiler() or "cc"
            subprocess.run([compiler, "-O2", "-shared", "-fPIC", source, "-o", target, *flags], check=True)
            return target.read_bytes()

    return cached_library(_key_of(source), build, gpu=source != CPU_RUNNER)
