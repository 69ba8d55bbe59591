"""The matrix products that CPU kernels are built from.

Operands lie in scratch memory as 32-bit words. An encoding says what a word holds and which instruction multiplies
two of them. A product broadcasts single words of its left operand against whole vectors of its right operand:

    sums[row, lane] += left[row, word] * right[word, lane]

Bytes are unsigned on the left, unless LEFT_SIGNED swaps the two roles.
The sums of ROWS rows by VECTORS vectors stay in registers, as a flat tuple, row by row.
"""

import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.kernels.cpu._instructions import effect, instruction
from tritonark.kernels.cpu._rows import PITCH, load_padded
from tritonark.kernels.cpu._vectors import as_floats, as_words

FLOATS = tl.constexpr(0)  # one float32, by plain multiply-add: exact for small integers too, so the portable twin
BFLOATS = tl.constexpr(1)  # two bfloat16
SHORTS = tl.constexpr(2)  # two int16
BYTES = tl.constexpr(3)  # four bytes, unsigned on one side, by VNNI
SMALL_BYTES = tl.constexpr(4)  # the same in two int16 sums: exact for 512 elements of 4 by 4 bits, 32 of 4 by 8

AMX_BLOCK = tl.constexpr(32)  # an AMX product covers 32 rows by 32 lanes
AMX_WORDS = tl.constexpr(16)  # and up to 16 words at a time


def integer_encoding(bits: int, isa: Isa, length: int = 0) -> int:
    """The fastest exact encoding of signed integers of that width, for products of `length` elements."""
    if isa.vnni:
        return int(BYTES.value)
    if isa.pair_products:
        return int((SMALL_BYTES if bits == 4 and length <= 512 else SHORTS).value)
    return int(FLOATS.value)


@triton.constexpr_function
def per_word(encoding: int) -> int:
    return 1 if encoding == FLOATS else 2 if encoding in (BFLOATS, SHORTS) else 4


@triton.constexpr_function
def unsigned_offset(encoding: int) -> int:
    """What to add to a left operand's values to make them unsigned."""
    return 128 if encoding == BYTES else 8 if encoding == SMALL_BYTES else 0


@triton.jit
def encode_row(
    target: tl.tensor, words: tl.tensor, row: tl.tensor, length: tl.tensor, OFFSET: tl.constexpr, ENCODING: tl.constexpr
) -> None:
    """Writes at least `words` words: the row's values, unpacked and padded with zeros, plus OFFSET."""
    WIDTH: tl.constexpr = 16 if ENCODING == FLOATS else 32
    lane = tl.arange(0, WIDTH)
    for column in range(0, words * per_word(ENCODING), WIDTH):
        x = load_padded(row, column, length, WIDTH)
        if ENCODING == FLOATS:
            x = x.to(tl.float32)
        elif ENCODING == BFLOATS:
            x = (as_words(x) >> 16).to(tl.int16)  # exact: the row is bfloat16 already
        elif ENCODING == SHORTS:
            x = x.to(tl.int16)
        else:
            x = (x.to(tl.int16) + OFFSET).to(tl.int8)
        tl.store(target.to(tl.pointer_type(x.dtype)) + column + lane, x)


@triton.jit
def bfloat16_pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Rounds two float32 vectors into one vector of BFLOATS words, lane by lane."""
    halves = instruction("vcvtne2ps2bf16", as_words(second), as_words(first))
    return as_floats(instruction("vpermw_zip", halves))


@triton.jit
def integer_words(parts: tl.tuple, SIGNED: tl.constexpr) -> tl.tensor:
    """Packs as many int32 vectors as a word holds into one vector of words, lane by lane. One makes FLOATS."""
    BITS: tl.constexpr = 32 // len(parts)
    if len(parts) == 1:
        words = parts[0].to(tl.float32)
    else:
        packed = tl.zeros_like(parts[0])
        for i in tl.static_range(len(parts)):
            packed += (parts[i] & (2**BITS - 1) if SIGNED else parts[i]) << (i * BITS)
        words = as_floats(packed)
    return words


@triton.jit
def multiply_add(
    sums: tl.tensor, left: tl.tensor, right: tl.tensor, ENCODING: tl.constexpr, LEFT_SIGNED: tl.constexpr = False
) -> tl.tensor:
    """One step on one register. Words travel as float32; so do the sums, whose bits may be integers."""
    if ENCODING == FLOATS:
        result = sums + left * right
    else:
        total, a, b = as_words(sums), tl.broadcast_to(as_words(left), right.shape), as_words(right)
        if LEFT_SIGNED:
            a, b = b, a
        if ENCODING == BFLOATS:
            total = instruction("vdpbf16ps", total, a, b)
        elif ENCODING == SHORTS:
            total += instruction("vpmaddwd", a, b)
        elif ENCODING == SMALL_BYTES:
            total = instruction("vpaddw", total, instruction("vpmaddubsw", a, b))
        else:
            total = instruction("vpdpbusd", total, a, b)
        result = as_floats(total)
    return result


@triton.jit
def integer_total(sums: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The int32 values of sums in an integer encoding."""
    total = as_words(sums)
    if ENCODING == SMALL_BYTES:
        total = instruction("vpmaddwd", total, tl.full(total.shape, 0x00010001, tl.int32))
    return total


