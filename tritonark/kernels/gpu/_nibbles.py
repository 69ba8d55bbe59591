"""Unpacks 4-bit integers in registers. NVIDIA's forms work on 32 bits at a time; each has a portable twin."""

from __future__ import annotations

import triton
import triton.language as tl

RAISED_GAIN = tl.constexpr(16)  # see `raised_halves`
WIDE_EXPONENT = tl.constexpr(-11)
WIDE_GAIN = tl.constexpr(2.0**WIDE_EXPONENT.value)  # see `weight_floats`


@triton.jit
def raised_halves(packed: tl.tensor, PTX: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high nibbles as int8, times RAISED_GAIN, which spares extending their signs."""
    if PTX:
        low, high = tl.inline_asm_elementwise(
            "{ .reg .b32 t; shl.b32 t, $2, 4; and.b32 $1, $2, 0xF0F0F0F0; and.b32 $0, t, 0xF0F0F0F0; }",
            "=r,=r,r",
            [packed],
            (tl.int8, tl.int8),
            is_pure=True,
            pack=4,
        )
    else:
        low, high = packed.to(tl.int8) << 4, packed.to(tl.int8) & -16
    return low, high


@triton.jit
def signed_halves(packed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The low and the high nibbles as int8."""
    return packed.to(tl.int8) << 4 >> 4, packed.to(tl.int8) >> 4


@triton.jit
def pack_pairs(x: tl.tensor) -> tl.tensor:
    """int32 [rows, 2 W] to uint8 [rows, W], with element 2i in the low nibble."""
    low, high = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    return ((low & 15) | (high << 4)).to(tl.uint8)


@triton.jit
def weight_floats(
    units: tl.tensor, zeros: tl.tensor, NIBBLE: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """One nibble of int16 `units`, less its zero point, exactly.

    In bfloat16 that is times WIDE_GAIN, so that a sum of 128 products with finite inputs stays finite.
    NVIDIA's form makes the nibble the last bits of a power of two, and subtracts the like for the zero point.
    """
    if PTX:
        NAME: tl.constexpr = "f16x2" if DTYPE == tl.float16 else "bf16x2"
        POWER: tl.constexpr = 0x6400 if DTYPE == tl.float16 else 0x3D80  # 2 ** 10 and 2 ** -4
        ONE: tl.constexpr = 0x3C00 if DTYPE == tl.float16 else 0x3F80
        negated = tl.broadcast_to((zeros | (POWER + 0x8000)).to(tl.int16), units.shape)
        return tl.inline_asm_elementwise(
            f"{{ .reg .b32 t, one; shr.b32 t, $1, {4 * NIBBLE}; lop3.b32 t, t, 0x000F000F, {POWER * 0x10001}, 0xEA; "
            f"mov.b32 one, {ONE * 0x10001}; fma.rn.{NAME} $0, t, one, $2; }}",
            "=r,r,r",
            [units, negated],
            DTYPE.value,
            is_pure=True,
            pack=2,
        )
    else:
        values = (((units >> (4 * NIBBLE)) & 15) - zeros.to(tl.int16)).to(tl.float32)
        return (values if DTYPE == tl.float16 else values * WIDE_GAIN).to(DTYPE)


@triton.jit
def nibble_less_zero(units: tl.tensor, zeros: tl.tensor, NIBBLE: tl.constexpr, EXPONENT: tl.constexpr) -> tl.tensor:
    """As `weight_floats`, in float32 and times 2 ** EXPONENT.

    The nibble stays where it is, as bits of a power of two that is so large that they count from 2 ** EXPONENT.
    """
    POWER: tl.constexpr = (127 + 23 + EXPONENT - 4 * NIBBLE) << 23
    values = (units.to(tl.uint16, bitcast=True).to(tl.int32) & (15 << 4 * NIBBLE)) | POWER
    return values.to(tl.float32, bitcast=True) - (zeros << 4 * NIBBLE | POWER).to(tl.float32, bitcast=True)


@triton.jit
def weight_bytes(units: tl.tensor, NIBBLE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """One nibble of int16 `units`, as int8 from 0 to 15."""
    if PTX:
        return tl.inline_asm_elementwise(
            f"{{ .reg .b32 t; prmt.b32 t, $1, $2, {0x6420 + NIBBLE // 2 * 0x1111}; shr.b32 t, t, {NIBBLE % 2 * 4}; "
            "and.b32 $0, t, 0x0F0F0F0F; }",
            "=r,r,r",
            [units],
            tl.int8,
            is_pure=True,
            pack=4,
        )
    else:
        return ((units >> (4 * NIBBLE)) & 15).to(tl.int8)


@triton.jit
def less_zeros(values: tl.tensor, zeros: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """NVIDIA's form adds 128 while it subtracts, so that no byte borrows from its neighbour."""
    if PTX:
        offsets = tl.broadcast_to((128 - zeros).to(tl.int8), values.shape)
        return tl.inline_asm_elementwise(
            "{ .reg .b32 t; add.u32 t, $1, $2; xor.b32 $0, t, 0x80808080; }",
            "=r,r,r",
            [values, offsets],
            tl.int8,
            is_pure=True,
            pack=4,
        )
    else:
        return values - zeros.to(tl.int8)
