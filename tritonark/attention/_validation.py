"""Checks the tensors and options of an attention call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from tritonark.common import _checks
from tritonark.common._sizes import ceil_div
from tritonark.kernels._calls import DECODE_QUERIES, MASK_STEP, MAX_HEAD_DIM, UNLIMITED, AttentionCall, head_dim

Window = tuple[int | None, int | None]
MASK_BLOCK = (128, 64)
_LONGEST_SIDE = 1 << 29  # of a block


def surely(condition: bool) -> bool:
    """False where a trace cannot tell, because a length depends on data. The op checks again when the graph runs."""
    if is_dynamo_compiling() or isinstance(condition, torch.SymBool):
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        return guard_or_false(condition)
    return condition


def differ(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) != len(other) or any(surely(a != b) for a, b in zip(shape, other, strict=True))


def may_broadcast(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and not any(surely(size != 1) and surely(size != wanted) for size, wanted in pairs)


def check_floats(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    _checks.tensor("q", q, _checks.FLOATS)
    _checks.tensor("k", k, (q.dtype,), q.device)
    _checks.tensor("v", v, (q.dtype,), q.device)


def checked_block_size(
    q: torch.Tensor, dtype: torch.dtype, q_scale: torch.Tensor, k_scale: torch.Tensor, block_size: int
) -> int:
    """For `sage_s8` or `sage_s4`. Their calls are known by having scales, and told apart by q's dtype."""
    _checks.tensor("q", q, (dtype,))
    _checks.tensor("q_scale", q_scale, (torch.float32,))
    _checks.tensor("k_scale", k_scale, (torch.float32,))
    return min(_checks.integer("block_size", block_size, 1), UNLIMITED)


def check_call(call: AttentionCall) -> None:
    if call.q_scale is None:
        check_floats(call.q, call.k, call.v)
    else:
        _checks.tensor("q", call.q, (torch.int8, torch.uint8))
        _checks.tensor("k", call.k, (call.q.dtype,), call.q.device)
        _checks.tensor("v", call.v, _checks.FLOATS, call.q.device)
    q, k, v = heads_first(call.q, call.k, call.v, call.layout)
    check_shapes(q, k, v)
    check_mask(call.mask, q, k)
    if call.q_scale is not None:
        _check_scales("q_scale", call.q_scale, q, call.block_size)
        _check_scales("k_scale", call.k_scale, k, call.block_size)
    if call.offsets is None:
        check_alignment(call, q.shape[2], k.shape[2])
    else:
        checked_length("max_seqlen_q", call.max_queries)
        checked_length("max_seqlen_k", call.max_keys)
    if call.sinks is not None:
        _checks.tensor("sinks", call.sinks, _checks.FLOATS, q.device)
        if differ(call.sinks.shape, q.shape[1:2]):
            raise ValueError(f"sinks has shape {list(call.sinks.shape)}; it must be [heads] = [{q.shape[1]}]")
    if call.block_mask is not None:
        _check_block_mask(call, q, k)


