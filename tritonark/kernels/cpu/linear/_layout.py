"""The arguments, scratch memory and tile shapes of the linear kernel. weights/_panels.py describes the weights.

Activations are encoded once, as operand words (see _products.py). The contraction is cut into K tiles of 128 words, so
that one panel's K tile, unpacked, fits the first-level cache.

    operands  [K tiles, rows, K_TILE]  words
    factors   [rows, blocks, 2]    for integers: a block's scale, and their sum. But see `is_centered`

Tensors come as an address and a dtype code, not as typed pointers, so that one compiled kernel serves every dtype.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.kernels._gating import Gating
from tritonark.kernels.cpu._products import AMX_BLOCK, AMX_WORDS, BYTES, SMALL_BYTES, per_word
from tritonark.kernels.cpu._vectors import log2
from tritonark.weights import _panels

PANEL = tl.constexpr(_panels.PANEL)
CHUNK = tl.constexpr(_panels.CHUNK)  # slots; also as many 4-bit by 8-bit products as SMALL_BYTES sums can hold
PLANES = tl.constexpr(_panels.PLANES)
K_TILE = tl.constexpr(128)
TILE_BLOCKS = tl.constexpr(4 * K_TILE.value // CHUNK.value)  # at most
SPARE_ROWS = AMX_BLOCK  # a tile may read, and discard, this many rows past the last

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
FLOAT32, FLOAT16 = tl.constexpr(DTYPE_CODES[torch.float32]), tl.constexpr(DTYPE_CODES[torch.float16])


class Meta(NamedTuple):
    """What a kernel is compiled for."""

    lanes: int
    amx: bool
    encoding: int
    rounds: bool  # activations are rounded to 8 bits. With FLOATS, the rounded values are multiplied as floats
    mxfp4: bool


class Source(NamedTuple):
    data: tl.tensor  # [tokens, inputs]; or if gated, float32 [rows, pitch], the results of an earlier GEMM
    dtype_code: tl.tensor
    inputs: tl.tensor
    pitch: tl.tensor
    gating: Gating


class Weights(NamedTuple):
    words: tl.tensor
    scales: tl.tensor
    scale_dtype_code: tl.tensor
    zeros: tl.tensor
    order: tl.tensor  # int32; null if slot k holds input k


class Result(NamedTuple):
    memory: tl.tensor  # float32 scratch
    data: tl.tensor  # [rows, outputs]
    dtype_code: tl.tensor
    bias: tl.tensor  # [experts, outputs], or null
    bias_dtype_code: tl.tensor


class Routing(NamedTuple):
    """Rows sorted by expert, and cut into batches of one expert each. All are int64, and null for a plain matrix."""

    totals: tl.tensor  # the numbers of rows and of batches
    batches: tl.tensor  # [batches, 3]: expert, first row, number of rows
    tokens: tl.tensor  # [rows]
    experts: tl.tensor  # [rows]


class Sizes(NamedTuple):
    rows: tl.tensor  # with routing, the most that there can be
    outputs: tl.tensor
    slots: tl.tensor
    block_shift: tl.tensor  # log2 of the slots in a block
    batch_rows: tl.tensor  # the most rows that share one unpacking of the weights
    slice_rows: tl.tensor  # a batch is cut into slices of this many, if threads would otherwise lack work
    block_panels: tl.tensor  # the most panels that share one pass over a batch's activations
    stream_rows: tl.tensor  # batches up to this size unpack weights in registers
    factors: tl.tensor  # this and the rest are offsets into scratch memory, in words. Operands come first
    own: tl.tensor
    own_words: tl.tensor
    encodes: tl.tensor = 1  # 0 if the launch before left the operands


class Areas(NamedTuple):
    """Where things lie in scratch memory. All but the first two are one program's own."""

    operands: tl.tensor
    factors: tl.tensor
    unpacked: tl.tensor  # [K_TILE, PANEL] operand words
    scales: tl.tensor  # [TILE_BLOCKS, 2, PANEL]: scales and zero points, as float32
    products: tl.tensor  # [AMX_BLOCK, PANEL]
    sums: tl.tensor  # [block_panels, rows, PANEL]; before that, two rows of activations


_SCALES = tl.constexpr(K_TILE.value * PANEL.value)
_PRODUCTS = tl.constexpr(_SCALES.value + TILE_BLOCKS.value * 2 * PANEL.value)
FIXED_WORDS = tl.constexpr(_PRODUCTS.value + AMX_BLOCK.value * PANEL.value)


@triton.jit
def areas_of(memory: tl.tensor, sizes: Sizes) -> Areas:
    own = memory + sizes.own + tl.program_id(0) * sizes.own_words
    return Areas(memory, memory + sizes.factors, own, own + _SCALES, own + _PRODUCTS, own + FIXED_WORDS)


@triton.jit
def block_count(slots: tl.tensor, sizes: Sizes) -> tl.tensor:
    return (slots + (1 << sizes.block_shift) - 1) >> sizes.block_shift


@triton.constexpr_function
def is_integer(encoding: int) -> bool:
    return encoding in (BYTES, SMALL_BYTES)


@triton.constexpr_function
def is_centered(meta: Meta) -> bool:
    """Whether sums start from the zero point's share, as two int16.

    MXFP4's values reach 24, so a chunk would overflow 16 bits. Without that share it does not, and sums may wrap.
    """
    return meta.mxfp4 and meta.encoding == SMALL_BYTES


@triton.constexpr_function
def has_signed_weights(meta: Meta, unpacked: bool) -> bool:
    """Whether unpacking takes the zero point off integer weights. Only AMX multiplies two signed bytes."""
    return meta.amx and unpacked and is_integer(meta.encoding)


@triton.jit
def word_of(slot: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The operand word that holds a slot."""
    return slot >> log2(per_word(ENCODING))


@triton.jit
def amx_depth(sizes: Sizes, ENCODING: tl.constexpr) -> tl.tensor:
    """The words in one tile product, which must not cross a block's end. A chunk of bytes is half a full tile."""
    is_full = word_of(sizes.slots | 1 << sizes.block_shift, ENCODING) % AMX_WORDS == 0
    return tl.where(is_full, AMX_WORDS, AMX_WORDS // 2)


@dataclass(frozen=True)
class Tile:
    """Sums that stay in registers. Not a tuple, which Triton would take apart."""

    rows: int
    vectors: int
    unpacked: bool


@triton.constexpr_function
def tiles_for(meta: Meta, unpacked: bool) -> tuple[Tile, ...]:
    """The tiles that cover a batch, tallest first. The last has at most two rows."""
    if meta.lanes == 16:
        shapes = [(8, 2), (4, 2), (2, 2), *[(1, 2)] * (not unpacked)]
    elif meta.lanes == 4:
        shapes = [(4, 2), (1, 4)]
    elif unpacked and meta.encoding != SMALL_BYTES:  # which needs registers for a second set of sums
        shapes = [(6, 2), (4, 2), (2, 4)]
    else:
        shapes = [(4, 2), (2, 4), (1, 4)]
    return tuple(Tile(rows, vectors, bool(unpacked)) for rows, vectors in shapes)
