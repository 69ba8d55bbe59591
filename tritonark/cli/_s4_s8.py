"""Times pre-packed S4 and S8 attention beside PyTorch's, for `tritonark doctor --report` and the benchmark."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tritonark
from tritonark.cli._common import failure_words

INTELS_SHAPE = (1, 40, 10240, 128)  # at which Intel reports its own kernels
CPU_SHAPE = (1, 4, 2048, 128)
BUDGET = 0.01  # of relative RMS error, against float32 attention on the same integers
_CHECKED_ROWS = 64

Call = Callable[[], torch.Tensor]


def prepacked_calls(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_size: int = 64, **options: Any
) -> dict[str, partial[torch.Tensor]]:
    """Both multiply the same 4-bit integers."""
    q4, k4, *scales = tritonark.quantize_qk(q, k, "int4", block_size=block_size)
    q8, k8 = tritonark.unpack_int4(q4), tritonark.unpack_int4(k4)
    return {
        "S8": partial(tritonark.sage_s8, q8, k8, v, *scales, block_size=block_size, **options),
        "S4": partial(tritonark.sage_s4, q4, k4, v, *scales, block_size=block_size, **options),
    }


def dequantized(s8: partial[torch.Tensor]) -> list[torch.Tensor]:
    """The q, k and v that the call stands for, in float32."""
    (q, k, v, *scales), block_size = s8.args, s8.keywords["block_size"]
    steps = (scale.flatten(2).repeat_interleave(block_size, 2) for scale in scales)
    return [*(x * step[:, :, : x.shape[2], None] for x, step in zip((q, k), steps, strict=True)), v.float()]


def error_of(out: torch.Tensor, qkv: Sequence[torch.Tensor]) -> float:
    """On some rows of every head."""
    q, k, v = qkv
    rows = torch.linspace(0, q.shape[2] - 1, min(_CHECKED_ROWS, q.shape[2]), device=q.device).long()
    exact = (q[:, :, rows] @ k.mT / q.shape[3] ** 0.5).softmax(3) @ v
    return float((out[:, :, rows] - exact).norm() / exact.norm())


def median_seconds(calls: Mapping[str, Call], device: torch.device, warmup: int, iterations: int) -> dict[str, float]:
    """Of whole calls, which take turns in shuffled order."""
    wait, order = partial(getattr(torch, device.type).synchronize, device), random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(warmup + iterations):
        for name in order.sample(list(calls), len(calls)):
            wait()
            start = time.perf_counter()
            calls[name]()
            wait()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[warmup:]) for name, seconds in samples.items()}


def timings(device: torch.device, has_two_forms: bool) -> dict[str, Any]:
    """Each call's time, if its result is right, or else a note on why it has none."""
    shape, dtype = (CPU_SHAPE, torch.float32) if device.type == "cpu" else (INTELS_SHAPE, torch.float16)
    generator = torch.Generator("cpu").manual_seed(0)
    q, k, v = (torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for _ in range(3))
    calls = prepacked_calls(q, k, v)
    exact = dequantized(calls["S8"])
    if has_two_forms:
        calls["S4 unpacking"] = partial(calls["S4"], config={"int4_mma": 0})
    calls["SDPA"] = partial(F.scaled_dot_product_attention, exact[0].to(dtype), exact[1].to(dtype), v)

    notes = {name: _fault(call, exact) for name, call in calls.items()}
    seconds = median_seconds({name: call for name, call in calls.items() if not notes[name]}, device, 2, 10)
    rows = [{"call": name, "ms": None if note else 1e3 * seconds[name], "note": note} for name, note in notes.items()]
    return {"shape": dict(zip("BHSD", shape, strict=True)), "dtype": str(dtype).removeprefix("torch."), "calls": rows}


def _fault(call: Call, exact: Sequence[torch.Tensor]) -> str | None:
    try:
        error = error_of(call(), exact)
    except Exception as failure:  # whatever a compiler or a driver raises belongs in the report
        return failure_words(failure)
    return None if error <= BUDGET else f"error {error:.1e}, budget {BUDGET:.1e}"
