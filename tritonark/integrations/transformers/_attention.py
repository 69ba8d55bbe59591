"""`sageattn` as one of transformers' attention implementations. Padding, windows and packing all arrive in the mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations.sdpa_attention import create_position_bias_mask

from tritonark.attention import sageattn, sageattn_varlen
from tritonark.common._autocast import autocast
from tritonark.integrations.transformers import _batching, _traits
from tritonark.integrations.transformers._lazy_mask import LazyMask, dense, is_untouched
from tritonark.integrations.transformers._masks import mask
from tritonark.integrations.transformers._patterns import Pattern
from tritonark.integrations.transformers._stored_states import Stretch, as_key_mask, stretch_of

__all__ = ["attention_in", "mask"]

QK_DTYPES = {"tritonark": "int8", "tritonark_int4": "int4"}
_UNSERVED = ("head_mask", "indices", "block_indices")
_INSTEAD = "use attn_implementation='eager'"
_Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # Q, K and V as [batch, length, heads, head dim]
_Results = tuple[torch.Tensor, torch.Tensor]  # the output likewise, and the LSE


def attention_in(qk_dtype: str | None) -> Callable[..., tuple[torch.Tensor, None]]:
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
        if _batching.is_batched(options):
            _check(dropout, None, options)
            return _batching.attend(query, key, value, scaling, position_bias, options), None
        if (stretch := stretch_of(key, value)) and position_bias is None and options.get("sinks") is None:
            _check(dropout, None, options)
            if (stored := _on_pages(query, stretch, attention_mask, scaling, options)) is not None:
                return stored, None
        if len(query) == 1 != len(key):  # learned queries, shared by a batch
            query = query.expand(len(key), -1, -1, -1)
        q, k, v = [autocast(x).transpose(1, 2) for x in (query, key, value)]
        pattern, attention_mask = pattern_or_mask(module, attention_mask, is_causal, q, k)
        _check(dropout, pattern, options)

        # A sink is one more score, whose value is zero. There is one for each head, or for each query of each head.
        head_sinks = None if options.get("s_aux") is None else options["s_aux"].flatten()
        shared: dict[str, Any] = {"sm_scale": scaling, "qk_dtype": qk_dtype, "return_lse": True}
        shared |= {"softcap": options.get("softcap"), "sinks": head_sinks}
        results = None if pattern is None else _by_pattern((q, k, v), pattern, position_bias, shared)
        if results is None:
            attention_mask = attention_mask if pattern is None else pattern.dense(q.device)
            results = sageattn(q, k, v, "NHD", attn_mask=_biased(attention_mask, position_bias, q, k), **shared)
        out, lse = results
        if head_sinks is None and (sinks := options.get("sinks")) is not None:
            out = (out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)).to(out.dtype)
        return out, None

    return attention


def _on_pages(
    query: torch.Tensor, stretch: Stretch, mask: torch.Tensor | None, scale: float | None, options: dict[str, Any]
) -> torch.Tensor | None:
    """None where the mask is more than padding and a causal window."""
    (batch, _, queries, _), real, left = query.shape, None, None
    if isinstance(mask, LazyMask):
        pattern = mask.pattern
        plain = Pattern(batch, queries, stretch.keys, stretch.keys - queries, pattern.left, 0)
        if not is_untouched(mask) or pattern.offsets is not None or pattern._replace(real=None) != plain:
            return None
        real, left = pattern.real, pattern.left
    elif queries != 1 or (mask is not None and (real := as_key_mask(mask)) is None):
        return None
    if query.requires_grad or batch != len(stretch.table):
        return None
    sinks = None if options.get("s_aux") is None else options["s_aux"].flatten()
    scores = {"sm_scale": scale, "softcap": options.get("softcap"), "sinks": sinks}
    return stretch.attend(query.transpose(1, 2), real, window_size=(left, 0), **scores)


def pattern_or_mask(
    module: torch.nn.Module, given: torch.Tensor | None, is_causal: bool | None, q: torch.Tensor, k: torch.Tensor
) -> tuple[Pattern | None, torch.Tensor | None]:
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    if given is None:
        if is_causal is None:
            is_causal = _traits.is_like_sdpa(type(module).__module__) and getattr(module, "is_causal", True)
        # Causal with more keys than queries is a static cache that was empty: the last keys are unused.
        return Pattern(batch, queries, keys, 0, right=0 if is_causal and queries != 1 else None), None
    if not isinstance(given, LazyMask):
        return None, given
    pattern = given.pattern
    if is_untouched(given) and pattern.batch == batch and pattern.queries == queries and pattern.keys == keys:
        return pattern, None
    return None, dense(given)


def _check(dropout: float, pattern: Pattern | None, options: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(f"dropout is {dropout}, and tritonark's attention is for inference; call model.eval()")
    if options.get("output_attentions"):
        raise ValueError(f"output_attentions is set, but tritonark never forms the attention weights; {_INSTEAD}")
    for name in _UNSERVED:
        if options.get(name) is not None:
            raise ValueError(f"this model passes {name}, which tritonark's attention does not compute; {_INSTEAD}")
    is_one_sequence = pattern is not None and pattern.offsets is None and pattern.real is None
    if is_one_sequence and (offsets := options.get("cu_seq_lens_q")) is not None and len(offsets) > 2:
        raise ValueError(
            "cu_seq_lens_q marks packed sequences, but no mask keeps them apart; pass position_ids that start again "
            "with each sequence, and use_cache=False"
        )


def _biased(seen: torch.Tensor | None, bias: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor) -> Any:
    return seen if bias is None else create_position_bias_mask(bias, seen, False, q.transpose(1, 2), k.transpose(1, 2))


def _by_pattern(qkv: _Tensors, pattern: Pattern, bias: torch.Tensor | None, shared: dict[str, Any]) -> _Results | None:
    """None where the ops' options cannot express it."""
    if pattern.offsets is not None:
        return _packed(qkv, pattern, shared) if bias is None and pattern.queries == pattern.keys else None
    if pattern.chunk is not None:
        is_causal = pattern.right == 0 and pattern.left is None and 0 <= pattern.shift <= pattern.keys - pattern.queries
        return _chunked(qkv, pattern, shared) if bias is None and is_causal and pattern.queries else None
    return _banded(qkv, pattern, bias, shared)


