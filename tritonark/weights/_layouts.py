"""Chooses between the CPU's and the GPUs' layouts of a weight, and checks tensors that claim one."""

from __future__ import annotations

import torch

from tritonark.backends._gpus import GPU_TYPES
from tritonark.common._checks import FLOATS
from tritonark.weights import _k_tiles, _panels
from tritonark.weights._panels import BLOCKS, CHUNK, Panels


def arranged(weight: Panels, layout: int) -> Panels:
    if weight.layout == layout:
        return weight
    return _k_tiles.to_k_tiles(weight) if layout == _k_tiles.LAYOUT else _k_tiles.from_k_tiles(weight)


def for_its_device(weight: Panels) -> Panels:
    """On the meta device a weight keeps its layout, since offloading tools put the same tensors back."""
    if weight.words.is_meta:
        return weight
    return arranged(weight, _k_tiles.LAYOUT if weight.words.device.type in GPU_TYPES else _panels.LAYOUT)


def checked(weight: Panels) -> Panels:
    """For tensors that have been through other hands, such as a compiler's. Kernels trust all of this."""
    words, scales, zeros, order, _, inputs, slots, block, layout = weight
    if layout not in (_panels.LAYOUT, _k_tiles.LAYOUT):
        raise ValueError("this graph was exported with another release of tritonark; export it again")
    forms_of, experts = _k_tiles.forms_of if layout == _k_tiles.LAYOUT else _panels.forms_of, len(words)
    if not (
        block in BLOCKS
        and slots % CHUNK == 0
        and (0 < inputs <= slots and (order is not None or slots - inputs < CHUNK))
        and tuple((x.dtype, x.shape[1:]) for x in (words, scales, zeros)) == forms_of(weight)
        and (scales.dtype in FLOATS and len(scales) == len(zeros) == experts)
        and (order is None or (order.dtype, order.shape) == (torch.int32, (experts, slots)))
        and words.device == scales.device == zeros.device == (words if order is None else order).device
    ):
        raise ValueError("a weight's tensors were replaced by ones of other shapes, dtypes or devices")
    order = None if order is None else order.contiguous()
    return Panels(words.contiguous(), scales.contiguous(), zeros.contiguous(), order, *weight[4:])
