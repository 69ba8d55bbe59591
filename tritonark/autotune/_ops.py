"""What the tuner knows of an op. Each op describes itself in the `_tuning.py` of its folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from tritonark.autotune._fields import Field
from tritonark.kernels._interface import Kernels
from tritonark.kernels._space import Settings, Shape


class Trial(Protocol):
    """A shape's calls on scratch tensors."""

    def bind(self, settings: Settings) -> object:
        """Compiles, and launches nothing."""

    def launcher(self, settings: Settings) -> Callable[[], None]:
        """Each call of the result is one whole run of the plan."""

    def is_right(self, settings: Settings) -> bool:
        """Launches, and compares the result with a reference."""

    def compile(self, settings: Settings) -> None:
        """Binds each plan that may need a kernel of its own, among the calls that share this config."""


class Op(NamedTuple):
    summary: str
    fields: tuple[Field, ...]
    complete: Callable[[Mapping[str, Any], torch.device], Shape]  # fills in defaults, and checks the fields together
    trial: Callable[[Any, Kernels, torch.device], Trial]


OPS: dict[str, Op] = {}


def written(shape: Shape) -> dict[str, Any]:
    """As files hold it: by name, and without the fields that have their defaults.

    So names and defaults are fixed, and a new field needs a default that means what its absence meant.
    """
    defaults: Mapping[str, Any] = shape._field_defaults
    fields = {name: value for name, value in shape._asdict().items() if name not in defaults or value != defaults[name]}
    return {"op": shape.op, **fields}
