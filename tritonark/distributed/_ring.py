"""Passes K and V around a ring of ranks."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.distributed as dist

from tritonark.attention import _validation
from tritonark.common import _checks


def check_own(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, tensor_layout: str, sm_scale: float | None, qk_dtype: str | None
) -> None:
    """What `sageattn` would refuse, before anything is sent."""
    _validation.check_floats(q, k, v)
    _validation.check_shapes(*_validation.heads_first(q, k, v, tensor_layout))
    _validation.softmax_scale(sm_scale)
    _checks.bits_of(qk_dtype)


def circulate(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, layout: str, is_causal: bool, group: dist.ProcessGroup | None
) -> Iterator[list[torch.Tensor]]:
    """Yields this rank's [k, v], then those of the ranks before it. The next pair arrives while one is in use.

    In a causal call a rank needs nothing from later ranks, so the last sends nothing to the first.
    """
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    lengths = _agreed_lengths(q, k, v, layout, is_causal, group)
    before, after = (rank - 1) % ranks, (rank + 1) % ranks
    wanted, wanted_after = (rank, after) if is_causal else (ranks - 1, ranks - 1)
    held, rows_axis = [k, v], layout.index("N") + 1
    for step in range(wanted + 1):
        sent = [x.detach().contiguous() for x in held] if step < wanted_after else []
        arriving = []
        if step < wanted:
            rows = lengths[(before - step) % ranks]
            arriving = [x.new_empty(*x.shape[:rows_axis], rows, *x.shape[rows_axis + 1 :]) for x in held]
        transfers = [
            dist.P2POp(op, x, group=group, group_peer=peer)
            for op, peer, tensors in ((dist.isend, after, sent), (dist.irecv, before, arriving))
            for x in tensors
            if x.numel()
        ]
        pending = dist.batch_isend_irecv(transfers) if transfers else []
        yield held
        for transfer in pending:
            transfer.wait()
        held = arriving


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
