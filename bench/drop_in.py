"""Times the SDPA drop-in against PyTorch's function, on the attention shapes of real models."""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import tritonark
from bench import runner
from bench.gpu_timing import gpu_seconds
from bench.measure import Call, checked_errors, median_seconds
from bench.results import Entrant, Result, Row, rows_of

BUDGET = 0.02  # the most that a call may differ from float32 SDPA on Gaussian inputs
ALLOWED_SHARE, ALLOWED_SECONDS = 0.1, 15e-6  # the manual promises that it costs at most the greater
MOST_CPU_OPERATIONS = 1e11
CHECKED_ROWS = 64


class Case(NamedTuple):
    name: str
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    mask: str = ""  # "causal", "padding" (bool, over keys), "band" (bool, in full) or "bias" (additive, by head)
    group: int = 1  # query heads to a key head

    def __str__(self) -> str:
        heads = f"{self.heads}/{self.heads // self.group}" if self.group > 1 else self.heads
        return f"{self.name}: B={self.batch} H={heads} S={self.queries}x{self.keys} D={self.dim} {self.mask}".strip()

    @property
    def operations(self) -> int:
        return 4 * self.batch * self.heads * self.queries * self.keys * self.dim


MODELS = [
    Case("SD 1.5", 2, 8, 4096, 4096, 40),
    Case("SD 1.5", 2, 8, 1024, 1024, 80),
    Case("SD 1.5", 2, 8, 256, 256, 160),
    Case("SD 1.5", 2, 8, 4096, 77, 40),
    Case("SDXL", 2, 10, 4096, 4096, 64),
    Case("SDXL", 2, 20, 1024, 1024, 64),
    Case("SDXL", 2, 20, 1024, 77, 64),
    Case("PixArt", 2, 16, 4096, 120, 72, "padding"),
    Case("FLUX.1", 1, 24, 4608, 4608, 128),
    Case("CogVideoX-2B", 2, 30, 17776, 17776, 64),
    Case("Wan 2.1 1.3B", 1, 12, 32760, 32760, 128),
    Case("Wan 2.1 1.3B", 1, 12, 32760, 512, 128),
    Case("ViT-B/16", 1, 12, 197, 197, 64),
    Case("ViT-B/16", 32, 12, 197, 197, 64),
    Case("CLIP ViT-L/14", 1, 16, 577, 577, 64),
    Case("SigLIP So400m", 1, 16, 729, 729, 72),
    Case("DINOv2-L", 1, 16, 1370, 1370, 64),
    Case("Swin-T", 64, 3, 49, 49, 32, "bias"),
    Case("SAM-B", 25, 12, 196, 196, 64, "bias"),
    Case("Whisper-large", 1, 20, 1500, 1500, 64),
    Case("Whisper-large", 1, 20, 1, 1500, 64),
    Case("Whisper-large", 1, 20, 1, 48, 64),
    Case("wav2vec 2.0", 1, 12, 499, 499, 64),
    Case("BERT", 1, 12, 16, 16, 64, "padding"),
    Case("BERT", 8, 12, 128, 128, 64, "padding"),
    Case("BERT", 1, 12, 512, 512, 64, "padding"),
    Case("GPT-2", 1, 12, 1024, 1024, 64, "causal"),
    Case("Qwen2.5-0.5B", 1, 14, 1, 256, 64, group=7),
    Case("Gemma 2 9B", 1, 16, 2048, 2048, 256, "causal", 2),
    Case("Llama 3 8B", 1, 32, 128, 128, 128, "causal", 4),
    Case("Llama 3 8B", 1, 32, 2048, 2048, 128, "causal", 4),
    Case("Llama 3 8B", 1, 32, 32768, 32768, 128, "causal", 4),
    Case("Llama 3 8B", 1, 32, 512, 4096, 128, "band", 4),
    Case("Llama 3 8B", 1, 32, 1, 8192, 128, group=4),
    Case("Llama 3 8B", 32, 32, 1, 4096, 128, "padding", 4),
]


