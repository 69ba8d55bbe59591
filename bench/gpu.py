"""Times whole calls on an Intel or NVIDIA GPU against other libraries."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Iterator
from functools import partial

import torch

from bench import gpu_attention, gpu_linear, runner
from bench.results import Result, Row


def eager_rows(options: argparse.Namespace) -> Iterator[Result]:
    yield "These calls are launched from Python, so the slower of the host and the GPU counts."
    eager = argparse.Namespace(**vars(options) | {"eager": True})
    attention = gpu_attention.attention_rows(gpu_attention.EAGER, eager)
    for result in (*attention, *gpu_linear.linear_rows(eager)):
        if isinstance(result, Row):
            yield dataclasses.replace(result, headline=False)


SUITES = {
    "prefill": partial(gpu_attention.attention_rows, gpu_attention.PREFILL),
    "decode": partial(gpu_attention.attention_rows, gpu_attention.DECODE),
    "linear": gpu_linear.linear_rows,
    "moe": gpu_linear.moe_rows,
    "eager": eager_rows,
}

if __name__ == "__main__":
    runner.main(__doc__, SUITES, "xpu" if torch.xpu.is_available() else "cuda")
