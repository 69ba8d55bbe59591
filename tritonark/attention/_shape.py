"""An attention call without its tensors: what the tuner, its cache and a file of shapes know of it.

Files store these fields by name: see `written` in autotune/_ops.py. docs/tuning.md describes each.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from tritonark.common._checks import DTYPE_NAMES
from tritonark.common._sizes import ceil_div, power_of_two
from tritonark.kernels._calls import DECODE_QUERIES, AttentionCall, head_dim

_QK_DTYPES = {0: None, 8: "int8", 4: "int4", torch.int8: "int8", torch.uint8: "int4"}


class AttentionShape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    seq: int
    kv_seq: int
    head_dim: int
    value_dim: int
    dtype: str
    qk_dtype: str | None
    pv_dtype: str | None = None
    causal: bool = False
    window: int | None = None
    causal_align: str = "bottom_right"
    mask: str | None = None  # what it varies with: "keys", also "queries", or also "heads"; or "rows" of queries alone
    mask_dtype: str = "bool"
    varlen: bool = False
    smooth_k: bool = True
    block_size: int | None = None  # of the scales, if Q and K come quantized
    softcap: bool = False
    sinks: str | None = None  # their dtype
    block_queries: int | None = None  # of a block mask's blocks
    block_keys: int | None = None

    @classmethod
    def of(cls, call: AttentionCall) -> AttentionShape:
        """`call` is canonical."""
        batch, heads, seq, _ = call.q.shape
        _, kv_heads, kv_seq, value_dim = call.v.shape
        if call.offsets is not None:  # as many of the longest sequences as fill the rows
            rows, seq, kv_seq = (seq, kv_seq), min(call.max_queries, seq), min(call.max_keys, kv_seq)
            batch = min(ceil_div(rows[0], seq or 1), ceil_div(rows[1], kv_seq or 1))
        prepacked = call.q_scale is not None
        return cls(
            *(batch, heads, kv_heads, seq, kv_seq, head_dim(call.q), value_dim),
            dtype=DTYPE_NAMES[call.v.dtype],
            qk_dtype=_QK_DTYPES[call.q.dtype if prepacked else call.bits],
            pv_dtype="fp8" if call.fp8 else "int8" if call.int8_pv else None,
            causal=call.right == 0,
            window=call.left if call.left < max(seq, kv_seq) else None,
            causal_align=call.align or "bottom_right",
            mask=None if call.mask is None else _mask_axes(call.mask, (*call.q.shape[:3], call.k.shape[2])),
            mask_dtype="bool" if call.mask is None else DTYPE_NAMES[call.mask.dtype],
            varlen=call.offsets is not None,
            smooth_k=call.smooth_k or prepacked,
            block_size=min(call.block_size, max(seq, kv_seq)) if prepacked else None,
            softcap=call.softcap is not None,
            sinks=None if call.sinks is None else DTYPE_NAMES[call.sinks.dtype],
            block_queries=None if call.block_mask is None else call.block_queries,
            block_keys=None if call.block_mask is None else call.block_keys,
        )

    @property
    def op(self) -> str:
        return "attention"

    @property
    def is_empty(self) -> bool:
        return not (self.batch and self.heads and self.seq and self.kv_seq)

    @property
    def decodes(self) -> bool:
        return self.seq <= DECODE_QUERIES

    def bucket(self) -> AttentionShape:
        """Lengths are rounded up, and an option that has no effect takes its default."""
        seq, kv_seq = power_of_two(self.seq), power_of_two(self.kv_seq)
        window = None if self.window is None or power_of_two(self.window) >= max(seq, kv_seq) else self.window
        causal = (self.causal or self.window == 0) and (seq > 1 or self.causal_align == "top_left")
        quantizes = not self.decodes and self.block_size is None and self.qk_dtype is not None
        return self._replace(
            batch=1 if self.varlen else power_of_two(self.batch),
            seq=seq,
            kv_seq=kv_seq,
            qk_dtype=self.qk_dtype if quantizes or self.block_size else None,
            pv_dtype=None if self.decodes else self.pv_dtype,
            causal=causal,
            window=None if window is None else power_of_two(window),
            causal_align=self.causal_align if seq != kv_seq and (causal or window is not None) else "bottom_right",
            mask="keys" if seq == 1 and self.mask in ("queries", "rows") else self.mask,
            mask_dtype=self.mask_dtype if self.mask else "bool",
            smooth_k=self.smooth_k or not quantizes,
            block_size=self.block_size and min(power_of_two(self.block_size), max(seq, kv_seq)),
        )


def _mask_axes(mask: torch.Tensor, scores: tuple[int, ...]) -> str:
    strides = mask.expand(scores).stride()
    over_heads, over_queries = (scores[axis] > 1 and strides[axis] != 0 for axis in (1, 2))
    if over_queries and scores[3] > 1 and strides[3] == 0:  # tuning it as "queries" would take quadratic memory
        return "rows"
    if over_heads and (over_queries or scores[2] <= DECODE_QUERIES):
        return "heads"
    return "queries" if over_queries else "keys"
