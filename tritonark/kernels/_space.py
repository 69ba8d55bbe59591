"""What the tuner needs from a backend. Imports no Triton."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

from tritonark.common._sizes import power_of_two

Settings = Mapping[str, int]

DEFAULT: Settings = {}  # a backend's own rule
REFERENCE_TILE: Settings = {"block_m": 256, "block_n": 64}


# A call without its tensors: a named tuple with `op`, `is_empty` and `bucket()`, from an op's `_shape.py`.
Shape: TypeAlias = Any


def bucket_ends(length: int) -> tuple[int, int]:
    """The least and the most that share a config with `length`."""
    return power_of_two(length) // 2 + 1, power_of_two(length)


class UnfitConfigError(ValueError):
    """Settings that are each allowed need more than the device has."""


class Machine(NamedTuple):
    """All besides the shape that decides which config is fastest."""

    backend: str
    device: str
    threads: int  # 0 on a GPU
    triton: str
    source: str


class Space(Protocol):
    compiles_configs: bool  # each one is a kernel of its own

    def machine(self) -> Machine: ...

    def bucket(self, shape: Shape) -> Shape:
        """The same for all shapes that share a config."""

    def candidates(self, shape: Shape) -> list[Settings]:
        """In the order to try them, with DEFAULT among the first two. Empty if no setting has an effect."""

    def check(self, op: str, settings: Settings) -> None:
        """Raises a ValueError for settings that the kernels do not take."""

    def stand_in(self, shape: Shape) -> Shape:
        """A shape with the same kernels and the same winner, and no more work."""


def grid(**values: Iterable[int]) -> list[Settings]:
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def distinct(candidates: Iterable[Settings]) -> list[Settings]:
    return list({frozenset(settings.items()): settings for settings in candidates}.values())


@functools.cache
def source_digest(backend: str) -> str:
    """Of the Python files in a backend's folder and the recipe that backends share, whatever their line ends."""
    kernels = Path(__file__).parent
    paths = [*sorted((kernels / backend).rglob("*.py"), key=lambda path: path.parts), kernels / "_recipe.py"]
    return hashlib.sha256("".join(path.read_text(encoding="utf-8") for path in paths).encode()).hexdigest()[:16]
