"""Tile settings of the CPU kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from tritonark.backends._isa import Isa
from tritonark.common._sizes import largest, power_of_two, smallest
from tritonark.kernels._calls import AttentionCall

ATTENTION_SETTINGS = {
    "block_m": range(64, 2049, 64),
    "block_n": range(32, 257, 32),
    "bfloat16_pv": range(2),
}
LINEAR_SETTINGS = {
    "block_m": range(1, 2049),
    "block_n": range(32, 1025, 32),
    "stream_rows": range(2049),
    "bfloat16": range(2),
}
ITEMS_PER_THREAD = 4  # so that threads finish together, though items and cores differ in speed
_SCORES_PER_ROW = 128  # that repay quantizing it. VNNI saves twice as much on each


class AttentionConfig(NamedTuple):
    block_m: int  # queries that share one unpacking of K and V
    block_n: int  # keys in a tile
    bfloat16_pv: int = 1  # 0 keeps P.V in float32, where it would be in bfloat16 or int16

    @classmethod
    def for_call(cls, call: AttentionCall, settings: Mapping[str, int], isa: Isa) -> AttentionConfig:
        """The default for `call`, overridden by the user's checked `settings`."""
        block_n = 256 if isa.amx and not call.int8_pv else 64  # AMX loads and stores its sums for each tile
        return cls(**{"block_m": _default_block_m(call), "block_n": block_n, **settings})


class LinearConfig(NamedTuple):
    stream_rows: int  # up to this many rows take the GEMV, which unpacks weights in registers
    block_m: int = 256  # rows that share one unpacking of the weights
    block_n: int = 128  # outputs that share one pass over the activations
    bfloat16: int = 1  # 0 multiplies bfloat16 inputs in float32 on CPUs with bfloat16 instructions

    @classmethod
    def of(cls, settings: Mapping[str, int], isa: Isa, dtype: torch.dtype, rounds: bool) -> LinearConfig:
        """The default, overridden by the user's checked `settings`. `bfloat16` stays on only where it can apply."""
        bfloat16 = int(isa.bf16 and dtype == torch.bfloat16 and not rounds and settings.get("bfloat16", 1))
        return cls(**{"stream_rows": _default_stream_rows(isa, rounds, bfloat16), **settings, "bfloat16": bfloat16})


def check_settings(settings: Mapping[str, int], known: Mapping[str, range]) -> None:
    for key, value in settings.items():
        if key not in known:
            raise ValueError(f"config has the key {key!r}; the CPU kernels take {', '.join(known)}")
        if value not in (allowed := known[key]):
            limits = f"from {allowed[0]} to {allowed[-1]} in steps of {allowed.step}"
            raise ValueError(f"config[{key!r}] is {value}; it must be {limits}")


def is_small(queries: int, keys: int, isa: Isa) -> bool:
    """Whether quantizing, which costs something for each row, would save less than that on the scores."""
    return bool(queries * keys <= _SCORES_PER_ROW // (1 + isa.vnni) * (queries + keys))


def _default_block_m(call: AttentionCall) -> int:
    """Large blocks unpack K and V least often, but every thread needs several."""
    rows_per_item = math.prod(call.q.shape[:3]) // (ITEMS_PER_THREAD * torch.get_num_threads())
    return largest(smallest(power_of_two(rows_per_item + 1) // 2, power_of_two(call.max_queries), 512), 64)


def _default_stream_rows(isa: Isa, rounds: bool, bfloat16: int) -> int:
    """Streaming unpacks weights again for each register tile. The slower the products, the less that matters."""
    if isa.amx:
        return 8 if rounds else 4
    if rounds and isa.pair_products:
        return 32 if isa.vnni else 96
    return 16 if bfloat16 else 8 if isa.lanes == 16 else 12
