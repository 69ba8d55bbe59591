"""Unpacks weights into operand words. A packed word holds eight slots of one output; lanes are outputs.

Integer encodings keep the values from 0 to 15, and the zero point is taken off each block's sum; but AMX's tiles hold
value - zero. Float encodings hold (value - zero) / HEADROOM, which is exact, and small enough that no block's sum can
overflow. MXFP4's codes are looked up in a table that stays in a register.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._recipe import doubled_mxfp4
from tritonark.kernels.cpu._instructions import effect, instruction
from tritonark.kernels.cpu._products import FLOATS, per_word
from tritonark.kernels.cpu._rows import load_lanes
from tritonark.kernels.cpu._vectors import as_floats, as_words, log2
from tritonark.kernels.cpu.linear._layout import (
    CHUNK,
    FLOAT16,
    FLOAT32,
    PANEL,
    PLANES,
    Weights,
    has_signed_weights,
    is_integer,
    word_of,
)
from tritonark.weights import _integers

HEADROOM = tl.constexpr(2**11)
MXFP4_ZERO = tl.constexpr(_integers.MXFP4_ZERO)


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
def _float_field(
    word: tl.tensor, zeros: tl.tensor, BIT: tl.constexpr, MASK: tl.constexpr, DIVISOR: tl.constexpr
) -> tl.tensor:
    """(value - zero) / DIVISOR. The value stays where it is, as mantissa bits under an exponent that suits it."""
    SHIFT: tl.constexpr = BIT % 16
    POWER: tl.constexpr = 23 - SHIFT - log2(DIVISOR)
    half = (word if BIT < 16 else word >> 16) | 0x7F800000
    return as_floats(half & ((127 + POWER) << 23 | MASK << SHIFT)) - (zeros * (1 / DIVISOR) + 2.0**POWER)


@triton.jit
def _byte_slots(word: tl.tensor, STEP: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """The values of the four even slots, or of the four odd ones."""
    values = (word >> 4 * STEP) & 0x0F0F0F0F
    if META.mxfp4:
        table = tl.zeros([META.lanes], tl.int32)
        for byte in tl.static_range(4):
            table += (doubled_mxfp4(tl.arange(0, META.lanes) % 4 * 4 + byte) + MXFP4_ZERO) << 8 * byte
        values = instruction("vpshufb", table, values)
    return values


@triton.jit
def _signed_slots(word: tl.tensor, zeros: tl.tensor, STEP: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """`_byte_slots` less the zero point. An offset of 128, flipped off at the end, keeps bytes from borrowing."""
    ONES: tl.constexpr = 0x01010101
    offset = tl.full(word.shape, ONES, tl.int32) << 7
    return (_byte_slots(word, STEP, META) + (offset - zeros.to(tl.int32) * ONES)) ^ offset


@triton.jit
def _float_slot(
    word: tl.tensor, zeros: tl.tensor, SLOT: tl.constexpr, DIVISOR: tl.constexpr, META: tl.constexpr
) -> tl.tensor:
    """(value - zero) / DIVISOR."""
    if not META.mxfp4:
        result = _float_field(word, zeros, 4 * SLOT, 15, DIVISOR)
    elif META.lanes == 16:
        table = doubled_mxfp4(tl.arange(0, 16)).to(tl.float32) * (1 / DIVISOR)
        result = as_floats(instruction("vpermd", as_words(table), word >> 4 * SLOT))
    elif META.lanes == 8:
        zeros = tl.full([8], MXFP4_ZERO, tl.float32)
        result = _float_field(_byte_slots(word, SLOT % 2, META), zeros, SLOT // 2 * 8, 31, DIVISOR)
    else:
        result = doubled_mxfp4((word >> 4 * SLOT) & 15).to(tl.float32) * (1 / DIVISOR)
    return result


@triton.jit
def _bfloat16_slots(word: tl.tensor, zeros: tl.tensor, STEP: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Slots (0, 4), (2, 6), (1, 5) or (3, 7), looked up in a table of the 32 values that value - zero can have."""
    places = [2 * tl.arange(0, 16) + odd for odd in range(2)]
    if META.mxfp4:  # the table repeats, so an index may keep a bit of the next code
        entries, indices = [doubled_mxfp4(place % 16) for place in places], word >> STEP // 2 * 4
    else:
        entries = [place - 16 for place in places]
        indices = ((word >> STEP // 2 * 4) & 0x0F0F0F0F) + (16 - zeros.to(tl.int32)) * 0x01010101
    low, high = [as_words(x.to(tl.float32) * (1 / HEADROOM)) for x in entries]  # exact in their upper halves
    table = as_words(low.to(tl.uint32) >> 16) | high
    return as_floats(instruction("vpermw", table, indices >> STEP % 2 * 8))


@triton.jit
def operand(word: tl.tensor, zeros: tl.tensor, STEP: tl.constexpr, META: tl.constexpr) -> tl.tensor:
    """Operand word STEP of the 8 / per_word(encoding) that a packed word holds."""
    if is_integer(META.encoding):
        result = as_floats(_byte_slots(word, STEP, META))
    elif META.encoding == FLOATS:
        result = _float_slot(word, zeros, STEP, HEADROOM, META)
    else:
        result = _bfloat16_slots(word, zeros, STEP, META)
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
                        x = _float_slot(word, zeros, step, 1, META) * scale
                    elif has_signed_weights(META, True):
                        x = as_floats(_signed_slots(word, zeros, step, META))
                    else:
                        x = operand(word, zeros, step, META)
                    tl.store(target + (plane * STEPS + step) * PANEL + lane, x)
