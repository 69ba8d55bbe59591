"""Adds decoder layers to a plan. A row is one token of one sequence.

Attention reads the cache's pages. But a prompt attends to its own keys as `sageattn` does, unless it is short and the
pages are floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tritonark.attention._cache import _Stored
from tritonark.attention._op import ATTENTION
from tritonark.kernels._buffers import Buffer, dense_strides
from tritonark.kernels._calls import UNLIMITED, AttentionCall, LinearCall, PagedCall, WriteCall
from tritonark.kernels._decoder import Heads, Norm, Residual, Rotary
from tritonark.kernels._interface import Kernels
from tritonark.kernels._plan import Plan
from tritonark.linear._op import in_layout
from tritonark.models.decoder._layer import Attention, Dense, Layer, Mixture
from tritonark.models.decoder._store import take_mean
from tritonark.moe._op import MOE


class Tables(NamedTuple):
    """Where the tokens lie, for all the layers whose caches have one shape."""

    block_table: Any
    seqlens: Any
    starts: Any  # None for one token of each sequence
    slots: Any  # of the new tokens
    key_mask: Any  # None without padding
    max_keys: int


class Place(NamedTuple):
    """What differs between the calls of one layer."""

    cos: Buffer
    sin: Buffer
    stored: _Stored | None  # None without a cache
    tables: Any


class Batch(NamedTuple):
    sequences: int
    tokens: int  # of each
    is_first: bool  # the caches hold nothing yet
    is_paged: bool
    real: Any  # of first tokens: bool [sequence, token], or None without padding
    qk_bits: int


def _shaped(x: Buffer, *shape: int) -> Buffer:
    """Of contiguous memory."""
    return replace(x, shape=shape, strides=dense_strides(shape))


def _by_slot(pages: Buffer) -> Buffer:
    """[slot, head, channel], for pages whose rows follow each other."""
    return replace(pages, shape=(pages.shape[0] * pages.shape[1], *pages.shape[2:]), strides=pages.strides[1:])


def _left_of(attention: Attention) -> int:
    return UNLIMITED if attention.window is None else attention.window - 1


class Steps:
    def __init__(self, plan: Plan, kernels: Kernels, batch: Batch, hidden: Buffer) -> None:
        self._plan, self._kernels, self._batch, self._hidden = plan, kernels, batch, hidden
        self._stream, self._x = plan.empty(*hidden.shape), self._rows(hidden.shape[1])
        self._checked: dict[int, Any] = {}

    def add(self, layers: Sequence[Layer], places: Sequence[Place], last_norm: Norm | None, out: Buffer) -> None:
        """From the hidden states to `out`, both [row, channel]."""
        plan, x, openings = self._plan, self._x, [*(layer.before_attention for layer in layers), last_norm]
        for layer, place in zip(layers, places, strict=True):
            if self._batch.is_paged and id(place.tables) not in self._checked:
                call = self._paged_call(layer.attention, place, _shaped(x, x.shape[0], 1, 1))
                self._checked[id(place.tables)] = self._kernels.check_pages(plan, call)
        self._add(Residual(_shaped(self._hidden, 1, *x.shape), None, 1.0, 1, self._stream, openings[0], x))
        for index, (layer, place) in enumerate(zip(layers, places, strict=True), 1):
            rest, inner = (layer.multiplier, 0, self._stream), layer.feed_forward
            with plan.temporary_scratch():
                branch = self._attention(layer.attention, place)
                self._add(Residual(branch, layer.after_attention, *rest, layer.before_feed_forward, x))
            with plan.temporary_scratch():
                branch = self._dense(inner) if isinstance(inner, Dense) else self._mixture(inner)
                target = out if index == len(layers) else x
                self._add(Residual(branch, layer.after_feed_forward, *rest, openings[index], target))

    def _add(self, residual: Residual) -> None:
        self._kernels.decoder.add_and_normalize(self._plan, residual)

    def _rows(self, *shape: int, dtype: torch.dtype | None = None) -> Buffer:
        return self._plan.empty(self._hidden.shape[0], *shape, dtype=dtype or self._hidden.dtype)

    def _project(self, x: Buffer, calls: Sequence[LinearCall], widths: Sequence[int] = ()) -> list[Buffer]:
        """One call's outputs are cut into `widths`, if there are any."""
        calls = [call._replace(x=x, weight=in_layout(self._plan, call.weight, self._kernels.layout)) for call in calls]
        parts = self._kernels.decoder.project(self._plan, calls)
        if len(parts) < len(widths):
            return [parts[0].narrow(2, sum(widths[:index]), width) for index, width in enumerate(widths)]
        return parts

    def _dense(self, dense: Dense) -> Buffer:
        inner = self._rows(width := dense.down.weight.format.inputs)
        gates, ups = self._project(self._x, dense.gate_and_up, (width, width))
        self._kernels.decoder.gate(self._plan, gates, ups, dense.gating, inner)
        return self._project(inner, [dense.down])[0]

    def _mixture(self, mixture: Mixture) -> Buffer:
        weights, ids = (self._rows(mixture.router.top, dtype=dtype) for dtype in (torch.float32, torch.int32))
        self._kernels.decoder.choose_experts(self._plan, self._x, mixture.router, weights, ids)
        call = mixture.experts._replace(x=self._x, topk_weights=weights, topk_ids=ids)
        out = self._plan.empty(*self._x.shape)
        MOE.bind(self._plan, self._kernels, call, {}, [out])
        return _shaped(out, 1, *out.shape)

    def _attention(self, attention: Attention, place: Place) -> Buffer:
        plan, stored, dim = self._plan, place.stored, attention.dim
        counts = attention.heads, attention.kv_heads, attention.kv_heads
        parts = self._project(self._x, attention.qkv, [heads * dim for heads in counts])
        q, out = self._rows(attention.heads, dim), self._rows(attention.heads, dim)
        if stored is not None and not stored.k_bits:  # floats go straight to their pages
            k, v, slots = _by_slot(stored.k_pages), _by_slot(stored.v_pages), place.tables.slots  # type: ignore[arg-type]
        else:
            k, v, slots = self._rows(attention.kv_heads, dim), self._rows(attention.kv_heads, dim), None
        norms = attention.q_norm, attention.k_norm, None
        heads = [Heads(*each) for each in zip(parts, norms, (q, k, v), (None, slots, slots), strict=True)]
        self._kernels.decoder.rotate_heads(plan, Rotary(heads[0], heads[1], heads[2], place.cos, place.sin))
        if stored is not None and stored.k_bits:
            if self._batch.is_first:
                plan.in_torch(take_mean, k, self._batch.real, stored.k_mean)
            self._kernels.write_pages(plan, WriteCall(k, v, place.tables.slots, *stored))

        if self._batch.is_paged:
            call, lse = self._paged_call(attention, place, q), plan.empty(attention.heads, q.shape[0])
            self._kernels.paged_attention(plan, call, self._checked[id(place.tables)], out, lse)
        else:
            self._attend_to_prompt(attention, (q, k, v), out, in_pages=slots is not None)
        return self._project(_shaped(out, out.shape[0], attention.heads * dim), [attention.output])[0]

    def _paged_call(self, attention: Attention, place: Place, q: Buffer) -> PagedCall:
        tables, stored = place.tables, place.stored
        assert stored is not None
        return PagedCall(
            *(q, tables.block_table, tables.seqlens, tables.starts, *stored, attention.dim, self._batch.tokens),
            *(attention.scale, _left_of(attention), 0, attention.softcap, attention.sinks),
            *(tables.key_mask, tables.max_keys),
        )

    def _attend_to_prompt(self, attention: Attention, qkv: Sequence[Buffer], out: Buffer, in_pages: bool) -> None:
        sequences, tokens, _, _, real, bits = self._batch

        def by_sequence(x: Buffer, is_paged: bool = False) -> Buffer:
            stride = x.shape[1] * x.strides[1] if is_paged else tokens * x.strides[0]
            return replace(x, shape=(sequences, tokens, *x.shape[1:]), strides=(stride, *x.strides))

        call = AttentionCall(
            *(by_sequence(qkv[0]), by_sequence(qkv[1], in_pages), by_sequence(qkv[2], in_pages)),
            mask=real and _shaped(real, sequences, 1, 1, tokens),
            scale=attention.scale,
            left=_left_of(attention),
            right=0,
            align="bottom_right",
            bits=bits,
            smooth_k=True,
            layout="NHD",
            softcap=attention.softcap,
            sinks=attention.sinks,
        )
        lse = self._plan.empty(sequences, attention.heads, tokens)
        ATTENTION.bind(self._plan, self._kernels, call, {}, [by_sequence(out), lse])
