"""Linear layers and mixtures of experts for the tuner. The reference rounds as the kernels do, so checks are tight."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tritonark.autotune._fields import FLAG, Field, Kind, choice, count
from tritonark.autotune._ops import Op
from tritonark.autotune._scratch import DTYPE, FLOAT, Draws, compiles_much, default_dtype, is_close
from tritonark.common._sizes import ceil_div
from tritonark.kernels._calls import MoeCall
from tritonark.kernels._dispatch import Kernels
from tritonark.kernels._shapes import DTYPES, LinearShape, MoeShape, bucket_ends
from tritonark.kernels._space import Settings
from tritonark.kernels.reference.linear import _products
from tritonark.weights import Int4Weight, _panels
from tritonark.weights._integers import Integers, is_group_size, word_count
from tritonark.weights._layouts import arranged
from tritonark.weights._panels import BLOCKS, Panels, block_of

# A model's weights come from memory, not from a cache. So launches take turns among this much of them.
_COLD_BYTES, _MOST_COPIES = 1 << 27, 32
_ROUTINGS = 8

# Of any element. They leave room for a reference that the user has allowed to multiply in TF32.
_TOLERANCES = {"float32": 0.003, "float16": 0.003, "bfloat16": 0.01}
_TWO_PRODUCTS = 0.02  # more, since a value between them may round either way


def _block(word: str) -> int:
    if not is_group_size(size := int(word.removesuffix(".0"))):
        raise ValueError(word)
    return block_of(size)


GROUP_SIZE = Kind("32, 64, 128, a larger power of two, or -1", _block)
_SIZE = count(1 << 22)
_TOKENS = Field("tokens", count(1 << 31), "rows of x, over all its leading axes", True, ("m",))
_NUMERICS = (
    Field("group_size", GROUP_SIZE, "of the weights (default: 128)"),
    DTYPE,
    Field("act_dtype", choice("int8", optional=True), "int8 for W4A8, or none (default) for W4A16"),
    Field("scale_dtype", FLOAT, "of the weights' scales, often float16 in checkpoints (default: as dtype)"),
    Field("act_order", FLAG, "the weights' groups are irregular, as from GPTQ's desc_act", aliases=("desc_act",)),
)
_LINEAR_FIELDS = (
    _TOKENS,
    Field("in_features", _SIZE, "K", True, ("k", "inputs")),
    Field("out_features", _SIZE, "N", True, ("n", "outputs")),
    *_NUMERICS,
)
_MOE_FIELDS = (
    _TOKENS,
    Field("experts", count(1 << 16), "E", True, ("num_experts",)),
    Field("top_k", count(1 << 16), "experts that a token goes to", True, ("topk",)),
    Field("hidden", _SIZE, "the width of x", True, ("hidden_size",)),
    Field("intermediate", _SIZE, "the width of one expert's gate", True, ("intermediate_size", "inner")),
    *_NUMERICS,
)


def _with_defaults(fields: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    dtype = fields.get("dtype", default_dtype(device))
    return {"group_size": BLOCKS[0], "dtype": dtype, "scale_dtype": dtype, **fields}


def _weight(shape: LinearShape | MoeShape, experts: int, outputs: int, inputs: int, draws: Draws) -> Panels:
    """Its products are about as large as its inputs."""
    per_group, typical = (experts, outputs, ceil_div(inputs, shape.group_size)), 0.15 * inputs**-0.5
    integers = Integers(
        draws.integers(torch.int32, -(2**31), 2**31, experts, outputs, word_count(inputs)),
        draws.uniform(shape.scale_dtype, typical / 2, typical * 2, *per_group),
        draws.integers(torch.uint8, 0, 16, *per_group),
        (draws.orders(experts, inputs) // shape.group_size).int() if shape.act_order else None,
        inputs,
        shape.group_size,
    )
    return Int4Weight._of(integers, True)._panels


def _copies(*weights: Panels) -> list[tuple[Panels, ...]]:
    more = min(_COLD_BYTES // sum(weight.words.nbytes for weight in weights), _MOST_COPIES - 1)
    return [weights, *(tuple(weight._replace(words=weight.words.clone()) for weight in weights) for _ in range(more))]


def _lengths(tokens: int, kernels: Kernels) -> set[int]:
    """A GPU's default changes tiles at numbers of rows that lie at least a third apart."""
    least, most = bucket_ends(tokens)
    between = [least * 5 // 4, least * 8 // 5] if compiles_much(kernels) else []
    return {tokens, least, most, *(min(length, most) for length in between)}


class _LinearTrial:
    def __init__(self, shape: LinearShape, kernels: Kernels, device: torch.device) -> None:
        self._shape, self._kernels, self._draws, self._rounds = shape, kernels, Draws(device), bool(shape.act_dtype)
        self._weight = arranged(_weight(shape, 1, shape.out_features, shape.in_features, self._draws), kernels.layout)
        self._x, self._out = self._rows(shape.tokens)

    def _rows(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        shape, draws = self._shape, self._draws
        return draws.normal(shape.dtype, tokens, shape.in_features), draws.empty(
            shape.dtype, tokens, shape.out_features
        )

    @functools.cached_property
    def _turns(self) -> itertools.cycle[tuple[Panels, ...]]:
        return itertools.cycle(_copies(self._weight))

    @functools.cached_property
    def _exact(self) -> torch.Tensor:
        return _products.product(self._x, arranged(self._weight, _panels.LAYOUT), 0, self._rounds)

    def launcher(self, settings: Settings) -> Callable[[], None]:
        run, turns = self._kernels.bind_linear(self._x, self._weight, self._rounds, settings), self._turns
        return lambda: run(self._x, next(turns)[0], None, self._out)

    def is_right(self, settings: Settings) -> bool:
        self._out.fill_(torch.nan)
        self.launcher(settings)()
        return is_close(self._out, self._exact, _TOLERANCES[self._shape.dtype])

    def compile(self, settings: Settings) -> None:
        dtypes = {self._shape.dtype, "float32"} if compiles_much(self._kernels) else set()
        biases = [None, *(self._draws.normal(dtype, self._shape.out_features) for dtype in dtypes)]
        for x, out in map(self._rows, _lengths(self._shape.tokens, self._kernels)):
            run = self._kernels.bind_linear(x, self._weight, self._rounds, settings)
            for bias in biases:
                run(x, self._weight, bias, out)


class _MoeTrial:
    """Tokens choose their experts evenly at random, and anew for each launch."""

    def __init__(self, shape: MoeShape, kernels: Kernels, device: torch.device) -> None:
        self._shape, self._kernels, self._draws = shape, kernels, Draws(device)
        sizes = (2 * shape.intermediate, shape.hidden), (shape.hidden, shape.intermediate)
        self._weights = [arranged(_weight(shape, shape.experts, *size, self._draws), kernels.layout) for size in sizes]
        self._call, self._out = self._tokens(shape.tokens)

    def _tokens(self, tokens: int) -> tuple[MoeCall, torch.Tensor]:
        shape, draws = self._shape, self._draws
        x, weights = (
            draws.normal(shape.dtype, tokens, shape.hidden),
            draws.uniform("float32", 0.5, 1, tokens, shape.top_k),
        )
        call = MoeCall(x, weights, self._ids(tokens), bool(shape.act_dtype), *self._weights)
        return call, draws.empty(shape.dtype, tokens, shape.hidden)

    def _ids(self, tokens: int) -> torch.Tensor:
        experts, top_k = self._shape.experts, self._shape.top_k
        return self._draws.orders(tokens, max(experts, top_k))[:, :top_k].contiguous() % experts

    @functools.cached_property
    def _turns(self) -> itertools.cycle[MoeCall]:
        copies = _copies(*self._weights)
        turns = itertools.islice(itertools.cycle(copies), max(len(copies), _ROUTINGS))
        return itertools.cycle([self._call._replace(topk_ids=self._ids(len(self._out)), w1=a, w2=b) for a, b in turns])

    @functools.cached_property
    def _exact(self) -> torch.Tensor:
        w1, w2 = (arranged(weight, _panels.LAYOUT) for weight in self._weights)
        _products.moe(self._call._replace(w1=w1, w2=w2), out := torch.empty_like(self._out, dtype=torch.float32))
        return out

    def launcher(self, settings: Settings) -> Callable[[], None]:
        run, turns = self._kernels.bind_moe(self._call, settings), self._turns
        return lambda: run(next(turns), self._out)

    def is_right(self, settings: Settings) -> bool:
        self._kernels.bind_moe(self._call, settings)(self._call, self._out.fill_(torch.nan))
        return is_close(self._out, self._exact, _TOLERANCES[self._shape.dtype] + _TWO_PRODUCTS)

    def compile(self, settings: Settings) -> None:
        routers = [(torch.float32, torch.int64)]
        if compiles_much(self._kernels):
            routers = list(itertools.product({torch.float32, DTYPES[self._shape.dtype]}, (torch.int32, torch.int64)))
        for (call, out), (weights, ids) in itertools.product(
            map(self._tokens, _lengths(self._shape.tokens, self._kernels)), routers
        ):
            routed = call._replace(topk_weights=call.topk_weights.to(weights), topk_ids=call.topk_ids.to(ids))
            self._kernels.bind_moe(routed, settings)(routed, out)


LINEAR = Op(
    "w4a16_linear and w4a8_linear",
    _LINEAR_FIELDS,
    lambda fields, device: LinearShape(**_with_defaults(fields, device)),
    _LinearTrial,
)
MOE = Op("fused_moe", _MOE_FIELDS, lambda fields, device: MoeShape(**_with_defaults(fields, device)), _MoeTrial)
