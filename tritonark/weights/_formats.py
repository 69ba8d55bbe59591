"""Reads the tensors of AWQ, GPTQ, compressed-tensors and MXFP4 checkpoints. Each may have a leading expert axis."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from tritonark.common import _checks
from tritonark.weights._integers import (
    MXFP4,
    MXFP4_GROUP,
    MXFP4_ZERO,
    SMALLEST_GROUP,
    WHOLE_ROW,
    Integers,
    coding_of,
    group_count,
    implied_group_size,
    is_group_size,
    regular_groups,
    unpack,
    with_groups,
    word_count,
)

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word keeps each of its eight outputs
_USUAL_GROUP = 128  # at most
_ONE_IN_EACH_VALUE = {4: 0x11111111, 8: 0x01010101}  # by bits
_MXFP4_NAN = 255
_WORDS = (torch.int32,)


class Reader:
    """Checks a layer's tensors against the first one, and gives each an expert axis."""

    def __init__(self, name: str, first: torch.Tensor, axes: str) -> None:
        _checks.tensor(name, first, _WORDS)
        if first.ndim not in (2, 3) or not first.numel():
            raise ValueError(f"{name} has shape {list(first.shape)}; it must be [{axes}] or [E, {axes}], not empty")
        self.experts, self.device = tuple(first.shape[:-2]), first.device
        self.first = first if self.experts else first[None]
        self._origin = f"{name} of shape {list(first.shape)}"

    def take(self, name: str, x: torch.Tensor, dtypes: Sequence[torch.dtype], **axes: int | range | None) -> Any:
        """An axis has the given size, one in the given range, or with None any size from 1."""
        _checks.tensor(name, x, dtypes, self.device)
        wanted = [*self.experts, *axes.values()]
        if x.ndim != len(wanted) or not all(map(_fits, x.shape, wanted)):
            sizes = [*map(str, self.experts), *(_described(*axis) for axis in axes.items())]
            raise ValueError(f"{name} has shape {list(x.shape)}; with {self._origin} it must be [{', '.join(sizes)}]")
        return (x if self.experts else x[None]).detach()

    def scales(self, name: str, x: torch.Tensor, **axes: int | range | None) -> Any:
        scales = self.take(name, x, _checks.FLOATS, **axes)
        if not scales.is_meta and not scales.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity; it must be finite")
        return scales

    def groups(self, name: str, x: torch.Tensor, inputs: int | range, count: int) -> Any:
        groups = self.take(name, x, _checks.INDICES, K=inputs)
        if groups.is_meta:
            raise ValueError(f"{name} is on the meta device; it must have values, since the layout depends on them")
        if not 0 <= groups.min() <= groups.max() < count:
            raise ValueError(
                f"{name} has values from {int(groups.min())} to {int(groups.max())}; "
                f"with {count} groups of scales they must lie from 0 to {count - 1}"
            )
        return groups


def _fits(size: int, wanted: int | range | None) -> bool:
    return size > 0 if wanted is None else size in wanted if isinstance(wanted, range) else size == wanted


def _described(axis: str, wanted: int | range | None) -> str:
    return axis if wanted is None else f"{wanted[0]} to {wanted[-1]}" if isinstance(wanted, range) else str(wanted)


def _counts_filling(words: int, bits: int = 4) -> range:
    return range(32 // bits * (words - 1) + 1, 32 // bits * words + 1)


def _inferred_group_size(name: str, inputs: int, count: int) -> int:
    """Shapes do not tell a short last group from a smaller group size, so only the usual sizes are inferred."""
    size = implied_group_size(inputs, count)
    if size is None or (size > _USUAL_GROUP and size * count != inputs):
        raise ValueError(
            f"{name} has {count} groups for {inputs} inputs, which fits neither whole rows nor groups of 32, 64 or "
            "128; if that is right, pass group_size"
        )
    if size * count > inputs and inputs % (SMALLEST_GROUP * count) == 0:
        _warn(
            f"{name} was read as groups of {size} with a short last one, though groups of {inputs // count} fit too. "
            "Pass group_size to say which",
            depth=2,
        )
    return size


def _grouped(
    name: str,
    tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor],  # words, scales and zeros
    inputs: int,
    groups: torch.Tensor | None,
    group_size: int | None,
    bits: int = 4,
) -> Integers:
    words, scales, _ = tensors
    count = scales.shape[2]
    if group_size is not None:
        group_size = _checks.integer("group_size", group_size, WHOLE_ROW)
        if group_size == 0 or group_count(inputs, group_size) != count:
            raise ValueError(
                f"group_size is {group_size}; it must make the {count} groups that {name} has for {inputs} inputs"
            )
    if groups is None:
        size = _inferred_group_size(name, inputs, count) if group_size is None or count == 1 else group_size
        if is_group_size(size):
            return Integers(*tensors, None, inputs, size, coding_of(bits))
        groups = regular_groups(inputs, size, torch.device("cpu")).expand(len(words), -1)
    return with_groups(*tensors, groups, coding_of(bits))


