"""A weight as kernels read it: its tensors, and a description of what they hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class WeightFormat(NamedTuple):
    experts: int  # E, the first axis of each tensor. A plain matrix has one
    outputs: int  # N
    inputs: int  # K
    slots: int  # K, padded: see _panels.py
    block: int  # slots that share a scale and a zero point
    layout: int  # the LAYOUT of _panels.py or of _k_tiles.py, which give the tensors' shapes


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
