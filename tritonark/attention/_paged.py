"""`sageattn_paged`: attention on a `KVCache` through block tables, as in PagedAttention (arXiv:2309.06180)."""

from __future__ import annotations

from typing import Any

import torch

from tritonark.attention import _validation
from tritonark.attention._cache import KVCache
from tritonark.attention._paged_ops import paged_attention
from tritonark.attention._validation import Window
from tritonark.common import _checks
from tritonark.kernels._calls import UNLIMITED, PagedCall


def sageattn_paged(
    q: torch.Tensor,
    cache: KVCache,
    block_table: torch.Tensor,
    seqlens: torch.Tensor,
    cu_seqlens_q: torch.Tensor | None = None,
    max_seqlen_q: int | None = None,
    *,
    is_causal: bool = True,
    sm_scale: float | None = None,
    return_lse: bool = False,
    window_size: Window | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    key_mask: torch.Tensor | None = None,
    pv_dtype: str | None = None,
) -> Any:
    """Attention of any mix of decoding and prefilling sequences on their pages. Other options are as for `sageattn`.

    Args:
        q: [total rows, heads, head dim], in the cache's dtype.
        block_table: int32 or int64 [sequences, pages]: each sequence's pages in order. Those that hold no key that a
            query sees are never read, and may be anything.
        seqlens: [sequences]: each one's keys, with the new tokens, which must be written already. Its last query
            belongs with its last key.
        cu_seqlens_q: [sequences + 1]: the row of q where each sequence starts, then the end. None means one row each.
        max_seqlen_q: at least the most rows of one sequence. A GPU chooses its tiles by it.
        key_mask: bool [sequences, at least the most keys]; False hides a key, as for padding.
        pv_dtype: None or "int8", which give the same result: the cache's format decides how V is multiplied.

    Returns:
        The output, [total rows, heads, V's head dim], or (output, lse) with lse as float32 [heads, total rows]. Rows of
        no sequence are zero, with LSE -inf. A page or length that is out of range is refused on a CPU. On a GPU it
        makes its sequence NaN, and bad offsets make every row NaN.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache is a {type(cache).__name__}; it must be a KVCache, such as KVCache(k_pages, v_pages)")
    dim, value_dim = cache._dims
    cache._check_rows("q", q, dim)
    _checks.one_of("pv_dtype", pv_dtype, (None, "int8"))
    longest = UNLIMITED if max_seqlen_q is None else _validation.stated_length("max_seqlen_q", max_seqlen_q)
    scale, return_lse = _validation.softmax_scale(sm_scale), _checks.flag("return_lse", return_lse)
    call = PagedCall(
        *(q, block_table, seqlens, cu_seqlens_q, *cache._stored, value_dim),
        1 if cu_seqlens_q is None else longest,
        dim**-0.5 if scale is None else scale,
        *_validation.band(is_causal, window_size),
        _validation.cap(softcap),
        sinks,
        key_mask,
    )
    out, lse = paged_attention(call)
    return (out, lse) if return_lse else out
