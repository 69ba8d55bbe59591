"""Gives a kernel the same hash, and so the same place in the cache on disk, in every process.

Triton's own hash orders a kernel's constants by their modules' addresses. In 3.6 it also depends on which other kernels
were hashed before. Either would make a later process compile again.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
from pathlib import Path
from typing import Any

_LAYERS = ("kernels", "weights", "backends", "common")  # all that a kernel can import


@functools.cache
def _digest_of_layers() -> str:
    package = Path(__file__).parents[1]
    paths = [path for layer in _LAYERS for path in sorted((package / layer).rglob("*.py"))]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()


def with_stable_hash(function: Any) -> Any:
    """For a jitted function, as its module is imported. Triton computes no hash for one that has it."""
    own_file = Path(inspect.getfile(function.fn)).read_bytes()  # it may lie outside the package
    function.hash = f"{_digest_of_layers()} {hashlib.sha256(own_file).hexdigest()} {function.__name__}"
    return function