def _awq_words(qweight: torch.Tensor) -> torch.Tensor:
    """[K, N / 8] to [K / 8, N], by transposing each square of 8 by 8 nibbles: its quarters, theirs, then nibbles."""
    inputs, width = qweight.shape
    squares = torch.cat([qweight, qweight.new_zeros(-inputs % 8, width)]).contiguous()
    for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = squares.view(-1, 2, step, width).unbind(1)
        difference = ((upper >> 4 * step) ^ lower) & mask
        upper ^= difference << 4 * step
        lower ^= difference
    return torch.stack([squares[p::8] for p in _AWQ_NIBBLES], -1).flatten(1)


def from_awq(qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor, group_size: int | None) -> Integers:
    reader = Reader("qweight", qweight, "K, N / 8")
    _, inputs, width = reader.first.shape
    scales = reader.scales("scales", scales, G=None, N=_counts_filling(width)).mT
    _, outputs, count = scales.shape
    nibbles = unpack(reader.take("qzeros", qzeros, _WORDS, G=count, N=width))
    zeros = nibbles.unflatten(2, (width, 8))[..., _AWQ_NIBBLES].flatten(2).mT
    words = torch.stack([_awq_words(expert) for expert in reader.first]).mT
    return _grouped("scales", (words[:, :outputs], scales, zeros[:, :outputs]), inputs, None, group_size)


def _gptq_zeros(qzeros: torch.Tensor, outputs: int, version: int, bits: int) -> torch.Tensor:
    """Version 1 stores each zero point less one."""
    stored, middle, ones = unpack(qzeros, bits)[..., :outputs], 2 ** (bits - 1), _ONE_IN_EACH_VALUE[bits]
    if qzeros.is_meta:
        return stored
    if version == 2:
        if (stored == middle - 1).all():
            _warn(
                f"every zero point in qzeros is {middle - 1}, which is how symmetric GPTQ version 1 stores {middle}. "
                "Check `version`"
            )
        return stored
    if (stored == middle).all():
        raise ValueError(
            f"version is 1, but qzeros holds only {middle}s, as symmetric version 2 does; the checkpoint is "
            "mislabelled, so pass version=2"
        )
    zeros = unpack(qzeros + ones, bits)[..., :outputs]
    if doubtful := int((zeros != (stored + 1) & 2**bits - 1).sum()):
        part = "nibble" if bits == 4 else "byte"
        _warn(
            f"{doubtful} of the zero points in qzeros follow a zero point of 0, which GPTQ version 1 cannot store "
            f"unambiguously. They were read as if {ones:#010x} had been subtracted from each word. If the quantizer "
            f"wrapped each {part} instead, add 1 to each {part} modulo {2**bits} and pass version=2"
        )
    return zeros


def _warn(message: str, depth: int = 1) -> None:
    """`depth` counts the calls below a `from_` function, so that the warning points at the user's line."""
    warnings.warn(f"{message}.", UserWarning, stacklevel=4 + depth)


