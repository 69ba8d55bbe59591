"""What the user has asked of the tuner: whether to search, and whether to record. It holds for every thread."""

from __future__ import annotations

import contextlib
import itertools
import numbers
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

from tritonark.backends._first_use import freed_in_children
from tritonark.common._environment import getenv
from tritonark.kernels._space import Shape

MODE_VARIABLE = "TRITONARK_AUTOTUNE"
FOLDER_VARIABLE = "TRITONARK_CACHE_DIR"
_MODE_NAME, _FOLDER_NAME = MODE_VARIABLE.encode(), FOLDER_VARIABLE.encode()
BUDGET = 60.0  # seconds for one shape
_MODES = ("off", "on", "strict")

_T = TypeVar("_T")


class Policy(NamedTuple):
    mode: str
    budget: float = BUDGET


recorders: list[Callable[[Shape], None]] = []
_overrides: list[Policy] = []
_epochs = itertools.count()
_epoch = next(_epochs)
_changing = freed_in_children(threading.Lock())


def stamp() -> Hashable:
    """A lookup's result may be reused for as long as this stays the same."""
    return getenv(_MODE_NAME), getenv(_FOLDER_NAME), _epoch


def forget_lookups() -> None:
    global _epoch
    _epoch = next(_epochs)


def current() -> Policy:
    given = os.environ.get(MODE_VARIABLE, "")
    if (mode := given.strip().lower() or "off") not in _MODES:
        raise ValueError(f"{MODE_VARIABLE} is {given!r}; unset it or use one of {', '.join(_MODES)}")
    return [Policy(mode), *_overrides][-1]


def is_strict() -> bool:
    """Quicker than `current`, which every new length would pay for."""
    return not _overrides and (getenv(_MODE_NAME) or b"").strip().lower() == b"strict"


@contextlib.contextmanager
def _added(items: list[_T], item: _T) -> Iterator[None]:
    with _changing:
        items.append(item)
        forget_lookups()
    try:
        yield
    finally:
        with _changing:
            items[:] = [other for other in items if other is not item]
            forget_lookups()


def overridden(policy: Policy) -> contextlib.AbstractContextManager[None]:
    return _added(_overrides, policy)


def recording(recorder: Callable[[Shape], None]) -> contextlib.AbstractContextManager[None]:
    return _added(recorders, recorder)


def checked_budget(budget: float) -> float:
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise TypeError(f"budget is {budget!r}; it must be a number of seconds")
    if not budget > 0:
        raise ValueError(f"budget is {budget}; it must be more than 0 seconds")
    return float(budget)


def tuning(*, budget: float = BUDGET) -> contextlib.AbstractContextManager[None]:
    """Within this context, a call whose shape has no tuned config first searches for one, and saves it.

    It holds for all threads, and overrides `TRITONARK_AUTOTUNE`. Calls with a `config` and calls that are being
    captured or traced never search.

    Args:
        budget: about how many seconds the search for one shape may take.
    """
    return overridden(Policy("on", checked_budget(budget)))
