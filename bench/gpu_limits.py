"""What a GPU allows at best, as the vendor's own kernels reach it."""

from __future__ import annotations

import argparse
from functools import partial

import torch

from bench.gpu_timing import gpu_seconds, serves

READ_BYTES = 1 << 30
SIDE = 8192  # of the square products


def measure_rates(options: argparse.Namespace) -> dict[str, float]:
    """Bytes or operations per second. A kind of product that PyTorch lacks on this device is left out.

    FP8 has the same peak as int8, and PyTorch's FP8 product comes closer to it, so the faster stands for both.
    """
    with torch.device(options.device):
        memory, floats = torch.ones(READ_BYTES // 4), torch.randn(SIDE, SIDE, dtype=torch.bfloat16)
        integers = torch.randint(-127, 128, (SIDE, SIDE), dtype=torch.int8)
        narrow, one = floats.to(torch.float8_e4m3fn), torch.ones(())
    probes = {
        "read": (memory.sum, READ_BYTES),
        "floats": (partial(torch.mm, floats, floats.T), 2 * SIDE**3),
        "int8": (partial(torch._int_mm, integers, integers.T), 2 * SIDE**3),
        "fp8": (
            partial(torch._scaled_mm, narrow, narrow.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True),
            2 * SIDE**3,
        ),
    }
    times = gpu_seconds({kind: [call] for kind, (call, _) in probes.items() if serves(call)}, options)
    rates = {kind: probes[kind][1] / seconds for kind, seconds in times.items()}
    if "fp8" in rates:
        rates["int8"] = max(rates.pop("fp8"), rates.get("int8", 0))
    return rates


def describe(rates: dict[str, float]) -> str:
    units = {
        "read": ("reading", 1e9, "GB/s"),
        "floats": ("16-bit dots", 1e12, "TOPS"),
        "int8": ("8-bit dots", 1e12, "TOPS"),
    }
    found = [f"{name} {rates[kind] / scale:.0f} {unit}" for kind, (name, scale, unit) in units.items() if kind in rates]
    return f"The limits are PyTorch's own sum and matrix products: {', '.join(found)}."
