"""Mixtures of experts for the tuner."""

from __future__ import annotations

import functools
import itertools

import torch

from tritonark.autotune._fields import FLAG, Field, count
from tritonark.autotune._ops import OPS, Op
from tritonark.autotune._scratch import Draws, is_close
from tritonark.common._checks import DTYPES, INDICES
from tritonark.kernels._calls import MoeCall
from tritonark.kernels._interface import Kernels
from tritonark.kernels._space import Settings
from tritonark.kernels.reference.linear import _products
from tritonark.linear._tuning import (
    NUMERICS,
    SIZE,
    TOKENS,
    TOLERANCES,
    bucket_lengths,
    cold_copies,
    drawn_weight,
    with_defaults,
)
from tritonark.moe import _op
from tritonark.moe._shape import MoeShape
from tritonark.plans._trials import PlanTrial
from tritonark.weights import _panels
from tritonark.weights._layouts import arranged

_ROUTINGS = 8
_TWO_PRODUCTS = 0.02  # more tolerance, since a value between them may round either way

_FIELDS = (
    TOKENS,
    Field("experts", count(1 << 16), "E", True, ("num_experts",)),
    Field("top_k", count(1 << 16), "experts that a token goes to", True, ("topk",)),
    Field("hidden", SIZE, "the width of x", True, ("hidden_size",)),
    Field("intermediate", SIZE, "the width of one expert's gate", True, ("intermediate_size", "inner")),
    *NUMERICS,
    Field("gated", FLAG, "w1 has a gate beside its up projection (default: yes)"),
    Field("biased", FLAG, "the experts have biases"),
)


class _Trial(PlanTrial[MoeCall]):
    """Tokens choose their experts evenly at random, and anew for each launch."""

    def __init__(self, shape: MoeShape, kernels: Kernels, device: torch.device) -> None:
        self._shape, self._draws = shape, Draws(device)
        sizes = ((1 + shape.gated) * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
        self._biases = [self._draws.normal(shape.dtype, shape.experts, n) if shape.biased else None for n, _ in sizes]
        self._weights = [drawn_weight(shape, (shape.experts, *size), kernels, self._draws) for size in sizes]
        super().__init__(_op.MOE, kernels, self._call_of(shape.tokens))

    def _call_of(self, tokens: int) -> MoeCall:
        shape, draws = self._shape, self._draws
        x = draws.normal(shape.dtype, tokens, shape.hidden)
        weights = draws.uniform("float32", 0.5, 1, tokens, shape.top_k)
        (w1, w2), (bias1, bias2), activation = self._weights, self._biases, "silu" if shape.gated else "relu2"
        return MoeCall(x, weights, self._ids(tokens), bool(shape.act_dtype), (), w1, w2, activation, bias1, bias2)

    def _ids(self, tokens: int) -> torch.Tensor:
        experts, top_k = self._shape.experts, self._shape.top_k
        ids = self._draws.orders(tokens, max(experts, top_k))[:, :top_k] % experts
        return ids.clone(memory_format=torch.contiguous_format)

    def timed_calls(self) -> list[MoeCall]:
        copies = cold_copies(*self._weights)
        turns = itertools.islice(itertools.cycle(copies), max(len(copies), _ROUTINGS))
        return [self.call._replace(topk_ids=self._ids(self._shape.tokens), w1=w1, w2=w2) for w1, w2 in turns]

    @functools.cached_property
    def _exact(self) -> torch.Tensor:
        w1, w2 = (arranged(weight, _panels.LAYOUT) for weight in self._weights)
        _products.moe(self.call._replace(w1=w1, w2=w2), out := torch.empty_like(self.call.x, dtype=torch.float32))
        return out

    def is_right(self, settings: Settings) -> bool:
        return is_close(self.fill_results(settings)[0], self._exact, TOLERANCES[self._shape.dtype] + _TWO_PRODUCTS)

    def compile(self, settings: Settings) -> None:
        """The kernels depend on the dtypes of the router's results."""
        routers = itertools.product({torch.float32, DTYPES[self._shape.dtype]}, INDICES)
        lengths = bucket_lengths(self._shape.tokens, self.kernels)
        call = self._call_of(max(lengths))
        for length, (weight_dtype, id_dtype) in itertools.product(lengths, routers):
            weights, ids = call.topk_weights[:length].to(weight_dtype), call.topk_ids[:length].to(id_dtype)
            self.bind(settings, call._replace(x=call.x[:length], topk_weights=weights, topk_ids=ids))


OPS["moe"] = Op("fused_moe", _FIELDS, lambda fields, device: MoeShape(**with_defaults(fields, device)), _Trial)
