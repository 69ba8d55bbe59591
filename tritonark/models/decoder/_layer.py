"""A decoder layer as data. Its tensors are buffers, which a `Watch` hands out.

stream += multiplier * after_attention(attention(before_attention(stream)))
stream += multiplier * after_feed_forward(feed_forward(before_feed_forward(stream)))
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tritonark.kernels._calls import LinearCall, MoeCall
from tritonark.kernels._decoder import Norm, Router
from tritonark.kernels._gating import Gating


class Attention(NamedTuple):
    qkv: tuple[LinearCall, ...]  # three, or one that holds them all. No call has its x yet
    output: LinearCall
    q_norm: Norm | None
    k_norm: Norm | None
    heads: int
    kv_heads: int
    dim: int
    scale: float
    window: int | None  # keys, with the query's own
    softcap: float | None
    sinks: Any


class Dense(NamedTuple):
    gate_and_up: tuple[LinearCall, ...]  # two, or one that holds both
    gating: Gating
    down: LinearCall


class Mixture(NamedTuple):
    router: Router
    experts: MoeCall


class Layer(NamedTuple):
    before_attention: Norm
    attention: Attention
    after_attention: Norm | None
    before_feed_forward: Norm
    feed_forward: Dense | Mixture
    after_feed_forward: Norm | None
    multiplier: float
