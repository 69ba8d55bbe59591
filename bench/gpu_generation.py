"""Time per token of a model shaped like Llama 3 8B on a GPU, beside float16 under torch.compile."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch
import transformers

import tritonark
from bench import generation, gpu_limits
from bench.checkpoints import set_act_dtype
from bench.measure import relative_error
from bench.results import Entrant, Result, rows_of

COMPILED = "float16, compiled"
BATCHES = (1, 16)
MOST_ERROR = 0.15
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@torch.no_grad()
def generation_rows(options: argparse.Namespace) -> Iterator[Result]:
    with torch.device(options.device):
        config = transformers.LlamaConfig(**SIZES, num_hidden_layers=options.layers, initializer_range=0.005)
        floats = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()
        prompts = torch.randint(config.vocab_size, (max(BATCHES), options.prompt))
    unfused = tritonark.quantize_model(generation.sharing_tensors(floats), 128, head_dtype="int8")
    ours = {
        mode: tritonark.optimize(set_act_dtype(generation.sharing_tensors(unfused), act_dtype))
        for mode, act_dtype in (("W4A16", None), ("W4A8", "int8"))
    }
    expected = unfused(prompts[:1]).logits
    errors = {COMPILED: 0.0, **{mode: relative_error(x(prompts[:1]).logits, expected) for mode, x in ours.items()}}
    if not max(errors.values()) < MOST_ERROR:
        raise SystemExit(f"the fused logits are off by {errors}")
    yield (
        f"Through `generate` of transformers {transformers.__version__}: {options.layers} layers of Llama 3 8B's "
        f"shape with random weights, groups of 128 and an 8-bit head. The prompt has {options.prompt} tokens, and "
        f'{options.tokens} are decoded. The peer has a static cache and `mode="reduce-overhead"`. Times are per step, '
        "and the error is against the W4A16 model's logits without `optimize`."
    )
    rates = gpu_limits.measure_rates(options)
    for batch in BATCHES:
        peer, settings = generation.sharing_tensors(floats), transformers.CompileConfig(mode="reduce-overhead")
        peer.generation_config.update(cache_implementation="static", compile_config=settings)
        torch.compiler.reset()  # so that it is compiled for this batch alone
        generation.generate(peer, prompts[:batch], options.tokens)
        contenders = {
            name: generation.checked(name, model, prompts[:batch], options.tokens)
            for name, model in {COMPILED: peer, **ours}.items()
        }
        times = {name: batch / decode for name, (_, decode) in generation.medians(contenders, options.rounds).items()}
        entrants = [
            Entrant(mode, [COMPILED], generation.needs_of_a_token(x, "decode"), True) for mode, x in ours.items()
        ]
        yield from rows_of(f"batch {batch}, decode", entrants, times, errors, rates)


SUITES = {"generation": generation_rows}
