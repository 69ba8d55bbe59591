"""`QuantizedCache`, and the layers that it and `optimize` put in a `DynamicCache`."""

from __future__ import annotations

from typing import Any, cast

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tritonark.attention._cache import KVDtype, kv_bits_of
from tritonark.integrations.transformers._stored_states import stored_states
from tritonark.models.decoder._store import Store, take_mean

REPLACEABLE = (DynamicLayer, DynamicSlidingWindowLayer)


class PagedLayer(Store, DynamicLayer):
    """Behaves as the empty layer that it replaces. It grows in place, so `keys` and `values` cannot be assigned."""

    def __init__(self, like: Any, kv_dtype: KVDtype, keeps_all: bool = False) -> None:
        Store.__init__(self, getattr(like, "sliding_window", None), kv_dtype, keeps_all)
        self.is_sliding, self.record_past = like.is_sliding, getattr(like, "record_past", False)
        if self.is_sliding:
            self.sliding_window, self._sliding_window_tensor = self.window, torch.tensor(self.window, device="cpu")

    @property
    def is_initialized(self) -> bool:  # type: ignore[override]
        return self.pages is not None

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._states(0 if self.keeps_all else self.oldest_seen)[0] if self.length else None

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._states(0 if self.keeps_all else self.oldest_seen)[1] if self.length else None

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        device: torch.device = self.pages.device
        return device

    def _states(self, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        if self.kv_dtype:
            return stored_states(self, start)
        k, v = self.rows(start, self.length)
        return k, v

    def as_stock(self) -> DynamicLayer:
        """transformers' own layer with a copy of these tokens, through which gradients can pass."""
        is_full = self.window is None or self.keeps_all
        layer: Any = DynamicLayer() if is_full else DynamicSlidingWindowLayer(self.get_max_length())
        if not is_full:
            layer.record_past = self.record_past
        if self.length:
            layer.update(*self._states(self.needed))
        if not is_full:
            layer.cumulative_length = self.length
        return cast(DynamicLayer, layer)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        self.open(batch, heads, (dim, value_states.shape[3]), value_states.dtype, key_states.device)

    @torch.compiler.disable
    def update(self, k: torch.Tensor, v: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """A prompt attends to its own keys and values, before they are rounded."""
        (batch, heads, count, dim), past, start = k.shape, self.length, self.oldest_seen
        if not past:
            self.lazy_initialization(k, v)
        elif (given := (batch, heads, dim, v.shape[3], v.dtype, k.device)) != self.form:
            raise ValueError(
                f"this cache holds a batch, heads, head dims, dtype and device of {self.form}, and was given {given}; "
                "use a new one, or call reset"
            )
        self.reserve(count)
        if self.kv_dtype:
            new_k, new_v = (x.detach().to(v.dtype).transpose(1, 2).flatten(0, 1) for x in (k, v))
            if not past:
                take_mean(new_k, None, self.pages._stored.k_mean)
            self.pages.write(new_k, new_v, self.slots(past, past + count).flatten())
        else:
            for rows, new in zip(self.rows(past, past + count), (k, v), strict=True):
                rows.copy_(new.detach())
        self.length += count
        if not past:
            return k, v
        keys, values = self._states(start)
        is_view, has_gradient = not self.kv_dtype, k.requires_grad or v.requires_grad
        if torch.is_grad_enabled() and (has_gradient or is_view):  # autograd must save no view of the pages
            return torch.cat([keys[:, :, :-count], k], 2), torch.cat([values[:, :, :-count], v], 2)
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length - self.oldest_seen, self.oldest_seen

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return -1 if self.window is None else self.window

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def reset(self) -> None:
        self.clear()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop was given {tokens_to_remove}; it takes the tokens to remove, as a negative number")
        self.forget(-int(tokens_to_remove))

    def batch_select_indices(self, indices: Any) -> None:
        if self.length:
            chosen = indices.to(self.device) if isinstance(indices, torch.Tensor) else indices
            self.select(torch.arange(self.batch, device=self.device)[chosen])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.batch).repeat_interleave(repeats))


class QuantizedCache(DynamicCache):
    """A cache for `generate` that holds keys and values in 8 or 4 bits. It takes `k_mean` from the prompt.

    Args:
        config: the model's.
        kv_dtype: "int8", "int4", or a pair of those two for K and V. None keeps floats.
    """

    def __init__(self, config: Any, kv_dtype: KVDtype = "int8") -> None:
        kv_bits_of(kv_dtype)
        if getattr(config, "is_encoder_decoder", False):
            raise ValueError(f"config is for {config.model_type}, which has an encoder; it must be a decoder's alone")
        super().__init__(config=config)
        for index, layer in enumerate(self.layers):
            if type(layer) in REPLACEABLE:
                self.layers[index] = PagedLayer(layer, kv_dtype)
            elif isinstance(layer, CacheLayerMixin):
                raise ValueError(
                    f"config gives layer {index} a {type(layer).__name__}; only full and sliding attention can be "
                    "quantized, so use the model's own cache"
                )

    @property
    def nbytes(self) -> int:
        """Of the keys and values that it holds, without the room to grow."""
        stores = [layer for layer in self.layers if isinstance(layer, Store) and layer.length]
        return sum(x.nbytes for store in stores for x in store.rows(store.oldest_seen, store.length))
