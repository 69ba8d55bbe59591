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


def slots_between(weight: PackedWeight, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views of the words, scales and zeros, for whole K tiles."""
    blocks = slice(start // weight.format.block, stop // weight.format.block)
    return weight.words[:, start // K_TILE : stop // K_TILE], weight.scales[:, blocks], weight.zeros[:, blocks]


def outputs_at(weight: PackedWeight, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """As in `_panels.py`, with slots and blocks padded to whole K tiles."""
    units, zeros = weight.words[0].transpose(0, 1)[outputs], weight.zeros[0].T[outputs]
    values = torch.cat([units >> 4 * nibble & 15 for nibble in range(_NIBBLES)], 2).flatten(1)
    scales = weight.scales[0].T[outputs] if weight.scales.dtype == torch.float32 else (zeros & ~15).view(torch.float32)
    return values, scales, zeros & 15


def _trade_nibbles(pairs: torch.Tensor) -> torch.Tensor:
    """int32 [..., 2, PANEL], in place: each byte's high nibble in the first, for its low nibble in the second."""
    first, second = pairs.unbind(-2)
    difference = (first >> 4).bitwise_xor_(second).bitwise_and_(0x0F0F0F0F)
    second ^= difference
    first ^= difference << 4
    return pairs


def to_k_tiles(weight: PackedWeight) -> PackedWeight:
    (_, (k_tiles, outputs, _)), _, (_, (blocks, _)) = forms_of(weight.format, weight.scales.dtype)
    units = weight.words.new_empty(len(weight.words), k_tiles, outputs, UNITS, dtype=torch.int16)
    for target, words in zip(units, weight.words, strict=True):
        # Trading between neighbouring chunks makes each byte half of a unit, so the rest only moves bytes.
        pairs = torch.cat([words, words.new_zeros(*words.shape[:2], -words.shape[2] % _NIBBLES, PANEL)], 2)
        traded = (
            _trade_nibbles(pairs.view(PLANES, -1, k_tiles, 2, 2, PANEL)).view(torch.uint8).unflatten(-1, (PANEL, 4))
        )
        target.view(torch.uint8).view(k_tiles, -1, PANEL, PLANES, 4, 2, 2).copy_(traded.permute(2, 1, 5, 0, 6, 4, 3))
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
        traded = units.view(torch.uint8).view(-1, panels, PANEL, PLANES, 4, 2, 2).permute(3, 1, 0, 6, 5, 2, 4)
        pairs = traded.clone(memory_format=torch.contiguous_format).view(torch.int32).squeeze(-1)
        target.copy_(_trade_nibbles(pairs).flatten(2, 4)[:, :, : shape[2]])
    scales, zeros = weight.scales, (weight.zeros & 15).to(torch.uint8)
    if scales.dtype != torch.float32:
        scales = (weight.zeros & ~15).view(torch.float32).to(scales.dtype)
    scales, zeros = (x[:, :blocks].unflatten(2, (panels, PANEL)).transpose(1, 2).contiguous() for x in (scales, zeros))
    return PackedWeight(words, scales, zeros, weight.order, weight.format._replace(layout=_panels.LAYOUT))