def _check_block_mask(call: AttentionCall, q: torch.Tensor, k: torch.Tensor) -> None:
    _checks.tensor("block_mask", call.block_mask, (torch.bool,), q.device)
    shape, sides = list(call.block_mask.shape), (call.block_queries, call.block_keys)
    first, sequences, lengths = "batch", q.shape[0], (q.shape[2], k.shape[2])
    if call.offsets is not None:
        first, sequences, lengths = "sequences", call.offsets.shape[1] - 1, (call.max_queries, call.max_keys)
        if surely(lengths[0] == UNLIMITED) or surely(lengths[1] == UNLIMITED):
            raise ValueError("with a block_mask, max_seqlen_q and max_seqlen_k must be ints that size it")
    wanted = [sequences, q.shape[1], *((rows + side - 1) // side for rows, side in zip(lengths, sides, strict=True))]
    if not may_broadcast(shape, wanted):
        raise ValueError(
            f"block_mask has shape {shape}; with mask_block={sides} it must broadcast to "
            f"[{first}, heads, query blocks, key blocks] = {wanted}"
        )


def block_sides(mask_block: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(mask_block, (tuple, list)) or len(mask_block) != 2:
        raise TypeError(f"mask_block is {mask_block!r}; it must be a pair (queries, keys)")
    queries, keys = (_checks.integer("a side of mask_block", side, MASK_STEP) for side in mask_block)
    if queries % MASK_STEP or keys % MASK_STEP or max(queries, keys) > _LONGEST_SIDE:
        raise ValueError(f"mask_block is {mask_block!r}; its sides must be multiples of {MASK_STEP}, up to 2**29")
    return queries, keys


def cap(softcap: float | None) -> float | None:
    return _checks.optional_float("softcap", softcap, positive=True)


def checked_length(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or surely(value < 0):
        value = _checks.integer(name, value, 0)
    return UNLIMITED if surely(value > UNLIMITED) else value


def stated_length(name: str, value: Any) -> int:
    """Callers often pass `lengths.max()`, which is a tensor. A trace cannot test its value, but the op does.

    Reading one on a GPU would wait for it, so there it stands for any length.
    """
    if isinstance(value, torch.Tensor) and value.numel() == 1 and value.dtype in _checks.INDICES:
        return cast(int, value.item()) if value.is_cpu else UNLIMITED
    return checked_length(name, value)


def heads_first(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return _checks.heads_first("q", q, layout), _checks.heads_first("k", k, layout), _checks.heads_first("v", v, layout)


def check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """Takes [batch, head, row, channel] views."""
    (batch, heads, _, width), (key_batch, kv_heads, _, key_width) = q.shape, k.shape
    if surely(key_batch != batch):
        raise ValueError(f"k has batch size {key_batch}; it must have q's, {batch}")
    if key_width != width:
        raise ValueError(f"k has head dim {head_dim(k)}; it must have q's, {head_dim(q)}")
    if differ(v.shape[:3], k.shape[:3]):
        raise ValueError(
            f"v has batch size, heads and length {list(v.shape[:3])}; it must have k's, {list(k.shape[:3])}"
        )
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(f"q has {heads} heads; it must have a multiple of k's {kv_heads}. Is tensor_layout right?")
    for name, dim in (("q", head_dim(q)), ("v", v.shape[3])):
        if not 1 <= dim <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head dim {dim}; it must be from 1 to {MAX_HEAD_DIM}")


def check_mask(mask: torch.Tensor | None, q: torch.Tensor, k: torch.Tensor) -> None:
    if mask is not None:
        _checks.tensor("attn_mask", mask, (torch.bool, *_checks.FLOATS), q.device)
        scores = [*q.shape[:3], k.shape[2]]
        if not may_broadcast(mask.shape, scores):
            raise ValueError(
                f"attn_mask has shape {list(mask.shape)}; it must broadcast to [batch, heads, queries, keys] = {scores}"
            )


def softmax_scale(sm_scale: float | None) -> float | None:
    return _checks.optional_float("sm_scale", sm_scale)


def band(is_causal: bool, window_size: Window | None) -> tuple[int, int]:
    """How many keys a query sees to the left and right of its diagonal."""
    left = right = UNLIMITED
    if window_size is not None:
        if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
            raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right) or None")
        left, right = _window_side(window_size[0]), _window_side(window_size[1])
    return left, 0 if _checks.flag("is_causal", is_causal) else right


def _window_side(side: int | None) -> int:
    keys = -1 if side is None else _checks.integer("a side of window_size", side, -1)
    return UNLIMITED if keys == -1 else min(keys, UNLIMITED)


def check_alignment(call: AttentionCall, queries: int, keys: int, where: str = "") -> None:
    """Libraries differ on where the diagonal lies when lengths are unequal, so we never guess."""
    if call.needs_equal_lengths and surely(queries != keys):
        raise ValueError(
            f"causal_align is None, but {queries} queries meet {keys} keys in {where}a causal or windowed call; pass "
            "'bottom_right' if the last query belongs with the last key, as with a cache, or 'top_left' for "
            "PyTorch's meaning"
        )


def _check_scales(name: str, scales: torch.Tensor, x: torch.Tensor, block_size: int) -> None:
    _checks.tensor(name, scales, (torch.float32,), x.device)
    wanted = [*x.shape[:2], (x.shape[2] + block_size - 1) // block_size]
    if differ(scales.shape, wanted) and differ(scales.shape, [*wanted, 1]):
        raise ValueError(
            f"{name} has shape {list(scales.shape)}; with block_size={block_size} it must be {[*wanted, 1]}"
        )


def stacked_offsets(cu_seqlens_q: torch.Tensor, cu_seqlens_k: torch.Tensor, device: torch.device) -> torch.Tensor:
    for name, offsets in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        _checks.tensor(name, offsets, _checks.INDICES, device)
        if offsets.ndim != 1 or surely(offsets.shape[0] == 0):
            raise ValueError(f"{name} has shape {list(offsets.shape)}; it must be [sequences + 1]")
    if differ(cu_seqlens_k.shape, cu_seqlens_q.shape):
        raise ValueError(
            f"cu_seqlens_k has {len(cu_seqlens_k)} entries; it must have cu_seqlens_q's {len(cu_seqlens_q)}"
        )
    return torch.stack([cu_seqlens_q.long(), cu_seqlens_k.long()])


def with_true_lengths(call: AttentionCall) -> AttentionCall:
    """Reads a packed call's offsets, checks them, and replaces the stated longest lengths with the true ones."""
    starts, rows = call.offsets.numpy(force=True), 1 + call.layout.index("N")
    queries = lengths_of("q", starts[0], call.q.shape[rows], call.max_queries)
    keys = lengths_of("k", starts[1], call.k.shape[rows], call.max_keys)
    unequal = (queries != keys) & (queries > 0) & (keys > 0)
    if unequal.any():
        at = int(unequal.argmax())
        check_alignment(call, queries[at], keys[at], f"sequence {at} of ")
    call = call._replace(
        max_queries=int(queries.max(initial=0)),
        max_keys=int(keys.max(initial=0)),
        decode_queries=int(queries.max(initial=0, where=queries <= DECODE_QUERIES)),
    )
    if call.block_mask is None:
        return call
    rows, columns = ceil_div(call.max_queries, call.block_queries), ceil_div(call.max_keys, call.block_keys)
    return call._replace(block_mask=torch.atleast_2d(call.block_mask)[..., :rows, :columns])


def lengths_of(side: str, starts: np.ndarray, rows: int, stated: int) -> np.ndarray:
    wrong = (starts < 0) | (starts > rows)
    wrong[1:] |= starts[1:] < starts[:-1]
    if wrong.any():
        at = int(wrong.argmax())
        raise ValueError(
            f"cu_seqlens_{side}[{at}] is {starts[at]}; offsets must never fall, "
            f"and must lie from 0 to {side}'s {rows} rows"
        )
    lengths = np.diff(starts)
    if (longest := lengths.max(initial=0)) > stated:
        raise ValueError(f"max_seqlen_{side} is {stated}; it must be at least the longest sequence's {longest}")
    return lengths
