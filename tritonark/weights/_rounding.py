"""Round-to-nearest quantization of float weights."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from tritonark.weights._integers import SYMMETRIC_ZERO, WHOLE_ROW, Integers, group_count, pack, word_count

_VALUES_AT_ONCE = 1 << 20


def _round_up_to(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A scale that was rounded down would clip its group's extremes."""
    rounded = x.to(dtype)
    return torch.where(rounded < x, rounded.nextafter(torch.full_like(rounded, torch.inf)), rounded)


def _quantize_rows(rows: torch.Tensor, size: int, symmetric: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    inputs = rows.shape[1]
    groups = F.pad(rows.float(), (0, -inputs % size)).unflatten(1, (-1, size))
    # Scales are found in float64, and so on the CPU: some Intel GPUs have none.
    low, high = groups.amin(2).clamp(max=0).cpu().double(), groups.amax(2).clamp(min=0).cpu().double()
    if not (high - low).isfinite().all():
        raise ValueError("weight holds NaN or infinity; it must be finite")
    scales = _round_up_to((2 * torch.maximum(high, -low) if symmetric else high - low) / 15, rows.dtype)
    scales, low = scales.to(rows.device), low.float().to(rows.device)
    divisors = torch.where(scales == 0, 1, scales.float())
    zeros = torch.full_like(divisors, SYMMETRIC_ZERO) if symmetric else (-low / divisors).round()
    values = (groups / divisors[..., None]).round_().add_(zeros[..., None]).clamp_(0, 15)
    return pack(values.flatten(1)[:, :inputs].to(torch.uint8)), scales, zeros


def quantize(weight: torch.Tensor, group_size: int, symmetric: bool) -> Integers:
    """`weight` is [E, N, K]. It is read a few rows at a time, so that no float32 copy of it is made."""
    experts, outputs, inputs = weight.shape
    words = weight.new_empty(experts, outputs, word_count(inputs), dtype=torch.int32)
    scales = weight.new_empty(experts, outputs, group_count(inputs, group_size))
    zeros = torch.empty_like(scales, dtype=torch.uint8)
    size, step = inputs if group_size == WHOLE_ROW else min(group_size, inputs), max(1, _VALUES_AT_ONCE // inputs)
    for expert in range(0 if weight.is_meta else experts):
        for first in range(0, outputs, step):
            rows = (expert, slice(first, first + step))
            words[rows], scales[rows], zeros[rows] = _quantize_rows(weight[rows], size, symmetric)
    return Integers(words, scales, zeros, None, inputs, group_size)
