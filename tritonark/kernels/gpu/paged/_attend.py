"""The paged attention kernel.

A stored row is read in *units*: floats, or 16 bits that hold two or four fields. One field of up to `width` units makes
a *part*, which is one operand of a dot. So nothing is ever interleaved: Q and the sums are held in parts too.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._pages import Strided
from tritonark.kernels._recipe import LEAST_PEAK
from tritonark.kernels.gpu._arithmetic import multiply
from tritonark.kernels.gpu._launch import Kernel, admit_next_kernel, await_earlier_kernels
from tritonark.kernels.gpu._nibbles import field_floats
from tritonark.kernels.gpu._tiles import aligned
from tritonark.kernels.gpu.attention._masks import HIDDEN
from tritonark.kernels.gpu.attention._softcap import Cap, capped
from tritonark.kernels.gpu.attention._softmax import finite_max
from tritonark.kernels.gpu.attention._split_k import Parts
from tritonark.kernels.gpu.paged._check import Checked


class Meta(NamedTuple):
    block_m: int
    block_n: int
    page_size: int
    kv_heads: int
    group: int  # query heads for each of those
    k_fields: int  # in a unit; 1 for floats
    k_units: int  # in a row
    k_width: int
    k_parts: int
    v_fields: int
    v_units: int
    v_width: int
    v_parts: int
    even: bool  # rows lie together, and start at multiples of 16 bytes
    packed: bool  # else each sequence has one query
    capped: bool
    masked: bool
    nvidia: bool
    early: bool


class Operands(NamedTuple):
    q: Strided  # [row, head, channel]; rotated, if the cache is quantized
    terms: tl.tensor  # then float32 [row, head, 2]: a score is product * the first + the second
    k: Strided
    v: Strided
    k_scales: Strided
    v_scales: Strided
    key_mask: Strided
    factor: tl.tensor  # for float pages. Scores are in units of log 2
    cap: Cap


class _Rows(NamedTuple):
    """A program's. Its sequence's row r is query `r // group`, of the group's head `r % group`."""

    sequence: tl.tensor
    kv_head: tl.tensor
    queries: tl.tuple  # in parts
    factors: tl.tensor
    shifts: tl.tensor
    lowest: tl.tensor  # key that each sees
    highest: tl.tensor


class _Keys(NamedTuple):
    page: tl.tensor
    row: tl.tensor
    head: tl.tensor
    inside: tl.tensor  # the others may never have been written, and are not read


class _State(NamedTuple):
    row_max: tl.tensor
    total: tl.tensor
    unit: tl.tensor  # of the sums, if V is quantized: the largest weight times its key's scale
    sums: tl.tuple  # in parts


@triton.jit
def _channels(PART: tl.constexpr, FIELDS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, WIDTH)[None, :] + PART // FIELDS * WIDTH) * FIELDS + (PART - PART // FIELDS * FIELDS)


@triton.jit
def _starts(x: Strided, where: _Keys) -> tl.tensor:
    return x.data + where.head * x.third + (where.page * x.first + where.row * x.second)


