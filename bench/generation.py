"""Tokens per second of whole models on the CPU, beside transformers and llama.cpp: python -m bench.generation."""

from __future__ import annotations

import argparse
import copy
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers

import tritonark
from bench import llama_cpp, models
from bench.checkpoints import set_act_dtype
from bench.measure import cosine, print_row, require_native

GROUP_SIZES = {models.LANGUAGE_MODEL: 64, models.MIXTURE_MODEL: 128}  # SmolLM2's width is 4.5 times 128
FLOAT32, BFLOAT16, LLAMA_CPP = "transformers float32", "transformers bfloat16", "llama.cpp Q4_0"
SHORTEST_PROMPT = 16
LONGEST_PREFILL_SECONDS = 2.5
# Over float32's perplexity. Rounding to 4 bits costs these models tens of percent, and a fault multiplies it.
MOST_PERPLEXITY = 2.0
LEAST_COSINE = 0.99  # between the logits of a decoding step and those of a prefill of the same tokens


class Contender(NamedTuple):
    speeds: Callable[[], tuple[float, float]]  # prefill and decode, in tokens per second
    prompt: int
    perplexity: float


class Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> Any:
    lengths = {"min_new_tokens": tokens + 1, "max_new_tokens": tokens + 1}  # the first comes from the prefill
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **lengths, **options)


def speeds(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    generate(model, prompt, tokens, streamer=(clock := Clock()))
    start, first, *_, last = clock.times
    return prompt.shape[1] / (first - start), tokens / (last - first)


def perplexity(model: Any, prompt: torch.Tensor) -> float:
    """Of the tokens that llama.cpp scores."""
    middle = prompt.shape[1] // 2
    return float(F.cross_entropy(model(prompt).logits[0, middle:-1].float(), prompt[0, middle + 1 :]).exp())


def checked(name: str, model: Any, prompt: torch.Tensor, tokens: int) -> Contender:
    result = generate(model, prompt[:, :SHORTEST_PROMPT], 2, output_logits=True, return_dict_in_generate=True)
    if not (found := cosine(result.logits[-1], model(result.sequences[:, :-1]).logits[:, -1])) >= LEAST_COSINE:
        raise SystemExit(f"{name} decodes logits with a cosine of {found:.4f} to its own prefill's")
    return Contender(lambda: speeds(model, prompt, tokens), prompt.shape[1], perplexity(model, prompt))


def bounded(model: Any, prompt: torch.Tensor) -> torch.Tensor:
    """Without bfloat16 instructions, a whole prompt would take most of the benchmark's time."""
    rate = max(speeds(model, prompt[:, :SHORTEST_PROMPT], 1)[0] for _ in range(2))
    return prompt[:, : max(SHORTEST_PROMPT, int(rate * LONGEST_PREFILL_SECONDS))]


def sharing_tensors(model: Any) -> Any:
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def share_of_bfloat16(model: Any) -> float:
    """The bytes of the converted layers' weights, over those that they had."""
    held = [getattr(layer, name, None) for layer in model.modules() for name in ("weight", "w1", "w2")]
    weights = [x for x in held if isinstance(x, tritonark.Int4Weight)]
    return sum(weight.nbytes for weight in weights) / sum(2 * weight.shape.numel() for weight in weights)


def our_models(bfloat16: Any, group_size: int) -> dict[str, Any]:
    """Activations are float32."""
    plain = tritonark.quantize_model(sharing_tensors(bfloat16), group_size)
    with_head = tritonark.quantize_model(sharing_tensors(plain), group_size, skip=())
    variants = {}
    for suffix, model in (("", plain), (", head too", with_head)):
        for mode, act_dtype in (("W4A16", None), ("W4A8", "int8")):
            variants[f"tritonark {mode}{suffix}"] = set_act_dtype(copy.deepcopy(model).float(), act_dtype)
    return variants


def medians(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    """They take turns, in a new order each round."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name].speeds())
    return {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()}


@torch.inference_mode()
def print_model(name: str, options: argparse.Namespace) -> None:
    tokenizer, load = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForCausalLM.from_pretrained,
    )
    text = models.SAMPLE_TEXT.read_text(encoding="utf-8")
    prompt = tokenizer(text, return_tensors="pt").input_ids[:, : options.prompt]
    float32, bfloat16 = load(name, dtype=torch.float32), load(name, dtype=torch.bfloat16)
    ours = our_models(bfloat16, GROUP_SIZES[name])
    contenders = {
        label: checked(label, model, bounded(model, prompt) if model is bfloat16 else prompt, options.tokens)
        for label, model in {FLOAT32: float32, BFLOAT16: bfloat16, **ours}.items()
    }
    if not (absence := llama_cpp.why_missing()):
        if not (path := options.gguf_dir / f"{Path(name).name}-Q4_0.gguf").exists():
            llama_cpp.convert(bfloat16, tokenizer, path)
        found, build = llama_cpp.perplexity_and_build(path, models.SAMPLE_TEXT, options.prompt)
        contenders[LLAMA_CPP] = Contender(
            lambda: llama_cpp.speeds(path, options.prompt, options.tokens), options.prompt, found
        )
    exact = {
        length: perplexity(float32, prompt[:, :length]) for length in {each.prompt for each in contenders.values()}
    }
    changes = {label: each.perplexity / exact[each.prompt] for label, each in contenders.items()}
    for label, change in changes.items():
        if not 1 / MOST_PERPLEXITY < change < MOST_PERPLEXITY:
            raise SystemExit(f"{label} has {change:.3g} times float32's perplexity on {name}")

    rates = medians(contenders, options.rounds)
    faster = [max(pair) for pair in zip(rates[FLOAT32], rates[BFLOAT16], strict=True)]
    print(f"\n{name}, group {GROUP_SIZES[name]}: {options.prompt} tokens of prompt, then {options.tokens} decoded\n")
    ratios = ("Over transformers", "Over llama.cpp")
    print_row("", "Prefill, tokens/s", *ratios, "Decode, tokens/s", *ratios, "Perplexity", "Bytes", header=True)
    for label, pair in rates.items():
        cells = []
        for phase, rate in enumerate(pair):
            over_llama_cpp = "" if absence else f"{rate / rates[LLAMA_CPP][phase]:.2f}x"
            cells += [f"{rate:.1f}", f"{rate / faster[phase]:.2f}x", over_llama_cpp]
        note = f" (prompt of {contenders[label].prompt})" * (contenders[label].prompt < options.prompt)
        share = f"{share_of_bfloat16(ours[label]):.3f}x" if label in ours else ""
        print_row(label + note, *cells, f"{changes[label]:.3f}x", share)
    print(f"\n{LLAMA_CPP} is missing: {absence}" if absence else f"\nThis build of llama.cpp uses: {build}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=GROUP_SIZES, default=list(GROUP_SIZES))
    parser.add_argument("--prompt", type=int, choices=(32, 64, 128, 256, 512), default=256, help="tokens to prefill")
    parser.add_argument("--tokens", type=int, default=32, help="to decode")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gguf-dir", type=Path, default=Path("build/gguf"), help="where llama.cpp's files are kept")
    options = parser.parse_args()
    if min(options.tokens, options.rounds) < 1:
        parser.error("--tokens and --rounds must be at least 1")
    transformers.logging.disable_progress_bar()
    print(f"{require_native()}, transformers {transformers.__version__}")
    print("Speeds are medians, and ratios are over the faster transformers run. Perplexity is over float32's.")
    print("Bytes are the converted layers', over the same layers in bfloat16.")
    for name in options.models:
        print_model(name, options)


if __name__ == "__main__":
    main()
