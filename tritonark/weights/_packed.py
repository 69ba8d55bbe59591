"""A weight as kernels read it: its tensors, and a description of what they hold."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tritonark.weights._integers import CODINGS, INT4, INT8, MXFP4

LISTED_INT8 = len(CODINGS)  # INT8 in irregular groups
_LAYOUTS = 256  # at most


class WeightFormat(NamedTuple):
    experts: int  # E, the first axis of each tensor. A plain matrix has one
    outputs: int  # N
    inputs: int  # K
    slots: int  # K, padded: see _panels.py
    block: int  # slots that share a scale and a zero point
    layout: int  # the LAYOUT of _panels.py or of _k_tiles.py, which give the tensors' shapes
    coding: int = INT4  # of _integers.py, or LISTED_INT8. Kernels see 8-bit weights as 4-bit ones: see _halves.py

    @property
    def numbers(self) -> list[int]:
        """As a PyTorch op takes it. Graphs that were exported without a coding mean INT4."""
        return [self.outputs, self.inputs, self.slots, self.block, self.layout + _LAYOUTS * self.coding]

    @classmethod
    def of_numbers(cls, experts: int, numbers: Sequence[int]) -> WeightFormat:
        outputs, inputs, slots, block, both = numbers
        return cls(experts, outputs, inputs, slots, block, both % _LAYOUTS, both // _LAYOUTS)

    @property
    def has_halves(self) -> bool:
        return self.coding in (INT8, LISTED_INT8)

    @property
    def is_mxfp4(self) -> bool:
        return self.coding == MXFP4

    @property
    def weight_dtype(self) -> str:
        return CODINGS[INT8 if self.has_halves else self.coding]


class PackedWeight(NamedTuple):
    """Kernels trust that the tensors fit the format. Ones from other hands go through `_layouts.checked` first."""

    words: Any
    scales: Any
    zeros: Any
    order: Any  # int32 [E, slots]: each slot's input, or -1 for padding. None if slot k holds input k
    format: WeightFormat

    @property
    def tensors(self) -> tuple[Any, ...]:
        return self.words, self.scales, self.zeros, self.order

    def mapped(self, function: Callable[[Any], Any]) -> PackedWeight:
        words, scales, zeros, order = (None if x is None else function(x) for x in self.tensors)
        return PackedWeight(words, scales, zeros, order, self.format)


TENSOR_NAMES = ("words", "scales", "zeros", "order")

# What the words, scales and zeros must have: a dtype, and a shape after the axis of experts.
Forms = tuple[tuple[torch.dtype, tuple[int, ...]], ...]
