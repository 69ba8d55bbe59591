"""Measures quantized attention and linear layers inside real models, against float32. Prints Markdown tables."""

from __future__ import annotations

import argparse
import copy
import functools
import inspect
import itertools
import statistics
import wave
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import tritonark
from bench import models
from bench.measure import cosine, print_row, require_native
from bench.models import Layer

MODES = {
    "INT8": partial(Layer.sageattn, qk_dtype="int8"),
    "INT8 with INT8 P.V": partial(Layer.sageattn, qk_dtype="int8", pv_dtype="int8"),
    "INT4": partial(Layer.sageattn, qk_dtype="int4"),
}
SPARSE_MODES = {f"{keep:.0%} kept": partial(Layer.sparse, keep=keep) for keep in (0.75, 0.5, 0.25, 0.1)}
KV_DTYPES = ("int8", ("int8", "int4"), "int4")
LONG_TOKENS = 4096
Mode = Callable[[Layer], torch.Tensor]
ENCODERS = ("openai/whisper-tiny", "openai/whisper-base")


def default_texts() -> dict[str, str]:
    return {
        "fiction": models.SAMPLE_TEXT.read_text(encoding="utf-8"),
        "Python's manual": topics["execmodel"],
        "Python source": inspect.getsource(argparse),
    }


def cosines(layers: list[Layer], mode: Mode) -> list[float]:
    """Each layer is given the float32 model's inputs."""
    return [cosine(mode(layer), layer.sdpa()) for layer in layers]


@torch.no_grad()
def perplexity(model: Any, tokens: torch.Tensor) -> float:
    return float(model(tokens, labels=tokens).loss.exp())


_exact_perplexity = functools.lru_cache(maxsize=4)(perplexity)


def perplexity_change(model: Any, tokens: torch.Tensor, mode: Mode) -> float:
    """With every layer quantized, so that errors carry forward."""
    exact = _exact_perplexity(model, tokens)
    with models.attention_by(mode):
        return perplexity(model, tokens) / exact - 1


def with_int4_linears(model: Any, group_size: int, act_dtype: str | None) -> Any:
    """A copy in which every linear layer but the output head is rounded to nearest."""
    model = copy.deepcopy(model)
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            weight = tritonark.Int4Weight.quantize(layer.weight, group_size)
            model.model.set_submodule(name, tritonark.nn.Int4Linear(weight, layer.bias, act_dtype=act_dtype))
    return model


def print_linear_table(model: Any, texts: dict[str, torch.Tensor]) -> None:
    print("\n| Input | Group | Float32 perplexity | W4A16 | W4A8 | W4A8 over W4A16 |\n|" + "---|" * 6)
    for group_size in (64, 128):
        variants = [model, *(with_int4_linears(model, group_size, act_dtype) for act_dtype in (None, "int8"))]
        for name, tokens in texts.items():
            exact, a16, a8 = (perplexity(variant, tokens) for variant in variants)
            print(f"| {name} | {group_size} | {exact:.2f} | {a16:.2f} | {a8:.2f} | {a8 / a16 - 1:+.2%} |", flush=True)


def on_pages(kv_dtype: Any, offset: float = 0.0) -> Mode:
    """Every query reads rounded keys and values. `offset` moves each head's keys by that many deviations of theirs."""

    def attend(layer: Layer) -> torch.Tensor:
        q, k, v = (x[0].transpose(0, 1) for x in layer[:3])
        tokens, direction = len(q), torch.randn(k.shape[1:], generator=torch.Generator().manual_seed(0))
        k = k + offset * k.std() * direction
        cache = tritonark.KVCache.empty(
            tokens, 1, *k.shape[1:], dtype=k.dtype, kv_dtype=kv_dtype, k_mean=k[:256].mean(0)
        )
        cache.write(k, v, slots := torch.arange(tokens))
        lengths = torch.tensor([0, tokens])
        out = tritonark.sageattn_paged(q, cache, slots[None], lengths[1:], lengths, sm_scale=layer.scale)
        return out.transpose(0, 1)[None]

    return attend


def print_cache_table(model: Any, texts: dict[str, torch.Tensor]) -> None:
    print()
    print_row("`kv_dtype`", "Keys' offset", *texts, header=True)
    for kv_dtype, offset in itertools.product(KV_DTYPES, (0, 20)):
        changes = (perplexity_change(model, tokens, on_pages(kv_dtype, offset)) for tokens in texts.values())
        print_row(f"`{kv_dtype!r}`", offset, *(f"{change:+.2%}" for change in changes))


def encoder_layers(name: str, samples: np.ndarray) -> list[Layer]:
    import transformers

    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    encoder = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).get_encoder()
    return models.layers_of(encoder, extract(samples, sampling_rate=16000, return_tensors="pt").input_features)


def read_audio(path: Path) -> np.ndarray:
    with wave.open(str(path)) as audio:
        if (audio.getframerate(), audio.getnchannels(), audio.getsampwidth()) != (16000, 1, 2):
            raise wave.Error(f"{path} must be 16 kHz, mono and 16-bit")
        return np.frombuffer(audio.readframes(audio.getnframes()), "<i2").astype(np.float32) / 32768


def print_rows(name: str, layers: list[Layer], modes: Mapping[str, Mode], change: Callable[[Mode], str]) -> None:
    for label, mode in modes.items():
        values = cosines(layers, mode)
        print_row(name, label, f"{statistics.mean(values):.5f}", f"{min(values):.5f}", change(mode))


def print_text_rows(name: str, model: Any, tokens: torch.Tensor, modes: Mapping[str, Mode]) -> None:
    label, layers = f"{name}, {tokens.shape[1]} tokens", models.layers_of(model, tokens)
    print_rows(label, layers, modes, lambda mode: f"{perplexity_change(model, tokens, mode):+.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", action="append", type=Path, default=[], help="a UTF-8 file; replaces the defaults")
    parser.add_argument("--audio", action="append", type=Path, default=[], help="a WAV file for Whisper's encoder")
    arguments = parser.parse_args()
    try:
        texts = {str(path): path.read_text(encoding="utf-8") for path in arguments.text} or default_texts()
        recordings = {path.name: read_audio(path) for path in arguments.audio}
    except (OSError, EOFError, UnicodeError, wave.Error) as error:
        parser.error(f"cannot read an input: {error}")

    print(require_native(), end="\n\n")
    print_row("Input", "Mode", "Cosine", "Worst layer", "Perplexity", header=True)
    model, tokenize = models.load_language_model()
    for name, text in texts.items():
        if (tokens := tokenize(text)).shape[1] < 2:
            parser.error(f"{name} is too short to measure")
        print_text_rows(name, model, tokens, MODES)
    longest = max(texts, key=lambda name: len(texts[name]))
    print_text_rows(longest, model, tokenize(texts[longest], LONG_TOKENS), SPARSE_MODES)
    for name, samples in recordings.items():
        for encoder in ENCODERS:
            print_rows(f"{name}, {encoder}", encoder_layers(encoder, samples), MODES, lambda _: "")
    for print_table in print_linear_table, print_cache_table:
        print_table(model, {name: tokenize(text) for name, text in texts.items()})


if __name__ == "__main__":
    main()
