"""Reads the tensors of AWQ, GPTQ and compressed-tensors checkpoints. Each may have a leading expert axis."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from tritonark.common import _checks
from tritonark.weights._integers import (
    SMALLEST_GROUP,
    SYMMETRIC_ZERO,
    WHOLE_ROW,
    Integers,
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
_ONE_IN_EACH_NIBBLE = 0x11111111
_WORDS, _INDICES = (torch.int32,), (torch.int32, torch.int64)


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
        groups = self.take(name, x, _INDICES, K=inputs)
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


def _counts_filling(words: int) -> range:
    return range(8 * words - 7, 8 * words + 1)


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
            return Integers(*tensors, None, inputs, size)
        groups = regular_groups(inputs, size, torch.device("cpu")).expand(len(words), -1)
    return with_groups(*tensors, groups)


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


def _gptq_zeros(qzeros: torch.Tensor, outputs: int, version: int) -> torch.Tensor:
    """Version 1 stores each zero point less one."""
    stored = unpack(qzeros)[..., :outputs]
    if qzeros.is_meta:
        return stored
    if version == 2:
        if (stored == SYMMETRIC_ZERO - 1).all():
            _warn("every zero point in qzeros is 7, which is how symmetric GPTQ version 1 stores 8. Check `version`")
        return stored
    if (stored == SYMMETRIC_ZERO).all():
        raise ValueError(
            "version is 1, but qzeros holds only 8s, as symmetric version 2 does; the checkpoint is mislabelled, so "
            "pass version=2"
        )
    zeros = unpack(qzeros + _ONE_IN_EACH_NIBBLE)[..., :outputs]
    if doubtful := int((zeros != (stored + 1) & 15).sum()):
        _warn(
            f"{doubtful} of the zero points in qzeros follow a zero point of 0, which GPTQ version 1 cannot store "
            "unambiguously. They were read as if 0x11111111 had been subtracted from each word. If the quantizer "
            "wrapped each nibble instead, add 1 to each nibble modulo 16 and pass version=2"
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
) -> Integers:
    if _checks.integer("version", version, 1) > 2:
        raise ValueError(f"version is {version}; it must be 1 or 2")
    reader = Reader("qweight", qweight, "K / 8, N")
    _, width, outputs = reader.first.shape
    scales = reader.scales("scales", scales, G=None, N=outputs).mT
    count = scales.shape[2]
    zeros = _gptq_zeros(reader.take("qzeros", qzeros, _WORDS, G=count, N=word_count(outputs)), outputs, version).mT
    groups = None if g_idx is None else reader.groups("g_idx", g_idx, _counts_filling(width), count)
    inputs = 8 * width if groups is None else groups.shape[1]
    return _grouped("scales", (reader.first.mT, scales, zeros), inputs, groups, group_size)


def _stated_inputs(weight_shape: torch.Tensor | Sequence[int], reader: Reader) -> int:
    """`weight_shape` is (N, K), once or for each expert, or (E, N, K)."""
    _, outputs, width = reader.first.shape
    if isinstance(weight_shape, torch.Tensor):
        _checks.tensor("weight_shape", weight_shape, _INDICES)
        if weight_shape.is_meta:
            raise ValueError("weight_shape is on the meta device; it must have values")
        weight_shape = weight_shape.tolist()
    given = list(weight_shape) if isinstance(weight_shape, (list, tuple)) else weight_shape
    for inputs in _counts_filling(width):
        if given in ([outputs, inputs], [*reader.experts, outputs, inputs], [[outputs, inputs]] * len(reader.first)):
            return inputs
    wanted = _described("K", _counts_filling(width))
    raise ValueError(f"weight_shape is {given!r}; to match weight_packed it must be [{outputs}, {wanted}]")


def from_compressed_tensors(
    weight_packed: torch.Tensor,
    weight_scale: torch.Tensor,
    weight_shape: torch.Tensor | Sequence[int],
    weight_zero_point: torch.Tensor | None,
    weight_g_idx: torch.Tensor | None,
    group_size: int | None,
) -> Integers:
    reader = Reader("weight_packed", weight_packed, "N, K / 8")
    outputs, inputs = reader.first.shape[1], _stated_inputs(weight_shape, reader)
    scales = reader.scales("weight_scale", weight_scale, N=outputs, G=None)
    count = scales.shape[2]
    if weight_zero_point is None:
        zeros = torch.full_like(scales, SYMMETRIC_ZERO, dtype=torch.uint8)
    else:
        packed_zeros = reader.take("weight_zero_point", weight_zero_point, _WORDS, N=word_count(outputs), G=count)
        zeros = unpack(packed_zeros.mT)[..., :outputs].mT
    groups = None if weight_g_idx is None else reader.groups("weight_g_idx", weight_g_idx, inputs, count)
    return _grouped("weight_scale", (reader.first, scales, zeros), inputs, groups, group_size)
