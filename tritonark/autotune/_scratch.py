"""Makes scratch tensors, and compares results."""

from __future__ import annotations

import torch

from tritonark.autotune._fields import Field, choice
from tritonark.common._checks import DTYPES
from tritonark.kernels._interface import Kernels

FLOAT = choice("float32", "float16", "bfloat16")
DTYPE = Field("dtype", FLOAT, "of the inputs (default: float32 on a CPU, float16 on a GPU)")


def default_dtype(device: torch.device) -> str:
    return "float32" if device.type == "cpu" else "float16"


def compiles_much(kernels: Kernels) -> bool:
    """Then other dtypes, and sizes past a threshold, need kernels of their own too."""
    return kernels.space is not None and kernels.space.compiles_configs


class Draws:
    """Random tensors that leave torch's own generator, default dtype and default device alone."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator(device).manual_seed(0)

    def empty(self, dtype: str, *shape: int) -> torch.Tensor:
        with torch.inference_mode(False):  # so that other threads may write to it
            return torch.empty(shape, dtype=DTYPES[dtype], device=self.device)

    def normal(self, dtype: str, *shape: int) -> torch.Tensor:
        return self.empty(dtype, *shape).normal_(generator=self._generator)

    def uniform(self, dtype: str, low: float, high: float, *shape: int) -> torch.Tensor:
        return self.empty(dtype, *shape).uniform_(low, high, generator=self._generator)

    def integers(self, dtype: torch.dtype, low: int, end: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, end, shape, dtype=dtype, device=self.device, generator=self._generator)

    def orders(self, count: int, length: int) -> torch.Tensor:
        return self.uniform("float32", 0, 1, count, length).argsort(1)


def is_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Every element, relative to its own size plus what is typical of its row and of the whole. NaN is never close."""
    expected = expected.float()
    squares = expected.square().mean(-1, keepdim=True)
    allowed = (expected.abs() + squares.sqrt() + squares.mean().sqrt()) * tolerance
    return bool(((actual - expected).abs_() <= allowed).all())


def is_close_overall(actual: torch.Tensor, expected: torch.Tensor, budget: float) -> bool:
    """In root mean square."""
    return bool((actual - expected.float()).square_().mean() <= budget**2 * expected.float().square().mean())
