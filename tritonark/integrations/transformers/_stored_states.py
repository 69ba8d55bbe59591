"""Keys and values that attention reads from their quantized pages, and that are floats to whatever else reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tritonark.attention._cache import KVCache
from tritonark.attention._paged import sageattn_paged
from tritonark.integrations.transformers._lazy_mask import NEED_NO_ELEMENTS
from tritonark.models.decoder._store import PAGE, Store


class Stretch(NamedTuple):
    """The same run of positions of each sequence."""

    pages: KVCache
    table: Tensor
    skipped: int  # rows of the first page
    keys: int

    def read(self, which: int) -> Tensor:
        slots = (self.table[..., None].long() * PAGE + torch.arange(PAGE, device=self.table.device)).flatten(1)
        return self.pages._read(which, slots[:, self.skipped :][:, : self.keys]).to(self.pages.dtype).transpose(1, 2)

    def attend(self, q: Tensor, real: Tensor | None, **options: Any) -> Tensor:
        """From and to [batch, query, head, channel]. `real` is bool, and broadcasts to [batch, key]."""
        (batch, queries), device = q.shape[:2], q.device
        if real is not None or self.skipped:
            real = torch.ones((), dtype=torch.bool, device=device) if real is None else real
            real = F.pad(real.expand(batch, self.keys), (self.skipped, 0))
        seqlens = torch.full([batch], self.skipped + self.keys, dtype=torch.int32, device=device)
        starts = None if queries == 1 else torch.arange(batch + 1, dtype=torch.int32, device=device) * queries
        rows = q.flatten(0, 1).to(self.pages.dtype)
        out: Tensor = sageattn_paged(rows, self.pages, self.table, seqlens, starts, queries, key_mask=real, **options)
        return out.view(batch, queries, *out.shape[1:])


class StoredStates(Tensor):
    """[batch, head, key, channel]."""

    stretch: Stretch
    which: int  # 0 for K, 1 for V
    elements: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in NEED_NO_ELEMENTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if func is F.scaled_dot_product_attention and (out := _sdpa(*args, **kwargs)) is not None:
            return out
        args, kwargs = tree_map_only(StoredStates, floats_of, (args, kwargs))
        return func(*args, **kwargs)


def floats_of(states: Tensor) -> Tensor:
    if not isinstance(states, StoredStates):
        return states
    if states.elements is None:
        states.elements = states.stretch.read(states.which)
    return states.elements


def stored_states(store: Store, start: int) -> tuple[Tensor, Tensor]:
    column, skipped = divmod(start - store.first, PAGE)
    pages, keys = store.pages, store.length - start
    stretch, pair = Stretch(pages, store.table()[:, column:], skipped, keys), []
    for which, dim in enumerate(pages._dims):
        placeholder = torch.zeros((), dtype=pages.dtype, device=pages.device)
        states = placeholder.expand(store.batch, pages._stored.k_pages.shape[2], keys, dim).as_subclass(StoredStates)
        states.stretch, states.which, states.elements = stretch, which, None
        pair.append(states)
    return pair[0], pair[1]


def stretch_of(k: Tensor, v: Tensor) -> Stretch | None:
    """If they are one layer's K and V, and nothing else has touched them."""
    if not (isinstance(k, StoredStates) and isinstance(v, StoredStates)):
        return None
    is_pair = k.stretch is v.stretch and (k.which, v.which) == (0, 1)
    return k.stretch if is_pair and k.elements is None and v.elements is None else None


def as_key_mask(mask: Tensor) -> Tensor | None:
    """[batch, key], if a mask [batch, head, query, key] does nothing but hide keys from all."""
    if mask.ndim != 4 or mask.shape[1:3] != (1, 1):
        return None
    if mask.dtype == torch.bool:
        return mask[:, 0, 0]
    seen = mask[:, 0, 0] == 0
    return seen if (seen | (mask[:, 0, 0] <= torch.finfo(mask.dtype).min)).all() else None


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """For queries that all see the same keys, as when decoding. None for any other call."""
    real = None if attn_mask is None else as_key_mask(attn_mask)
    if not (stretch := stretch_of(key, value)) or dropout_p or is_causal or (real is None) != (attn_mask is None):
        return None
    if query.ndim != 4 or len(query) != len(key) or query.requires_grad:
        return None
    if not (enable_gqa or query.shape[1] == key.shape[1]):
        return None
    return stretch.attend(query.transpose(1, 2), real, is_causal=False, sm_scale=scale).transpose(1, 2)