def arguments_of(case: Case, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """As models have them: views of projections, whose rows come before their heads, or else a cache."""
    new = partial(torch.randn, dtype=dtype, device=device)
    q = new(case.batch, case.queries, case.heads, case.dim).transpose(1, 2)
    k, v = new(2, case.batch, case.keys, case.heads // case.group, case.dim).transpose(2, 3)
    if case.queries == 1:
        k, v = k.contiguous(), v.contiguous()
    keys, mask = torch.arange(case.keys, device=device), None
    if case.mask == "padding":
        mask = (keys < case.keys * 7 // 8).repeat(case.batch, 1, 1, 1)
    elif case.mask == "band":
        mask = (keys <= keys[-case.queries :, None])[None, None]
    elif case.mask == "bias":
        mask = new(1, case.heads, case.queries, case.keys)
    options = {"attn_mask": mask, "is_causal": case.mask == "causal", "enable_gqa": case.group > 1}
    return {"query": q, "key": k, "value": v, **options}


def _sageattn(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, enable_gqa: bool, **options: Any) -> Call:
    return partial(tritonark.sageattn, query, key, value, **options)


def _last_rows_in_float32(case: Case, arguments: dict[str, Any]) -> torch.Tensor:
    q, k, v = arguments["query"][:, :, -CHECKED_ROWS:], arguments["key"], arguments["value"]
    keys, mask = torch.arange(case.keys, device=q.device), arguments["attn_mask"]
    if case.mask == "causal":
        mask = keys <= keys[-CHECKED_ROWS:, None]
    elif mask is not None:
        mask = mask[:, :, -CHECKED_ROWS:].to(torch.float32 if case.mask == "bias" else torch.bool)
    return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, enable_gqa=True)


def case_row(case: Case, dtype: torch.dtype, options: argparse.Namespace) -> Row:
    """`sageattn` always runs the kernels, and so shows what the drop-in took or avoided."""
    arguments, name = arguments_of(case, dtype, options.device), f"{case}, {str(dtype).removeprefix('torch.')}"
    calls = {
        "drop-in": partial(tritonark.scaled_dot_product_attention, **arguments),
        "SDPA": partial(F.scaled_dot_product_attention, **arguments),
        "sageattn": _sageattn(**arguments),
    }
    results = ((contender, call()[:, :, -CHECKED_ROWS:]) for contender, call in calls.items())
    errors = checked_errors(name, results, _last_rows_in_float32(case, arguments), lambda _: BUDGET)
    if options.device == "cpu":
        times = median_seconds(calls, options.seconds / 10, streak=1 if case.operations > 1e8 else 10)
    else:
        turns = {contender: [call] * (1 if case.operations > 1e12 else 10) for contender, call in calls.items()}
        times = gpu_seconds(turns, argparse.Namespace(device=options.device, eager=True, seconds=options.seconds / 10))
    entrant = Entrant("drop-in", ["SDPA"], {}, others=["sageattn"])
    return next(rows_of(name, [entrant], times, errors, {}))


def model_rows(cases: Sequence[Case], options: argparse.Namespace) -> Iterator[Result]:
    costly = []
    for dtype in dict.fromkeys((options.dtype, torch.float32)):
        most = MOST_CPU_OPERATIONS * (1 if options.device == "cpu" else 10 if dtype == torch.float32 else 1000)
        for case in (case for case in cases if case.operations <= most):
            yield (row := case_row(case, dtype, options))
            if row.seconds - row.peers["SDPA"] > max(ALLOWED_SHARE * row.peers["SDPA"], ALLOWED_SECONDS):
                costly.append(row.case)
    listed = "; ".join(costly) or "none"
    yield f"Calls are launched from Python. Cases in which the drop-in costs more than both 10% and 15 µs: {listed}."


SUITES = {"drop-in": partial(model_rows, MODELS)}

if __name__ == "__main__":
    runner.main(__doc__, SUITES)
