"""Times attention on pre-packed 4-bit Q and K against the same integers held in 8 bits."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch

from bench.gpu_timing import require_gpu
from bench.measure import at_least, require_native
from tritonark.cli._s4_s8 import BUDGET, dequantized, error_of, median_seconds, prepacked_calls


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
    exact = dequantized(calls["S8"])
    for name, out in outputs.items():
        if not (wrong := error_of(out, exact)) <= BUDGET:
            raise SystemExit(f"{name} is wrong: its error is {wrong:.3g}, and the budget {BUDGET}")

    s8, s4 = median_seconds(calls, torch.device(device), options.warmup, options.iterations).values()
    difference = (outputs["S4"].float() - outputs["S8"].float()).abs()
    print("B={} H={} S={} D={}".format(*shape), f"block={options.block_size} {options.dtype}, medians of whole calls")
    print(f"S8: {s8 * 1e3:.2f} ms\nS4: {s4 * 1e3:.2f} ms\nSpeed-up: {s8 / s4:.3f}x")
    print(f"Difference: max {difference.max():.3g}, mean {difference.mean():.3g}")


if __name__ == "__main__":
    main()
