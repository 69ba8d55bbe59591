"""The mask that transformers asks for, as a pattern where it has one, and else as transformers would make it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask, sdpa_mask
from transformers.utils.import_utils import is_tracing

from tritonark.integrations.transformers import _traits
from tritonark.integrations.transformers._lazy_mask import lazy_mask
from tritonark.integrations.transformers._mask_rules import Index, rule_of
from tritonark.integrations.transformers._patterns import Pattern


def mask(*arguments: Any, config: Any = None, **options: Any) -> Any:
    source = type(config).__module__
    if not _traits.calls_us(source):
        raise ValueError(
            f"{config.model_type} models compute attention by themselves, so attn_implementation cannot be "
            f"{config._attn_implementation!r}; leave it out"
        )
    like_sdpa, pattern = _traits.is_like_sdpa(source), _pattern(*arguments, **options)
    if pattern is None:
        return (sdpa_mask if like_sdpa else eager_mask)(*arguments, config=config, **options)
    limits = pattern.left, pattern.right, pattern.real, pattern.chunk, pattern.offsets
    if options.get("allow_is_bidirectional_skip") and all(limit is None for limit in limits):
        return None
    # Causality alone gets a mask too. Given None, Gemma 4 drops queries, and we could not tell where the rest lie.
    dtype = torch.bool if like_sdpa else options.get("dtype", torch.float32)
    return lazy_mask(pattern, dtype, options.get("device", "cpu"))


def _pattern(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    *_: Any,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **__: Any,
) -> Pattern | None:
    """One query's dense mask is small already. `use_vmap` marks a function that is not transformers' own."""
    probe = torch.empty(0, device=device)
    has_values = not (is_tracing(probe) or probe.is_meta)
    if q_length <= 1 or use_vmap or not (has_values or is_dynamo_compiling()):
        return None
    if isinstance(q_offset, torch.Tensor) and not has_values:
        return None
    if attention_mask is not None and (attention_mask.ndim != 2 or len(attention_mask) != batch_size):
        return None
    if (rule := rule_of(mask_function)) is None:
        return None
    if rule.also_where is not None and not (has_values and (rule.also_where < 0).all()):
        return None

    shift = (int(q_offset) if isinstance(q_offset, torch.Tensor) else q_offset) - kv_offset
    pattern = Pattern(batch_size, q_length, kv_length, shift, rule.left, rule.right)
    if any(index.table is not None for index in rule.same):
        is_packed = attention_mask is None and q_length == kv_length and shift == kv_offset == 0
        return _packed(pattern, rule.same, has_values) if is_packed else None
    if rule.by_table or rule.only_where is not None or len(rule.same) > 1:
        return None
    if attention_mask is not None:
        pattern = _padded(pattern, attention_mask, kv_offset, has_values)
    return _chunked(pattern, rule.same[0], kv_offset, has_values) if rule.same else pattern


def _padded(pattern: Pattern, attention_mask: torch.Tensor, kv_offset: int, has_values: bool) -> Pattern:
    """A static cache's unused keys count as padding, but causality hides them already."""
    padded: Any = prepare_padding_mask(attention_mask, pattern.keys, kv_offset)
    real = padded[:, kv_offset : kv_offset + pattern.keys].bool()
    end = pattern.keys if pattern.right is None else max(pattern.shift + pattern.queries + pattern.right, 0)
    return pattern if has_values and real[:, :end].all() else pattern._replace(real=real)


def _chunked(pattern: Pattern, index: Index, kv_offset: int, has_values: bool) -> Pattern | None:
    """Chunks start after a row's left padding."""
    assert index.origins is not None and index.chunk is not None
    if has_values:
        origins = index.origins.tolist()
    elif pattern.real is None:
        origins = [0] * pattern.batch
    else:
        return pattern if pattern.right == 0 and kv_offset + pattern.shift + pattern.queries <= index.chunk else None
    return pattern._replace(chunk=index.chunk, origins=tuple(origin - kv_offset for origin in origins))


def _packed(pattern: Pattern, same: tuple[Index, ...], has_values: bool) -> Pattern | None:
    """`position_ids` count up within a sequence, so the band is the same in them as in places."""
    starts = None
    for index in same:
        if index.table is None:
            return None
        values = index.table if index.origins is None else index.table - index.origins[:, None]
        changes = (values if index.chunk is None else values // index.chunk).diff() != 0
        starts = changes if starts is None else starts | changes
    assert starts is not None
    offsets = F.pad(F.pad(starts, (1, 0), value=True).flatten(), (0, 1), value=True).nonzero()[:, 0]
    return pattern._replace(offsets=offsets, longest=int(offsets.diff().max()) if has_values else pattern.keys)
