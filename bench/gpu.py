"""Times whole calls on an Intel or NVIDIA GPU against other libraries."""

from __future__ import annotations

from functools import partial

import torch

from bench import gpu_attention, gpu_linear, runner

SUITES = {
    "prefill": partial(gpu_attention.attention_rows, gpu_attention.PREFILL),
    "decode": partial(gpu_attention.attention_rows, gpu_attention.DECODE),
    "linear": gpu_linear.linear_rows,
    "moe": gpu_linear.moe_rows,
}

if __name__ == "__main__":
    runner.main(__doc__, SUITES, "xpu" if torch.xpu.is_available() else "cuda")
