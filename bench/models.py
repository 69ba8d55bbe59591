"""Real models, and the attention inputs that they produce."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F

import tritonark

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIXTURE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS = 1024
SAMPLE_TEXT = Path(__file__).with_name("sample.txt")  # model-written fiction


class Layer(NamedTuple):
    """One attention call of a model."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    is_causal: bool
    scale: float | None = None

    def sdpa(self) -> torch.Tensor:
        q, k, v, is_causal, scale = self
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale, enable_gqa=True)

    def sageattn(self, qk_dtype: str | None, **options: Any) -> torch.Tensor:
        q, k, v, is_causal, scale = self
        return tritonark.sageattn(q, k, v, is_causal=is_causal, sm_scale=scale, qk_dtype=qk_dtype, **options)

    def sparse(self, keep: float) -> torch.Tensor:
        return self.sageattn("int8", block_mask=tritonark.select_blocks(self.q, self.k, keep, is_causal=self.is_causal))


def _hub_answers() -> bool:
    """Asks once. Loading a model offline would retry for most of a minute."""
    import huggingface_hub

    try:
        return huggingface_hub.file_exists(LANGUAGE_MODEL, "config.json")
    except Exception:  # the hub's client has many ways to say that it is offline
        return False


def load_language_model() -> tuple[Any, Callable[..., torch.Tensor]]:
    """The model, and a function that gives a text's first tokens."""
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    where = {"local_files_only": not _hub_answers()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE_MODEL, **where)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32, **where)

    def tokenize(text: str, most: int | None = None) -> torch.Tensor:
        return tokenizer(text, return_tensors="pt", truncation=True, max_length=most or TOKENS).input_ids

    return model, tokenize


def attention_replaced(function: Callable[..., torch.Tensor]) -> AbstractContextManager[Any]:
    return mock.patch.object(F, "scaled_dot_product_attention", function)


def attention_by(compute: Callable[[Layer], torch.Tensor]) -> AbstractContextManager[Any]:
    """For a model that passes no mask."""

    def attention(*qkv: torch.Tensor, is_causal: bool, scale: float | None, **_: Any) -> torch.Tensor:
        return compute(Layer(*qkv, is_causal, scale))

    return attention_replaced(attention)


@torch.no_grad()
def layers_of(model: Any, inputs: torch.Tensor) -> list[Layer]:
    with attention_replaced(mock.Mock(wraps=F.scaled_dot_product_attention)) as spy:
        model(inputs)
    return [Layer(*call.args[:3], call.kwargs["is_causal"], call.kwargs["scale"]) for call in spy.call_args_list]