def from_gptq(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    g_idx: torch.Tensor | None,
    version: int,
    group_size: int | None,
    bits: int,
) -> Integers:
    if _checks.integer("version", version, 1) > 2:
        raise ValueError(f"version is {version}; it must be 1 or 2")
    reader = Reader("qweight", qweight, f"K / {32 // bits}, N")
    _, width, outputs = reader.first.shape
    scales = reader.scales("scales", scales, G=None, N=outputs).mT
    count = scales.shape[2]
    qzeros = reader.take("qzeros", qzeros, _WORDS, G=count, N=word_count(outputs, bits))
    zeros = _gptq_zeros(qzeros, outputs, version, bits).mT
    groups = None if g_idx is None else reader.groups("g_idx", g_idx, _counts_filling(width, bits), count)
    inputs = 32 // bits * width if groups is None else groups.shape[1]
    return _grouped("scales", (reader.first.mT, scales, zeros), inputs, groups, group_size, bits)


def _stated_inputs(weight_shape: torch.Tensor | Sequence[int], reader: Reader, bits: int) -> int:
    """`weight_shape` is (N, K), once or for each expert, or (E, N, K)."""
    _, outputs, width = reader.first.shape
    if isinstance(weight_shape, torch.Tensor):
        _checks.tensor("weight_shape", weight_shape, _checks.INDICES)
        if weight_shape.is_meta:
            raise ValueError("weight_shape is on the meta device; it must have values")
        weight_shape = weight_shape.tolist()
    given = list(weight_shape) if isinstance(weight_shape, (list, tuple)) else weight_shape
    for inputs in _counts_filling(width, bits):
        if given in ([outputs, inputs], [*reader.experts, outputs, inputs], [[outputs, inputs]] * len(reader.first)):
            return inputs
    wanted = _described("K", _counts_filling(width, bits))
    raise ValueError(f"weight_shape is {given!r}; to match weight_packed it must be [{outputs}, {wanted}]")


def from_compressed_tensors(
    weight_packed: torch.Tensor,
    weight_scale: torch.Tensor,
    weight_shape: torch.Tensor | Sequence[int],
    weight_zero_point: torch.Tensor | None,
    weight_g_idx: torch.Tensor | None,
    group_size: int | None,
    bits: int,
) -> Integers:
    reader = Reader("weight_packed", weight_packed, f"N, K / {32 // bits}")
    outputs, inputs = reader.first.shape[1], _stated_inputs(weight_shape, reader, bits)
    scales = reader.scales("weight_scale", weight_scale, N=outputs, G=None)
    count = scales.shape[2]
    if weight_zero_point is None:
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    else:
        packed_zeros = reader.take("weight_zero_point", weight_zero_point, _WORDS, N=word_count(outputs, bits), G=count)
        zeros = unpack(packed_zeros.mT, bits)[..., :outputs].mT
    groups = None if weight_g_idx is None else reader.groups("weight_g_idx", weight_g_idx, inputs, count)
    return _grouped("weight_scale", (reader.first, scales, zeros), inputs, groups, group_size, bits)


def from_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> Integers:
    """bfloat16 holds every scale exactly."""
    _checks.tensor("blocks", blocks, (torch.uint8,))
    _checks.tensor("scales", scales, (torch.uint8,), blocks.device)
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != MXFP4_GROUP // 2 or not blocks.numel():
        raise ValueError(f"blocks has shape {list(blocks.shape)}; it must be [N, K / 32, 16] or [E, N, K / 32, 16]")
    if scales.shape != blocks.shape[:-1]:
        raise ValueError(f"scales has shape {list(scales.shape)}; to match blocks it must be {list(blocks.shape[:-1])}")
    if not scales.is_meta and (scales == _MXFP4_NAN).any():
        raise ValueError(f"scales holds {_MXFP4_NAN}, which stands for NaN; it must be finite")
    scales = scales.reshape(-1, *scales.shape[-2:])
    words = blocks.clone(memory_format=torch.contiguous_format).view(torch.int32).view(*scales.shape[:2], -1)
    halves = torch.tensor(
        [2.0 ** (byte - 128) for byte in range(_MXFP4_NAN)], dtype=torch.bfloat16, device=words.device
    )
    zeros, inputs = torch.full_like(scales, MXFP4_ZERO), MXFP4_GROUP * scales.shape[2]
    return Integers(words, halves[scales.int()], zeros, None, inputs, MXFP4_GROUP, MXFP4)