@triton.jit
def _load_parts(
    x: Strided,
    where: _Keys,
    FIELDS: tl.constexpr,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    META: tl.constexpr,
) -> tl.tuple:
    """[key, WIDTH] each, or the reverse."""
    if META.even:
        x = Strided(x.data, aligned(x.first, x.data), aligned(x.second, x.data), aligned(x.third, x.data), x.fourth)
    starts = _starts(x, where)[:, None]
    parts = ()  # type: tuple[tl.tensor, ...]
    for first in tl.static_range(0, UNITS, WIDTH):
        unit = first + tl.arange(0, WIDTH)[None, :]
        units = tl.load(starts + (unit if META.even else unit * x.fourth), where.inside[:, None] & (unit < UNITS), 0.0)
        if TRANSPOSED:
            units = tl.trans(units)
        for field in tl.static_range(FIELDS):
            parts += (units if FIELDS == 1 else field_floats(units, field, 16 // FIELDS, META.nvidia),)
    return parts


@triton.jit
def _attend(
    state: _State, rows: _Rows, operands: Operands, table: Strided, first: tl.tensor, end: tl.tensor, META: tl.constexpr
) -> _State:
    """One step of online softmax, on the keys from `first`."""
    key = first + tl.arange(0, META.block_n)
    inside, column = key < end, key // META.page_size
    page = tl.load(table.data + rows.sequence * table.first + column * table.second, inside, 0)
    where = _Keys(page.to(tl.int64), key % META.page_size, rows.kv_head, inside)

    keys = _load_parts(operands.k, where, META.k_fields, META.k_units, META.k_width, True, META)
    products = tl.zeros([META.block_m, META.block_n], tl.float32)
    for part in tl.static_range(META.k_parts):
        products = multiply(rows.queries[part], keys[part], products)
    if META.k_fields > 1:
        products *= tl.load(_starts(operands.k_scales, where), inside, 0.0)[None, :]
    scores = tl.fma(products, rows.factors[:, None], rows.shifts[:, None])
    if META.capped:
        scores = capped(scores, operands.cap, META.nvidia)
    shown = inside
    if META.masked:
        mask = operands.key_mask
        shown = tl.load(mask.data + rows.sequence * mask.first + key * mask.second, inside, 0) != 0
    seen = shown[None, :]
    if META.packed:
        seen &= (key[None, :] >= rows.lowest[:, None]) & (key[None, :] <= rows.highest[:, None])
    scores = tl.where(seen, scores, HIDDEN)

    row_max = tl.maximum(state.row_max, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - finite_max(row_max)[:, None]), tl.exp2(state.row_max - finite_max(row_max))
    total, unit = tl.fma(state.total, decay, tl.sum(weights, 1)), state.unit
    if META.v_fields > 1:  # V's scales go into the weights, which float16 must then hold
        scales = tl.load(_starts(operands.v_scales, where), inside, 0.0)
        weights, earlier = tl.where(seen, weights * scales[None, :], 0.0), state.unit * decay
        unit = tl.maximum(tl.maximum(earlier, tl.max(tl.abs(weights), 1)), LEAST_PEAK)
        inverse = 1.0 / unit
        weights, decay = weights * inverse[:, None], earlier * inverse

    values = _load_parts(operands.v, where, META.v_fields, META.v_units, META.v_width, False, META)
    weights = weights.to(values[0].dtype)
    sums = ()  # type: tuple[tl.tensor, ...]
    for part in tl.static_range(META.v_parts):
        sums += (multiply(weights, values[part], state.sums[part] * decay[:, None]),)
    return _State(row_max, total, unit, sums)


@triton.jit
def _locate_tile(checked: Checked, tile: tl.tensor, META: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's sequence, and its first row there. Packed sequence s starts at tile `its first // block_m + s`."""
    if META.packed:
        sequence, end = tl.zeros([], tl.int64), checked.sequences
        while end - sequence > 1:
            middle = (sequence + end) // 2
            passed = tl.load(checked.starts + middle) * META.group // META.block_m + middle <= tile
            sequence, end = tl.where(passed, middle, sequence), tl.where(passed, end, middle)
        return sequence, (
            tile - tl.load(checked.starts + sequence) * META.group // META.block_m - sequence
        ) * META.block_m
    else:
        EACH: tl.constexpr = (META.group + META.block_m - 1) // META.block_m
        return tile // EACH, tile % EACH * META.block_m


@Kernel
@triton.jit
def paged_attention(checked: Checked, operands: Operands, parts: Parts, META: tl.constexpr) -> None:
    """PagedAttention (Kwon et al., arXiv:2309.06180), by online softmax with split-K over the keys.

        q: [row, head, dim]; k, v: [page, row, key head, units]; block table: [sequence, page]

    A program takes one split of a key head's keys, against a tile of the rows of all the heads that share it. It leaves
    its part of their softmax in `parts`: float32 [row, head, split], and for `sums` channels too.
    """
    await_earlier_kernels(META.early)
    admit_next_kernel(META.early)
    program = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)  # late rows have the most keys
    kv_head, split = program % META.kv_heads, program // META.kv_heads % parts.splits
    sequence, first = _locate_tile(checked, program // META.kv_heads // parts.splits, META)
    first_query, keys = tl.load(checked.starts + sequence), tl.load(checked.keys + sequence)
    count = tl.load(checked.starts + sequence + 1) - first_query
    if (first < 0) | (first >= count * META.group):
        return

    row = first + tl.arange(0, META.block_m)
    wanted, query, head = row < count * META.group, row // META.group, kv_head * META.group + row % META.group
    q, index = operands.q, (first_query + query) * (META.kv_heads * META.group) + head
    zeros = tl.zeros([META.block_m], tl.float32)
    queries = ()  # type: tuple[tl.tensor, ...]
    for part in tl.static_range(META.k_parts):
        channel = _channels(part, META.k_fields, META.k_width)
        pointers = q.data + ((first_query + query) * q.first + head * q.second)[:, None] + channel * q.third
        queries += (tl.load(pointers, wanted[:, None] & (channel < META.k_fields * META.k_units), 0.0),)
    factors, shifts = zeros + operands.factor, zeros
    if META.k_fields > 1:
        factors = tl.load(operands.terms + 2 * index, wanted, 0.0)
        shifts = tl.load(operands.terms + 2 * index + 1, wanted, 0.0)
    diagonal = keys - count + query
    lowest, highest = (diagonal - checked.left).to(tl.int32), (diagonal + checked.right).to(tl.int32)
    rows = _Rows(sequence, kv_head, queries, factors, shifts, lowest, highest)

    start = tl.maximum(keys - count + first // META.group - checked.left, 0)
    end = tl.minimum(keys - count + (first + META.block_m - 1) // META.group + checked.right + 1, keys)
    split_keys = tl.cdiv(tl.cdiv(tl.maximum(end - start, 0), parts.splits), META.block_n) * META.block_n
    start, end = (
        (start + split * split_keys).to(tl.int32),
        tl.minimum(start + (split + 1) * split_keys, end).to(tl.int32),
    )
    sums = ()  # type: tuple[tl.tensor, ...]
    for _part in tl.static_range(META.v_parts):
        sums += (tl.zeros([META.block_m, META.v_width], tl.float32),)
    state = _State(zeros + HIDDEN, zeros, zeros + 1.0, sums)
    for key in range(start, end, META.block_n):
        state = _attend(state, rows, operands, checked.table, key, end, META)

    VALUES: tl.constexpr = META.v_fields * META.v_units
    index = index * parts.splits + split
    tl.store(parts.row_max + index, state.row_max, wanted)
    tl.store(parts.total + index, state.total, wanted)
    for part in tl.static_range(META.v_parts):
        channel = _channels(part, META.v_fields, META.v_width)
        own = state.sums[part] * state.unit[:, None]
        tl.store(parts.sums + index[:, None] * VALUES + channel, own, wanted[:, None] & (channel < VALUES))
