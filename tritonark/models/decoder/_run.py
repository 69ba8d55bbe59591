"""Runs consecutive decoder layers as one plan."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tritonark.common._sizes import round_up
from tritonark.kernels._calls import DECODE_QUERIES, KEYS_STEP
from tritonark.models.decoder._binding import Angles, Binding, Stack, kind_of
from tritonark.models.decoder._store import Store


class Run:
    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self._token = object()  # stands for this in a cache, which must not keep a model's weights alive

    def fits(self, stores: Sequence[Store], batch: int, dtype: torch.dtype) -> bool:
        """Whether they are what these layers would have made, in step with each other."""
        states = [(x.length, x.first, x.capacity, x.needed, x.record_past) for x in stores]
        for layer, store, state, leader in zip(self.stack.layers, stores, states, self.stack.leaders, strict=True):
            attention = layer.attention
            if store.window != attention.window or state != states[leader] or store.length != stores[0].length:
                return False
            form = batch, attention.kv_heads, attention.dim, attention.dim, dtype, self.stack.watch.device
            if store.length and store.form != form:
                return False
        return True

    def __call__(
        self,
        hidden: torch.Tensor,
        angles: Sequence[Angles],
        stores: Sequence[Store],
        mask: torch.Tensor | None,
        qk_bits: int,
        weights: list[torch.Tensor],
    ) -> torch.Tensor:
        """From and to [batch, token, channel].

        Args:
            angles, stores: each layer's. There may be no stores; any must be ones that it `fits`.
            mask: [batch, every position], which is zero for padding.
            weights: the watch's tensors.
        """
        (batch, tokens, _), past = hidden.shape, stores[0].length if stores else 0
        for layer, store in zip(self.stack.layers, stores, strict=False):
            if not past:
                store.open(batch, layer.attention.kv_heads, (layer.attention.dim,) * 2, hidden.dtype, hidden.device)
            store.reserve(tokens)

        kind = kind_of(hidden, angles, stores, mask is not None, qk_bits)
        key = self._token, kind, hidden.shape, round_up(past + tokens, KEYS_STEP), [store.pages for store in stores]
        if stores and stores[0].binding and stores[0].binding[0] == key:
            binding: Binding = stores[0].binding[1]
        else:
            with torch.inference_mode(False):
                binding = Binding(self.stack, kind, hidden, stores)
        out = binding(hidden, angles, stores, mask, weights)
        for store in stores:
            store.length += tokens
        if stores:
            stores[0].binding = (key, binding) if tokens <= DECODE_QUERIES else None
        return out