@triton.jit
def tile_product(
    sums: tl.tuple,
    left: tl.tensor,  # word w of row r is at r * ROW_STEP + w * WORD_STEP
    right: tl.tensor,  # [words, VECTORS * lanes]
    words: tl.tensor,
    ROW_STEP: tl.constexpr,
    WORD_STEP: tl.constexpr,
    VECTORS: tl.constexpr,
    ENCODING: tl.constexpr,
    LEFT_SIGNED: tl.constexpr = False,
) -> tl.tuple:
    LANES: tl.constexpr = sums[0].shape[0]
    lane = tl.arange(0, LANES)
    for word in range(words):
        columns = [tl.load(right + (word * VECTORS + j) * LANES + lane) for j in range(VECTORS)]
        rows = [tl.load(left + word * WORD_STEP + i * ROW_STEP) for i in range(len(sums) // VECTORS)]
        sums = [
            multiply_add(sums[n], rows[n // VECTORS], columns[n % VECTORS], ENCODING, LEFT_SIGNED)
            for n in range(len(sums))
        ]
    return sums


@triton.jit
def amx_begin(scratch: tl.tensor, depth: tl.tensor = AMX_WORDS) -> None:
    """Shapes the tile registers for products over `depth` words. Uses 16 words of `scratch`.

    In words, sums are [16, 16], left operands [16, depth] and right ones [depth, 16].
    """
    word = tl.arange(0, 16)
    depths = (tl.zeros([16], tl.int32) + depth).to(tl.int32)
    row_bytes = tl.where((word >= 4) & (word < 8), tl.where(word == 6, 4 * depths, 64) * 0x00010001, 0)
    row_counts = tl.where(word == 12, 0x10101010, tl.where(word == 13, depths * 0x01010000 + 0x1010, 0))
    palette = tl.where(word == 0, 1, 0)
    tl.store(scratch + word, as_floats(palette | row_bytes | row_counts))
    effect("ldtilecfg", scratch)


@triton.jit
def amx_end(scratch: tl.tensor) -> None:
    effect("tilerelease", scratch)


@triton.jit
def amx_product(
    sums: tl.tensor,  # [rows, WIDTH], in memory; rows and WIDTH are multiples of AMX_BLOCK
    left: tl.tensor,  # [rows, ROW_STEP]
    right: tl.tensor,  # [words, WIDTH]; words is a multiple of `depth`
    rows: tl.tensor,
    words: tl.tensor,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    ENCODING: tl.constexpr,
    ROW_STEP: tl.constexpr = PITCH,
    SIGNS: tl.constexpr = "us",  # of the left and right bytes: signed or unsigned
    depth: tl.tensor = AMX_WORDS,  # as given to `amx_begin`
) -> None:
    """`tile_product` for a whole panel, on the matrix unit."""
    DOT: tl.constexpr = "tdpbf16ps" if ENCODING == BFLOATS else f"tdpb{SIGNS}d"
    for row in range(0, rows, AMX_BLOCK):
        for column in range(0, WIDTH, AMX_BLOCK):
            corners = [sums + (row + n // 2 * 16) * WIDTH + column + n % 2 * 16 for n in range(4)]
            for tile in tl.static_range(4):
                effect(f"tileloadd_{tile}" if ACCUMULATE else f"tilezero_{tile}", corners[tile], 4 * WIDTH)
            for word in range(0, words, depth):
                for half in tl.static_range(2):
                    effect(f"tileloadd_{4 + half}", left + (row + 16 * half) * ROW_STEP + word, 4 * ROW_STEP)
                    effect(f"tileloadd_{6 + half}", right + word * WIDTH + column + 16 * half, 4 * WIDTH)
                for tile in tl.static_range(4):
                    effect(f"{DOT}_{tile}", sums)
            for tile in tl.static_range(4):
                effect(f"tilestored_{tile}", corners[tile], 4 * WIDTH)