def _banded(qkv: _Tensors, pattern: Pattern, bias: torch.Tensor | None, shared: dict[str, Any]) -> _Results | None:
    """Leaves out the keys after the last query's band. The window is then told from the bottom right's diagonal."""
    (q, k, v), left, right = qkv, pattern.left, pattern.right
    first, end, diagonal_end = 0, pattern.keys, pattern.shift + pattern.queries
    if right is not None:
        end = min(end, diagonal_end + right)
    if pattern.queries == 1:  # it sees all that remain, as when decoding
        first, left, right = 0 if left is None else max(pattern.shift - left, 0), None, None
    left = None if left is None else left + end - diagonal_end
    right = None if right is None else right - end + diagonal_end
    if end < first or (left is not None and left < 0):
        return None
    if first != 0 or end != pattern.keys:
        k, v, pattern = k[:, first:end], v[:, first:end], pattern.of_keys(first, end)
        bias = bias if bias is None or bias.shape[-1] == 1 else bias[..., first:end]
    real = None if pattern.real is None else pattern.real[:, None, None]
    band: dict[str, Any] = {"window_size": (left, right), "causal_align": "bottom_right"}
    results: _Results = sageattn(q, k, v, "NHD", attn_mask=_biased(real, bias, q, k), **band, **shared)
    return results


def _packed(qkv: _Tensors, pattern: Pattern, shared: dict[str, Any]) -> _Results:
    (q, k, v), rows = [x.flatten(0, 1) for x in qkv], (pattern.batch, pattern.queries)
    offsets, longest = pattern.offsets, pattern.longest
    assert offsets is not None
    options: dict[str, Any] = {"window_size": (pattern.left, pattern.right), "causal_align": "bottom_right", **shared}
    out, lse = sageattn_varlen(q, k, v, offsets, offsets, longest, longest, **options)
    return out.unflatten(0, rows), lse.unflatten(1, rows).transpose(0, 1)


def _chunked(qkv: _Tensors, pattern: Pattern, shared: dict[str, Any]) -> _Results:
    """A causal call for each chunk, and for each row too if their chunks start apart."""
    together = all(origin == pattern.origins[0] for origin in pattern.origins)
    groups = [slice(None)] if together else [slice(row, row + 1) for row in range(pattern.batch)]
    results = [_chunks_of(qkv, pattern, rows, shared) for rows in groups]
    return _joined([out for out, _ in results], 0), _joined([lse for _, lse in results], 0)


def _chunks_of(qkv: _Tensors, pattern: Pattern, rows: slice, shared: dict[str, Any]) -> _Results:
    assert pattern.chunk is not None
    (q, k, v), shift, outs, lses = [x[rows] for x in qkv], pattern.shift, [], []
    start = shift - (shift - pattern.origins[rows][0]) % pattern.chunk
    while start < shift + pattern.queries:
        end = min(start + pattern.chunk, shift + pattern.queries)
        queries, keys = slice(max(start - shift, 0), end - shift), slice(max(start, 0), end)
        real = None if pattern.real is None else pattern.real[rows, None, None, keys]
        out, lse = sageattn(
            q[:, queries], k[:, keys], v[:, keys], "NHD", True, attn_mask=real, causal_align="bottom_right", **shared
        )
        outs.append(out)
        lses.append(lse)
        start += pattern.chunk
    return _joined(outs, 1), _joined(lses, 2)


def _joined(parts: list[torch.Tensor], axis: int) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
