"""Makes a shipped table: tunes the shapes of common models, and keeps the configs that clearly beat the default."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from tritonark.autotune import _cache
from tritonark.autotune._shape_files import read_shapes
from tritonark.autotune._tune import tune
from tritonark.autotune._warmup import usable_device
from tritonark.kernels._interface import kernels_on

LEAST_GAIN = 1.03
KEPT_FACTS = ("date", "torch", "microseconds", "default_microseconds")

# (in, out) of Llama 3 8B, a square of twice its width, and SmolLM2-135M.
LARGE_LAYERS = [(4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096), (8192, 8192)]
SMALL_LAYERS = [(576, 576), (576, 192), (576, 1536), (1536, 576)]
# (experts, top k, hidden, intermediate) of Granite 3.1 1B.
MIXTURES = [(32, 8, 1024, 512)]


def products(layers: list[Any], mixtures: list[Any], **shared: Any) -> list[dict[str, Any]]:
    shared["act_dtype"] = [None, "int8"]
    return [{"op": "linear", "in_features": k, "out_features": n, **shared} for k, n in layers] + [
        {"op": "moe", **dict(zip(("experts", "top_k", "hidden", "intermediate"), sizes, strict=True)), **shared}
        for sizes in mixtures
    ]


def shapes(device: str) -> list[dict[str, Any]]:
    llama = {"op": "attention", "heads": 32, "kv_heads": 8, "head_dim": 128}
    if device == "cpu":
        attention = {"op": "attention", "heads": 8, "seq": [1024, 4096], "head_dim": [64, 128], "causal": [False, True]}
        return [
            {**attention, "qk_dtype": ["int8", "int4"]},
            *products(LARGE_LAYERS[:1] + SMALL_LAYERS, MIXTURES, tokens=[8, 16, 32, 64, 256]),
        ]
    return [
        *products(LARGE_LAYERS, [], tokens=[1 << shift for shift in range(11)]),
        {**llama, "seq": 1, "kv_seq": [1024, 4096, 16384], "batch": [1, 8, 64]},
    ]


def tuned(device: torch.device, budget: float) -> Iterator[_cache.Entry]:
    kernels = kernels_on(device)
    for shape in tqdm(read_shapes(shapes(device.type), device, __name__), mininterval=10):
        yield tune(shape, kernels, kernels.space, device, budget)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="such as tritonark/autotune/tables/h200.json")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--budget", type=float, default=60, help="seconds for one shape")
    options, kept, total, wrong = parser.parse_args(), [], 0, 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRITONARK_CACHE_DIR"] = folder
        for entry in tuned(usable_device(options.device), options.budget):
            total, wrong = total + 1, wrong + len(entry.measured["wrong"])
            if (entry.measured["default_microseconds"] or 0) >= LEAST_GAIN * entry.measured["microseconds"]:
                kept.append(entry._replace(measured={name: entry.measured[name] for name in KEPT_FACTS}))
                _cache.write_entries(options.path, kept)
    print(f"Kept {len(kept)} of {total} shapes. {wrong} candidates gave wrong results.")


if __name__ == "__main__":
    main()
