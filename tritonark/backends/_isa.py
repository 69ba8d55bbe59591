"""The CPU instruction-set levels that kernels are compiled for, and the choice among them."""

from __future__ import annotations

import os
from collections.abc import Set
from dataclasses import dataclass

VARIABLE = "TRITONARK_CPU_ISA"


@dataclass(frozen=True, repr=False, eq=False)
class Isa:
    """One level. A kernel compiled for it uses these features and no others."""

    name: str
    lanes: int  # 32-bit values in a vector register
    features: frozenset[str]  # as LLVM spells them

    def __repr__(self) -> str:
        return self.name

    @property
    def pair_products(self) -> bool:
        """Whether there are instructions that multiply small integers and add them in pairs."""
        return "avx2" in self.features

    @property
    def vnni(self) -> bool:
        return "avxvnni" in self.features or "avx512vnni" in self.features

    @property
    def bf16(self) -> bool:
        return "avx512bf16" in self.features

    @property
    def amx(self) -> bool:
        return "amx-tile" in self.features


_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
_AVX512_BF16 = _AVX512 | {"avx512vnni", "avx512bf16"}

# From least to most capable.
LEVELS = {
    level.name: level
    for level in (
        Isa("portable", 4, frozenset()),
        Isa("avx2", 8, _AVX2),
        Isa("avx_vnni", 8, _AVX2 | {"avxvnni"}),
        Isa("avx512bw", 16, _AVX512),
        Isa("avx512_vnni", 16, _AVX512 | {"avx512vnni"}),
        Isa("avx512_bf16", 16, _AVX512_BF16),
        Isa("amx", 16, _AVX512_BF16 | {"amx-tile", "amx-int8", "amx-bf16"}),
    )
}


def requested_cap() -> str:
    """The highest level that `TRITONARK_CPU_ISA` allows."""
    given = os.environ.get(VARIABLE, "")
    name = given.strip().lower().replace("-", "_") or next(reversed(LEVELS))
    if name not in LEVELS:
        raise ValueError(f"{VARIABLE} is {given!r}; unset it or use one of {', '.join(LEVELS)}")
    return name


def usable_levels(features: Set[str], cap: str) -> list[Isa]:
    """The levels up to `cap` that a CPU with `features` runs, best last."""
    allowed = list(LEVELS.values())[: list(LEVELS).index(cap) + 1]
    return [level for level in allowed if level.features <= features]
