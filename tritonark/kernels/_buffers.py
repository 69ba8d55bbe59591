"""What stands for a tensor while a plan is bound."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

ALIGNMENT = 16  # bytes; GPU kernels are compiled for whether each address is a multiple of this
LINE = 64  # what Intel GPUs want in its place: see gpu/_tiles.py


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Buffer:
    """A view of one of a run's memories. Its methods mean what a tensor's do, and its sizes may be symbols."""

    memory: int  # 0 is the null address. Then come the call's tensors, its results, and scratch
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0  # in bytes
    aligned: bool = True

    @classmethod
    def null(cls, dtype: torch.dtype) -> Buffer:
        return cls(0, dtype, (0,), (1,))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def mT(self) -> Buffer:
        return self.transpose(-1, -2)

    def numel(self) -> int:
        return math.prod(self.shape)

    def is_contiguous(self) -> bool:
        return self._has_strides(dense_strides(self.shape))

    def _has_strides(self, wanted: tuple[int, ...]) -> bool:
        """One condition for all the axes."""
        axes = zip(self.shape, self.strides, wanted, strict=False)
        return bool(math.prod((size == 1) | (stride == other) for size, stride, other in axes))

    def transpose(self, first: int, second: int) -> Buffer:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return replace(self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def expand(self, *shape: int) -> Buffer:
        """Every axis of size 1 gets stride 0."""
        strides = [stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - self.ndim), *strides))

    def narrow(self, axis: int, start: int, length: int) -> Buffer:
        skipped, shape = start * self.strides[axis] * self.itemsize, list(self.shape)
        shape[axis] = length
        aligned = self.aligned and bool(skipped % ALIGNMENT == 0)
        return replace(self, shape=tuple(shape), offset=self.offset + skipped, aligned=aligned)

    def view(self, dtype: torch.dtype) -> Buffer:
        """As a dtype that is no wider. A narrower one needs a contiguous last axis."""
        if (ratio := self.itemsize // dtype.itemsize) == 1:
            return replace(self, dtype=dtype)
        shape, strides = (*self.shape[:-1], self.shape[-1] * ratio), (*(x * ratio for x in self.strides[:-1]), 1)
        return replace(self, dtype=dtype, shape=shape, strides=strides)

    def pointer(self, dtype: torch.dtype) -> Buffer:
        """Its address alone, as a pointer to `dtype`."""
        return replace(self, dtype=dtype, shape=(0,), strides=(1,))

    def as_matrix(self) -> Buffer | None:
        """[all the leading axes, the last], or None if no one stride leads from each row to the next."""
        *leading, width = self.shape
        pitch = self.strides[-2] if leading else width
        if len(leading) > 1:
            for size, stride in zip(leading, self.strides, strict=False):  # ends as that of the last axis that counts
                pitch += (stride - pitch) * (size != 1)
            if not self._has_strides(tuple(pitch * rows for rows in dense_strides(tuple(leading)))):
                return None
        return replace(self, shape=(math.prod(leading), width), strides=(pitch, self.strides[-1]))
