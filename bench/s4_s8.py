"""Times attention on pre-packed 4-bit Q and K against the same integers held in 8 bits."""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tritonark
from bench.gpu_timing import require_gpu
from bench.measure import Call, at_least, checked_errors, require_native

BUDGET = 0.01  # against float32 attention on the same integers
CHECKED_ROWS = 64


def prepacked_calls(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_size: int = 64, **options: Any
) -> dict[str, partial[torch.Tensor]]:
    q4, k4, *scales = tritonark.quantize_qk(q, k, "int4", block_size=block_size)
    q8, k8 = tritonark.unpack_int4(q4), tritonark.unpack_int4(k4)
    return {
        "S8": partial(tritonark.sage_s8, q8, k8, v, *scales, block_size=block_size, **options),
        "S4": partial(tritonark.sage_s4, q4, k4, v, *scales, block_size=block_size, **options),
    }


def _expected(arguments: Sequence[torch.Tensor], block_size: int, rows: torch.Tensor) -> torch.Tensor:
    q8, k8, v, *scales = arguments
    q, k = (
        x * scale.flatten(2).repeat_interleave(block_size, 2)[:, :, : x.shape[2], None]
        for x, scale in zip((q8, k8), scales, strict=True)
    )
    return F.scaled_dot_product_attention(q[:, :, rows], k, v.float())


def _seconds(call: Call, wait: Callable[[], None]) -> float:
    wait()
    start = time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    device = "xpu" if torch.xpu.is_available() else "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=("cpu", "cuda", "xpu"), default=device, help="where to run")
    parser.add_argument("--dtype", choices=("float16", "bfloat16", "float32"), default="float16", help="of V")
    for flag, default, meaning in (
        ("--batch", 1, "sequences"),
        ("--heads", 40, "of queries, keys and values alike"),
        ("--seq", 10240, "queries and keys"),
        ("--head-dim", 128, "channels in a head"),
        ("--block-size", 64, "rows that share a scale"),
        ("--iterations", 20, "timed calls of each"),
    ):
        parser.add_argument(flag, type=at_least(1), default=default, help=meaning)
    parser.add_argument("--warmup", type=at_least(0), default=5, help="untimed calls of each")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    options = (parser := _parser()).parse_args(argv)
    print(require_native() if options.device == "cpu" else require_gpu(options.device))
    shape, device = (options.batch, options.heads, options.seq, options.head_dim), options.device
    torch.manual_seed(0)
    q, k, v = (torch.randn(shape, dtype=getattr(torch, options.dtype), device=device) for _ in range(3))
    try:
        calls = prepacked_calls(q, k, v, options.block_size)
        outputs = {name: call() for name, call in calls.items()}
    except ValueError as error:
        parser.error(str(error))
    rows = torch.linspace(0, options.seq - 1, min(CHECKED_ROWS, options.seq), device=device).long()
    results = ((name, out[:, :, rows]) for name, out in outputs.items())
    checked_errors("pre-packed", results, _expected(calls["S8"].args, options.block_size, rows), lambda _: BUDGET)

    samples: dict[str, list[float]] = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(options.warmup + options.iterations):
        for name in order.sample(list(calls), 2):
            samples[name].append(_seconds(calls[name], getattr(torch, device).synchronize))
    s8, s4 = (statistics.median(samples[name][options.warmup :]) for name in ("S8", "S4"))
    difference = (outputs["S4"].float() - outputs["S8"].float()).abs()
    print("B={} H={} S={} D={}".format(*shape), f"block={options.block_size} {options.dtype}, medians of whole calls")
    print(f"S8: {s8 * 1e3:.2f} ms\nS4: {s4 * 1e3:.2f} ms\nSpeed-up: {s8 / s4:.3f}x")
    print(f"Difference: max {difference.max():.3g}, mean {difference.mean():.3g}")


if __name__ == "__main__":
    main()
