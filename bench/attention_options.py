"""Times attention's options on any device: block masks, INT8 P.V, caps, sinks, padding and wide heads."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tritonark
from bench import runner
from bench.gpu_timing import gpu_seconds, serves
from bench.measure import Call, checked_errors, median_seconds
from bench.results import Entrant, Result, rows_of

BUDGET = 0.025  # relative to float32 with the same options
CHECKED_ROWS = 32
SHARES = (0.5, 0.25, 0.1)
Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _inputs(options: argparse.Namespace, dtype: torch.dtype, *shapes: tuple[int, int, int]) -> Inputs:
    """Each shape is heads, length and head dim. One serves for all three."""
    q, k, v = (torch.randn(1, *shape, device=options.device).to(dtype) for shape in (shapes * 3)[:3])
    return q, k, v


def _expected(qkv: Inputs, rows: torch.Tensor, given: Mapping[str, Any]) -> torch.Tensor:
    q, k, v = qkv
    scores = q[:, :, rows].float() @ k.float().mT * q.shape[3] ** -0.5
    if softcap := given.get("softcap"):
        scores = softcap * (scores / softcap).tanh()
    if "attn_mask" in given:
        scores = scores.masked_fill(~given["attn_mask"], -torch.inf)
    if "block_mask" in given:
        scores = scores.masked_fill(~given["block_mask"][:, :, rows // 128].repeat_interleave(64, 3), -torch.inf)
    total = scores.logsumexp(3, keepdim=True)
    return (scores - (total.logaddexp(given["sinks"][:, None, None]) if "sinks" in given else total)).exp() @ v.float()


def _rows(
    case: str,
    qkv: Inputs,
    variants: Mapping[str, Mapping[str, Any]],
    entrants: list[Entrant],
    options: argparse.Namespace,
    unchecked: Mapping[str, Call] | None = None,
) -> Iterator[Result]:
    """`variants` are keywords of `sageattn`. The one named SDPA is PyTorch's call instead."""
    calls: dict[str, Call] = {name: partial(tritonark.sageattn, *qkv, **given) for name, given in variants.items()}
    if "SDPA" in calls:
        calls["SDPA"] = partial(F.scaled_dot_product_attention, *qkv, enable_gqa=True)
        if not serves(calls["SDPA"]):
            return
    rows, errors = torch.linspace(0, qkv[0].shape[2] - 1, CHECKED_ROWS, device=options.device).long(), {}
    for name, call in calls.items():
        expected = _expected(qkv, rows, variants[name])
        errors |= checked_errors(case, [(name, call()[:, :, rows])], expected, lambda _: BUDGET)
    calls, errors = {**calls, **(unchecked or {})}, errors | dict.fromkeys(unchecked or (), 0.0)
    if options.device == "cpu":
        times = median_seconds(calls, options.seconds)
    else:
        times = gpu_seconds({name: [call] for name, call in calls.items()}, options)
    yield from rows_of(case, entrants, times, errors, {})


def _name(qkv: Inputs) -> str:
    (_, heads, queries, dim), (_, kv_heads, keys, value_dim) = qkv[0].shape, qkv[2].shape
    pairs = ("H", heads, kv_heads, "/"), ("S", queries, keys, "x"), ("D", dim, value_dim, "/")
    sizes = [f"{name}={a}" + f"{mark}{b}" * (a != b) for name, a, b, mark in pairs]
    return " ".join([str(qkv[0].dtype).removeprefix("torch."), *sizes])


def sparse_rows(options: argparse.Namespace) -> Iterator[Result]:
    yield "Masks come from `select_blocks`, which on Gaussian inputs scatters them. Its own row is timed apart."
    heads, length = (4, 8192) if options.device == "cpu" else (16, 32768)
    for dim in (64, 128):
        q, k, _ = qkv = _inputs(options, options.dtype, (heads, length, dim))
        variants = {f"{keep:.0%} kept": {"block_mask": tritonark.select_blocks(q, k, keep)} for keep in SHARES}
        entrants = [Entrant(name, ["dense"], {}) for name in (*variants, "select_blocks")]
        selecting = {"select_blocks": partial(tritonark.select_blocks, q, k, 0.5)}
        yield from _rows(_name(qkv), qkv, {"dense": {}, **variants}, entrants, options, selecting)


def option_rows(options: argparse.Namespace) -> Iterator[Result]:
    on_cpu = options.device == "cpu"
    heads, length = (8, 4096) if on_cpu else (16, 8192)
    variants = {
        "INT8 P.V": {"pv_dtype": "int8"},
        "softcap": {"softcap": 50.0},
        "sinks": {"sinks": torch.randn(heads, device=options.device)},
        "half padding": {"attn_mask": torch.arange(length, device=options.device) >= length // 2},
    }
    entrants = [Entrant(name, ["plain"], {}) for name in variants]
    for dtype, dim in itertools.product((torch.float32, torch.bfloat16) if on_cpu else (options.dtype,), (64, 128)):
        qkv = _inputs(options, dtype, (heads, length, dim))
        yield from _rows(_name(qkv), qkv, {"plain": {}, **variants}, entrants, options)


def wide_rows(options: argparse.Namespace) -> Iterator[Result]:
    """A VAE's attention, and latent attention's prefill and decoding."""
    length = 2048 if options.device == "cpu" else 8192
    cases = [(2, length, 2 * length, 512), (8, length, length, 576), (16, 1, 4 * length, 576)]
    for heads, queries, keys, dim in cases:
        queries, kv_heads = (keys, heads) if dim == 512 else (queries, 1)
        qkv = _inputs(options, options.dtype, (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, 512))
        variants = {"INT8": {}} | ({"unquantized": {"qk_dtype": None}} if queries > 1 else {})
        entrants = [Entrant(name, ["SDPA"], {}) for name in variants]
        yield from _rows(_name(qkv), qkv, {"SDPA": {}, **variants}, entrants, options)


SUITES = {"sparse": sparse_rows, "options": option_rows, "wide": wide_rows}

if __name__ == "__main__":
    runner.main(__doc__, SUITES)
