"""Block quantizing and nibble packing in plain PyTorch. A uint8 tensor holds nibbles."""

from __future__ import annotations

import torch


def pack(x: torch.Tensor) -> torch.Tensor:
    return (x[..., 0::2] & 15 | x[..., 1::2] << 4).to(torch.uint8)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).to(torch.int8)
    return (nibbles ^ 8) - 8


def convert(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(unpack(source) if source.dtype == torch.uint8 else pack(source))


def _block_of_each_row(x: torch.Tensor, block_size: int) -> torch.Tensor:
    return torch.arange(x.shape[2], device=x.device) // block_size


def quantize_blocks(x: torch.Tensor, block_size: int, integers: torch.Tensor, scales: torch.Tensor) -> None:
    top = 7 if integers.dtype == torch.uint8 else 127
    blocks, peaks = _block_of_each_row(x, block_size), scales.zero_()[..., 0]
    if x.numel():
        row_peaks = x.abs().amax(3).float().nan_to_num(torch.inf, torch.inf)
        peaks.scatter_reduce_(2, blocks.expand_as(row_peaks), row_peaks, "amax")
    scales.div_(top).masked_fill_(scales.isinf(), torch.nan)
    row_scales = scales[:, :, blocks]
    rounded = torch.where(row_scales > 0, x / row_scales, 0).round().clamp(-top, top).to(torch.int8)
    integers.copy_(pack(rounded) if integers.dtype == torch.uint8 else rounded)


def dequantize_blocks(integers: torch.Tensor, scales: torch.Tensor, block_size: int) -> torch.Tensor:
    x = unpack(integers) if integers.dtype == torch.uint8 else integers
    return x * scales.flatten(2)[:, :, _block_of_each_row(x, block_size), None]
