"""Tells cheaply whether an environment variable has changed."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Hashable


def watch(name: str) -> Callable[[], Hashable]:
    """A function that gives the variable's value in some form that is good only as a key.

    `os.environ.get` raises and catches two exceptions for an unset name: a tenth of the time of a small layer's call.
    """
    raw = getattr(os.environ, "_data", os.environ)
    return functools.partial(raw.get, name if raw is os.environ else os.environ.encodekey(name))
