"""Times whole calls on an Intel or NVIDIA GPU against other libraries. Prints Markdown tables."""

from __future__ import annotations

import argparse
import importlib.util
from functools import partial

import torch

from bench import gpu_attention, gpu_linear
from bench.gpu_timing import has_graphs, require_gpu

SUITES = {
    "prefill": partial(gpu_attention.print_attention, gpu_attention.PREFILL),
    "decode": partial(gpu_attention.print_attention, gpu_attention.DECODE),
    "linear": gpu_linear.print_linear,
    "moe": gpu_linear.print_moe,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "xpu"), default="xpu" if torch.xpu.is_available() else "cuda")
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated; the default is all")
    parser.add_argument("--dtype", choices=("float16", "bfloat16"), default="float16")
    parser.add_argument("--seconds", type=float, default=1, help="least time to spend on each case")
    parser.add_argument("--eager", action="store_true", help="launch from Python, so that the host's time counts too")
    options = parser.parse_args()
    print(require_gpu(options.device))
    options.dtype, options.eager = getattr(torch, options.dtype), options.eager or not has_graphs(options.device)
    print(f"{options.dtype}, {'launched from Python' if options.eager else 'replayed from graphs'}")
    peer, module = gpu_attention.PEER_MODULES[options.device]
    if importlib.util.find_spec(module) is None:
        print(f"Not compared, because not installed: {peer}")
    torch.manual_seed(0)
    for name in options.suite or SUITES:
        print(f"\n{name}\n")
        SUITES[name](options)


if __name__ == "__main__":
    main()
