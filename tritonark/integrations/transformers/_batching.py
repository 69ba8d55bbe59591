"""Our attention under transformers' continuous batching, which knows only its own implementations by name.

A batch in which every request decodes comes with the engine's pages and a block table. In any other, and in every
batch of a model with sliding windows, the engine gathers each request's keys. Neither is quantized, so that a request's
result does not depend on how its prompt was cut.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F

from tritonark.attention import sageattn_varlen
from tritonark.attention._cache import KVCache
from tritonark.attention._paged import sageattn_paged
from tritonark.integrations._on_import import wrap_on_import

_PACKAGE = "transformers.generation.continuous_batching"


def is_batched(options: dict[str, Any]) -> bool:
    return "write_index" in options


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float | None,
    bias: torch.Tensor | None,
    options: dict[str, Any],
) -> torch.Tensor:
    """From [1, head, row, channel] to [1, row, head, channel]."""
    if bias is not None or options.get("sinks") is not None:
        raise ValueError("this model biases its scores, which tritonark cannot do in continuous batching; use 'eager'")
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    starts, key_starts, window = options["cu_seq_lens_q"], options["cu_seq_lens_k"], options.get("sliding_window")
    shared: dict[str, Any] = {"sm_scale": scale, "softcap": options.get("softcap"), "sinks": options.get("s_aux")}
    shared["window_size"] = None if window is None else (window - 1, 0)
    if (table := options.get("block_table")) is None:
        longest = options["max_length_q"], options["max_length_k"]
        gathered: torch.Tensor = sageattn_varlen(
            q, k, v, starts, key_starts, *longest, True, qk_dtype=None, causal_align="bottom_right", **shared
        )
        return gathered.unsqueeze(0)
    cache, seqlens = KVCache(options["k_cache"], options["v_cache"]), key_starts.diff()
    last = (seqlens[:, None] - 1).clamp(min=0).long()
    slots = (table.gather(1, last // cache.page_size) * cache.page_size + last % cache.page_size)[:, 0]
    cache.write(k, v, F.pad(slots.where(seqlens > 0, -1), (0, len(k) - len(slots)), value=-1))  # a batch may be padded
    out: torch.Tensor = sageattn_paged(q, cache, table, seqlens, starts, 1, **shared)
    return out.unsqueeze(0)


def admit(names: Collection[str]) -> None:
    """Has the engine and `transformers serve` take these implementations, once they are imported."""

    def keep(switch: Callable[..., None], _manager: Any, arguments: Any, keywords: Any) -> None:
        model = arguments[0] if arguments else keywords["model"]
        if model.config._attn_implementation not in names:
            switch(*arguments, **keywords)

    def use_block_table(ensure: Callable[..., None], _: Any, arguments: Any, keywords: Any) -> None:
        from transformers.generation.continuous_batching import initialization as engine

        config = arguments[0]
        kinds = engine.group_layers_by_attn_type(config)  # type: ignore[attr-defined]
        if config._attn_implementation not in names or set(kinds) != {"full_attention"}:
            ensure(*arguments, **keywords)

    def validate(check: Callable[[], None], loader: Any, *_: Any) -> None:
        loader._tritonark = attend  # the model's process unpickles the loader, and so imports us
        name = loader.attn_implementation
        loader.attn_implementation = None if name in names else name
        try:
            check()
        finally:
            loader.attn_implementation = name

    wrap_on_import(f"{_PACKAGE}.continuous_api", "ContinuousBatchingManager.switch_to_cb_friendly_attn", keep)
    wrap_on_import(f"{_PACKAGE}.initialization", "ensure_block_table_is_available", use_block_table)
    wrap_on_import("transformers.cli.serving.model_manager", "ModelLoader._validate_args", validate)
