"""Finds the kinds of attention in a transformers model, by passing a few tokens through it on the meta device."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, NamedTuple

import torch

from tritonark.autotune import _cache
from tritonark.models import _layers

SIZES = ("heads", "kv_heads", "head_dim", "value_dim")
_WATCHER = "tritonark_shapes"


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool
    crosses: bool  # from a decoder to an encoder
    biased: bool
    window: int | None


def attentions_of(model: Any) -> list[Attention]:
    """`model` is of no use for running afterwards."""
    import transformers

    found: dict[Attention, None] = {}

    def watch(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any, **options: Any) -> Any:
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        sizes, biased = (q.shape[1], k.shape[1], q.shape[3], v.shape[3]), options.get("position_bias") is not None
        found[Attention(*sizes, bool(causal), q.shape[2] != k.shape[2], biased, _window(module, options))] = None
        return v.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]), None

    transformers.AttentionInterface.register(_WATCHER, watch)  # with no mask function, so that none is made
    for module in model.modules():
        if _layers.are_experts(module):  # routing needs values
            module.forward = lambda x, *_, **__: x
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = _WATCHER
    tokens = {"input_ids": 3, "decoder_input_ids": 2}
    taken, finished = inspect.signature(model.forward).parameters, False
    with contextlib.suppress(Exception), torch.device("meta"), torch.no_grad():
        model(**{name: torch.zeros(1, length, dtype=torch.int64) for name, length in tokens.items() if name in taken})
        finished = True
    if not (finished and found):
        _cache.warn("cannot tell this model's attention from its config; list it with tritonark.autotune.record")
    return list(found)


def _window(module: Any, options: dict[str, Any]) -> int | None:
    """Some models tell it only to their mask."""
    config = getattr(module, "config", None)
    return options.get("sliding_window", getattr(config, "sliding_window", None)) or None
