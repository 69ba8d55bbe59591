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
from typing import Any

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

MODELS, GROUP_SIZE = (models.LANGUAGE_MODEL, models.MIXTURE_MODEL), 64
FLOAT32, BFLOAT16, LLAMA_CPP, UNFUSED = "float32", "bfloat16", "llama.cpp Q4_0", "W4A8 without `optimize`"
PHASES = ("prefill", "decode")
SHORTEST_PROMPT, SLOW_TOKENS = 16, 16
LONGEST_PREFILL_SECONDS = 4
# Over float32's perplexity. Rounding to 4 bits costs these models tens of percent, and a fault multiplies it.
MOST_PERPLEXITY = 2.0
LEAST_COSINE = 0.99  # between the logits of a decoding step and those of a prefill of the same tokens
REQUESTS = 16


Speeds = Callable[[], tuple[float, float]]  # prefill and decode, in tokens per second


class Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` hands over the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> Any:
    """One more token than asked for, since the first comes from the prefill."""
    model.generation_config.update(eos_token_id=None, do_sample=False, temperature=None, top_p=None)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens + 1, **options)


def speeds(model: Any, prompt: torch.Tensor, tokens: int) -> tuple[float, float]:
    generate(model, prompt, tokens, streamer=(clock := Clock()))
    start, first, *_, last = clock.times
    return prompt.numel() / (first - start), len(prompt) * tokens / (last - first)


def checked(name: str, model: Any, prompt: torch.Tensor, tokens: int) -> Speeds:
    result = generate(model, prompt, min(tokens, SLOW_TOKENS), output_logits=True, return_dict_in_generate=True)
    logits = model(result.sequences[:, :-1], logits_to_keep=1, use_cache=False).logits
    if not (found := cosine(result.logits[-1], logits[:, -1])) >= LEAST_COSINE:
        raise SystemExit(f"{name} decodes logits with a cosine of {found:.4f} to its own prefill's")
    return functools.partial(speeds, model, prompt, tokens)


def perplexity(model: Any, chunks: torch.Tensor) -> float:
    """Of the tokens that llama.cpp scores: the second half of each chunk."""
    half = chunks.shape[1] // 2
    logits = torch.cat([model(chunk[None], logits_to_keep=half).logits[0, :-1].float() for chunk in chunks])
    return float(F.cross_entropy(logits, chunks[:, half + 1 :].flatten()).exp())


def sharing_tensors(model: Any) -> Any:
    return copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})


def quantized(name: str, folder: Path) -> Any:
    """In bfloat16, with an 8-bit head as llama.cpp has. It is kept in `folder`, since calibrating takes minutes."""
    if not (path := folder / f"{Path(name).name}-tritonark").exists():
        model = tritonark.quantize_model(_floats(name, BFLOAT16), GROUP_SIZE, calibration="self", head_dtype="int8")
        model.save_pretrained(path)
    return tritonark.from_pretrained(path, act_dtype="int8")


def _floats(name: str, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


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


def medians(contenders: dict[str, Speeds], rounds: int) -> dict[str, list[float]]:
    """They take turns, in a new order each round."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return {name: [statistics.median(column) for column in zip(*rows, strict=True)] for name, rows in samples.items()}


@torch.no_grad()
def model_rows(name: str, options: argparse.Namespace) -> Iterator[Result]:
    from bench import limits

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = tokenizer(models.SAMPLE_TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    chunks = text[0, : models.TOKENS].view(-1, options.prompt)
    float32, bfloat16, unfused = _floats(name, FLOAT32), _floats(name, BFLOAT16), quantized(name, options.gguf_dir)
    ours = {
        mode: tritonark.optimize(set_act_dtype(sharing_tensors(unfused), act_dtype))
        for mode, act_dtype in (("W4A8", "int8"), ("W4A16", None))
    }
    prompt, few = chunks[:1], min(options.tokens, SLOW_TOKENS)
    short = max(SHORTEST_PROMPT, int(speeds(bfloat16, prompt[:, :SHORTEST_PROMPT], 1)[0] * LONGEST_PREFILL_SECONDS))
    runs = {FLOAT32: (float32, prompt, few), BFLOAT16: (bfloat16, prompt[:, :short], few)}
    runs |= {UNFUSED: (unfused, prompt, few), **{mode: (x, prompt, options.tokens) for mode, x in ours.items()}}
    contenders = {label: checked(label, *run) for label, run in runs.items()}
    found = {label: perplexity(model, chunks) for label, (model, _, _) in runs.items() if label != BFLOAT16}
    if not (absence := llama_cpp.why_missing()):
        if not (path := options.gguf_dir / f"{Path(name).name}-Q4_0.gguf").exists():
            llama_cpp.convert(bfloat16, tokenizer, path)
        found[LLAMA_CPP], build = llama_cpp.perplexity_and_build(path, models.SAMPLE_TEXT, *chunks.shape)
        contenders[LLAMA_CPP] = functools.partial(llama_cpp.speeds, path, options.prompt, options.tokens)
    errors = {BFLOAT16: 0.0, **{label: each / found[FLOAT32] - 1 for label, each in found.items()}}
    for label, error in errors.items():
        if not 1 / MOST_PERPLEXITY < 1 + error < MOST_PERPLEXITY:
            raise SystemExit(f"{label} has {1 + error:.3g} times float32's perplexity on {name}")

    short_name = Path(name).name
    yield (
        f"{short_name}: groups of {GROUP_SIZE}, self-calibrated, "
        f"with an 8-bit head. The prompt has {options.prompt} tokens, and {options.tokens} are decoded; {few} without "
        "`optimize`. "
        + f"bfloat16 reads {short}. " * (short < options.prompt)
        + (
            f"{LLAMA_CPP} is missing: {absence}."
            if absence
            else f"llama.cpp's error is {errors[LLAMA_CPP]:.2g}, and its build uses {build}."
        )
    )
    speed, rivals = medians(contenders, options.rounds), [FLOAT32, BFLOAT16, LLAMA_CPP]
    for index, phase in enumerate(PHASES):
        entrants = [Entrant(mode, rivals, needs_of_a_token(x, phase), True, [UNFUSED]) for mode, x in ours.items()]
        probes = limits.probes_for(*(entrant.needs for entrant in entrants), read=limits.new_reader(COLD_BYTES))
        rates = limits.rates_of(probes, median_seconds(limits.calls_of(probes), 0))
        times = {key: 1 / pair[index] for key, pair in speed.items()}
        yield from rows_of(f"{short_name}, {phase}", entrants, times, errors, rates)


def generation_rows(options: argparse.Namespace) -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    yield f"Through `generate` of transformers {transformers.__version__}, which also runs the float models."
    yield "Times are per token, and the error is perplexity's rise over float32."
    for name in options.models:
        yield from model_rows(name, options)


@torch.no_grad()
def serving_rows(options: argparse.Namespace) -> Iterator[Result]:
    transformers.logging.disable_progress_bar()
    name, tokens = models.LANGUAGE_MODEL, options.tokens // 2
    text = transformers.AutoTokenizer.from_pretrained(name)(models.SAMPLE_TEXT.read_text(encoding="utf-8")).input_ids
    requests = [text[50 * index :][: 32 + 4 * index] for index in range(REQUESTS)]
    settings = transformers.GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1)
    engine = transformers.ContinuousBatchingConfig(num_blocks=512, page_size=16, max_batch_tokens=256)
    served = {
        FLOAT32: _floats(name, FLOAT32),
        BFLOAT16: _floats(name, BFLOAT16),
        "W4A8": quantized(name, options.gguf_dir),
    }
    served["W4A8"].set_attn_implementation("tritonark")

    def serve(model: Any) -> list[Any]:
        return [
            *model.generate_batch(requests, settings, continuous_batching_config=engine, progress_bar=False).values()
        ]

    errors = {}
    for label, model in served.items():  # how much less likely it finds its tokens than its best, read in one piece
        first = serve(model)[0]
        logits = model(torch.tensor([first.prompt_ids + first.generated_tokens[:-1]]), logits_to_keep=tokens).logits[0]
        errors[label] = float((logits.amax(1) - logits[range(tokens), first.generated_tokens]).float().mean())
        if not errors[label] < 0.1:
            raise SystemExit(f"{label} serves other tokens than it gives a request alone")
    times = median_seconds({label: functools.partial(serve, x) for label, x in served.items()}, 0, options.rounds)
    yield (
        f"`generate_batch` on {REQUESTS} requests of {len(requests[0])} to {len(requests[-1])} tokens, with "
        f"{tokens} new ones each. The float models have their default attention. Times are per new token, and the "
        "error is how far a served token's logit lies below the best when its request runs alone."
    )
    times = {label: seconds / (REQUESTS * tokens) for label, seconds in times.items()}
    yield from rows_of(Path(name).name, [Entrant("W4A8", [FLOAT32, BFLOAT16], {}, True)], times, errors, {})


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the generation and serving suites")
    group.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    group.add_argument("--prompt", type=int, choices=(32, 64, 128, 256, 512), default=256, help="tokens to prefill")
    group.add_argument("--tokens", type=at_least(2), default=128, help="to decode")
    group.add_argument("--rounds", type=at_least(1), default=5)
    group.add_argument("--layers", type=at_least(1), default=32, help="of the model on a GPU")
    group.add_argument("--gguf-dir", type=Path, default=Path("build/gguf"), help="where quantized models are kept")


SUITES = {"generation": generation_rows, "serving": serving_rows}

if __name__ == "__main__":
    add_options(parser := runner.common_parser(__doc__, "cpu", list(SUITES)))
    runner.run(SUITES, parser.parse_args())
