"""Linear layers for the tuner, and what MoE shares. The reference rounds as the kernels do, so checks are tight."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import torch

from tritonark.autotune._fields import FLAG, Field, Kind, choice, count
from tritonark.autotune._ops import OPS, Op
from tritonark.autotune._scratch import DTYPE, FLOAT, Draws, compiles_much, default_dtype, is_close
from tritonark.common._sizes import ceil_div
from tritonark.kernels._calls import LinearCall
from tritonark.kernels._interface import Kernels
from tritonark.kernels._space import Settings, Shape, bucket_ends
from tritonark.kernels.reference.linear import _products
from tritonark.linear import _op
from tritonark.linear._shape import LinearShape
from tritonark.plans._trials import PlanTrial
from tritonark.weights import Int4Weight, _panels
from tritonark.weights._integers import (
    CODINGS,
    MXFP4,
    MXFP4_GROUP,
    MXFP4_ZERO,
    Integers,
    bits_of,
    is_group_size,
    word_count,
)
from tritonark.weights._layouts import arranged
from tritonark.weights._packed import PackedWeight
from tritonark.weights._panels import BLOCKS, block_of

# A model's weights come from memory, not from a cache. So launches take turns among this much of them.
_COLD_BYTES, _MOST_COPIES = 1 << 27, 32
_BUCKET_STEPS = 16  # warm-up binds the first and the last length of each

# Of any element. They leave room for a reference that the user has allowed to multiply in TF32.
TOLERANCES = {"float32": 0.003, "float16": 0.003, "bfloat16": 0.01}


def _block(word: str) -> int:
    if not is_group_size(size := int(word.removesuffix(".0"))):
        raise ValueError(word)
    return block_of(size)


GROUP_SIZE = Kind("32, 64, 128, a larger power of two, or -1", _block)
SIZE = count(1 << 22)
TOKENS = Field("tokens", count(1 << 31), "rows of x, over all its leading axes", True, ("m",))
NUMERICS = (
    Field("group_size", GROUP_SIZE, "of the weights (default: 128)"),
    DTYPE,
    Field("act_dtype", choice("int8", optional=True), "int8 for W4A8, or none (default) for W4A16"),
    Field("scale_dtype", FLOAT, "of the weights' scales, often float16 in checkpoints (default: as dtype)"),
    Field("act_order", FLAG, "the weights' groups are irregular, as from GPTQ's desc_act", aliases=("desc_act",)),
    Field("weight_dtype", choice(*CODINGS), "int4 (default), int8 or mxfp4"),
)
_FIELDS = (
    TOKENS,
    Field("in_features", SIZE, "K", True, ("k", "inputs")),
    Field("out_features", SIZE, "N", True, ("n", "outputs")),
    *NUMERICS,
)


def with_defaults(fields: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    dtype = fields.get("dtype", default_dtype(device))
    if fields.get("weight_dtype") != "mxfp4":
        return {"group_size": BLOCKS[0], "dtype": dtype, "scale_dtype": dtype, **fields}
    if fields.get("group_size", MXFP4_GROUP) != MXFP4_GROUP:
        raise ValueError(f"group_size is {fields['group_size']}; for mxfp4 it must be {MXFP4_GROUP}")
    return {"group_size": MXFP4_GROUP, "dtype": dtype, "scale_dtype": "bfloat16", **fields}


def drawn_weight(shape: Shape, sizes: tuple[int, int, int], kernels: Kernels, draws: Draws) -> PackedWeight:
    """[E, N, K]. Its products are about as large as its inputs."""
    experts, outputs, inputs = sizes
    bits = bits_of(coding := CODINGS.index(shape.weight_dtype))
    per_group, typical = (experts, outputs, ceil_div(inputs, shape.group_size)), 2.4 / 2**bits * inputs**-0.5
    zeros = (MXFP4_ZERO, MXFP4_ZERO + 1) if coding == MXFP4 else (0, 2**bits)
    integers = Integers(
        draws.integers(torch.int32, -(2**31), 2**31, experts, outputs, word_count(inputs, bits)),
        draws.uniform(shape.scale_dtype, typical / 2, typical * 2, *per_group),
        draws.integers(torch.uint8, *zeros, *per_group),
        (draws.orders(experts, inputs) // shape.group_size).int() if shape.act_order else None,
        inputs,
        shape.group_size,
        coding,
    )
    return arranged(Int4Weight._of(integers, True)._packed, kernels.layout)


def cold_copies(*weights: PackedWeight) -> list[tuple[PackedWeight, ...]]:
    more = min(_COLD_BYTES // sum(weight.words.nbytes for weight in weights), _MOST_COPIES - 1)
    return [weights, *(tuple(weight._replace(words=weight.words.clone()) for weight in weights) for _ in range(more))]


def bucket_lengths(tokens: int, kernels: Kernels) -> set[int]:
    """A GPU's default may change tiles, and change back, wherever rows fill one more tile or wave of programs."""
    least, most = bucket_ends(tokens)
    step = ceil_div(most - least + 1, _BUCKET_STEPS if compiles_much(kernels) else 1)
    return {tokens, *range(least, most + 1, step), *range(most, least - 1, -step)}


class _Trial(PlanTrial[LinearCall]):
    def __init__(self, shape: LinearShape, kernels: Kernels, device: torch.device) -> None:
        self._shape, self._draws = shape, Draws(device)
        weight = drawn_weight(shape, (1, shape.out_features, shape.in_features), kernels, self._draws)
        super().__init__(
            _op.LINEAR, kernels, LinearCall(self._rows(shape.tokens), None, bool(shape.act_dtype), (), weight)
        )

    def _rows(self, tokens: int) -> torch.Tensor:
        return self._draws.normal(self._shape.dtype, tokens, self._shape.in_features)

    def timed_calls(self) -> list[LinearCall]:
        return [self.call._replace(weight=weight) for (weight,) in cold_copies(self.call.weight)]

    @functools.cached_property
    def _exact(self) -> torch.Tensor:
        return _products.product(self.call.x, arranged(self.call.weight, _panels.LAYOUT), 0, self.call.rounds)

    def is_right(self, settings: Settings) -> bool:
        return is_close(self.fill_results(settings)[0], self._exact, TOLERANCES[self._shape.dtype])

    def compile(self, settings: Settings) -> None:
        dtypes = {self._shape.dtype, "float32"} if compiles_much(self.kernels) else set()
        biases = [None, *(self._draws.normal(dtype, self._shape.out_features) for dtype in dtypes)]
        lengths = bucket_lengths(self._shape.tokens, self.kernels)
        x = self._rows(max(lengths))
        for length, bias in itertools.product(lengths, biases):
            self.bind(settings, self.call._replace(x=x[:length], bias=bias))


OPS["linear"] = Op(
    "w4a16_linear and w4a8_linear", _FIELDS, lambda fields, device: LinearShape(**with_defaults(fields, device)), _Trial
)
