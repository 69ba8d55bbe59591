"""`sageattn` as one of transformers' attention implementations. Padding, windows and packing all arrive in the mask."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.sdpa_attention import create_position_bias_mask
from transformers.masking_utils import eager_mask, sdpa_mask

from tritonark.attention import sageattn
from tritonark.attention._sdpa import autocast

_UNSERVED = ("softcap", "head_mask", "indices", "block_indices")
_INSTEAD = "use attn_implementation='eager'"


@functools.cache
def _traits_of(source: str) -> tuple[bool, bool]:
    """Whether the models of a source file call a registered attention, and whether they expect SDPA's masks.

    transformers accepts a registered name for any model. One that computes attention by itself would ignore the name,
    and misread those masks. A file that we cannot see gets the benefit of the doubt.
    """
    if (module := sys.modules.get(source.replace(".configuration_", ".modeling_"))) is None:
        return True, True
    classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
    supports = [x._supports_sdpa for x in classes if hasattr(x, "_supports_sdpa")]
    has_attention = any("Attention" in x.__name__ for x in classes)
    return hasattr(module, "ALL_ATTENTION_FUNCTIONS") or not has_attention, any(supports) or not supports


@torch.compiler.assume_constant_result
def _traits(source: str) -> tuple[bool, bool]:
    return _traits_of(source)


def mask(*arguments: Any, config: Any = None, **options: Any) -> Any:
    calls_us, like_sdpa = _traits(type(config).__module__)
    if not calls_us:
        raise ValueError(
            f"{config.model_type} models compute attention by themselves, so attn_implementation cannot be "
            f"{config._attn_implementation!r}; leave it out"
        )
    return (sdpa_mask if like_sdpa else eager_mask)(*arguments, config=config, **options)


def _check(dropout: float, attention_mask: torch.Tensor | None, options: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(f"dropout is {dropout}, and tritonark's attention is for inference; call model.eval()")
    if options.get("output_attentions"):
        raise ValueError(f"output_attentions is set, but tritonark never forms the attention weights; {_INSTEAD}")
    for name in _UNSERVED:
        if options.get(name) is not None:
            raise ValueError(f"this model passes {name}, which tritonark's attention does not compute; {_INSTEAD}")
    if attention_mask is None and (offsets := options.get("cu_seq_lens_q")) is not None and len(offsets) > 2:
        raise ValueError(
            "cu_seq_lens_q marks packed sequences, but no mask keeps them apart; pass position_ids that start again "
            "with each sequence, and use_cache=False"
        )


def attention_in(qk_dtype: str) -> Callable[..., tuple[torch.Tensor, None]]:
    def attention(
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        dropout: float = 0.0,
        scaling: float | None = None,
        is_causal: bool | None = None,
        position_bias: torch.Tensor | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """Takes [batch, heads, length, head dim] and returns [batch, length, heads, head dim]."""
        _check(dropout, attention_mask, options)
        if attention_mask is not None or query.shape[2] == 1:
            is_causal = False
        elif is_causal is None:
            is_causal = _traits(type(module).__module__)[1] and bool(getattr(module, "is_causal", True))
        if position_bias is not None:
            attention_mask = create_position_bias_mask(position_bias, attention_mask, is_causal, query, key)
        if len(query) == 1 != len(key):  # learned queries, shared by a batch
            query = query.expand(len(key), -1, -1, -1)

        q, k, v = [autocast(x).transpose(1, 2) for x in (query, key, value)]
        # Causal with more keys than queries and no mask is a static cache that was empty: the last keys are unused.
        out, lse = sageattn(
            q, k, v, "NHD", is_causal, scaling, True, qk_dtype=qk_dtype, attn_mask=attention_mask,
            causal_align="top_left",
        )  # fmt: skip
        # A sink is one more score, whose value is zero. There is one for each head, or for each query of each head.
        sinks = options.get("sinks") if options.get("s_aux") is None else options["s_aux"].view(-1, 1, 1)
        if sinks is not None:
            out = (out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(out.dtype)
        return out, None

    return attention
