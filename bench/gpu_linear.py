"""Whole 4-bit linear and MoE calls on a GPU, against PyTorch's 16-bit products and, on Intel GPUs, ARK."""

from __future__ import annotations

import argparse
import copy
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F

import tritonark
from bench import gpu_limits
from bench.gpu_timing import gpu_seconds
from bench.measure import Call, checked_errors
from bench.peers import Integers, ark_layer, our_weight
from bench.results import Entrant, Result, rows_of
from tritonark import Int4Weight

SHAPES = ((8192, 8192), (7168, 8192))  # K, N
ROWS, HEADLINE_ROWS = (1, 8, 16, 64, 256, 1024), (1, 16, 1024)
MIXTURE = (8, 2, 4096, 14336)  # experts, top k, hidden, inner
TOKENS = (1, 16, 1024)
COPIES = 6  # of a weight, used in turn, so that each has left the cache before its next turn
OURS = {"W4A16": None, "W4A8": "int8"}
BUDGETS = {"torch": 0.005, "W4A16": 0.005, "W4A8": 0.015, "ARK": 0.02}


def _compared(
    case: str,
    turns: Mapping[str, Sequence[Call]],
    expected: torch.Tensor,
    products: int,
    options: argparse.Namespace,
) -> tuple[dict[str, float], dict[str, float]]:
    """Times and errors."""
    results = ((name, call()) for name, (call, *_) in turns.items())
    errors = checked_errors(case, results, expected, lambda name: products * BUDGETS[name])
    return gpu_seconds(turns, options), errors


def _entrants(nbytes: float, operations: float, headline: bool) -> list[Entrant]:
    return [
        Entrant("W4A16", ["torch"], {"read": nbytes, "floats": operations}, headline),
        Entrant("W4A8", ["torch", "ARK"], {"read": nbytes, "int8": operations}, headline),
    ]


def linear_rows(options: argparse.Namespace) -> Iterator[Result]:
    has_ark = options.device == "xpu" and importlib.util.find_spec("auto_round_kernel") is not None
    if options.device == "xpu" and not has_ark:
        yield "Not compared, because not installed: ARK."
    yield gpu_limits.describe(rates := gpu_limits.measure_rates(options))
    for shape in SHAPES:
        yield from _layer_rows(*shape, has_ark, rates, options)


def _layer_rows(
    inputs: int, outputs: int, has_ark: bool, rates: Mapping[str, float], options: argparse.Namespace
) -> Iterator[Result]:
    with torch.device(options.device):
        integers = Integers.random(inputs, outputs, symmetric=has_ark)  # there, ARK takes no zero points
    exact, weight = integers.dequantize(), our_weight(integers, dtype=options.dtype)
    layers = {"torch": [partial(F.linear, weight=exact.to(options.dtype, copy=True)) for _ in range(COPIES)]}
    for name, linear in zip(OURS, (tritonark.w4a16_linear, tritonark.w4a8_linear), strict=True):
        layers[name] = [partial(linear, weight=copy.deepcopy(weight)) for _ in range(COPIES)]
    if has_ark:
        layers["ARK"] = [ark_layer("int8", integers) for _ in range(COPIES)]
    for rows in ROWS:
        x = torch.randn(rows, inputs, dtype=options.dtype, device=options.device)
        turns = {
            name: [partial(layer, x) for layer in each] * (4 if rows <= 64 else 1) for name, each in layers.items()
        }
        case = f"{inputs} x {outputs}, M={rows}"
        entrants = _entrants(weight.nbytes, 2 * rows * exact.numel(), rows in HEADLINE_ROWS)
        yield from rows_of(case, entrants, *_compared(case, turns, x.float() @ exact.T, 1, options), rates)


def grouped_mixture(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // ids.shape[1]], w1.mT, offs=ends).chunk(2, 1)
    down = F.grouped_mm(F.silu(gate) * up, w2.mT, offs=ends)
    return (torch.empty_like(down).index_copy_(0, order, down).view(*ids.shape, -1) * weights[..., None]).sum(1)


def _exact_mixture(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        gate, up = (x[tokens].float() @ w1[expert].T).chunk(2, 1)
        out.index_add_(0, tokens, (F.silu(gate) * up) @ w2[expert].T * weights[tokens, choices, None])
    return out


def moe_rows(options: argparse.Namespace) -> Iterator[Result]:
    """Always in bfloat16, the one dtype that PyTorch has a grouped kernel for."""
    experts, top, hidden, inner = MIXTURE
    new = partial(torch.randn, dtype=torch.bfloat16, device=options.device)
    w1, w2 = (Int4Weight.quantize(new(experts, n, k) / k**0.5) for n, k in ((2 * inner, hidden), (hidden, inner)))
    layers = {"torch": (grouped_mixture, w1.dequantize(torch.bfloat16), w2.dequantize(torch.bfloat16))}
    layers |= {name: (partial(tritonark.fused_moe, act_dtype=act_dtype), w1, w2) for name, act_dtype in OURS.items()}
    yield gpu_limits.describe(rates := gpu_limits.measure_rates(options))
    for tokens in TOKENS:
        x, (weights, ids) = new(tokens, hidden), new(tokens, experts).softmax(1).topk(top)
        routings = [(ids + shift) % experts for shift in range(0, experts, top)]
        turns = {
            name: [partial(layer, x, *pair, weights, each) for each in routings]
            for name, (layer, *pair) in layers.items()
        }
        expected = _exact_mixture(x, w1.dequantize(), w2.dequantize(), weights, ids)
        case = f"{top} of {experts} experts of {hidden} x {inner}, M={tokens}"
        nbytes = (w1.nbytes + w2.nbytes) * len(ids.unique()) / experts
        entrants = _entrants(nbytes, 6 * tokens * top * hidden * inner, True)
        yield from rows_of(case, entrants, *_compared(case, turns, expected, 2, options), rates)
