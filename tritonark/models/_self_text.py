"""Calibration data that a language model writes itself, as in LLM-QAT (Liu et al., arXiv:2305.17888)."""

from __future__ import annotations

from typing import Any

import torch
from tqdm import tqdm

RUNS, LENGTH = 64, 128
_RUNS_IN_A_BATCH = 16
_SEED = 0


class _Sampler:
    """Samples at temperature 1 from a generator of its own, and leaves `generate` only that token to choose."""

    def __init__(self, generator: torch.Generator, bar: Any) -> None:
        self._generator, self._bar = generator, bar

    def __call__(self, _tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        totals = logits.float().softmax(1).cpu().cumsum(1)
        draws = torch.rand(len(logits), 1, generator=self._generator, device="cpu") * totals[:, -1:]
        chosen = torch.searchsorted(totals, draws).clamp_max(logits.shape[1] - 1).to(logits.device)
        self._bar.update()
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)


def sampled_batches(model: Any) -> list[dict[str, Any]]:
    """Each run starts from a random token."""
    if not (hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder):
        raise ValueError(
            f"calibration is 'self', but a {type(model).__name__} is not a causal language model from transformers; "
            "pass batches of its inputs instead"
        )
    import transformers

    config, generator = model.config.get_text_config(decoder=True), torch.Generator("cpu").manual_seed(_SEED)
    length = min(LENGTH, getattr(config, "max_position_embeddings", None) or LENGTH)
    first = torch.randint(config.vocab_size, (RUNS, 1), generator=generator, device="cpu").to(model.device)
    own = {
        "do_sample": False,
        "num_beams": 1,
        "repetition_penalty": 1.0,
        "no_repeat_ngram_size": 0,
        "eos_token_id": None,
    }
    with tqdm(total=length - 1, desc="Sampling text", unit="token", leave=False, disable=None) as bar:
        sampler = transformers.LogitsProcessorList([_Sampler(generator, bar)])
        tokens = model.generate(
            first, attention_mask=torch.ones_like(first), max_new_tokens=length - 1, logits_processor=sampler, **own
        )
    return [
        {"input_ids": runs, "use_cache": False} for runs in getattr(tokens, "sequences", tokens).split(_RUNS_IN_A_BATCH)
    ]
