"""One layer's growing KV cache for a batch of sequences of one length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from tritonark.attention._cache import KVCache, KVDtype
from tritonark.common._sizes import round_up

PAGE = 16
_LEAST_ROOM = 128  # tokens that are left free when it grows


def take_mean(k: torch.Tensor, real: torch.Tensor | None, mean: torch.Tensor) -> None:
    """Fills `mean` [head, channel] from keys [token, head, channel]: the finite ones that are `real`."""
    counted = k.isfinite() if real is None else k.isfinite() & real.reshape(-1, 1, 1)
    mean.copy_((k.float() / counted.sum(0).clamp(min=1)).where(counted, 0).sum(0))


def _as_pages(rows: torch.Tensor) -> torch.Tensor:
    """[batch, head, row, ...] as [page, head, row in it, ...]. Only those that `Store.table` names may be used."""
    (batch, heads, capacity, *rest), strides = rows.shape, rows.stride()
    pages = ((batch - 1) * heads + 1) * capacity // PAGE
    return rows.as_strided((pages, heads, PAGE, *rest), (PAGE * strides[2], *strides[1:]))


class Store:
    """It lies in memory as [batch, head, capacity, ...], which is both plain keys and values, and a `KVCache`.

    Row 0 holds position `first`. A layer with a window drops older rows whenever it runs out of room, unless it
    `keeps_all`.
    """

    def __init__(self, window: int | None, kv_dtype: KVDtype, keeps_all: bool = False) -> None:
        self.window, self.keeps_all = window, keeps_all
        self.kv_dtype: KVDtype = (kv_dtype[0], kv_dtype[1]) if isinstance(kv_dtype, list) else kv_dtype
        self.record_past = False  # keeps what the window has left behind, until the next `forget`
        self.clear()

    def clear(self) -> None:
        self.pages: Any = None
        self.binding: Any = None  # that the fused step last ran on it, with what that is good for
        self.batch = self.capacity = self.first = self.length = 0
        self.needed = 0  # the first position that must be kept

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "binding": None}

    @property
    def oldest_seen(self) -> int:
        """The first position that the next token sees."""
        return 0 if self.window is None else max(self.length - self.window + 1, 0)

    @property
    def form(self) -> tuple[object, ...]:
        """What `open` was given."""
        return self.batch, *self._form

    def open(self, batch: int, heads: int, dims: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        """For a store that holds no token. Its `k_mean` is to be filled."""
        with torch.inference_mode(False):
            mean = torch.zeros(heads, dims[0], device="cpu") if self.kv_dtype else None
            options: dict[str, Any] = {"kv_dtype": self.kv_dtype, "k_mean": mean, "value_dim": dims[1]}
            self.pages = KVCache.empty(0, PAGE, heads, dims[0], dtype=dtype, device=device, **options)
        self.batch, self.capacity, self.first, self.needed = batch, 0, 0, 0
        self._form = heads, *dims, dtype, self.pages.device

    def reserve(self, count: int) -> None:
        """Makes room for more tokens. Whoever writes them adds to `length`."""
        if not (self.window is None or self.record_past or self.keeps_all):
            self.needed = self.oldest_seen
        first = self.needed // PAGE * PAGE
        wanted = self.length + count - first
        fits = self.length + count - self.first <= self.capacity <= 2 * (wanted + _LEAST_ROOM)
        if not fits or self._is_frozen():
            self._move(self.batch, round_up(wanted + max(wanted // 4, _LEAST_ROOM), PAGE), first, lambda x: x)

    def forget(self, count: int) -> None:
        """The newest tokens."""
        length = max(self.length - count, 0)
        if self.window is not None and max(length - self.window + 1, 0) < self.needed:
            raise RuntimeError(
                f"{count} tokens cannot be cropped, since this layer has let older ones leave its window; call the "
                "cache's activate_past_recording before adding them"
            )
        self.length = length
        self.needed = 0 if self.keeps_all else self.oldest_seen

    def select(self, sequences: torch.Tensor) -> None:
        """Keeps these, in their order. In place, if they are as many as before."""
        if len(sequences) != self.batch or self._is_frozen():
            self._move(len(sequences), self.capacity, self.first, lambda x: x[sequences])
            return
        for x in self.rows(self.first, self.length):
            x.copy_(x[sequences])

    def rows(self, start: int, end: int) -> list[torch.Tensor]:
        """Views of those positions as [batch, head, position, ...]: of K, V, and any scales."""
        return [self._rows_of(x.transpose(1, 2), start, end) for x in self.pages._stored[:4] if x is not None]

    def slots(self, start: int, end: int) -> torch.Tensor:
        """Of those positions, as [batch, position]."""
        heads, device = self.pages._stored.k_pages.shape[2], self.pages.device
        firsts: torch.Tensor = torch.arange(self.batch, device=device)[:, None] * (heads * self.capacity)
        return firsts + torch.arange(start - self.first, end - self.first, device=device)

    def table(self) -> torch.Tensor:
        """The block table, from position `first` on."""
        columns = torch.arange(self.capacity // PAGE, device=self.pages.device)
        return (self.slots(self.first, self.first + 1) // PAGE + columns).int()

    def _is_frozen(self) -> bool:
        """As a copy that was made in inference mode is."""
        return bool(self.pages._stored.k_pages.is_inference())

    def _rows_of(self, pages: torch.Tensor, start: int, end: int) -> torch.Tensor:
        (_, heads, _, *rest), (_, *strides) = pages.shape, pages.stride()
        shape, offset = (self.batch, heads, end - start, *rest), (start - self.first) * strides[1]
        return pages.as_strided(shape, (heads * strides[0], *strides), offset)

    def _move(self, batch: int, capacity: int, first: int, chosen: Callable[[torch.Tensor], torch.Tensor]) -> None:
        def moved(pages: torch.Tensor) -> torch.Tensor:
            rows = pages.new_empty(batch, pages.shape[1], capacity, *pages.shape[3:])
            if self.length > first:
                rows[:, :, : self.length - first] = chosen(self._rows_of(pages, first, self.length))
            return _as_pages(rows)

        with torch.inference_mode(False):
            self.pages = self.pages._mapped(moved)
        self.batch, self.capacity, self.first, self.binding = batch, capacity, first, None
