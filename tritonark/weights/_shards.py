"""Cuts a weight's integers for tensor and expert parallelism, without changing a value."""

from __future__ import annotations

import torch

from tritonark.weights._integers import Integers, select_inputs, select_outputs, with_groups


def shard(integers: Integers, axis: str, rank: int, world_size: int, parts: int) -> Integers:
    words, scales, zeros, groups, inputs, _, coding = integers
    length = {"expert": words.shape[0], "out": words.shape[1], "in": inputs}[axis]
    if length % (world_size * parts):
        raise ValueError(
            f"world_size is {world_size} and parts is {parts}; their product must divide the {length} of axis {axis!r}"
        )
    kept = torch.arange(length, device=words.device).view(parts, world_size, -1)[:, rank].flatten()
    if axis == "expert":
        return Integers(words[kept], scales[kept], zeros[kept], None if groups is None else groups[kept], *integers[4:])
    if axis == "out":
        return select_outputs(integers, kept)
    used, groups = integers.input_groups()[:, kept].unique(return_inverse=True)
    words = select_inputs(words, kept.expand(len(words), -1), integers.bits)
    return with_groups(words, scales[..., used], zeros[..., used], groups, coding)
