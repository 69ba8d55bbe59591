"""What a backend is given for the steps of a decoder layer that lie between its matrices. Imports no Triton.

*Parts* are a product's split-K partial sums, as `DecoderKernels.project` leaves them: float32 [split, row, channel],
with contiguous rows. Whoever reads them adds the splits, and may overwrite them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tritonark.kernels._calls import LinearCall


class Norm(NamedTuple):
    """RMSNorm: x / sqrt(mean(x ** 2) + epsilon) * (weight + offset)."""

    weight: Any
    epsilon: Any
    offset: Any


class Residual(NamedTuple):
    """A fused residual add and RMSNorm: stream += multiplier * closing(branch), and then out = opening(stream).

    `closing` is this branch's post-norm, and `opening` the next one's pre-norm. Either may be absent.
    """

    branch: Any  # parts; or if it `starts`, [1, row, channel] in any float dtype
    closing: Any
    multiplier: Any
    starts: Any  # 1 if the stream holds nothing yet
    stream: Any  # float32 [row, channel]
    opening: Any
    out: Any


class Heads(NamedTuple):
    """Q, K or V, on its way from its projection to attention or a cache."""

    parts: Any
    norm: Any  # QK-norm, of each head; or absent
    target: Any  # [slot, head, channel], with contiguous channels
    slots: Any  # int64 [row]; if absent, row r goes to slot r


class Rotary(NamedTuple):
    """RoPE, as `rotate_half`: channels i and i + pairs of each head of Q and K turn by their row's angle i.

    Later channels stay.
    """

    q: Heads
    k: Heads
    v: Heads
    cos: Any  # [row, pairs], with contiguous rows
    sin: Any


class Router(NamedTuple):
    """Top-k routing by the softmax of x @ weight.T + bias."""

    weight: Any  # [expert, channel]
    bias: Any
    top: int
    renormalizes: bool  # the softmax is over the chosen experts alone


def can_share_input(calls: Sequence[LinearCall]) -> bool:
    """Whether one encoding of x, and one compiled kernel, serve them all. Equal orders must be one buffer."""

    def traits(call: LinearCall) -> tuple[object, ...]:
        weight, bias = call.weight, call.bias and call.bias.dtype
        return weight.format._replace(outputs=0), weight.scales.dtype, weight.order, call.rounds, bias

    return len(set(map(traits, calls))) == 1
