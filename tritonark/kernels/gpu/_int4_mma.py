"""Reaches the 4-bit matrix instructions, which Triton cannot emit: Intel's DPAS, and `mma.sync` on Ampere and Ada.

For both operands of either, a row of packed nibbles has the same bits in the same registers as a row of int8 half as
long. And a dot product does not depend on the order of its terms. So a kernel has one int8 `tl.dot` of the packed
bytes, and this module renames that instruction in Triton's last text, then assembles the text again. It changes one
compiled kernel and nothing of Triton's, so no other kernel can be touched.

An instruction that is missed would multiply the bytes as int8. So the renamed ones are counted here, and
attention/_int4_check.py runs the result on known integers.
"""

from __future__ import annotations

import hashlib
import math
import re
from typing import Any, NamedTuple

import triton
from triton.runtime.cache import get_cache_manager

_DEPTH = 32  # bytes that one instruction contracts


class Int4MmaError(RuntimeError):
    """The 4-bit form of a kernel cannot be trusted."""


class Renaming(NamedTuple):
    pattern: str
    replacement: str


class Vendor(NamedTuple):
    stage: str  # whose text is rewritten
    tile: tuple[int, int]  # of one instruction's results
    renamings: tuple[Renaming, ...]  # one for each way in which some release writes the instruction
    instruction: str  # matches a line that runs it, as opposed to one that declares it


VENDORS = {
    "xpu": Vendor(
        "llir",
        (8, 16),
        (
            # triton-xpu 3.3 calls an OpenCL builtin, whose mangled name keeps its length.
            Renaming(r"i8_i8_matrix_mad_k32", "i4_i4_matrix_mad_k64"),
            # Later ones use SPV_INTEL_subgroup_matrix_multiply_accumulate: K, A, B, C, and flags for signs and widths.
            Renaming(r"(MatrixMultiplyAccumulateINTEL\w*\(i32) 32(, .*, i32) 51\)", r"\1 64\2 195)"),
            # Or, for long-term-support drivers, IGC's own intrinsic. Its precisions are 4 for int8 and 5 for int4.
            Renaming(
                r"(GenISA\.sub\.group\.dpas[\w.]*\(.*), i32 4, i32 4(, i32 8, i32 8, i1 false\))", r"\1, i32 5, i32 5\2"
            ),
        ),
        r"\bcall\b",
    ),
    "cuda": Vendor(
        "ptx",
        (16, 8),
        (Renaming(r"m16n8k32(\.row\.col[\w.]*\.s32)\.s8\.s8", r"m16n8k64\1.s4.s4"),),
        r"\bmma\.sync\b",
    ),
}


def expected_instructions(ttgir: str, vendor: Vendor) -> int:
    """How many a warp needs for all the integer dots of a kernel, going by their shapes and layouts."""
    total = 0
    for depth, *shape, layout in re.findall(
        r" tensor<\d+x(\d+)xi8, .* \* .* -> tensor<(\d+)x(\d+)xi32, (#\w+)>", ttgir
    ):
        warps = re.search(rf"(?m)^{layout} = .*warpsPerCTA = \[(\d+), (\d+)\]", ttgir)
        if not warps:
            raise Int4MmaError(f"Triton gave an integer dot the layout {layout}, which names no warps")
        axes = zip(map(int, shape), map(int, warps.groups()), vendor.tile, strict=True)
        total += int(depth) // _DEPTH * math.prod(max(size // (count * each), 1) for size, count, each in axes)
    return total


def renamed(text: str, expected: int, vendor: Vendor) -> str:
    """`text` with 4-bit instructions for its int8 ones, of which there must be `expected`."""
    before = lines = text.split("\n")
    for pattern, replacement in vendor.renamings:
        rename = re.compile(pattern).sub
        lines = [rename(replacement, line) for line in lines]
    found = sum(old != new and bool(re.search(vendor.instruction, new)) for old, new in zip(before, lines, strict=True))
    if found != expected or not found:
        raise Int4MmaError(
            f"Triton {triton.__version__} wrote {found} known int8 instructions where {expected} were due"
        )
    return "\n".join(lines)


def _assembled(text: str, stage: str, compiled: Any, options: dict[str, Any]) -> bytes:
    """Runs the stages of Triton's that come after `stage`."""
    backend = triton.compiler.make_backend(compiled.metadata.target)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, backend.parse_options(options), compiled.src.language)
    result: Any = text
    metadata, names = compiled.metadata._asdict(), list(stages)
    for name in names[names.index(stage) + 1 :]:
        result = stages[name](result, metadata)
    return bytes(result)


def use_int4_mma(compiled: Any, options: dict[str, Any]) -> None:
    """Makes every integer dot of a kernel that is not yet loaded one of nibbles. It was compiled with `options`."""
    vendor = VENDORS[compiled.metadata.target.backend]
    if vendor.stage not in compiled.asm:
        raise Int4MmaError("Triton kept no text to rewrite, as when TRITON_STORE_BINARY_ONLY is set")
    text = renamed(compiled.asm[vendor.stage], expected_instructions(compiled.asm["ttgir"], vendor), vendor)
    cache, name = get_cache_manager(hashlib.sha256(f"{compiled.hash} {text}".encode()).hexdigest()), "int4.bin"
    try:
        path = cache.get_file(name) or cache.put(_assembled(text, vendor.stage, compiled, options), name)
    except Exception as error:  # each backend has errors of its own
        raise Int4MmaError(f"the rewritten kernel did not assemble ({type(error).__name__}: {error})") from error
    with open(path, "rb") as file:
        compiled.asm[vendor.stage], compiled.kernel = text, file.read()
