"""Has `resize_token_embeddings` turn a quantized output head into a float one, so that new tokens can be trained."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import wrapt
from transformers import PreTrainedModel

from tritonark.nn import Int4Linear, _embedding


def _in_floats(head: Int4Linear) -> torch.nn.Linear:
    floats = torch.nn.Linear(head.in_features, head.out_features, bias=False, device="meta")
    floats.weight = torch.nn.Parameter(head.weight.dequantize(head.weight.dtype))
    floats.register_parameter("bias", head.bias)
    return floats


@wrapt.patch_function_wrapper(PreTrainedModel, "resize_token_embeddings")
def _resize(resize: Callable[..., Any], model: Any, arguments: Any, keywords: Any) -> Any:
    """With no size, transformers' method only returns the embedding."""
    sizes = *arguments[:2], keywords.get("new_num_tokens"), keywords.get("pad_to_multiple_of")
    if any(size is not None for size in sizes) and type(head := model.get_output_embeddings()) is Int4Linear:
        model.set_output_embeddings(floats := _in_floats(head))
        for layer in model.modules():
            if isinstance(layer, _embedding.TiedEmbedding):
                _embedding.untie(layer, floats.weight)
    return resize(*arguments, **keywords)
