"""Lays an 8-bit weight out as a 4-bit one with twice the slots, so that the same kernels multiply it exactly.

    (q - zero) * scale = (high nibbles' difference) * 16 * scale + (low nibbles' difference) * scale

The high nibbles fill the first half of the slots, and the low ones the second. Each half is padded to whole blocks, and
`order` names every input twice.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from tritonark.common._sizes import round_up
from tritonark.weights._integers import INT4, INT8, Integers, pack, unpack
from tritonark.weights._packed import LISTED_INT8, PackedWeight
from tritonark.weights._panels import CHUNK, from_panels, to_panels


def to_halves(integers: Integers) -> PackedWeight:
    values, scales, zeros = unpack(integers.words, 8)[..., : integers.inputs], integers.scales, integers.zeros
    if not scales.is_meta and not (16 * scales).isfinite().all():
        scales = scales.float()
    high, low = (
        to_panels(integers._replace(words=pack(nibbles), scales=scales * gain, zeros=own_zeros, coding=INT4))
        for nibbles, own_zeros, gain in ((values >> 4, zeros >> 4, 16), (values & 15, zeros & 15, 1))
    )
    format, slots = low.format, round_up(low.format.slots, low.format.block)
    order = low.order
    if order is None:
        order = torch.arange(format.inputs, dtype=torch.int32, device=values.device).expand(format.experts, -1)
    return PackedWeight(
        torch.cat([F.pad(half.words, (0, 0, 0, (slots - format.slots) // CHUNK)) for half in (high, low)], 3),
        torch.cat([high.scales, low.scales], 2),
        torch.cat([high.zeros, low.zeros], 2),
        F.pad(order, (0, slots - order.shape[1]), value=-1).repeat(1, 2),
        format._replace(slots=2 * slots, coding=INT8 if low.order is None else LISTED_INT8),
    )


def from_halves(weight: PackedWeight, group_size: int) -> Integers:
    format = weight.format._replace(slots=weight.format.slots // 2, coding=INT4)
    order = weight.order[:, : format.slots] if weight.format.coding == LISTED_INT8 else None
    halves = zip(weight.words.chunk(2, 3), weight.scales.chunk(2, 2), weight.zeros.chunk(2, 2), strict=True)
    high, low = (from_panels(PackedWeight(*tensors, order, format), group_size) for tensors in halves)
    values = (unpack(high.words) << 4 | unpack(low.words))[..., : format.inputs]
    return low._replace(words=pack(values, 8), zeros=high.zeros << 4 | low.zeros, coding=INT8)
