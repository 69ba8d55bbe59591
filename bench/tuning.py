"""Sets the tuner's pick beside the default and beside an exhaustive search of a much larger grid.

Run it with `python -m bench.tuning [--device cuda]`. Each shape is warmed up into an empty cache. Then every config of
the grid is timed through the public op, and the fastest few are timed again, in turns with the pick and the default.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import torch

import tritonark
from bench.gpu_timing import gpu_seconds, has_graphs, require_gpu
from bench.measure import Call, median_seconds, print_row, relative_error, require_native
from tritonark.cli._common import words
from tritonark.kernels._space import Settings, grid

Shape = Mapping[str, Any]

FINALISTS = 5
COLD_BYTES = 1 << 27


def attention(heads: int, seq: int, head_dim: int, qk_dtype: str, **more: Any) -> Shape:
    return {"op": "attention", "heads": heads, "seq": seq, "head_dim": head_dim, "qk_dtype": qk_dtype, **more}


def linear(tokens: int, size: int, act_dtype: str | None) -> Shape:
    return {"op": "linear", "tokens": tokens, "in_features": size, "out_features": size, "act_dtype": act_dtype}


def moe(tokens: int, experts: int, hidden: int, intermediate: int) -> Shape:
    return {
        "op": "moe",
        "tokens": tokens,
        "experts": experts,
        "top_k": 8,
        "hidden": hidden,
        "intermediate": intermediate,
    }


CPU_SHAPES = [
    attention(8, 1024, 128, "int4"),
    attention(8, 4096, 128, "int4"),
    attention(8, 2048, 64, "int8", causal=True),
    linear(16, 4096, None),
    linear(512, 2048, None),
    linear(128, 4096, "int8"),
    moe(64, 32, 1024, 512),
]
GPU_SHAPES = [
    attention(24, 4096, 128, "int8"),
    attention(16, 2048, 64, "int4", causal=True),
    attention(32, 1, 128, "int8", kv_heads=8, kv_seq=8192, batch=8),
    linear(1, 6144, None),
    linear(64, 6144, None),
    linear(256, 6144, None),
    linear(16, 6144, "int8"),
    linear(512, 6144, "int8"),
    moe(16, 64, 2048, 768),
]


def rows_of(shape: Shape) -> int:
    return -(-shape["tokens"] * shape.get("top_k", 1) // shape.get("experts", 1))


def cpu_grid(shape: Shape) -> list[Settings]:
    if shape["op"] == "attention":
        return grid(block_m=(64, 128, 192, 256, 384, 512, 768, 1024, 2048), block_n=(32, 64, 96, 128, 192, 256))
    heights = [height for height in (16, 32, 64, 128, 192, 256, 512) if height <= 2 * rows_of(shape)]
    return grid(stream_rows=(0, 4, 12, 32, 2048)) + grid(
        stream_rows=(0,), block_m=heights, block_n=(32, 64, 96, 128, 256, 512, 1024)
    )


def gpu_grid(shape: Shape) -> list[Settings]:
    """Left out are tiles whose sums cannot fit in registers, or that leave warps idle."""
    if shape["op"] == "attention" and shape["seq"] <= 16:
        tiles = {"decode_block_n": (16, 32, 64, 128), "decode_warps": (2, 4, 8), "decode_stages": (2, 3, 4)}
        return grid(**tiles, decode_programs=(1, 2, 3, 4, 8))
    if shape["op"] == "attention":
        tiles = grid(block_m=(64, 128, 256), block_n=(32, 64, 128), warps=(4, 8, 16), stages=(2, 3), descriptors=(0, 1))
        return [tile for tile in tiles if tile["block_m"] // tile["warps"] in (16, 32)]
    if (rows := rows_of(shape)) <= 32:
        widths = {"block_n": (32, 64, 128), "warps": (2, 4, 8), "stages": (3, 4, 5), "depth": (32, 128)}
        return grid(block_m=(max(rows, 8),), **widths, splits=(1, 2, 3, 4, 6, 8))
    heights = [height for height in (32, 64, 128, 256) if min(rows // 2, 64) <= height <= rows]
    widths = {"block_n": (64, 128, 256), "warps": (4, 8), "stages": (3, 4), "descriptors": (0, 1)}
    tiles = grid(block_m=heights, **widths, splits=(1, 2, 3, 4))
    return [tile for tile in tiles if 16 <= tile["block_m"] * tile["block_n"] // (32 * tile["warps"]) <= 128]


def calls_for(shape: Shape, device: str) -> list[Callable[..., torch.Tensor]]:
    """Public calls that take a config. Between them they read more weights than a cache holds."""
    dtype = torch.float32 if device == "cpu" else torch.float16
    normal = functools.partial(torch.randn, dtype=dtype, device=device)
    if shape["op"] == "attention":
        batch, dim = shape.get("batch", 1), shape["head_dim"]
        q = normal(batch, shape["heads"], shape["seq"], dim)
        k, v = normal(2, batch, shape.get("kv_heads", shape["heads"]), shape.get("kv_seq", shape["seq"]), dim)
        options = {"qk_dtype": shape["qk_dtype"], "is_causal": shape.get("causal", False)}
        return [functools.partial(tritonark.sageattn, q, k, v, **options)] * (1 if device == "cpu" else 4)
    if shape["op"] == "moe":
        tokens, experts, top_k, hidden, inner = (shape[name] for name in list(shape)[1:])
        sizes = (2 * inner, hidden), (hidden, inner)
        w1, w2 = (tritonark.Int4Weight.quantize(normal(experts, *size) / size[1] ** 0.5) for size in sizes)
        routings = [normal(tokens, experts).softmax(1).topk(top_k) for _ in range(4)]
        return [functools.partial(tritonark.fused_moe, normal(tokens, hidden), w1, w2, *each) for each in routings]
    op = tritonark.w4a8_linear if shape["act_dtype"] else tritonark.w4a16_linear
    x, weight = normal(shape["tokens"], shape["in_features"]), normal(shape["out_features"], shape["in_features"])
    copies = 1 if device == "cpu" and shape["tokens"] > 64 else -(-2 * COLD_BYTES // weight.numel())
    return [functools.partial(op, x, tritonark.Int4Weight.quantize(weight)) for _ in range(copies)]


def _compile(shape: Shape, device: str, configs: list[Settings]) -> None:
    call = calls_for(shape, device)[0]
    for config in configs:
        with contextlib.suppress(Exception):
            call(config=config)


def usable(call: Callable[..., torch.Tensor], configs: list[Settings]) -> list[Settings]:
    expected, kept = call(), []
    for config in configs:
        with contextlib.suppress(ValueError, RuntimeError):
            if relative_error(call(config=config), expected) < 0.01:
                kept.append(config)
    return kept


def seconds_of(
    calls: list[Callable[..., torch.Tensor]], configs: Mapping[str, Settings], seconds: float, device: str
) -> dict[str, float]:
    turns = {name: [functools.partial(call, config=config) for call in calls] for name, config in configs.items()}
    if device != "cpu":
        return gpu_seconds(turns, argparse.Namespace(device=device, eager=not has_graphs(device), seconds=seconds))

    def run(turn: list[Call]) -> Call:
        return lambda: [call() for call in turn]

    medians = median_seconds({name: run(turn) for name, turn in turns.items()}, seconds, 3 + 8 * bool(seconds))
    return {name: median / len(calls) for name, median in medians.items()}


def compare(shape: Shape, options: argparse.Namespace, pool: ProcessPoolExecutor) -> None:
    device, start = options.device, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRITONARK_CACHE_DIR=folder):
        [warmed] = tritonark.autotune.warmup(shape, device)
    took, calls = time.perf_counter() - start, calls_for(shape, device)
    configs = cpu_grid(shape) if device == "cpu" else gpu_grid(shape)
    if device != "cpu":
        share = -(-len(configs) // options.jobs)
        parts = [configs[first : first + share] for first in range(0, len(configs), share)]
        list(pool.map(functools.partial(_compile, shape, device), parts))
    by_name = {str(config): config for config in usable(calls[0], configs)}
    screened = seconds_of(calls, by_name, 0, device)
    finalists = {name: by_name[name] for name in sorted(screened, key=screened.__getitem__)[:FINALISTS]}
    final = seconds_of(calls, {"pick": warmed.config, "default": {}, **finalists}, options.seconds, device)
    best = min(finalists, key=final.__getitem__)
    print_row(
        words(shape).removeprefix("op="),
        f"{took:.0f} s",
        f"{warmed.measured['timed']}; {len(by_name)}",
        words(warmed.config) or "default",
        words(finalists[best]),
        f"{final['pick'] * 1e6:.1f}",
        f"{final['pick'] / final[best]:.3f}",
        f"{final['pick'] / final['default']:.3f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda", "xpu"), default="cpu")
    parser.add_argument("--seconds", type=float, default=20, help="for the last comparison of each shape")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile a GPU's grid")
    parser.add_argument("--op", choices=("attention", "linear", "moe"), help="only this op's shapes")
    options = parser.parse_args()
    print(require_native() if options.device == "cpu" else require_gpu(options.device))
    columns = "Shape", "Warm-up", "Candidates; grid", "Pick", "The grid's best", "µs", "Over that", "Over the default"
    print_row(*columns, header=True)
    pool = ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"))
    with pool, mock.patch("tritonark.autotune._lookup.find", return_value=None):  # so that no config means the default
        os.environ["TRITONARK_AUTOTUNE"] = "off"
        for shape in CPU_SHAPES if options.device == "cpu" else GPU_SHAPES:
            if options.op in (None, shape["op"]):
                compare(shape, options, pool)


if __name__ == "__main__":
    main()
