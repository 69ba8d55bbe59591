"""The paged cache in plain PyTorch. Attention unpacks one sequence at a time."""

from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F

from tritonark.kernels import _pages
from tritonark.kernels._calls import AttentionCall, PagedCall, WriteCall
from tritonark.kernels.reference.attention import _attend


def _rotated(x: torch.Tensor) -> torch.Tensor:
    """By sums and differences, which no autocast or TF32 setting rounds."""
    run = _pages.rotation_of(x.shape[-1])
    x = x * run**-0.5
    for step in range(run.bit_length() - 1):
        first, second = x.unflatten(-1, (-1, 2, 1 << step)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
    return x


def _rounded(x: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    half, dim = 2 ** (bits - 1), x.shape[-1]
    x = _rotated(F.pad(x, (0, _pages.padded_dim(dim) - dim)))
    peak = -x.gather(-1, x.abs().argmax(-1, keepdim=True))
    unit = x / torch.where(peak == 0, 1, peak)
    levels = _pages.FIRST_LEVEL + _pages.LEVEL_STEP * torch.arange(_pages.LEVELS, device=x.device)
    trials = (unit * (levels.view(-1, 1, 1, 1) if bits == 4 else x.new_full((1, 1, 1, 1), half))).round()
    trials = trials.clamp(-half, half - 1)
    products = (unit * trials).sum(-1, keepdim=True)
    scales = products / trials.square().sum(-1, keepdim=True).clamp(min=1)
    best = (scales * products).argmax(0, keepdim=True)
    fields = (trials.take_along_dim(best, 0)[0].nan_to_num() + half).to(torch.uint8)
    packed = fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4
    return packed.contiguous().view(torch.int32), (scales.take_along_dim(best, 0)[0] * peak)[..., 0]


def read(
    pages: torch.Tensor, scales: torch.Tensor | None, mean: torch.Tensor | None, bits: int, dim: int, at: torch.Tensor
) -> torch.Tensor:
    """[*at, head, dim] for the slots `at`; in float32 if they are quantized."""
    place = at // pages.shape[1], at % pages.shape[1]
    if scales is None:
        return pages[place]
    fields = pages[place][..., None] >> torch.arange(0, 32, bits, dtype=torch.int32, device=pages.device) & 2**bits - 1
    x = _rotated((fields.flatten(-2) - 2 ** (bits - 1)).float())[..., :dim] * scales[place][..., None]
    return x if mean is None else x + mean


def write(call: WriteCall) -> None:
    kept = call.slots >= 0
    slots = call.slots[kept].long()
    place = slots // call.k_pages.shape[1], slots % call.k_pages.shape[1]
    k, v = call.k[kept], call.v[kept]
    if call.k_scales is None:
        call.k_pages[place], call.v_pages[place] = k, v
    elif len(slots):
        k = k.float() if call.k_mean is None else k.float() - call.k_mean
        call.k_pages[place], call.k_scales[place] = _rounded(k, call.k_bits)
        call.v_pages[place], call.v_scales[place] = _rounded(v.float(), call.v_bits)


def attention(call: PagedCall, out: torch.Tensor, lse: torch.Tensor) -> None:
    size = call.k_pages.shape[1]
    starts = range(len(call.q) + 1) if call.cu_seqlens_q is None else call.cu_seqlens_q.tolist()
    for sequence, ((first, end), keys) in enumerate(
        zip(itertools.pairwise(starts), call.seqlens.tolist(), strict=True)
    ):
        if first == end:
            continue
        seen = torch.arange(max(keys - (end - first) - call.left, 0), keys, device=out.device)
        slots = call.block_table[sequence, seen // size].long() * size + seen % size
        k = read(call.k_pages, call.k_scales, call.k_mean, call.k_bits, call.q.shape[2], slots)
        v = read(call.v_pages, call.v_scales, None, call.v_bits, call.value_dim, slots)
        q, k, v, own = (x.transpose(0, 1)[None] for x in (call.q[first:end], k, v, out[first:end]))
        mask = None if call.key_mask is None else call.key_mask[sequence, seen]
        band = AttentionCall(q, k, v, mask, scale=call.scale, left=call.left, right=call.right, align="bottom_right")
        _attend.attention(band._replace(softcap=call.softcap, sinks=call.sinks), own, lse[None, :, first:end])
