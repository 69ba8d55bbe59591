"""Unpacks 4-bit integers in registers. NVIDIA's forms work on 32 bits at a time; each has a portable twin."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.kernels._recipe import doubled_mxfp4
from tritonark.weights import _integers

_MXFP4_ZERO = tl.constexpr(_integers.MXFP4_ZERO)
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
def _weight_values(units: tl.tensor, NIBBLE: tl.constexpr, MXFP4: tl.constexpr) -> tl.tensor:
    """One nibble of int16 `units`: from 0 to 15, or for MXFP4 to 24."""
    values = (units >> (4 * NIBBLE)) & 15
    if MXFP4:
        values = (doubled_mxfp4(values.to(tl.int32)) + _MXFP4_ZERO).to(tl.int16)
    return values


def _moved(bits: int) -> str:
    return f"shl.b32 {{}}, $1, {bits};" if bits >= 0 else f"shr.b32 {{}}, $1, {-bits};"


def _mxfp4_floats(nibble: int, is_float16: bool) -> str:
    """A code is a tiny float already, once its sign and its other bits are moved apart. A product makes it whole."""
    name, lowest, gain = ("f16x2", 9, 0x7800) if is_float16 else ("bf16x2", 6, 0x7980)  # 2 ** 15 and 2 ** 116
    return (
        f"{{ .reg .b32 t, s, g, z; {_moved(lowest - 4 * nibble).format('t')} {_moved(12 - 4 * nibble).format('s')} "
        f"and.b32 t, t, {0x70007 << lowest}; lop3.b32 t, s, 0x80008000, t, 0xEA; "
        f"mov.b32 g, {gain * 0x10001}; mov.b32 z, 0x80008000; fma.rn.{name} $0, t, g, z; }}"
    )


def _mxfp4_bytes(nibble: int) -> str:
    """`prmt` looks a unit's four codes up at once, and gives 0 for negative ones. The nibbles share all but the end."""
    lines = ["shr.b32 b, $1, 16; shr.b32 d, $2, 16; mov.b32 a, $1; mov.b32 c, $2;"]
    for unit in "abcd":
        lines += [
            f"xor.b32 n, {unit}, 0x8888; prmt.b32 n, 0x03020100, 0x0C080604, n;",
            f"prmt.b32 {unit}, 0x03020100, 0x0C080604, {unit};",
            f"add.u32 {unit}, {unit}, 0x0C0C0C0C; sub.u32 {unit}, {unit}, n;",
        ]
    pair, own = 0x5140 + nibble // 2 * 0x2222, 0x5410 + nibble % 2 * 0x2222
    lines += [f"prmt.b32 a, a, b, {pair}; prmt.b32 c, c, d, {pair}; prmt.b32 $0, a, c, {own};"]
    return f"{{ .reg .b32 a, b, c, d, n; {' '.join(lines)} }}"


_MXFP4_FLOATS = tl.constexpr(tuple(_mxfp4_floats(nibble, half) for half in (False, True) for nibble in range(4)))
_MXFP4_BYTES = tl.constexpr(tuple(map(_mxfp4_bytes, range(4))))


@triton.jit
def _field_less_zero(
    units: tl.tensor, zeros: tl.tensor, FIRST_BIT: tl.constexpr, BITS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """For NVIDIA. Sets a field in a power of two whose bits there count from 1, and subtracts its zero point's like."""
    NAME: tl.constexpr = "f16x2" if DTYPE == tl.float16 else "bf16x2"
    BIT: tl.constexpr = FIRST_BIT % 8 if DTYPE == tl.float16 else 0  # a byte's two nibbles share a shift
    POWER: tl.constexpr = (25 - BIT) << 10 if DTYPE == tl.float16 else 0x3D80  # 2 ** (10 - BIT) and 2 ** -4
    ONE: tl.constexpr = 0x3C00 if DTYPE == tl.float16 else 0x3F80
    negated = tl.broadcast_to((zeros << BIT | (POWER + 0x8000)).to(tl.int16), units.shape)
    return tl.inline_asm_elementwise(
        f"{{ .reg .b32 t, one; shr.b32 t, $1, {FIRST_BIT - BIT}; "
        f"lop3.b32 t, t, {(2**BITS - 1) * 0x10001 << BIT}, {POWER * 0x10001}, 0xEA; "
        f"mov.b32 one, {ONE * 0x10001}; fma.rn.{NAME} $0, t, one, $2; }}",
        "=r,r,r",
        [units, negated],
        DTYPE.value,
        is_pure=True,
        pack=2,
    )


@triton.jit
def weight_floats(
    units: tl.tensor,
    zeros: tl.tensor,
    NIBBLE: tl.constexpr,
    DTYPE: tl.constexpr,
    MXFP4: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    """One nibble of int16 `units`, less its zero point, exactly.

    In bfloat16 that is times WIDE_GAIN, so that a sum of 128 products with finite inputs stays finite.
    """
    if PTX and MXFP4:
        CODE: tl.constexpr = _MXFP4_FLOATS[NIBBLE + (4 if DTYPE == tl.float16 else 0)]
        return tl.inline_asm_elementwise(CODE, "=r,r", [units], DTYPE.value, is_pure=True, pack=2)
    elif PTX:
        return _field_less_zero(units, zeros, 4 * NIBBLE, 4, DTYPE)
    else:
        values = (_weight_values(units, NIBBLE, MXFP4) - zeros.to(tl.int16)).to(tl.float32)
        return (values if DTYPE == tl.float16 else values * WIDE_GAIN).to(DTYPE)


@triton.jit
def field_floats(units: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """One field of int16 `units`, less half of its range, as float16."""
    if PTX:
        return _field_less_zero(units, tl.full([], 2 ** (BITS - 1), tl.int32), FIELD * BITS, BITS, tl.float16)
    else:
        return (((units >> FIELD * BITS) & (2**BITS - 1)) - 2 ** (BITS - 1)).to(tl.float16)


@triton.jit
def nibble_less_zero(
    units: tl.tensor, zeros: tl.tensor, NIBBLE: tl.constexpr, EXPONENT: tl.constexpr, MXFP4: tl.constexpr
) -> tl.tensor:
    """As `weight_floats`, in float32 and times 2 ** EXPONENT.

    The nibble stays where it is, as bits of a power of two that is so large that they count from 2 ** EXPONENT.
    """
    if MXFP4:
        return doubled_mxfp4((units.to(tl.int32) >> 4 * NIBBLE) & 15).to(tl.float32) * 2.0**EXPONENT
    else:
        POWER: tl.constexpr = (127 + 23 + EXPONENT - 4 * NIBBLE) << 23
        values = (units.to(tl.uint16, bitcast=True).to(tl.int32) & (15 << 4 * NIBBLE)) | POWER
        return values.to(tl.float32, bitcast=True) - (zeros << 4 * NIBBLE | POWER).to(tl.float32, bitcast=True)


@triton.jit
def weight_bytes(units: tl.tensor, NIBBLE: tl.constexpr, MXFP4: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """`_weight_values` as int8."""
    if PTX and MXFP4:
        return tl.inline_asm_elementwise(_MXFP4_BYTES[NIBBLE], "=r,r,r", [units], tl.int8, is_pure=True, pack=4)
    elif PTX:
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
        return _weight_values(units, NIBBLE, MXFP4).to(tl.int8)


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
