"""How a paged KV cache is stored. It is the same on every backend. Imports no Triton.

    pages   [page, row, head, channel] floats; or int32 words, whose fields hold the channels from the lowest bits up
    scales  float32 [page, row, head], if quantized

A quantized row is padded with zeros to `padded_dim`, and each run of `rotation_of` channels is multiplied by an
orthonormal Hadamard matrix. A field holds the rounded value plus half of its range. K's mean comes off first.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from tritonark.common._sizes import round_up
from tritonark.kernels._buffers import Buffer

# At 4 bits, a row's largest element is tried at each of these levels, negated. That with the least error is kept.
FIRST_LEVEL, LEVEL_STEP, LEVELS = 7.0, 0.3125, 8


def padded_dim(dim: int) -> int:
    return round_up(dim, 32)


def rotation_of(dim: int) -> int:
    return math.gcd(padded_dim(dim), 64)


def words_of(dim: int, bits: int) -> int:
    return padded_dim(dim) * bits // 32


class Strided(NamedTuple):
    """A tensor of up to four axes, as a kernel's argument. Axes that it lacks have stride 0."""

    data: Any
    first: Any  # stride
    second: Any
    third: Any
    fourth: Any


def strided(x: Buffer | None, dtype: torch.dtype = torch.float32) -> Strided:
    """`dtype` is that of the null pointer that stands for None."""
    return Strided(Buffer.null(dtype), 0, 0, 0, 0) if x is None else Strided(x, *(*x.strides, 0, 0, 0)[:4])
