"""Chooses between the CPU's and the GPUs' layouts of a weight, and checks tensors that claim one."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from tritonark.backends._gpus import GPU_TYPES
from tritonark.common._checks import FLOATS
from tritonark.weights import _halves, _integers, _k_tiles, _panels
from tritonark.weights._packed import LISTED_INT8, Forms, PackedWeight, WeightFormat
from tritonark.weights._panels import BLOCKS, CHUNK


def packed(integers: _integers.Integers) -> PackedWeight:
    return _halves.to_halves(integers) if integers.bits == 8 else _panels.to_panels(integers)


def integers_of(weight: PackedWeight, group_size: int) -> _integers.Integers:
    undo = _halves.from_halves if weight.format.has_halves else _panels.from_panels
    return undo(arranged(weight, _panels.LAYOUT), group_size)


def arranged(weight: PackedWeight, layout: int) -> PackedWeight:
    if weight.format.layout == layout:
        return weight
    return _k_tiles.to_k_tiles(weight) if layout == _k_tiles.LAYOUT else _k_tiles.from_k_tiles(weight)


def for_its_device(weight: PackedWeight) -> PackedWeight:
    """On the meta device a weight keeps its layout, since offloading tools put the same tensors back."""
    if weight.words.is_meta:
        return weight
    return arranged(weight, _k_tiles.LAYOUT if weight.words.device.type in GPU_TYPES else _panels.LAYOUT)


def forms_of(format: WeightFormat, scale_dtype: torch.dtype) -> Forms:
    return (_k_tiles.forms_of if format.layout == _k_tiles.LAYOUT else _panels.forms_of)(format, scale_dtype)


def float_tiles(weight: PackedWeight, values: int, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """A matrix [N, slots] in runs of whole K tiles, each of about that many values."""
    format, step = weight.format, _k_tiles.K_TILE * max(1, values // (_k_tiles.K_TILE * weight.format.outputs))
    cut = _k_tiles.slots_between if format.layout == _k_tiles.LAYOUT else _panels.slots_between
    format = format._replace(coding=_integers.INT4) if format.has_halves else format
    for start in range(0, format.slots, step):
        slots = min(step, format.slots - start)
        tile = PackedWeight(*cut(weight, start, start + step), None, format._replace(inputs=slots, slots=slots))
        yield _integers.dequantize(integers_of(tile, format.block), dtype)[0]


def by_input(by_slot: torch.Tensor, weight: PackedWeight) -> torch.Tensor:
    """[..., slots] of a plain matrix to [..., K]."""
    format, order = weight.format, weight.order
    if format.has_halves:
        by_slot = by_slot[..., : format.slots // 2] + by_slot[..., format.slots // 2 : format.slots]
        order = order[:, : format.slots // 2] if format.coding == LISTED_INT8 else None
    return by_slot[..., : format.inputs] if order is None else by_slot[..., order[0].argsort()[-format.inputs :]]


def float_rows(weight: PackedWeight, outputs: torch.Tensor) -> torch.Tensor:
    """float32 [outputs, K] of a plain matrix of integers."""
    read = _k_tiles.outputs_at if weight.format.layout == _k_tiles.LAYOUT else _panels.outputs_at
    values, scales, zeros = read(weight, outputs)
    blocks = F.pad(values.float(), (0, -values.shape[1] % weight.format.block)).view(*scales.shape, weight.format.block)
    return by_input(((blocks - zeros[..., None]) * scales[..., None]).flatten(1), weight)


def checked(weight: PackedWeight) -> PackedWeight:
    """For tensors that have been through other hands, such as a compiler's. Kernels trust all of this."""
    _check(weight.format, *[(x.dtype, x.shape, x.device) for x in weight.tensors if x is not None])
    return weight.mapped(torch.Tensor.contiguous)


@functools.lru_cache(maxsize=1024)  # a compiled graph comes here on every call
def _check(format: WeightFormat, *tensors: tuple[torch.dtype, torch.Size, torch.device]) -> None:
    if format.layout not in (_panels.LAYOUT, _k_tiles.LAYOUT) or not 0 <= format.coding <= LISTED_INT8:
        raise ValueError("this graph was exported with another release of tritonark; export it again")
    (scale_dtype, _, device), slots, is_ordered = tensors[1], format.slots, len(tensors) == 4
    if format.block in BLOCKS and scale_dtype in FLOATS and slots % CHUNK == 0 and 0 < format.inputs <= slots:
        forms = [*forms_of(format, scale_dtype), *[(torch.int32, (slots,))] * is_ordered]
        wanted = tuple((dtype, (format.experts, *shape), device) for dtype, shape in forms)
        if tensors == wanted and (is_ordered or slots - format.inputs < CHUNK):
            return
    raise ValueError("a weight's tensors were replaced by ones of other shapes, dtypes or devices")
