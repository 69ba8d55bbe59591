"""Which keys each query sees, in memory linear in their number."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Pattern(NamedTuple):
    """Query i lies at key `i + shift`. It sees from `left` keys before that to `right` after, or all for None."""

    batch: int
    queries: int
    keys: int
    shift: int
    left: int | None = None
    right: int | None = None
    real: torch.Tensor | None = None  # bool [batch, keys]; False for padding
    chunk: int | None = None  # a query sees only its own run of this many keys
    origins: tuple[int, ...] = ()  # for each row, a key that starts such a run
    offsets: torch.Tensor | None = None  # where packed sequences start among [batch * keys], then the end
    longest: int = 0  # at least the longest of those

    def dense(self, device: torch.device) -> torch.Tensor:
        """Bool [batch, 1, queries, keys]."""
        key = torch.arange(self.keys, device=device)
        query = torch.arange(self.queries, device=device)[:, None] + self.shift
        seen = torch.ones(self.batch, 1, self.queries, self.keys, dtype=torch.bool, device=device)
        if self.left is not None:
            seen &= key >= query - self.left
        if self.right is not None:
            seen &= key <= query + self.right
        if self.real is not None:
            seen &= self.real[:, None, None]
        if self.chunk is not None:
            origins = torch.tensor(self.origins, device=device).view(-1, 1, 1, 1)
            seen &= (key - origins) // self.chunk == (query - origins) // self.chunk
        if self.offsets is not None:
            rows = self.keys * torch.arange(self.batch, device=device).view(-1, 1, 1, 1)
            ours, theirs = (torch.searchsorted(self.offsets, rows + x, right=True) for x in (query, key))
            seen &= ours == theirs
        return seen

    def of_queries(self, first: int, end: int) -> Pattern:
        return self._replace(queries=end - first, shift=self.shift + first)

    def of_keys(self, first: int, end: int) -> Pattern:
        """Not for packed sequences."""
        real = None if self.real is None else self.real[:, first:end]
        origins = tuple(origin - first for origin in self.origins)
        return self._replace(keys=end - first, shift=self.shift - first, real=real, origins=origins)

    def on(self, device: torch.device) -> Pattern:
        real, offsets = (None if x is None else x.to(device) for x in (self.real, self.offsets))
        return self._replace(real=real, offsets=offsets)
