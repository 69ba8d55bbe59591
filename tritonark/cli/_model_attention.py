"""Finds the kinds of attention in a transformers model, by passing a few tokens through it on the meta device."""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, NamedTuple

import torch

from tritonark.attention._shape import _mask_axes
from tritonark.autotune import _cache
from tritonark.models import _layers

SIZES = ("heads", "kv_heads", "head_dim", "value_dim")
_WATCHER = "tritonark_shapes"
_TOKENS = {"input_ids": 3, "decoder_input_ids": 2}


class Mask(NamedTuple):
    axes: str | None = None  # what it varies with, or None for no mask
    is_float: bool = False


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    decodes: bool
    crosses: bool  # from a decoder to an encoder
    causal: bool  # as the kernel is told: beside a dense mask it is not
    window: int | None
    masks: tuple[Mask, ...]  # that it may be given for a prompt
    step_masks: tuple[Mask, ...]  # and for one query
    softcap: bool
    sinks: bool


def attentions_of(model: Any, padded: bool) -> list[Attention]:
    """`model` is of no use for running afterwards."""
    import transformers

    for module in model.modules():
        if _layers.are_experts(module):  # routing needs values
            module.forward = lambda x, *_, **__: x
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = _WATCHER
    found: list[Attention] = []
    transformers.AttentionInterface.register(_WATCHER, functools.partial(_watch, found, padded))
    transformers.AttentionMaskInterface.register(_WATCHER, _mask)
    if not (_passes(model) and found):
        _cache.warn("cannot tell this model's attention from its config; list it with tritonark.autotune.record")
    return list(dict.fromkeys(found))


def _passes(model: Any) -> bool:
    """With neither a cache nor a padding mask, transformers would read positions, which have no values here."""
    taken = inspect.signature(model.forward).parameters
    with torch.device("meta"), torch.no_grad():
        tokens = {name: torch.zeros(1, length, dtype=torch.int64) for name, length in _TOKENS.items() if name in taken}
        for more in ({"use_cache": True}, {"attention_mask": torch.ones(1, _TOKENS["input_ids"], dtype=torch.int64)}):
            with contextlib.suppress(Exception):
                model(**tokens, **{name: value for name, value in more.items() if name in taken})
                return True
    return False


def _mask(*, q_length: int, kv_length: int, config: Any, **options: Any) -> torch.Tensor:
    """Of the kind that our attention would get for one unpadded prompt."""
    from transformers.masking_utils import causal_mask_function

    from tritonark.integrations.transformers import _lazy_mask, _mask_rules, _patterns, _traits

    dtype = torch.bool if _traits.is_like_sdpa(type(config).__module__) else options.get("dtype", torch.float32)
    rule = None if options.get("use_vmap") else _mask_rules.rule_of(options.get("mask_function", causal_mask_function))
    if rule is None:
        return torch.empty(1, 1, q_length, kv_length, dtype=dtype)
    chunk = next((index.chunk for index in rule.same), None)
    pattern = _patterns.Pattern(1, q_length, kv_length, 0, rule.left, rule.right, chunk=chunk, origins=(0,))
    return _lazy_mask.lazy_mask(pattern, dtype, "meta")


def _watch(
    found: list[Attention],
    padded: bool,
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *_: Any,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    from tritonark.integrations.transformers._attention import pattern_or_mask

    pattern, dense = pattern_or_mask(module, attention_mask, is_causal, q.transpose(1, 2), k.transpose(1, 2))
    padding = Mask("keys", attention_mask is not None and attention_mask.is_floating_point())
    masks: tuple[Mask, ...]
    step_masks: tuple[Mask, ...]
    if (given := dense if position_bias is None else position_bias) is not None:
        masks = step_masks = (Mask(_mask_axes(given, (*q.shape[:3], k.shape[2])), given.is_floating_point()),)
    else:  # one query gets transformers' own mask, or none if it sees every key
        masks = (Mask(), Mask("keys"))[: 1 + padded]
        hides = padded or padding.is_float or (pattern is not None and (pattern.left, pattern.chunk) != (None, None))
        step_masks = (Mask(), padding)[: 1 + hides]
    found.append(
        Attention(
            *(q.shape[1], k.shape[1], q.shape[3], v.shape[3]),
            decodes=bool(is_causal or getattr(module, "is_causal", is_causal is None)),
            crosses=q.shape[2] != k.shape[2],
            causal=pattern is not None and pattern.right == 0,
            window=None if pattern is None else pattern.left,
            masks=masks,
            step_masks=step_masks,
            softcap=options.get("softcap") is not None,
            sinks=options.get("s_aux") is not None,
        )
    )
    return v.new_empty(len(q), q.shape[2], q.shape[1], v.shape[3]), None
