"""A weight's integers in a form that belongs to no device or checkpoint format. Everything converts through it.

    weight[e, n, k] = (value[e, n, k] - zeros[e, n, group(k)]) * scales[e, n, group(k)]

A plain matrix has one expert. Nibble p of a word is its bits 4p to 4p + 3. The *coding* says what a word holds: eight
values of 4 bits, four of 8, or eight codes of MXFP4. Those stand for twice their numbers plus 12, from 0 to 24, so
MXFP4's zero points are all 12 and its scales are halved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tritonark.common._sizes import ceil_div

WHOLE_ROW = -1
SMALLEST_GROUP = 32
INT4, INT8, MXFP4 = range(3)  # saved weights hold these numbers
CODINGS = ("int4", "int8", "mxfp4")
MXFP4_GROUP, MXFP4_ZERO = 32, 12
_MXFP4_VALUES = [MXFP4_ZERO + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]


class Integers(NamedTuple):
    words: torch.Tensor  # int32 [E, N, ceil(K / 8)]; nibble p of word j is the value of input 8j + p
    scales: torch.Tensor  # float [E, N, G]
    zeros: torch.Tensor  # uint8 [E, N, G]
    groups: torch.Tensor | None  # int32 [E, K], group(k); None if that is k // group_size
    inputs: int  # K
    group_size: int  # a power of two, or WHOLE_ROW; beside `groups` it is only a label
    coding: int = INT4

    @property
    def bits(self) -> int:
        return bits_of(self.coding)

    def input_groups(self) -> torch.Tensor:
        """int64 [E, K]: the group of each input."""
        if self.groups is not None:
            return self.groups.long()
        return regular_groups(self.inputs, self.group_size, self.words.device).expand(len(self.words), -1)


def regular_groups(inputs: int, group_size: int, device: torch.device) -> torch.Tensor:
    return torch.arange(inputs, device=device) // (max(inputs, 1) if group_size == WHOLE_ROW else group_size)


def bits_of(coding: int) -> int:
    return 8 if coding == INT8 else 4


def coding_of(bits: int) -> int:
    return INT8 if bits == 8 else INT4


def word_count(values: int, bits: int = 4) -> int:
    return ceil_div(values, 32 // bits)


def group_count(inputs: int, group_size: int) -> int:
    return 1 if group_size == WHOLE_ROW else ceil_div(inputs, group_size)


def is_group_size(size: int) -> bool:
    return size == WHOLE_ROW or (size >= SMALLEST_GROUP and size & (size - 1) == 0)


def implied_group_size(inputs: int, count: int) -> int | None:
    """The one group size that makes `count` groups of `inputs` inputs, if there is one."""
    if count == 1:
        return WHOLE_ROW
    sizes = (SMALLEST_GROUP << shift for shift in range(inputs.bit_length() + 1))
    return next((size for size in sizes if group_count(inputs, size) == count), None)


def with_groups(
    words: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, groups: torch.Tensor, coding: int
) -> Integers:
    """Keeps `groups` only if it says something that a group size cannot."""
    inputs = groups.shape[1]
    size = implied_group_size(inputs, scales.shape[2])
    if size is not None and (groups == regular_groups(inputs, size, groups.device)).all():
        return Integers(words, scales, zeros, None, inputs, size, coding)
    largest = max(int(row.bincount().max()) for row in groups.cpu())
    return Integers(words, scales, zeros, groups.int(), inputs, largest, coding)


def joined(experts: Sequence[Sequence[Integers]]) -> Integers:
    """Stacks experts, each made of parts whose outputs lie end to end. An expert's parts have the same groups."""
    if len(codings := {part.coding for parts in experts for part in parts}) > 1:
        if MXFP4 in codings:
            raise ValueError("MXFP4 weights cannot be joined with others")
        experts = [[_in_8_bits(part) for part in parts] for parts in experts]
    first = experts[0][0]
    words, scales, zeros = (
        torch.cat([torch.cat([part[field] for part in parts], 1) for parts in experts])  # type: ignore[misc]
        for field in range(3)
    )
    if all(parts[0].groups is None and parts[0].group_size == first.group_size for parts in experts):
        return Integers(words, scales, zeros, None, first.inputs, first.group_size, first.coding)
    return with_groups(words, scales, zeros, torch.cat([parts[0].input_groups() for parts in experts]), first.coding)


def _in_8_bits(integers: Integers) -> Integers:
    values = unpack(integers.words, integers.bits)[..., : integers.inputs]
    return integers._replace(words=pack(values, 8), coding=INT8)


def unpack(words: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """int32 [..., W] to uint8 [..., 32 W / bits]."""
    values = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    values = values if bits == 8 else torch.stack([values & 15, values >> 4], -1)
    return values.view(*words.shape[:-1], 32 // bits * words.shape[-1])


def values_of(words: torch.Tensor, coding: int) -> torch.Tensor:
    """As `unpack`, with MXFP4's codes looked up."""
    codes = unpack(words, bits_of(coding))
    return codes.new_tensor(_MXFP4_VALUES)[codes.int()] if coding == MXFP4 else codes


def pack(values: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """uint8 [..., K] to int32 [..., ceil(K * bits / 32)]."""
    values = F.pad(values, (0, -values.shape[-1] % (32 // bits)))
    values = values if bits == 8 else values[..., ::2] | values[..., 1::2] << 4
    return values.contiguous().flatten().view(torch.int32).view(*values.shape[:-1], values.shape[-1] // 4)


def select_inputs(words: torch.Tensor, indices: torch.Tensor, bits: int = 4) -> torch.Tensor:
    """Picks inputs `indices` [E, K'] of `words` [E, N, W]. Transposed, each pick is a whole row."""
    selected, count = words.new_zeros(len(words), word_count(indices.shape[1], bits), words.shape[1]), 32 // bits
    for target, source, chosen in zip(selected, words.mT, indices.int(), strict=True):
        rows = source.contiguous()
        for place in range(count):
            picks = chosen[place::count]
            values = rows.index_select(0, picks // count) >> bits * (picks[:, None] % count) & 2**bits - 1
            target[: len(picks)] |= values << bits * place
    return selected.mT


def select_outputs(integers: Integers, rows: torch.Tensor) -> Integers:
    return Integers(integers.words[:, rows], integers.scales[:, rows], integers.zeros[:, rows], *integers[3:])


def dequantize(integers: Integers, dtype: torch.dtype) -> torch.Tensor:
    """[E, N, K]."""
    exact = torch.promote_types(dtype, torch.float32)
    weight = integers.words.new_empty(*integers.words.shape[:2], integers.inputs, dtype=dtype)
    for target, words, scales, zeros, groups in zip(weight, *integers[:3], integers.input_groups(), strict=True):
        values = values_of(words, integers.coding)[:, : integers.inputs].to(exact)
        target.copy_(values.sub_(zeros.index_select(1, groups)).mul_(scales.index_select(1, groups)))
    return weight
