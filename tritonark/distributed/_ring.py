"""Passes K and V around a ring of ranks.

A causal call would give the last rank the most work, so it takes the zigzag order: each rank's rows are cut in two
chunks, and it trades its second with the rank at the same distance from the other end. Every rank then holds an early
chunk and a late one, and at each step two of its four pairs of chunks are below the diagonal.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from tritonark.attention import _validation, sageattn
from tritonark.common import _checks


def check_own(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tensor_layout: str, **options: Any) -> None:
    """What `sageattn` would refuse, before anything is sent. With no queries, it only checks."""
    _validation.check_floats(q, k, v)
    q, k, v = _validation.heads_first(q, k, v, tensor_layout)
    sageattn(q[:, :, :0], k, v, **options)


class Ring(NamedTuple):
    group: dist.ProcessGroup | None
    rank: int
    lengths: list[int]  # each rank's keys, as it passed them
    is_causal: bool
    axis: int  # of rows

    @classmethod
    def of(cls, qkv: Sequence[torch.Tensor], layout: str, is_causal: bool, group: dist.ProcessGroup | None) -> Ring:
        lengths = _agreed_lengths(qkv[0], qkv[1], qkv[2], layout, is_causal, group)
        return cls(group, dist.get_rank(group), lengths, is_causal, layout.index("N") + 1)

    def _chunks_of(self, rank: int) -> dict[int, int]:
        """The rows of each chunk that a rank holds after trading, by the chunk's place in the sequence."""
        if not self.is_causal:
            return {rank: self.lengths[rank]}
        mirror = len(self.lengths) - 1 - rank
        return {2 * rank: (self.lengths[rank] + 1) // 2, 2 * mirror + 1: self.lengths[mirror] // 2}

    def chunks(self, x: torch.Tensor, rank: int) -> dict[int, torch.Tensor]:
        sizes = self._chunks_of(rank)
        return dict(zip(sizes, x.split([*sizes.values()], self.axis) if self.is_causal else [x], strict=True))

    def traded(self, x: torch.Tensor, axis: int, back: bool = False) -> torch.Tensor:
        """With the mirror rank's second chunk in place of its own; or, `back`, the reverse."""
        if not self.is_causal or (mirror := len(self.lengths) - 1 - self.rank) == self.rank:
            return x
        kept, sent = x.tensor_split([(self.lengths[self.rank] + 1) // 2], axis)
        arriving = _with_rows(x, axis, self.lengths[self.rank if back else mirror] // 2)
        for transfer in self._start([sent], mirror, [arriving], mirror):
            transfer.wait()
        return torch.cat([kept, arriving], axis)

    def circulate(self, k: torch.Tensor, v: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Yields each rank with its K and V, this one first. The next pair arrives while one is in use."""
        ranks = len(self.lengths)
        before, after = (self.rank - 1) % ranks, (self.rank + 1) % ranks
        for step in range(ranks - 1):
            rows = sum(self._chunks_of((before - step) % ranks).values())
            arriving = [_with_rows(x, self.axis, rows) for x in (k, v)]
            pending = self._start([k, v], after, arriving, before)
            yield (self.rank - step) % ranks, k, v
            for transfer in pending:
                transfer.wait()
            k, v = arriving
        yield after, k, v

    def _start(self, sent: list[torch.Tensor], to: int, arriving: list[torch.Tensor], source: int) -> list[dist.Work]:
        sent = [x.detach().contiguous() for x in sent]
        transfers = [
            dist.P2POp(op, x, group=self.group, group_peer=peer)
            for op, peer, tensors in ((dist.isend, to, sent), (dist.irecv, source, arriving))
            for x in tensors
            if x.numel()
        ]
        return dist.batch_isend_irecv(transfers) if transfers else []


def _with_rows(x: torch.Tensor, axis: int, rows: int) -> torch.Tensor:
    return x.new_empty(*x.shape[:axis], rows, *x.shape[axis + 1 :])


def _agreed_lengths(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: str, is_causal: bool, group: dist.ProcessGroup | None
) -> list[int]:
    """Each rank's number of keys. If the ranks' calls do not fit together, all of them raise, and none hangs."""
    q, k, v = _validation.heads_first(q, k, v, layout)
    facts = {
        "the batch size": k.shape[0],
        "k's number of heads": k.shape[1],
        "k's head dim": k.shape[3],
        "v's head dim": v.shape[3],
        "the dtype": k.dtype,
        "tensor_layout": layout,
        "is_causal": is_causal,
    }
    choices: dict[str, tuple[object, ...]] = {
        "the dtype": _checks.FLOATS,
        "tensor_layout": ("HND", "NHD"),
        "is_causal": (False, True),
    }
    codes = [choices[name].index(fact) if name in choices else fact for name, fact in facts.items()]
    own = torch.tensor([q.shape[2], k.shape[2], *codes], device=k.device)
    table = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(table, own, group)
    queries, keys, *columns = torch.stack(table, 1).tolist()
    for name, column in zip(facts, columns, strict=True):
        if len(set(column)) > 1:
            given = [choices[name][code] for code in column] if name in choices else column
            raise ValueError(f"{name} is {given} on the ranks in turn; it must be the same on all")
    if is_causal and queries != keys:
        raise ValueError(
            f"is_causal is True, but the ranks hold {queries} queries and {keys} keys; each must hold as many of both"
        )
    return list(keys)
