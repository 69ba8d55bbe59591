"""The linear and MoE ops in plain PyTorch. Weights are dequantized a few panels at a time."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from tritonark.kernels._calls import LinearCall, MoeCall
from tritonark.kernels._gating import gating_of
from tritonark.weights._integers import INT4, MXFP4, values_of
from tritonark.weights._packed import PackedWeight
from tritonark.weights._panels import PANEL, rows_of

_WEIGHTS_AT_ONCE = 1 << 21


def _round_to_8_bits(x: torch.Tensor, block: int) -> torch.Tensor:
    blocks = torch.unflatten(F.pad(x, (0, -x.shape[1] % block)), 1, (-1, block))
    scales = (blocks.abs().amax(2, keepdim=True) / 127).clamp(min=torch.finfo(torch.float32).tiny)
    return ((blocks / scales).round() * scales).flatten(1)[:, : x.shape[1]]


def product(x: torch.Tensor, weight: PackedWeight, expert: int, rounds: bool) -> torch.Tensor:
    """float32 [rows, N], for `x` [rows, K]."""
    slots, block = weight.format.slots, weight.format.block
    x = F.pad(x.float(), (0, slots - x.shape[1]))
    if weight.order is not None:
        x = F.pad(x, (0, 1))[:, weight.order[expert]]  # index -1 is the added zero
    if rounds:
        x = _round_to_8_bits(x, block)
    blocks = torch.arange(slots, device=x.device) // block
    out, step = x.new_empty(len(x), weight.zeros.shape[1] * PANEL), max(1, _WEIGHTS_AT_ONCE // (PANEL * slots))
    for first in range(0, weight.zeros.shape[1], step):
        words, scales, zeros = rows_of(
            *(tiles[expert, ..., first : first + step, :, :] for tiles in weight.tensors[:3])
        )
        values = values_of(words, MXFP4 if weight.format.is_mxfp4 else INT4).float()
        rows = (values - zeros[:, blocks]) * scales[:, blocks]
        torch.mm(x, rows.T, out=out[:, first * PANEL : (first + step) * PANEL])  # autocast leaves `out=` alone
    return out[:, : weight.format.outputs]


def linear(call: LinearCall, out: torch.Tensor) -> None:
    sums = product(call.x, call.weight, 0, call.rounds)
    out.copy_(sums if call.bias is None else sums + call.bias)


def moe(call: MoeCall, out: torch.Tensor) -> None:
    sums = torch.zeros_like(call.x, dtype=torch.float32)
    for expert in call.topk_ids.unique().tolist():
        if 0 <= expert < call.w1.format.experts:
            tokens, choices = torch.where(call.topk_ids == expert)
            both = product(call.x[tokens], call.w1, expert, call.rounds)
            inner = gating_of(call)(both if call.bias1 is None else both + call.bias1[expert])
            down = product(inner, call.w2, expert, call.rounds)
            down = down if call.bias2 is None else down + call.bias2[expert]
            sums.index_add_(0, tokens, down * call.topk_weights[tokens, choices, None])
    out.copy_(sums)
