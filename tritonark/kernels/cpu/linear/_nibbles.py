"""Unpacks weights into operand words. A packed word holds eight slots of one output; lanes are outputs.

Integer encodings keep the values from 0 to 15, and the zero point is taken off each block's sum. Float encodings
hold (value - zero) / HEADROOM, which is exact, and small enough that no block's sum can overflow.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels.cpu._instructions import effect, instruction
from tritonark.kernels.cpu._products import FLOATS, per_word
from tritonark.kernels.cpu._rows import load_lanes
from tritonark.kernels.cpu._vectors import as_floats, as_words, log2
from tritonark.kernels.cpu.linear._layout import CHUNK, FLOAT16, FLOAT32, PANEL, PLANES, Weights, is_integer, word_of

HEADROOM = tl.constexpr(2**11)


class Packed(NamedTuple):
    words: tl.tensor  # in the first plane, at some panel and slot
    plane_pitch: tl.tensor


@triton.jit
def packed_at(packed: Packed, chunk: tl.tensor, plane: tl.tensor) -> tl.tensor:
    """One plane's PANEL words of the chunk that starts `chunk` slots further on."""
    return packed.words + plane * packed.plane_pitch + chunk * (PANEL // CHUNK)


@triton.jit
def prefetch_words(start: tl.tensor, WIDTH: tl.constexpr) -> None:
    for line in tl.static_range(0, WIDTH, 16):
        effect("prefetch", start + line)


@triton.jit
def _widen(scales: tl.tensor, index: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    start = scales.to(tl.pointer_type(DTYPE)) + index
    for line in tl.static_range(0, PANEL, 512 // DTYPE.primitive_bitwidth):
        effect("prefetch", start + 8 * PANEL + line)
    return load_lanes(start + tl.arange(0, PANEL), None)


@triton.jit
def load_scales(target: tl.tensor, weights: Weights, first_block: tl.tensor, blocks: tl.tensor) -> None:
    """Writes [blocks, 2, PANEL]: scales and zero points. `first_block` counts through all panels."""
    lane = tl.arange(0, PANEL)
    for block in range(blocks):
        index = (first_block + block) * PANEL
        if weights.scale_dtype_code == FLOAT32:
            scales = _widen(weights.scales, index, tl.float32)
        elif weights.scale_dtype_code == FLOAT16:
            scales = _widen(weights.scales, index, tl.float16)
        else:
            scales = _widen(weights.scales, index, tl.bfloat16)
        effect("prefetch", weights.zeros + index + 8 * PANEL)
        tl.store(target + 2 * block * PANEL + lane, scales)
        tl.store(target + (2 * block + 1) * PANEL + lane, tl.load(weights.zeros + index + lane).to(tl.float32))


@triton.jit
def _float_slot(word: tl.tensor, zeros: tl.tensor, SLOT: tl.constexpr, DIVISOR: tl.constexpr) -> tl.tensor:
    """(value - zero) / DIVISOR. The nibble stays where it is, as mantissa bits under an exponent that suits it."""
    SHIFT: tl.constexpr = SLOT % 4 * 4
    POWER: tl.constexpr = 23 - SHIFT - log2(DIVISOR)
    half = (word if SLOT < 4 else word >> 16) | 0x7F800000
    return as_floats(half & ((127 + POWER) << 23 | 15 << SHIFT)) - (zeros * (1 / DIVISOR) + 2.0**POWER)


@triton.jit
def _bfloat16_slots(word: tl.tensor, zeros: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Slots (0, 4), (2, 6), (1, 5) or (3, 7), looked up in a table of the 32 values that value - zero can have."""
    evens = (2 * tl.arange(0, 16) - 16).to(tl.float32)
    low, high = [as_words((evens + odd) * (1 / HEADROOM)) for odd in range(2)]  # exact in their upper halves
    table = as_words(low.to(tl.uint32) >> 16) | high
    indices = ((word >> STEP // 2 * 4) & 0x0F0F0F0F) + (16 - zeros.to(tl.int32)) * 0x01010101
    return as_floats(instruction("vpermw", table, indices >> STEP % 2 * 8))


@triton.jit
def operand(word: tl.tensor, zeros: tl.tensor, STEP: tl.constexpr, ENCODING: tl.constexpr) -> tl.tensor:
    """Operand word STEP of the 8 / per_word(ENCODING) that a packed word holds."""
    if is_integer(ENCODING):
        result = as_floats((word >> 4 * STEP) & 0x0F0F0F0F)
    elif ENCODING == FLOATS:
        result = _float_slot(word, zeros, STEP, HEADROOM)
    else:
        result = _bfloat16_slots(word, zeros, STEP)
    return result


@triton.constexpr_function
def is_prescaled(encoding: int, unpacked: bool) -> bool:
    """Whether operands are the weights' real values. Only float32 can hold those, and only the GEMM has the time."""
    return unpacked and encoding == FLOATS


@triton.jit
def unpack_block(
    unpacked: tl.tensor, packed: Packed, scales: tl.tensor, first: tl.tensor, slots: tl.tensor, META: tl.constexpr
) -> None:
    """Unpacks one block of a K tile into its place in `unpacked` [K_TILE, PANEL]."""
    STEPS: tl.constexpr = 8 // per_word(META.encoding)
    for column in range(0, PANEL, META.lanes):
        lane = tl.arange(0, META.lanes)
        scale, zeros = tl.load(scales + column + lane), tl.load(scales + PANEL + column + lane)
        for chunk in range(first, first + slots, CHUNK):
            target = unpacked + word_of(chunk, META.encoding) * PANEL + column
            for plane in tl.static_range(PLANES):
                word = tl.load(packed_at(packed, chunk, plane) + column + lane)
                for step in tl.static_range(STEPS):
                    if is_prescaled(META.encoding, True):
                        x = _float_slot(word, zeros, step, 1) * scale
                    else:
                        x = operand(word, zeros, step, META.encoding)
                    tl.store(target + (plane * STEPS + step) * PANEL + lane, x)
