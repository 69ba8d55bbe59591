"""Time per token of whole models on the CPU, beside transformers and llama.cpp."""

from __future__ import annotations

import argparse
import collections
import copy
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers

import tritonark
import tritonark.integrations.transformers
from bench import llama_cpp, models, runner
from bench.checkpoints import set_act_dtype
from bench.linear import COLD_BYTES
from bench.measure import at_least, cosine, median_seconds
from bench.results import Entrant, Result, rows_of

GROUP_SIZES = {models.LANGUAGE_MODEL: 64, models.MIXTURE_MODEL: 128}  # SmolLM2's width is 4.5 times 128
FLOAT32, BFLOAT16, LLAMA_CPP = "transformers float32", "transformers bfloat16", "llama.cpp Q4_0"
TARGETS = {"prefill": 1.2, "decode": 2.0}
SHORTEST_PROMPT = 16
LONGEST_PREFILL_SECONDS = 4
# Over float32's perplexity. Rounding to 4 bits costs these models tens of percent, and a fault multiplies it.
MOST_PERPLEXITY = 2.0
LEAST_COSINE = 0.99  # between the logits of a decoding step and those of a prefill of the same tokens


class Contender(NamedTuple):
    speeds: Callable[[], tuple[float, float]]  # prefill and decode, in tokens per second
    prompt: int
    perplexity: float  # over float32's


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


def perplexity(logits: torch.Tensor, prompt: torch.Tensor) -> float:
    """Of the tokens that llama.cpp scores."""
    middle, end = prompt.shape[1] // 2, prompt.shape[1] - 1
    return float(F.cross_entropy(logits[0, middle:end].float(), prompt[0, middle + 1 :]).exp())


@functools.lru_cache(maxsize=2)
def exact_perplexity(float32: Any, tokens: tuple[int, ...]) -> float:
    return perplexity(float32(prompt := torch.tensor([tokens])).logits, prompt)


def bounded(prompt: torch.Tensor, rate: float, shortest: int) -> torch.Tensor:
    """A peer that lacks the right instructions gets a shorter prompt, or it would take most of the benchmark's time."""
    return prompt[:, : max(shortest, int(rate * LONGEST_PREFILL_SECONDS))]


def checked(name: str, model: Any, float32: Any, prompt: torch.Tensor, tokens: int) -> Contender:
    result = generate(model, prompt, tokens, output_logits=True, return_dict_in_generate=True)
    logits = model(result.sequences[:, :-1]).logits
    if not (found := cosine(result.logits[-1], logits[:, -1])) >= LEAST_COSINE:
        raise SystemExit(f"{name} decodes logits with a cosine of {found:.4f} to its own prefill's")
    change = perplexity(logits, prompt) / exact_perplexity(float32, tuple(prompt[0].tolist()))
    return Contender(lambda: speeds(model, prompt, tokens), prompt.shape[1], change)


def checked_llama_cpp(path: Path, float32: Any, prompt: torch.Tensor, tokens: int) -> tuple[Contender, str]:
    """Also returns the instructions that it was built for."""
    start = time.perf_counter()
    found, build = llama_cpp.perplexity_and_build(path, models.SAMPLE_TEXT, prompt.shape[1])
    length = bounded(prompt, prompt.shape[1] / (time.perf_counter() - start), llama_cpp.SHORTEST_PROMPT).shape[1]
    change = found / exact_perplexity(float32, tuple(prompt[0].tolist()))
    return Contender(lambda: llama_cpp.speeds(path, length, tokens), length, change), build


def compiled(model: Any) -> Any:
    """`generate` will compile its decoding step. Unasked, transformers does that only on GPUs."""
    twin, settings = sharing_tensors(model), transformers.CompileConfig(fullgraph=True, mode="default")
    settings._compile_all_devices = True
    twin.generation_config.update(cache_implementation="static", compile_config=settings)
    return twin


def sharing_tensors(model: Any) -> Any:
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def share_of_bfloat16(model: Any) -> float:
    """The bytes of the converted layers' weights, over those that they had."""
    held = [getattr(layer, name, None) for layer in model.modules() for name in ("weight", "w1", "w2")]
    weights = [x for x in held if isinstance(x, tritonark.Int4Weight)]
    return sum(weight.nbytes for weight in weights) / sum(2 * weight.shape.numel() for weight in weights)


def needs_of_a_token(model: Any, phase: str) -> dict[str, float]:
    """Decoding reads every weight in use. Prefill multiplies by all of them but the head. Attention is left out."""
    needs: dict[str, float] = collections.Counter()
    for layer in model.modules():
        if isinstance(layer, tritonark.nn.Int4Experts):
            weights, in_use = [layer.w1, layer.w2], model.config.num_experts_per_tok / layer.w1.shape[0]
        elif isinstance(layer, torch.nn.Linear | tritonark.nn.Int4Linear):
            weights, in_use = [layer.weight], 1
        else:
            continue
        if phase == "decode":
            needs["read"] += in_use * sum(weight.nbytes for weight in weights)
        elif layer is not model.lm_head:
            kind = "int4" if getattr(layer, "act_dtype", None) else "bfloat16"
            needs[kind] += 2 * in_use * sum(weight.shape.numel() for weight in weights)
    return needs


