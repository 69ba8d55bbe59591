"""The GEMM's prologue: a row of the input to operand words. An expert's gate, act-order, then encoding."""

import triton
import triton.language as tl

from tritonark.kernels._recipe import nearest_integer
from tritonark.kernels.cpu._products import BFLOATS, FLOATS
from tritonark.kernels.cpu._rows import bfloat16_bits, copy_as_floats, is_null, load_whole
from tritonark.kernels.cpu._vectors import FLOAT_MAX, as_floats, larger, largest_magnitude
from tritonark.kernels.cpu.linear._gate import UNGATED, gate_row
from tritonark.kernels.cpu.linear._layout import (
    CHUNK,
    FLOAT16,
    FLOAT32,
    K_TILE,
    Areas,
    Routing,
    Sizes,
    Source,
    Weights,
    block_count,
    is_centered,
    is_integer,
    word_of,
)
from tritonark.kernels.cpu.linear._nibbles import MXFP4_ZERO

_WIDTH = tl.constexpr(8)  # masked loads compile slowly, so keep them narrow
_LEAST_PEAK = tl.constexpr(2.0**-119)  # keeps a scale and its reciprocal normal


@triton.jit
def _copy_row(target: tl.tensor, row: tl.tensor, length: tl.tensor) -> None:
    whole = length // CHUNK * CHUNK
    for column in range(0, whole, CHUNK):
        tl.store(target + column + tl.arange(0, CHUNK), load_whole(row, column, CHUNK))
    copy_as_floats(target + whole, row + whole, length - whole, _WIDTH)


@triton.jit
def load_row(target: tl.tensor, data: tl.tensor, dtype_code: tl.tensor, start: tl.tensor, length: tl.tensor) -> None:
    """Copies `length` elements, from element `start` of a tensor of any float dtype, as float32."""
    if dtype_code == FLOAT32:
        _copy_row(target, data.to(tl.pointer_type(tl.float32)) + start, length)
    elif dtype_code == FLOAT16:
        _copy_row(target, data.to(tl.pointer_type(tl.float16)) + start, length)
    else:
        _copy_row(target, data.to(tl.pointer_type(tl.bfloat16)) + start, length)


@triton.jit
def _reorder(target: tl.tensor, values: tl.tensor, order: tl.tensor, slots: tl.tensor, inputs: tl.tensor) -> None:
    """Padding slots read the zero after the last input."""
    tl.store(values + inputs, 0.0)
    for slot in range(slots):
        index = tl.minimum(tl.load(order + slot).to(tl.uint32), inputs.to(tl.uint32))
        tl.store(target + slot, tl.load(values + index.to(tl.int64)))


@triton.jit
def _encode_block(
    target: tl.tensor, factors: tl.tensor, values: tl.tensor, count: tl.tensor, META: tl.constexpr
) -> None:
    lane = tl.arange(0, CHUNK)
    if META.rounds:
        peak = larger(_LEAST_PEAK, largest_magnitude(values, count, CHUNK))
        scale = tl.where(peak <= FLOAT_MAX, peak / 127.0, float("nan"))  # infinity cannot be rounded either
        inverse = 127.0 / peak
    totals = tl.zeros([CHUNK], tl.int32)
    for start in range(0, count, CHUNK):
        x = tl.load(values + start + lane)
        if META.rounds:
            x = nearest_integer(x * inverse)
            totals += x
        if META.encoding == FLOATS:
            x = x.to(tl.float32) * scale if META.rounds else x
        elif META.encoding == BFLOATS:  # a packed word yields slots 0, 4, 2, 6, 1, 5, 3, 7
            x = tl.reshape(bfloat16_bits(x).to(tl.uint16), [CHUNK // 8, 2, 2, 2])
            x = tl.reshape(tl.permute(x, (0, 3, 2, 1)), [CHUNK])
        else:  # a packed word yields its four even slots, then its four odd ones
            x = tl.reshape(tl.permute(tl.reshape(x.to(tl.int8), [CHUNK // 8, 4, 2]), (0, 2, 1)), [CHUNK])
        tl.store(target.to(tl.pointer_type(x.dtype)) + start + lane, x)
    if is_integer(META.encoding):
        tl.store(factors, scale)
        if is_centered(META):  # the lower int16 sums the first four of each eight slots
            low, high = [-MXFP4_ZERO * tl.sum(tl.where(lane // 4 % 2 == half, totals, 0)) for half in range(2)]
            tl.store(factors + 1, as_floats(low & 0xFFFF | high << 16))
        else:
            tl.store(factors + 1, tl.sum(totals).to(tl.float32))


@triton.jit
def prepare_row(
    row: tl.tensor, source: Source, weights: Weights, routing: Routing, sizes: Sizes, areas: Areas, META: tl.constexpr
) -> None:
    token, expert = row, row * 0
    if not is_null(routing.totals):
        token, expert = tl.load(routing.tokens + row), tl.load(routing.experts + row)

    values = areas.sums
    tl.store(values + source.inputs // CHUNK * CHUNK + tl.arange(0, CHUNK), 0.0)
    if source.gating.kind != UNGATED:
        gates = source.data.to(tl.pointer_type(tl.float32)) + row * source.pitch
        gate_row(values, gates, source.inputs, source.gating, META.lanes)
    else:
        load_row(values, source.data, source.dtype_code, token * source.inputs, source.inputs)
    if not is_null(weights.order):
        values += sizes.slots + CHUNK
        _reorder(values, areas.sums, weights.order + expert * sizes.slots, sizes.slots, source.inputs)

    blocks = block_count(sizes.slots, sizes)
    for block in range(blocks):
        slot = block << sizes.block_shift
        word = word_of(slot, META.encoding)
        target = areas.operands + (word // K_TILE * sizes.rows + row) * K_TILE + word % K_TILE
        count = tl.minimum(1 << sizes.block_shift, sizes.slots - slot)
        _encode_block(target, areas.factors + 2 * (row * blocks + block), values + slot, count, META)
