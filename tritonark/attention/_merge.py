"""Joins attention that was computed over separate parts of the keys."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonark.common import _checks


def merge_attention(
    outputs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor], tensor_layout: str = "HND"
) -> tuple[torch.Tensor, torch.Tensor]:
    """The attention of the same queries over all the parts' keys together.

    Args:
        outputs, lses: one of each for every part, as `return_lse=True` gives them. Those of `sageattn_varlen` are
            known by their three axes.
        tensor_layout: the layout of four-axis outputs.

    Returns:
        (output, lse), shaped like a part's. A part with LSE -inf adds nothing to that row.
    """
    outputs, lses = _parts("outputs", outputs), _parts("lses", lses)
    _check(outputs, lses, tensor_layout)
    rows_first = tensor_layout == "NHD" or outputs[0].ndim == 3

    stacked = torch.stack(lses)
    peak = stacked.amax(0)
    weights = torch.exp(stacked - peak.masked_fill(peak == -torch.inf, 0))
    total = weights.sum(0)
    weights = weights / total.masked_fill(total == 0, 1)

    merged = torch.zeros_like(outputs[0], dtype=torch.float32)
    for output, weight in zip(outputs, weights, strict=True):
        share = (weight.transpose(-1, -2) if rows_first else weight)[..., None]
        merged = merged + torch.where(share == 0, 0, output * share)
    return merged.to(outputs[0].dtype), peak + total.log()


def _parts(name: str, parts: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    if not isinstance(parts, (list, tuple, torch.Tensor)):
        raise TypeError(f"{name} is a {type(parts).__name__}; it must be a list of tensors")
    if len(parts) == 0:
        raise ValueError(f"{name} is empty; it must hold at least one part")
    return list(parts)


def _check(outputs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor], tensor_layout: str) -> None:
    if len(lses) != len(outputs):
        raise ValueError(f"lses has {len(lses)} parts; it must have as many as outputs, {len(outputs)}")
    _checks.one_of("tensor_layout", tensor_layout, ("HND", "NHD"))
    first = outputs[0]
    _checks.tensor("outputs[0]", first, _checks.FLOATS)
    rows = (
        first.transpose(0, 1) if first.ndim == 3 else _checks.heads_first("outputs[0]", first, tensor_layout)
    ).shape[:-1]
    for i, (output, lse) in enumerate(zip(outputs, lses, strict=True)):
        _checks.tensor(f"outputs[{i}]", output, (first.dtype,), first.device)
        _checks.tensor(f"lses[{i}]", lse, (torch.float32,), first.device)
        if output.shape != first.shape:
            raise ValueError(
                f"outputs[{i}] has shape {list(output.shape)}; it must have the first's, {list(first.shape)}"
            )
        if lse.shape != rows:
            raise ValueError(f"lses[{i}] has shape {list(lse.shape)}; for these outputs it must be {list(rows)}")
