"""What the tuner knows of an op. Each op describes itself in the `_tuning.py` of its folder."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from tritonark.autotune._fields import Field
from tritonark.kernels._dispatch import Kernels
from tritonark.kernels._shapes import Shape
from tritonark.kernels._space import Settings


class Trial(Protocol):
    """A shape's calls on scratch tensors."""

    def launcher(self, settings: Settings) -> Callable[[], None]:
        """Each call of the result is one whole launch."""

    def is_right(self, settings: Settings) -> bool:
        """Launches, and compares the result with a reference."""

    def compile(self, settings: Settings) -> None:
        """Launches in each way that may need a kernel of its own, among the calls that share this config."""


class Op(NamedTuple):
    summary: str
    fields: tuple[Field, ...]
    complete: Callable[[Mapping[str, Any], torch.device], Shape]  # fills in defaults, and checks the fields together
    trial: Callable[[Any, Kernels, torch.device], Trial]


OPS: dict[str, Op] = {}


def written(shape: Shape) -> dict[str, Any]:
    """As files hold it."""
    defaults: Mapping[str, Any] = shape._field_defaults
    fields = {name: value for name, value in shape._asdict().items() if name not in defaults or value != defaults[name]}
    return {"op": shape.op, **fields}
