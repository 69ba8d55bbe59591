"""The layout that CPU kernels read. Saved weights never hold it, so it may change in any release.

Outputs are cut into panels of 32. Along a panel lie slots, eight to a word and four words to a chunk. Each of a
chunk's words lies in a plane of its own, since a core reads four streams from memory faster than one.

Blocks of 32, 64 or 128 slots share a scale and a zero point; the last block may be short by whole chunks. Slot k
holds input k, unless groups are irregular, as with act-order. Then `order` lists each group's inputs together and
pads them to whole blocks. A padding slot is multiplied by zero.

    words: int32 [E, PLANES, panels, slots / CHUNK, PANEL]
    scales: float [E, panels, blocks, PANEL]
    zeros: uint8 [E, panels, blocks, PANEL]
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

from tritonark.common._sizes import ceil_div, round_up
from tritonark.weights._integers import (
    WHOLE_ROW,
    Integers,
    group_count,
    regular_groups,
    select_inputs,
    unpack,
    word_count,
)
from tritonark.weights._packed import Forms, PackedWeight, WeightFormat

LAYOUT = 1  # a changed layout takes a new number: exported graphs do hold these tensors, and must then be refused
PANEL = 32
BLOCKS = (128, 64, 32)
CHUNK = BLOCKS[-1]
PLANES = CHUNK // 8


def forms_of(format: WeightFormat, scale_dtype: torch.dtype) -> Forms:
    panels = ceil_div(format.outputs, PANEL)
    per_block = (panels, ceil_div(format.slots, format.block), PANEL)
    return (
        (torch.int32, (PLANES, panels, format.slots // CHUNK, PANEL)),
        (scale_dtype, per_block),
        (torch.uint8, per_block),
    )


def block_of(group_size: int) -> int:
    """The slots that share a scale, for regular groups."""
    return BLOCKS[0] if group_size == WHOLE_ROW else min(group_size, BLOCKS[0])


def _tile(rows: torch.Tensor, width: int) -> torch.Tensor:
    """[E, N, W] to [E, panels, width, PANEL], padded with zeros. It may be a view."""
    padding = (0, width - rows.shape[2], 0, -rows.shape[1] % PANEL)
    padded = F.pad(rows, padding) if any(padding) else rows
    return torch.unflatten(padded, 1, (padded.shape[1] // PANEL, PANEL)).mT


def rows_of(words: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> list[torch.Tensor]:
    """Some or all panels of the three tensors, each as [..., outputs, width]."""
    return [tiles.mT.flatten(-3, -2) for tiles in (words.movedim(-4, -2).flatten(-3, -2), scales, zeros)]


def slots_between(weight: PackedWeight, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Views of the words, scales and zeros, for whole blocks."""
    blocks = slice(start // weight.format.block, stop // weight.format.block)
    return (
        weight.words[:, :, :, start // CHUNK : stop // CHUNK],
        weight.scales[:, :, blocks],
        weight.zeros[:, :, blocks],
    )


def outputs_at(weight: PackedWeight, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Of a plain matrix: the values [outputs, slots], and the scales and zeros [outputs, blocks]."""
    panels, lanes = outputs // PANEL, outputs % PANEL
    words = weight.words[0].permute(1, 3, 2, 0)[panels, lanes].flatten(1)
    return unpack(words), weight.scales[0, panels, :, lanes], weight.zeros[0, panels, :, lanes]


def _arrange(groups: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Sorts inputs by their `groups` [E, K]. Returns the order, each block's group and the block size."""
    sizes = groups.new_zeros(len(groups), count).scatter_add_(1, groups, torch.ones_like(groups))
    sorted_groups, inputs = groups.sort(stable=True)
    ranks = torch.arange(groups.shape[1], device="cpu") - (sizes.cumsum(1) - sizes).gather(1, sorted_groups)

    def slots_of_inputs(block: int) -> torch.Tensor:
        padded = (sizes + block - 1) // block * block
        return (padded.cumsum(1) - padded).gather(1, sorted_groups) + ranks

    def slot_count(block: int) -> int:
        return round_up(int(slots_of_inputs(block).max()) + 1, CHUNK)

    block = min(BLOCKS, key=slot_count)  # of those that pad least, the largest
    order = groups.new_full((len(groups), slot_count(block)), -1).scatter_(1, slots_of_inputs(block), inputs)
    return order, groups.gather(1, order[:, ::block].clamp(min=0)), block


def to_panels(integers: Integers) -> PackedWeight:
    words, scales, zeros, groups, inputs, group_size, coding = integers
    experts, outputs, count = scales.shape
    if groups is None:
        order, slots = None, round_up(inputs, CHUNK)
        block = block_of(group_size)
        block_groups = regular_groups(inputs, group_size, words.device)[::block].expand(experts, -1)
    else:
        order, block_groups, block = _arrange(groups.cpu().long(), count)
        order, block_groups, slots = order.to(words.device, torch.int32), block_groups.to(words.device), order.shape[1]
        words = select_inputs(words, order.clamp(min=0))
    index = block_groups[:, None].expand(-1, outputs, -1)
    scales, zeros = (_tile(x.gather(2, index), index.shape[2]).contiguous() for x in (scales, zeros))
    planes = _tile(words, slots // 8).unflatten(2, (-1, PLANES)).movedim(3, 1)
    words = planes.clone(memory_format=torch.contiguous_format)
    return PackedWeight(
        words, scales, zeros, order, WeightFormat(experts, outputs, inputs, slots, block, LAYOUT, coding)
    )


def from_panels(weight: PackedWeight, group_size: int) -> Integers:
    """Undoes `to_panels`, except that each block of irregular groups becomes a group."""
    words, scales, zeros = (x[:, : weight.format.outputs] for x in rows_of(weight.words, weight.scales, weight.zeros))
    inputs, coding = weight.format.inputs, weight.format.coding
    if weight.order is None:
        count = group_count(inputs, group_size)
        step = max(scales.shape[2], 1) if group_size == WHOLE_ROW else group_size // weight.format.block
        scales, zeros = (x[..., ::step][..., :count] for x in (scales, zeros))
        return Integers(words[..., : word_count(inputs)], scales, zeros, None, inputs, group_size, coding)
    slots = weight.order.argsort(dim=1)[:, weight.format.slots - inputs :]  # padding sorts first
    return Integers(
        select_inputs(words, slots), scales, zeros, (slots // weight.format.block).int(), inputs, group_size, coding
    )
