"""Attention for the tuner.

A reference that does not quantize can only bound a result loosely, by the mode's error budget. So a candidate must
also agree closely with the default, which multiplies the same integers.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch

from tritonark.attention import _op
from tritonark.attention._shape import AttentionShape
from tritonark.autotune._fields import FLAG, Field, choice, count
from tritonark.autotune._ops import OPS, Op
from tritonark.autotune._scratch import DTYPE, Draws, compiles_much, default_dtype, is_close, is_close_overall
from tritonark.common import _checks
from tritonark.common._sizes import ceil_div
from tritonark.kernels._calls import MASK_STEP, MAX_HEAD_DIM, UNLIMITED, AttentionCall
from tritonark.kernels._interface import Kernels, kernels_on
from tritonark.kernels._space import DEFAULT, Settings, bucket_ends
from tritonark.kernels.reference.attention import _attend
from tritonark.plans._trials import PlanTrial

# Relative RMS errors that scratch inputs stay well within, and what P.V in 8 bits adds to each bound.
_BUDGETS, _PV_BUDGET = {0: 0.01, 8: 0.03, 4: 0.3}, 0.06
_AGREEMENT, _PV_AGREEMENT = 0.02, 0.2
_LSE_AGREEMENT = 0.07

_LENGTH, _HEADS, _DIM = count(1 << 29), count(1 << 16), count(MAX_HEAD_DIM)
_SIDE = count(1 << 29, MASK_STEP, optional=True)
_FIELDS = (
    Field("heads", _HEADS, "query heads", True, ("num_heads",)),
    Field("seq", _LENGTH, "queries in a sequence", True, ("seq_len", "queries")),
    Field("head_dim", _DIM, "of Q and K", True),
    Field("batch", _LENGTH, "sequences (default: 1)", aliases=("batch_size",)),
    Field("kv_heads", _HEADS, "heads of K and V (default: as heads)", aliases=("num_kv_heads",)),
    Field("kv_seq", _LENGTH, "keys in a sequence (default: as seq)", aliases=("kv_len", "keys")),
    Field("value_dim", _DIM, "of V (default: as head dim)"),
    DTYPE,
    Field("qk_dtype", choice("int8", "int4", optional=True), "int8 (default), int4, or none for unquantized"),
    Field("pv_dtype", choice("int8", "fp8", optional=True), "int8, fp8, or none (default)"),
    Field("causal", FLAG, "hide later keys", aliases=("is_causal",)),
    Field("window", count(1 << 29, 0, optional=True), "earlier keys that a query sees (default: all)"),
    Field("causal_align", choice("bottom_right", "top_left"), "bottom_right (default) or top_left"),
    Field(
        "mask",
        choice("keys", "queries", "heads", "rows", optional=True),
        "a mask varies with: keys, queries too, heads too, or rows of queries alone",
    ),
    Field("mask_dtype", choice("bool", "float32", "float16", "bfloat16"), "bool (default), or a float dtype"),
    Field("varlen", FLAG, "for sageattn_varlen; lengths are the longest"),
    Field("smooth_k", FLAG, "remove K's mean (default: yes)"),
    Field("block_size", count(1 << 29, optional=True), "for sage_s4 and sage_s8: rows that share a scale"),
    Field("softcap", FLAG, "scores are capped"),
    Field("sinks", choice("float32", "float16", "bfloat16", optional=True), "the dtype of the sinks (default: none)"),
    Field("block_queries", _SIDE, "with a block mask: queries in a block"),
    Field("block_keys", _SIDE, "with a block mask: keys in a block"),
)


def _complete(fields: Mapping[str, Any], device: torch.device) -> AttentionShape:
    alike = {"kv_heads": fields["heads"], "kv_seq": fields["seq"], "value_dim": fields["head_dim"]}
    shape = AttentionShape(**{"batch": 1, "dtype": default_dtype(device), "qk_dtype": "int8", **alike, **fields})
    if shape.heads % shape.kv_heads:
        raise ValueError(f"heads is {shape.heads}; it must be a multiple of kv_heads, {shape.kv_heads}")
    if shape.varlen and (shape.mask or shape.block_size):
        raise ValueError("varlen takes neither a mask nor a block_size")
    if shape.mask_dtype != "bool" and not shape.mask:
        raise ValueError(f"mask_dtype is {shape.mask_dtype}, but there is no mask; add one, or leave this out")
    if shape.block_size and (shape.qk_dtype is None or (shape.qk_dtype == "int4" and shape.head_dim % 2)):
        raise ValueError("with a block_size, qk_dtype must be int8, or int4 with an even head_dim")
    sides = shape.block_queries, shape.block_keys
    if any(sides) and not all(side and side % MASK_STEP == 0 for side in sides):
        raise ValueError(
            f"block_queries and block_keys are {sides}; both must be multiples of {MASK_STEP}, or neither set"
        )
    if shape.pv_dtype == "fp8" and not kernels_on(device).fp8:
        raise ValueError(f"pv_dtype is fp8, but there is no FP8 kernel for {device}; leave it out")
    return shape


def _mask(shape: AttentionShape, draws: Draws) -> torch.Tensor | None:
    """It hides one score in eight."""
    if shape.mask is None:
        return None
    sizes = {
        "keys": (1, 1, shape.kv_seq),
        "queries": (1, shape.seq, shape.kv_seq),
        "heads": (shape.heads, shape.seq, shape.kv_seq),
        "rows": (1, shape.seq, 1),
    }[shape.mask]
    seen = draws.integers(torch.uint8, 0, 8, 1, *sizes) > 0
    if shape.mask_dtype == "bool":
        return seen
    return draws.uniform(shape.mask_dtype, -1, 1, 1, *sizes).masked_fill_(~seen, -torch.inf)


def _call(shape: AttentionShape, draws: Draws) -> AttentionCall:
    batch, packed = (1, shape.batch) if shape.varlen else (shape.batch, 1)
    queries, keys = (batch, shape.heads, packed * shape.seq), (batch, shape.kv_heads, packed * shape.kv_seq)
    bits, options = _checks.bits_of(shape.qk_dtype), dict[str, Any]()
    if shape.block_size is None:
        q, k = (draws.normal(shape.dtype, *rows, shape.head_dim) for rows in (queries, keys))
        options.update(bits=bits, smooth_k=shape.smooth_k)
    else:
        dtype, low, width = (torch.uint8, 0, shape.head_dim // 2) if bits == 4 else (torch.int8, -128, shape.head_dim)
        q, k = (draws.integers(dtype, low, low + 256, *rows, width) for rows in (queries, keys))
        q_scale, k_scale = (
            draws.uniform("float32", 2 / 2**bits, 4 / 2**bits, *x.shape[:2], ceil_div(x.shape[2], shape.block_size))
            for x in (q, k)
        )
        options.update(q_scale=q_scale, k_scale=k_scale, block_size=shape.block_size)
    if shape.varlen:
        starts = [[length * i for i in range(packed + 1)] for length in (shape.seq, shape.kv_seq)]
        options.update(offsets=torch.tensor(starts, device=draws.device), decode_queries=shape.seq * shape.decodes)
    left = UNLIMITED if shape.window is None else shape.window
    options.update(left=left, right=0 if shape.causal else left, align=shape.causal_align)
    options.update(
        fp8=shape.pv_dtype == "fp8", int8_pv=shape.pv_dtype == "int8", softcap=50.0 if shape.softcap else None
    )
    v = draws.normal(shape.dtype, *keys, shape.value_dim)
    if shape.sinks:
        options.update(sinks=draws.normal(shape.sinks, shape.heads))
    if shape.block_queries and shape.block_keys:  # half are kept
        blocks = ceil_div(shape.seq, shape.block_queries), ceil_div(shape.kv_seq, shape.block_keys)
        kept = draws.integers(torch.uint8, 0, 2, 1, shape.heads, *blocks) > 0
        options.update(block_mask=kept, block_queries=shape.block_queries, block_keys=shape.block_keys)
    return AttentionCall(q, k, v, _mask(shape, draws), shape.seq, shape.kv_seq, shape.head_dim**-0.5, **options)


class _Trial(PlanTrial[AttentionCall]):
    def __init__(self, shape: AttentionShape, kernels: Kernels, device: torch.device) -> None:
        self._shape, self._draws = shape, Draws(device)
        super().__init__(_op.ATTENTION, kernels, _call(shape, self._draws))
        self._out, self._lse = self.results

    def is_right(self, settings: Settings) -> bool:
        default = self._default
        if not self._is_within_budget(settings):
            return False
        return default is None or (
            is_close(self._out, default[0], _AGREEMENT + _PV_AGREEMENT * bool(self._shape.pv_dtype))
            and torch.allclose(self._lse, default[1], rtol=0, atol=_LSE_AGREEMENT)
        )

    def _is_within_budget(self, settings: Settings) -> bool:
        self.fill_results(settings)
        budget = _BUDGETS[self.call.bits] + _PV_BUDGET * bool(self._shape.pv_dtype)
        return is_close_overall(self._out, self._exact, budget) and not self._lse.isnan().any()

    @functools.cached_property
    def _default(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        with contextlib.suppress(Exception):  # the search meets it again, and counts it
            if self._is_within_budget(DEFAULT):
                return self._out.clone(), self._lse.clone()
        return None

    @functools.cached_property
    def _exact(self) -> torch.Tensor:
        """A head of keys at a time, which lets the reference take many queries in each step."""
        call, out, lse = self.call, torch.empty_like(self._out), torch.empty_like(self._lse)
        group = self._shape.heads // self._shape.kv_heads
        for head in range(self._shape.kv_heads):
            ours, theirs = slice(head * group, (head + 1) * group), slice(head, head + 1)
            heads = {"q": ours, "q_scale": ours, "block_mask": ours, "k": theirs, "k_scale": theirs, "v": theirs}
            heads.update({"mask": ours} if self._shape.mask == "heads" else {})
            parts = {name: x[:, part] for name, part in heads.items() if (x := getattr(call, name)) is not None}
            parts.update({} if call.sinks is None else {"sinks": call.sinks[ours]})
            _attend.attention(call._replace(**parts), out[:, ours], lse[:, ours])
        return out

    def compile(self, settings: Settings) -> None:
        """Alignment and a few thresholds choose among GPU kernels, and short packed sequences decode.

        A GPU most readily splits keys when there are fewest queries and no window.
        """
        self.bind(settings)
        shape = self._shape
        (fewest, most), (shortest, longest) = bucket_ends(shape.seq), bucket_ends(shape.kv_seq)
        short = [(1, shape.kv_seq), (2, shape.kv_seq)] if shape.varlen else []
        lengths = {(fewest, shortest), (most, longest), *short} - {(shape.seq, shape.kv_seq)}
        relatives = {shape._replace(batch=1, seq=seq, kv_seq=kv_seq) for seq, kv_seq in lengths}
        if compiles_much(self.kernels):
            relatives.add(shape._replace(batch=1, seq=fewest, kv_seq=longest, window=None))
        for relative in relatives:
            self.bind(settings, _call(relative, self._draws))


OPS["attention"] = Op("sageattn and its relatives", _FIELDS, _complete, _Trial)
