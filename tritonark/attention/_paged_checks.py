"""Checks the calls on a paged cache: their tensors' shapes, and where the host may read them, their values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from tritonark.attention import _validation
from tritonark.attention._validation import differ, surely
from tritonark.common import _checks
from tritonark.common._sizes import round_up
from tritonark.kernels._calls import KEYS_STEP, MAX_HEAD_DIM, PagedCall, WriteCall
from tritonark.kernels._pages import words_of


def _check_shape(name: str, x: torch.Tensor, axes: str, wanted: Sequence[int]) -> None:
    if differ(x.shape, wanted):
        raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{axes}] = {list(wanted)}")


def check_pages(k_pages: torch.Tensor, v_pages: torch.Tensor, dtypes: Sequence[torch.dtype]) -> None:
    _checks.tensor("k_pages", k_pages, dtypes)
    _checks.tensor("v_pages", v_pages, (k_pages.dtype,), k_pages.device)
    for name, x in (("k_pages", k_pages), ("v_pages", v_pages)):
        if x.ndim != 4 or 0 in x.shape[1:] or x.shape[3] > MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has shape {list(x.shape)}; it must be [pages, page_size, kv_heads, head dim], with a head dim "
                f"of at most {MAX_HEAD_DIM}, and only the first may be 0"
            )
    _check_shape("v_pages", v_pages, "k_pages' first three, head dim", (*k_pages.shape[:3], v_pages.shape[3]))


def _check_cache(call: PagedCall | WriteCall, rows: torch.Tensor, value_dim: int) -> None:
    """Against a call's queries or keys. A graph may be given anything in place of a cache's own tensors."""
    is_quantized, device = call.k_scales is not None, call.k_pages.device
    check_pages(call.k_pages, call.v_pages, (torch.int32 if is_quantized else rows.dtype,))
    for name, dim, bits in (("k", rows.shape[2], call.k_bits), ("v", value_dim, call.v_bits)):
        width = words_of(dim, bits) if bits else dim
        if bits not in ((4, 8) if is_quantized else (0,)) or getattr(call, f"{name}_pages").shape[3] != width:
            raise ValueError(f"{name}_pages do not hold rows of {dim} channels in {bits or 'their own'} bits")
        if is_quantized:
            _checks.tensor(f"{name}_scales", scales := getattr(call, f"{name}_scales"), (torch.float32,), device)
            _check_shape(f"{name}_scales", scales, "pages, page_size, kv_heads", call.k_pages.shape[:3])
    if call.k_mean is not None:
        _checks.tensor("k_mean", call.k_mean, (torch.float32,), device)
        _check_shape("k_mean", call.k_mean, "kv_heads, head dim", (call.k_pages.shape[2], rows.shape[2]))


def check_write(call: WriteCall) -> None:
    device, heads = call.k_pages.device, call.k_pages.shape[2]
    _checks.tensor("k", call.k, _checks.FLOATS, device)
    _checks.tensor("v", call.v, (call.k.dtype,), device)
    _checks.tensor("slots", call.slots, _checks.INDICES, device)
    for name, x in (("k", call.k), ("v", call.v)):
        _check_shape(name, x, "tokens, kv_heads, head dim", (call.k.shape[0], heads, x.shape[-1]))
    _check_shape("slots", call.slots, "tokens", call.k.shape[:1])
    _check_cache(call, call.k, call.v.shape[2])


def check_slots(call: WriteCall) -> None:
    slots, room = call.slots.numpy(force=True).ravel(), call.k_pages.shape[0] * call.k_pages.shape[1]
    if (wrong := (slots < -1) | (slots >= room)).any():
        at = int(wrong.argmax())
        raise ValueError(
            f"slots[{at}] is {slots[at]}; it must be below the cache's {room} slots, or -1 to skip a token"
        )


def check_paged(call: PagedCall) -> None:
    q, table, device = call.q, call.block_table, call.k_pages.device
    _checks.tensor("q", q, _checks.FLOATS, device)
    _check_cache(call, q, call.value_dim)
    if q.shape[1] % call.k_pages.shape[2]:
        raise ValueError(f"q has {q.shape[1]} heads; it must have a multiple of the cache's {call.k_pages.shape[2]}")
    _checks.tensor("block_table", table, _checks.INDICES, device)
    if table.ndim != 2:
        raise ValueError(f"block_table has shape {list(table.shape)}; it must be [sequences, pages]")
    _checks.tensor("seqlens", call.seqlens, _checks.INDICES, device)
    _check_shape("seqlens", call.seqlens, "sequences", table.shape[:1])
    if call.cu_seqlens_q is not None:
        _checks.tensor("cu_seqlens_q", call.cu_seqlens_q, _checks.INDICES, device)
        _check_shape("cu_seqlens_q", call.cu_seqlens_q, "sequences + 1", (table.shape[0] + 1,))
    elif surely(q.shape[0] != table.shape[0]):
        raise ValueError(
            f"q has {q.shape[0]} rows for {table.shape[0]} sequences; pass cu_seqlens_q, or one row for each"
        )
    if call.sinks is not None:
        _checks.tensor("sinks", call.sinks, _checks.FLOATS, device)
        _check_shape("sinks", call.sinks, "heads", q.shape[1:2])
    if call.key_mask is not None:
        _checks.tensor("key_mask", call.key_mask, (torch.bool,), device)
        keys = call.key_mask.shape[-1] if call.key_mask.ndim else table.shape[1] * call.k_pages.shape[1]
        _check_shape("key_mask", call.key_mask, "sequences, keys", (table.shape[0], keys))


def with_true_lengths(call: PagedCall) -> PagedCall:
    """Reads the lengths, and the pages that a query can see. It refuses any that are out of range."""
    (pages, size), table = call.k_pages.shape[:2], call.block_table.numpy(force=True)
    keys, room = call.seqlens.numpy(force=True).astype(np.int64), table.shape[1] * size
    queries = np.ones_like(keys)
    if call.cu_seqlens_q is not None:
        queries = _validation.lengths_of("q", call.cu_seqlens_q.numpy(force=True), len(call.q), call.max_queries)
    limit = "block_table has pages"
    if call.key_mask is not None and call.key_mask.shape[1] < room:
        room, limit = call.key_mask.shape[1], "key_mask has columns"
    if (wrong := (keys < 0) | (keys > room)).any():
        at = int(wrong.argmax())
        raise ValueError(f"seqlens[{at}] is {keys[at]}; it must be from 0 to {room}, which {limit} for")

    first = np.where(queries > 0, np.maximum(keys - queries - call.left, 0), keys)
    if (wrong := (table < 0) | (table >= pages)).any():
        starts = np.arange(table.shape[1]) * size
        wrong &= (starts < np.where(first < keys, keys, 0)[:, None]) & (starts + size > first[:, None])
        if wrong.any():
            sequence, column = np.argwhere(wrong)[0]
            raise ValueError(
                f"block_table[{sequence}, {column}] is {table[sequence, column]}; it must be one of the cache's "
                f"{pages} pages, since seqlens[{sequence}] is {keys[sequence]}"
            )
    longest = round_up(int((keys - first).max(initial=0)), KEYS_STEP)
    return call._replace(max_queries=int(queries.max(initial=0)), max_keys=longest)