def our_models(bfloat16: Any, group_size: int) -> dict[str, Any]:
    """They stay in bfloat16, so that a float head is half the bytes to read."""
    plain = tritonark.quantize_model(sharing_tensors(bfloat16), group_size)
    plain.set_attn_implementation("tritonark")
    with_head = tritonark.quantize_model(sharing_tensors(plain), group_size, skip=())
    variants = {}
    for suffix, model in (("", plain), (", head too", with_head)):
        for mode, act_dtype in (("W4A16", None), ("W4A8", "int8")):
            variants[mode + suffix] = set_act_dtype(sharing_tensors(model), act_dtype)
    return variants


def medians(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    """They take turns, in a new order each round."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name].speeds())
    return {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()}


@torch.no_grad()
def model_rows(name: str, options: argparse.Namespace) -> Iterator[Result]:
    from bench import limits

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(models.SAMPLE_TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    prompt = prompt[:, : options.prompt]
    float32, bfloat16 = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype) for dtype in ("float32", "bfloat16")
    )
    ours = our_models(bfloat16, GROUP_SIZES[name])
    short = bounded(prompt, speeds(bfloat16, prompt[:, :SHORTEST_PROMPT], 1)[0], SHORTEST_PROMPT)
    runs = {FLOAT32: (float32, prompt), BFLOAT16: (bfloat16, short), **{key: (x, prompt) for key, x in ours.items()}}
    for label in (BFLOAT16, list(ours)[-1]) if options.compile else ():
        runs[f"{label}, compiled"] = compiled(runs[label][0]), runs[label][1]
    contenders = {key: checked(key, model, float32, text, options.tokens) for key, (model, text) in runs.items()}
    if not (absence := llama_cpp.why_missing()):
        if not (path := options.gguf_dir / f"{Path(name).name}-Q4_0.gguf").exists():
            llama_cpp.convert(bfloat16, tokenizer, path)
        contenders[LLAMA_CPP], build = checked_llama_cpp(path, float32, prompt, options.tokens)
    exact_perplexity.cache_clear()  # it holds the model
    for label, each in contenders.items():
        if not 1 / MOST_PERPLEXITY < each.perplexity < MOST_PERPLEXITY:
            raise SystemExit(f"{label} has {each.perplexity:.3g} times float32's perplexity on {name}")

    short_name, share = Path(name).name, share_of_bfloat16(ours["W4A16"])
    shortened = [f" {key} reads {x.prompt}." for key, x in contenders.items() if x.prompt < options.prompt]
    yield (
        f"{short_name}, group {GROUP_SIZES[name]}: converted layers take {share:.3f}x their bfloat16 bytes. "
        f"The prompt has {options.prompt} tokens, and {options.tokens} are decoded.{''.join(shortened)} "
        + (f"{LLAMA_CPP} is missing: {absence}." if absence else f"This build of llama.cpp uses {build}.")
    )
    speed, errors = medians(contenders, options.rounds), {key: x.perplexity - 1 for key, x in contenders.items()}
    for index, (phase, target) in enumerate(TARGETS.items()):
        entrants = [
            Entrant(
                key, [FLOAT32, BFLOAT16], needs_of_a_token(model, phase), target, [LLAMA_CPP, f"{BFLOAT16}, compiled"]
            )
            for key, (model, _) in runs.items()
            if key.startswith("W4")
        ]
        probes = limits.probes_for(*(entrant.needs for entrant in entrants), read=limits.new_reader(COLD_BYTES))
        rates = limits.rates_of(probes, median_seconds(limits.calls_of(probes), 0))
        times = {key: 1 / pair[index] for key, pair in speed.items()}
        yield from rows_of(f"{short_name}, {phase}", entrants, times, errors, rates)


def generation_rows(options: argparse.Namespace) -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    yield f"With transformers {transformers.__version__}."
    yield "Times are per token, and the error is perplexity's rise over float32."
    for name in options.models:
        yield from model_rows(name, options)


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the generation suite")
    group.add_argument("--models", nargs="+", choices=GROUP_SIZES, default=list(GROUP_SIZES))
    group.add_argument("--prompt", type=int, choices=(32, 64, 128, 256, 512), default=256, help="tokens to prefill")
    group.add_argument("--tokens", type=at_least(1), default=16, help="to decode")
    group.add_argument("--rounds", type=at_least(1), default=7)
    group.add_argument("--compile", action="store_true", help="add two contenders under torch.compile; takes minutes")
    group.add_argument("--gguf-dir", type=Path, default=Path("build/gguf"), help="where llama.cpp's files are kept")


SUITES = {"generation": generation_rows}

if __name__ == "__main__":
    add_options(parser := runner.common_parser(__doc__, "cpu", list(SUITES)))
    runner.run(SUITES, parser.parse_args())
