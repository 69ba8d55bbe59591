"""The layout that GPU kernels read: the slots of `_panels.py`, in K tiles of 128.

An output's K tile is 32 units of 16 bits. Nibble i of unit u is slot 32 i + u, so one shift and mask of all the units
gives 32 slots in order, and they share a scale whatever the block size.

    words: int16 [E, K tiles, outputs, UNITS]
    zeros: int32 [E, blocks, outputs], with the zero point in the lowest four bits
    scales: float32 [E, blocks, outputs]. Narrower ones have no outputs: their float32 bits are the rest of `zeros`

Outputs are padded to whole panels, and blocks to whole K tiles, with zeros.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from tritonark.common._sizes import ceil_div, round_up
from tritonark.weights import _panels
from tritonark.weights._packed import Forms, PackedWeight, WeightFormat
from tritonark.weights._panels import CHUNK, PANEL, PLANES

LAYOUT = 2
UNITS = CHUNK
_NIBBLES = 4
K_TILE = _NIBBLES * UNITS


def forms_of(format: WeightFormat, scale_dtype: torch.dtype) -> Forms:
    k_tiles, outputs = ceil_div(format.slots, K_TILE), round_up(format.outputs, PANEL)
    blocks, dtype = k_tiles * K_TILE // format.block, scale_dtype
    return (
        (torch.int16, (k_tiles, outputs, UNITS)),
        (dtype, (blocks, outputs * (dtype == torch.float32))),
        (torch.int32, (blocks, outputs)),
    )


def _transposed_nibbles(x: torch.Tensor, count: int) -> torch.Tensor:
    """int32 [..., count], where nibble i of element j is nibble j of element i of `x`."""
    shifts = torch.arange(0, 4 * count, 4, dtype=torch.int32, device=x.device)
    result = x.new_zeros(*x.shape[:-1], count, dtype=torch.int32)
    for i, element in enumerate(x.unbind(-1)):
        result |= (element[..., None] >> shifts & 15) << 4 * i
    return result


def to_k_tiles(weight: PackedWeight) -> PackedWeight:
    (_, (k_tiles, outputs, _)), _, (_, (blocks, _)) = forms_of(weight.format, weight.scales.dtype)
    units = weight.words.new_empty(len(weight.words), k_tiles, outputs, UNITS, dtype=torch.int16)
    for target, words in zip(units, weight.words, strict=True):
        chunks = F.pad(words, (0, 0, 0, _NIBBLES * k_tiles - words.shape[2])).unflatten(2, (k_tiles, _NIBBLES))
        target.copy_(_transposed_nibbles(chunks.permute(2, 1, 4, 0, 3), 8).view(target.shape))
    scales, zeros = (
        F.pad(x.transpose(1, 2).flatten(2), (0, 0, 0, blocks - x.shape[2])).contiguous()
        for x in (weight.scales, weight.zeros)
    )
    zeros = zeros.int() & 15
    if scales.dtype != torch.float32:
        scales, zeros = scales.new_empty(*scales.shape[:2], 0), zeros | scales.float().view(torch.int32) & ~15
    return PackedWeight(units, scales, zeros, weight.order, weight.format._replace(layout=LAYOUT))


def from_k_tiles(weight: PackedWeight) -> PackedWeight:
    (_, shape), _, (_, (panels, blocks, _)) = _panels.forms_of(weight.format, weight.scales.dtype)
    words = weight.words.new_empty(len(weight.words), *shape, dtype=torch.int32)
    for target, units in zip(words, weight.words, strict=True):
        chunks = _transposed_nibbles(units.view(-1, panels, PANEL, PLANES, 8), _NIBBLES)
        target.copy_(chunks.permute(3, 1, 0, 4, 2).flatten(2, 3)[:, :, : shape[2]])
    scales, zeros = weight.scales, (weight.zeros & 15).to(torch.uint8)
    if scales.dtype != torch.float32:
        scales = (weight.zeros & ~15).view(torch.float32).to(scales.dtype)
    scales, zeros = (x[:, :blocks].unflatten(2, (panels, PANEL)).transpose(1, 2).contiguous() for x in (scales, zeros))
    return PackedWeight(words, scales, zeros, weight.order, weight.format._replace(layout=_panels.LAYOUT))
