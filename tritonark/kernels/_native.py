"""Runs a plan's launches in one native call, through a few lines of C that are built on first use.

The C function gets three arrays of int64. `table` has its own length, and then for each launch a header and the
kernel's arguments. An argument's value is `table[i] + addresses[memories[i]]`, where memory 0 has address 0.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan, Stage, Step, leaves

Pack = Callable[..., bytes]


def _word_of(argument: Any) -> tuple[int, int]:
    """Its entries in `table` and in `memories`."""
    if isinstance(argument, Buffer):
        return argument.offset, argument.memory
    if isinstance(argument, float):  # a float32 in the word's first bytes
        return struct.unpack("q", struct.pack("f4x", argument))[0], 0
    return argument, 0


class NativeRunner:
    def header(self, step: Step) -> tuple[int, ...]:
        """What the C function needs to launch it. The number of arguments will follow."""
        raise NotImplementedError

    def start(self, table: bytes, memories: bytes, pack: Pack, _tensors: object, addresses: list[int]) -> None:
        """A `Stage`, once it has its first three arguments. `pack(*addresses)` gives the third array."""
        raise NotImplementedError

    def bind(self, steps: Sequence[Step], plan: Plan) -> Callable[[list[int]], Stage]:
        entries: list[Any] = []
        for step in steps:
            arguments = leaves(step.arguments)
            entries += *self.header(step), len(arguments), *arguments
        words, memories = zip(*map(_word_of, [1 + len(entries), *entries]), strict=True)
        pick, pack = operator.itemgetter(*map(plan.formulas.place_of, words)), struct.Struct(f"{len(words)}q").pack
        packed, pack_addresses = pack(*memories), struct.Struct(f"{plan.first_scratch + len(plan.scratch)}q").pack
        return lambda values: functools.partial(self.start, pack(*pick(values)), packed, pack_addresses)
