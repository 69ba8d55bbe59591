"""How time and memory grow at ten times the usual length and batch."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

import tritonark
from bench.gpu_timing import gpu_seconds
from bench.measure import Call, median_seconds
from bench.results import Growth, Result
from tritonark.plans import _op, _run

FACTOR = 10
LENGTH, ROWS, WIDTH = 4096, 512, 4096
Maker = Callable[..., torch.Tensor]  # of random tensors on the device


class Sized(NamedTuple):
    call: Call
    work: float
    nbytes: int  # of the inputs and output


def _attention(qk_dtype: str, queries: int | None, heads: int, new: Maker, batch: int = 1, length: int = 1) -> Sized:
    keys = LENGTH * length
    q, (k, v) = new(batch, heads, queries or keys, 128), new(2, batch, heads, keys, 128)
    call = partial(tritonark.sageattn, q, k, v, is_causal=True, causal_align="bottom_right", qk_dtype=qk_dtype)
    return Sized(call, q.numel() * keys, 2 * (q.nbytes + k.nbytes))


def _linear(op: Callable[..., torch.Tensor], new: Maker, batch: int = 1) -> Sized:
    x = new(ROWS * batch, WIDTH)
    return Sized(partial(op, x, tritonark.Int4Weight.quantize(new(WIDTH, WIDTH))), len(x), 2 * x.nbytes)


def _moe(new: Maker, batch: int = 1) -> Sized:
    hidden, inner = WIDTH // 4, WIDTH // 8
    w1, w2 = (tritonark.Int4Weight.quantize(new(32, n, k) / k**0.5) for n, k in ((2 * inner, hidden), (hidden, inner)))
    x, routing = new(ROWS * batch, hidden), new(ROWS * batch, 32).softmax(1).topk(8)
    return Sized(partial(tritonark.fused_moe, x, w1, w2, *routing, act_dtype="int8"), len(x), 2 * x.nbytes)


def peak_bytes(call: Call, device: str) -> int:
    """The most that the call holds at once, beyond what was there before."""
    if device != "cpu":
        gpu = getattr(torch, device)
        gpu.reset_peak_memory_stats()
        before = gpu.memory_allocated()
        call()
        return gpu.max_memory_allocated() - before
    _op.forget_plans()
    with (
        mock.patch.object(_run, "_KEPT_BYTES", -1),  # or small scratch would be there before
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
    ):
        call()
    _op.forget_plans()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def _growth(case: str, grown: str, sized: Callable[..., Sized], options: argparse.Namespace) -> Growth:
    new = partial(torch.randn, dtype=options.dtype, device=options.device)
    usual, large = sized(new), sized(new, **{grown: FACTOR})
    calls = {"usual": usual.call, "large": large.call}
    if options.device == "cpu":
        times = median_seconds(calls, options.seconds / 4, least_rounds=3)
    else:
        for call in calls.values():  # a graph cannot capture a compile
            call()
        times = gpu_seconds({name: [call] for name, call in calls.items()}, options)
    memory = peak_bytes(large.call, options.device) / peak_bytes(usual.call, options.device)
    return Growth(
        case, grown, large.work / usual.work, times["large"] / times["usual"], large.nbytes / usual.nbytes, memory
    )


def scaling_rows(options: argparse.Namespace) -> Iterator[Result]:
    heads = 2 if options.device == "cpu" else 16
    for qk_dtype, grown in itertools.product(("int8", "int4"), ("length", "batch")):
        case = f"{qk_dtype.upper()} causal H={heads} S={LENGTH} D=128"
        yield _growth(case, grown, partial(_attention, qk_dtype, None, heads), options)
    for grown in ("length", "batch"):
        yield _growth(f"Decode H=32 S=1x{LENGTH} D=128", grown, partial(_attention, "int8", 1, 32), options)
    for name, op in (("W4A16", tritonark.w4a16_linear), ("W4A8", tritonark.w4a8_linear)):
        yield _growth(f"{name} {WIDTH} x {WIDTH}, M={ROWS}", "batch", partial(_linear, op), options)
    yield _growth(f"W4A8, 8 of 32 experts of {WIDTH // 4} x {WIDTH // 8}, M={ROWS}", "batch", _moe, options)


SUITES = {"scaling": scaling_rows}
