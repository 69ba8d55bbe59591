"""What each way of rounding a real model loses, on text that no calibration saw. Prints Markdown tables."""

from __future__ import annotations

import argparse
import copy
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import tritonark
from bench import llama_cpp, models
from bench.accuracy import default_texts
from bench.measure import print_row, require_native
from tritonark.models import _layers
from tritonark.models._self_text import sampled_batches

GROUP_SIZE = 64
DTYPES = {
    models.LANGUAGE_MODEL: torch.float32,
    "openai-community/gpt2": torch.float32,
    models.MIXTURE_MODEL: torch.bfloat16,
}


class Rounded(NamedTuple):
    label: str
    model: Any
    block_bytes: float  # of the matrices in its blocks
    head_bytes: float
    seconds: float | None = None


def _ours(label: str, model: Any, seconds: float | None = None) -> Rounded:
    head, base = model.get_output_embeddings().weight, model.base_model
    held = [x for layer in base.modules() if type(layer).__name__.startswith("Int4") for x in layer.buffers()]
    head_bytes = head.nbytes if isinstance(head, tritonark.Int4Weight) else 2 * head.numel()
    return Rounded(label, model, sum(x.nbytes for x in held), head_bytes, seconds)


def _by_tritonark(floats: Any) -> Iterator[Rounded]:
    """From bfloat16, so that scales take 16 bits, as the peers' do."""
    for label, calibration in (("nearest", None), ('`calibration="self"`', "self")):
        model, start = copy.deepcopy(floats).bfloat16(), time.perf_counter()
        tritonark.quantize_model(model, GROUP_SIZE, calibration=calibration)
        yield _ours(label, model.to(floats.dtype), time.perf_counter() - start)
    model.bfloat16()
    yield _ours(
        'and `head_dtype="int8"`', tritonark.quantize_model(model, GROUP_SIZE, head_dtype="int8").to(floats.dtype)
    )


def _by_auto_round(floats: Any, tokenizer: Any, values: int, steps: int) -> Rounded:
    """On the same text as ours. Its bytes are those of a GPTQ checkpoint."""
    from auto_round import AutoRound

    runs = [run[None] for batch in sampled_batches(floats) for run in batch["input_ids"]]
    data: dict[str, Any] = {"dataset": runs, "nsamples": len(runs), "seqlen": runs[0].shape[1], "batch_size": 4}
    start, model = time.perf_counter(), copy.deepcopy(floats)
    with torch.enable_grad():
        model, _ = AutoRound(model, tokenizer, group_size=GROUP_SIZE, sym=False, iters=steps, **data).quantize()
    sizes = values * (4 + 20 / GROUP_SIZE) / 8, 2 * floats.get_output_embeddings().weight.numel()
    return Rounded(f"AutoRound, {steps} steps", model.to(floats.dtype).eval(), *sizes, time.perf_counter() - start)


def _by_llama_cpp(floats: Any, tokenizer: Any, kind: str) -> Rounded:
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp.convert(floats, tokenizer, path := Path(folder, "model.gguf"), kind)
        model = copy.deepcopy(floats)
        return Rounded(f"llama.cpp {kind}", model, *llama_cpp.load_into(model, path))


def _candidates(name: str, floats: Any, tokenizer: Any, values: int, steps: int) -> Iterator[Rounded]:
    yield from _by_tritonark(floats)
    if name == models.LANGUAGE_MODEL and steps:
        yield _by_auto_round(floats, tokenizer, values, steps)
    if floats.config.model_type != "gpt2" and not llama_cpp.why_missing():
        yield from (_by_llama_cpp(floats, tokenizer, kind) for kind in ("Q4_0", "Q4_K_M"))


def _log_probabilities(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return torch.log_softmax(model(tokens, use_cache=False).logits[0, :-1].float(), 1)


@torch.no_grad()
def print_model(name: str, steps: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    floats = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(DTYPES[name])
    limit = {"return_tensors": "pt", "truncation": True, "max_length": models.TOKENS}
    texts = [tokenizer(text, **limit).input_ids for text in default_texts().values()]
    expected = [_log_probabilities(floats, tokens) for tokens in texts]
    values = sum(x.numel() for layer in _layers.layers_to_convert(floats).values() for x in _layers.matrices_of(layer))
    print()
    print_row(Path(name).name, "Bits", "Head's bits", "Perplexity over float", "KL", "Seconds", header=True)
    for each in _candidates(name, floats, tokenizer, values, steps):
        ratios, divergences = [], []
        for tokens, exact in zip(texts, expected, strict=True):
            excess = exact - _log_probabilities(each.model, tokens)
            ratios.append(f"{excess.gather(1, tokens[0, 1:, None]).mean().exp():.3f}")
            divergences.append(f"{(exact.exp() * excess).sum(1).mean():.3f}")
        bits = 8 * each.block_bytes / values, 8 * each.head_bytes / floats.get_output_embeddings().weight.numel()
        seconds = "" if each.seconds is None else f"{each.seconds:.0f}"
        print_row(each.label, *(f"{x:.2f}" for x in bits), "; ".join(ratios), "; ".join(divergences), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=DTYPES, help="may be repeated; the default is all")
    parser.add_argument("--steps", type=int, default=50, help="of AutoRound for each block; 0 leaves it out")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(require_native(), llama_cpp.why_missing() or "", f"Texts: {'; '.join(default_texts())}", sep="\n")
    for name in arguments.model or DTYPES:
        print_model(name, arguments.steps)


if __name__ == "__main__":
    main()
