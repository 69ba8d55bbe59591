"""Runs both quantized modes on a real model's attention inputs, beside PyTorch."""

from __future__ import annotations

import statistics
from functools import partial

import torch

from bench import models
from bench.measure import cosine, median_seconds, relative_error, require_native
from bench.models import Layer

SECONDS = 3


def inputs() -> tuple[list[Layer], str]:
    try:
        model, tokenize = models.load_language_model()
    except OSError as error:
        torch.manual_seed(0)
        layers = [Layer(*[torch.randn(1, heads, models.TOKENS, 64) for heads in (9, 3, 3)], True) for _ in range(30)]
        return layers, (
            f"GENERATED tensors, because {models.LANGUAGE_MODEL} could not be loaded ({type(error).__name__}). "
            "A real model's errors differ"
        )
    layers = models.layers_of(model, tokenize(models.SAMPLE_TEXT.read_text(encoding="utf-8")))
    return layers, f"real Q, K and V from {models.LANGUAGE_MODEL}"


def run(layers: list[Layer], qk_dtype: str | None) -> list[torch.Tensor]:
    return [layer.sageattn(qk_dtype) if qk_dtype else layer.sdpa() for layer in layers]


def in_bfloat16(layer: Layer) -> Layer:
    return layer._replace(q=layer.q.bfloat16(), k=layer.k.bfloat16(), v=layer.v.bfloat16())


def main() -> None:
    print(require_native(), flush=True)
    print(f"Loading {models.LANGUAGE_MODEL}, a download of 270 MB the first time.", flush=True)
    layers, source = inputs()
    _, heads, tokens, dim = layers[0].q.shape
    print(f"Inputs: {source}.\n{len(layers)} causal layers: {heads} heads, {tokens} tokens, head dim {dim}.")
    print("The first run compiles the kernels, which takes a few seconds.\n", flush=True)

    copies = {"float32": layers, "bfloat16": [*map(in_bfloat16, layers)]}
    trial = median_seconds({dtype: partial(run, copy[:3], None) for dtype, copy in copies.items()}, 0)
    dtype = min(trial, key=trial.__getitem__)
    print(f"All run in {dtype}, in which PyTorch is fastest on this CPU. Errors are against float32.")

    modes = {"PyTorch SDPA": None, "sageattn int8": "int8", "sageattn int4": "int4"}
    times = median_seconds({name: partial(run, copies[dtype], mode) for name, mode in modes.items()}, SECONDS)
    expected = run(layers, None)
    print(f"{'':14}{'all layers':>12}{'speed-up':>10}{'mean cosine':>13}{'relative error':>16}")
    for name, mode in modes.items():
        pairs = list(zip(run(copies[dtype], mode), expected, strict=True))
        similarity, error = [statistics.mean(metric(*pair) for pair in pairs) for metric in (cosine, relative_error)]
        speedup = times["PyTorch SDPA"] / times[name]
        print(f"{name:14}{times[name] * 1e3:9.1f} ms{speedup:9.2f}x{similarity:13.5f}{error:16.4f}")


if __name__ == "__main__":
    main()
