"""Triton's cache of compiled code, made to work when it is read-only, copied or damaged. Importing this imports Triton.

Triton's own manager makes a folder for every lookup, finds a GPU kernel's files by the absolute paths that they were
written to, and trusts any file that exists.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import struct
import tempfile
import warnings
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import FileCacheManager, _base32, get_cache_manager

VARIABLE = "TRITON_CACHE_DIR"
_ELF64 = b"\x7fELF\x02\x01"
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")  # where the program and section headers are; then their sizes and counts

_spares: dict[int, str] = {}  # by process, where it keeps what the cache would not take


def folder() -> str:
    return str(triton.knobs.cache.dir)


def has_unsaved() -> bool:
    return os.getpid() in _spares


def is_whole(path: str) -> bool:
    """Whether a file exists and was written to its end. Loading a library that was not would kill the process."""
    try:
        content = Path(path).read_bytes()
        if path.endswith(".json"):
            json.loads(content)
        elif content.startswith(_ELF64):
            programs, sections, program_size, program_count, size, count = _ELF_TABLES.unpack_from(content)
            end = max(programs + program_size * program_count, sections + size * count)
            return len(content) >= end and any(content[end - size : end])
        elif path.endswith((".so", ".cubin", ".bin", ".spv")):
            return len(content) > len(_ELF64)
    except (OSError, ValueError, struct.error):
        return False
    return True


def _remove_spare() -> None:
    if spare := _spares.get(os.getpid()):
        shutil.rmtree(spare, ignore_errors=True)


def _spare(refusal: OSError) -> str:
    if not has_unsaved():
        trouble = f"cannot save compiled kernels to {folder()} ({refusal.strerror})"
        advice = f"Point {VARIABLE} at a folder that can be written, or at a cache that was warmed up for these calls."
        try:
            _spares[os.getpid()] = tempfile.mkdtemp(prefix="tritonark-")
        except OSError:
            raise OSError(f"tritonark {trouble}, or to a temporary folder (TMPDIR). {advice}") from refusal
        atexit.register(_remove_spare)
        message = f"tritonark {trouble}, so each process compiles them again. {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return _spares[os.getpid()]


class _PortableCache(FileCacheManager):
    """The same files in the same places as Triton's."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        with contextlib.suppress(OSError):  # making the folder is its last step
            super().__init__(key, override, dump)

    def get_file(self, filename: str) -> str | None:
        spare = [os.path.join(_spares[os.getpid()], self.key)] if has_unsaved() else []
        return next(filter(is_whole, (os.path.join(each, filename) for each in (self.cache_dir, *spare))), None)

    def get_group(self, filename: str) -> dict[str, str | None] | None:
        if not (path := self.get_file(f"__grp__{filename}")):
            return None
        children = json.loads(Path(path).read_bytes()).get("child_paths", {})
        group = {name: self.get_file(os.path.basename(child)) for name, child in children.items()}
        return group if group and all(group.values()) else None

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        put = functools.partial(super().put, data, filename, binary)
        try:
            return str(put())
        except OSError as refusal:
            self.cache_dir: str = os.path.join(_spare(refusal), self.key)
        return str(put())


def entry_for(key: str) -> Any:
    """The manager of one folder in the cache. One that the user has set comes first."""
    digest = hashlib.sha256(key.encode()).hexdigest()
    return get_cache_manager(digest) if triton.knobs.cache.manager_class else _PortableCache(_base32(digest))


def serve_triton() -> None:
    """For GPUs, whose kernels, launchers and driver bindings Triton looks up by itself. It holds for the process."""
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = _PortableCache
