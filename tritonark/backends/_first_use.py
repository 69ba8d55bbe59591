"""Lets a process outlive a fork or Ctrl-C that comes while Triton is imported or a kernel compiles.

A child has none of its parent's other threads, so it would wait for ever on what they held: a module's import lock,
LLVM's own locks, OpenMP's workers, the guard of a C++ static that a torch op sets at its first use. And Python cannot
resume the import of a package that was cut short.
"""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # so that its hook and logging's, which take locks, run after ours
import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

_Lock = TypeVar("_Lock")
_LONGEST_WAIT, _POLL = 30.0, 0.005  # seconds; the other thread may itself be waiting for the one that forks
_OMP_PAUSE_SOFT = 1

_locks: list[Any] = []
_busy: list[int] = []  # a thread's identity, for each `delaying_forks` that it is within


def freed_in_children(lock: _Lock) -> _Lock:
    _locks.append(lock)
    return lock


_gate = freed_in_children(threading.RLock())  # held across a fork, so that no thread becomes busy


class _DelayingForks:
    """Within this, another thread's fork waits. Any number of threads may be within it at once."""

    def __enter__(self) -> None:
        with _gate:
            _busy.append(threading.get_ident())

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        _busy.remove(threading.get_ident())
        if kind is KeyboardInterrupt:  # a compile imports parts of Triton too
            _forget_orphans()


delaying_forks = _DelayingForks()


def _before_fork() -> None:
    deadline = time.monotonic() + _LONGEST_WAIT
    _gate.acquire()
    while set(_busy) - {threading.get_ident()} and time.monotonic() < deadline:
        _gate.release()
        time.sleep(_POLL)
        _gate.acquire()
    with contextlib.suppress(OSError, AttributeError):  # ends this thread's workers; both processes start new ones
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def _in_parent() -> None:
    with contextlib.suppress(RuntimeError):  # Ctrl-C ended the wait
        _gate.release()


def _in_child() -> None:
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    for lock in _locks:
        lock._at_fork_reinit()  # as the standard library frees its own


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)


def _forget_orphans() -> None:
    """Python drops a package whose import failed and keeps its modules, which a second import then never binds.

    Triton's native library stays, since it cannot start twice.
    """
    for name in sorted(name for name in list(sys.modules) if name.startswith("triton.")):
        if name.rpartition(".")[0] not in sys.modules and not name.startswith("triton._C"):
            sys.modules.pop(name, None)


@contextlib.contextmanager
def _holding_ctrl_c() -> Iterator[None]:
    """The first one takes effect at the end, and a second at once."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def hold(*arguments: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        held.append(arguments)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])


@contextlib.contextmanager
def importing_triton() -> Iterator[None]:
    """Native code that Ctrl-C meets while it loads would report a broken install, or abort."""
    with delaying_forks, _holding_ctrl_c():
        _forget_orphans()
        yield
