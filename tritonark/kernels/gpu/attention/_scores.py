"""The scores of a tile of queries against a tile of keys, for the prefill and decode kernels.

Scores are in powers of two, except beside an additive mask, whose lowest finite value must stay finite.

Heads of more than 256 channels are *wide*. Their Q.K is a sum of dots, so that 576 is not padded to 1024: of a power of
two and a `tail`, where Q's tile fits in shared memory, or else of `pieces` that are read in turn, as in a GEMM. A
program keeps the sums of one *slice* of V's channels, so the programs of other slices repeat its scores.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritonark.kernels._recipe import MEAN_BLOCK
from tritonark.kernels.gpu._arithmetic import multiply
from tritonark.kernels.gpu._nibbles import RAISED_GAIN, raised_halves
from tritonark.kernels.gpu._tiles import Matrix, Tiles, aligned, load_tile, never_empty, open_tiles
from tritonark.kernels.gpu.attention._masks import HIDDEN, KEY_MASK, NO_MASK, READABLE_MASK, Blocks, keys_kept
from tritonark.kernels.gpu.attention._problem import ROW_TILE, Rows, Sequence, key_matrix, key_offset
from tritonark.kernels.gpu.attention._softcap import Cap, capped

LOG2_E = tl.constexpr(math.log2(math.e))
ABSENT: Any = ()  # an operand that takes no parameters
_PAST_THE_END = tl.constexpr(1 << 30)  # of any tile of queries


class Meta(NamedTuple):
    block_m: int  # queries
    block_n: int  # keys in one step of softmax
    steps: int  # of those in one tile of keys
    width: int  # of one dot of q and k as stored, a power of two
    pieces: int  # such dots, if there are several
    tail: int  # the width of a second, narrower dot, or 0
    value_dim: int  # of a slice, a power of two
    slices: int
    scaled: bool  # q and k are integers
    nibbles: bool
    unpacks: bool  # those, to int8, as decoding does. Else the matrix units take them: see _int4_mma.py
    smoothed: bool  # they come from `quantize`
    corrected: bool  # and are INT4
    chunk: int  # the most queries of a sequence that such a launch takes
    fp8: bool
    int8_pv: bool
    capped: bool
    sinks: bool
    blocks: bool  # there is a block mask
    listed: bool  # tiles that the masks hide are skipped
    mask: int
    additive: bool
    described: bool  # see `open_tiles`
    keys_transposed: bool
    values_transposed: bool
    nvidia: bool
    fixed_max: bool  # see `_softmax.attend_at_fixed_max`
    pipelined: bool  # see `_loops._pipelined_loop`
    sums_once: bool  # see `_softmax.in_key_sums`
    may_split: bool
    narrow: bool  # weights have little range above the fixed maximum


class Sinks(NamedTuple):
    data: tl.tensor  # [head]
    stride: tl.tensor


class ValueScales(NamedTuple):
    """Of an int8 V: see `_int8_values.py`."""

    keys: Rows
    channels: tl.tensor
    dim: tl.tensor  # of those


class Operands(NamedTuple):
    """Those that `Meta` has no use for are stand-ins, or ABSENT."""

    q: Rows
    k: Rows
    v: Rows
    q_scales: Rows
    scale_block: tl.tensor  # queries that share one of those
    k_scales: Rows  # one for each key, padded
    mask: Rows
    corrections: Rows
    exact_keys: tl.tensor
    value_peaks: tl.tensor
    scale: tl.tensor
    cap: Cap = ABSENT
    sinks: Sinks = ABSENT
    blocks: Blocks = ABSENT
    value_scales: ValueScales = ABSENT


class Queries(NamedTuple):
    """A tile's rows."""

    low: tl.tensor  # the tile, or its low nibbles unpacked; or with `pieces`, the Tiles to read it from
    high: tl.tensor  # its high nibbles, or its tail
    factors: tl.tensor  # from a product with a key to a score
    gain: tl.tensor  # the same, less the row's scale
    positions: tl.tensor
    mask_offsets: tl.tensor  # one number for a KEY_MASK
    exact_scores: tl.tensor
    shifts: tl.tensor  # what smoothing K took from the scores, which a cap must see
    cap: Cap
    block_rows: tl.tensor  # one offset for all, or a column of them


class Keys(NamedTuple):
    """One head of one sequence."""

    k: Tiles
    k_tail: Tiles
    v: Tiles
    first_channel: tl.tensor  # of the slice
    value_scales: tl.tensor
    scales: tl.tensor
    corrections: tl.tensor  # of the tile's first block of queries
    correction_pitch: tl.tensor
    correction_blocks: tl.tensor
    exact_key: tl.tensor
    sequence: Sequence
    mask: Rows
    blocks: Blocks


class KeyTerms(NamedTuple):
    """What makes scores of a tile's integer products. Each is ABSENT, or has a column for each key."""

    scales: tl.tensor
    corrections: tl.tensor


@triton.jit
def make_queries(
    operands: Operands,
    low: tl.tensor,
    high: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    mask_offsets: tl.tensor,
    exact_scores: tl.tensor,
    shifts: tl.tensor,
    block_rows: tl.tensor,
    META: tl.constexpr,
) -> Queries:
    gain = operands.scale if META.additive else operands.scale * LOG2_E
    factors = scales * gain
    if META.unpacks:
        factors *= 1.0 / (RAISED_GAIN * RAISED_GAIN)
    return Queries(
        low, high, factors, gain, positions, mask_offsets, exact_scores, shifts * gain, operands.cap, block_rows
    )


@triton.jit
def open_keys(
    operands: Operands,
    sequence: Sequence,
    head: tl.tensor,
    kv_head: tl.tensor,
    first_channel: tl.tensor,
    first_block: tl.tensor,  # of the corrections
    blocks: tl.tensor,
    exact_key: tl.tensor,
    META: tl.constexpr,
) -> Keys:
    spare = operands.q.data
    matrix = key_matrix(operands.k, sequence, kv_head, META.keys_transposed)
    k = _open(matrix, spare, META.width, META.keys_transposed, META)
    k_tail = _open(matrix, spare, META.tail, META.keys_transposed, META) if META.tail else k
    matrix = key_matrix(operands.v, sequence, kv_head, META.values_transposed, META.int8_pv)
    v = _open(matrix, spare, META.value_dim, META.values_transposed, META)
    scales = _of_head(operands.k_scales, sequence, kv_head)
    value_scales = _of_head(operands.value_scales.keys, sequence, kv_head) if META.int8_pv else scales
    lines = operands.corrections
    corrections = _of_head(lines, sequence, head) + first_block * lines.pitch
    return Keys(
        k,
        k_tail,
        v,
        first_channel,
        value_scales,
        scales,
        corrections,
        lines.pitch,
        blocks,
        exact_key,
        sequence,
        operands.mask,
        operands.blocks,
    )


@triton.jit
def _of_head(rows: Rows, sequence: Sequence, head: tl.tensor) -> tl.tensor:
    return rows.data + aligned(key_offset(rows, sequence, head), rows.data)


@triton.jit
def _open(matrix: Matrix, spare: tl.tensor, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, META: tl.constexpr) -> Tiles:
    if META.described and not META.nvidia:
        matrix = never_empty(matrix, spare)
    if TRANSPOSED:
        return open_tiles(matrix, WIDTH, META.block_n, META.described)
    else:
        return open_tiles(matrix, META.block_n, WIDTH, META.described)


@triton.jit
def _load(
    tiles: Tiles,
    first: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    META: tl.constexpr,
) -> tl.tensor:
    if TRANSPOSED:
        if not META.nvidia:  # Intel's compiler makes a block read only if it sees that the column is a product
            first = (first >> 4) * 16
        return load_tile(tiles, channel, first, WIDTH, META.block_n, META.described)
    else:
        return load_tile(tiles, first, channel, META.block_n, WIDTH, META.described)


@triton.jit
def load_values(keys: Keys, first: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """[key, channel], or the reverse if `values_transposed`."""
    return _load(keys.v, first, keys.first_channel, META.value_dim, META.values_transposed, META)


@triton.jit
def _columns(k: tl.tensor, META: tl.constexpr) -> tl.tensor:
    if META.keys_transposed:
        return k
    else:
        return tl.trans(k)


@triton.jit
def _dot(low: tl.tensor, high: tl.tensor, k: tl.tensor, sums: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """`sums` may be None."""
    if META.unpacks:
        k_low, k_high = raised_halves(k, META.nvidia)
        products = multiply(high, _columns(k_high, META), multiply(low, _columns(k_low, META), sums))
    elif META.nibbles:
        products = multiply(low.to(tl.int8), _columns(k, META).to(tl.int8), sums)
    else:
        products = multiply(low, _columns(k, META), sums)
    return products


@triton.jit
def products_of(queries: Queries, keys: Keys, first: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """int32 or float32 [block_m, block_n], before any scale."""
    if META.pieces > 1:
        products = tl.zeros([META.block_m, META.block_n], tl.int32 if META.scaled else tl.float32)
        # 4-bit instructions are counted against Triton's dots, so LLVM must find no loop of them to unroll.
        UNROLLED: tl.constexpr = META.pieces if META.nibbles and not META.unpacks else None
        for piece in tl.range(META.pieces, loop_unroll_factor=UNROLLED):
            q = load_tile(queries.low, 0, piece * META.width, META.block_m, META.width, META.described)
            low, high = raised_halves(q, META.nvidia) if META.unpacks else (q, q)
            k = _load(keys.k, first, piece * META.width, META.width, META.keys_transposed, META)
            products = _dot(low, high, k, products, META)
    else:
        k = _load(keys.k, first, 0, META.width, META.keys_transposed, META)
        products = _dot(queries.low, queries.high, k, None, META)
        if META.tail:
            k_tail = _load(keys.k_tail, first, META.width, META.tail, META.keys_transposed, META)
            products = _dot(queries.high, queries.high, k_tail, products, META)
    return products


@triton.jit
def of_keys(start: tl.tensor, keys: Keys, first: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """[1, block_n] of a padded tensor with a value for each key. A tile longer than ROW_TILE may pass the end."""
    key = first + tl.arange(0, META.block_n)
    if META.block_n * META.steps > ROW_TILE:
        return tl.load(start + key, key < tl.cdiv(keys.sequence.keys, ROW_TILE) * ROW_TILE, 0.0)[None, :]
    elif META.nvidia:
        return tl.load(start + key)[None, :]
    else:
        return tl.load(start + first + tl.arange(0, META.block_n))[None, :]


@triton.jit
def _corrections_of(keys: Keys, first: tl.tensor, META: tl.constexpr) -> tl.tensor:
    corrections = of_keys(keys.corrections, keys, first, META)
    for block in tl.static_range(1, META.block_m // MEAN_BLOCK):
        start = keys.corrections + tl.minimum(block, keys.correction_blocks - 1) * keys.correction_pitch
        later = tl.arange(0, META.block_m)[:, None] >= block * MEAN_BLOCK
        corrections = tl.where(later, of_keys(start, keys, first, META), corrections)
    return corrections


@triton.jit
def terms_of(keys: Keys, first: tl.tensor, META: tl.constexpr) -> KeyTerms:
    scales = of_keys(keys.scales, keys, first, META) if META.scaled else ()
    return KeyTerms(scales, _corrections_of(keys, first, META) if META.corrected else ())


@triton.jit
def scores_of(products: tl.tensor, terms: KeyTerms, queries: Queries, META: tl.constexpr) -> tl.tensor:
    """With nothing capped or hidden. The two scales meet first, since either alone may overflow."""
    factors = queries.factors[:, None]
    if META.scaled:
        factors = factors * terms.scales
    scores = products.to(tl.float32) * factors
    if META.corrected:
        scores = tl.fma(terms.corrections, queries.gain, scores)
    return scores


@triton.jit
def capped_scores(scores: tl.tensor, queries: Queries, META: tl.constexpr) -> tl.tensor:
    if META.capped:
        scores = capped(scores + queries.shifts[:, None] if META.smoothed else scores, queries.cap, META.nvidia)
    return scores


@triton.jit
def _mask_tile(queries: Queries, keys: Keys, key: tl.tensor, META: tl.constexpr) -> tl.tensor:
    mask, sequence = keys.mask, keys.sequence
    if META.mask == READABLE_MASK:
        offsets = aligned(queries.mask_offsets, mask.data)[:, None] + key[None, :]
        return tl.load(mask.data + offsets, key[None, :] < aligned(mask.width, mask.data), 0)
    else:
        columns, inside = (sequence.first_key + key) * mask.channel_stride, key < sequence.keys
        if META.mask == KEY_MASK and not META.nvidia:  # there, a masked load is a branch that splits the loop in two
            columns = (sequence.first_key + tl.minimum(key, sequence.keys - 1)) * mask.channel_stride
            return tl.load(mask.data + queries.mask_offsets + columns)[None, :]
        elif META.mask == KEY_MASK:
            return tl.load(mask.data + queries.mask_offsets + columns, inside, 0)[None, :]
        else:
            return tl.load(mask.data + queries.mask_offsets[:, None] + columns[None, :], inside[None, :], 0)


@triton.jit
def _in_band(queries: Queries, sequence: Sequence, key: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Which keys each query sees. An NVIDIA thread has few queries, and an Intel one few keys."""
    if META.nvidia:
        lowest = queries.positions + sequence.lowest
        highest = tl.minimum(queries.positions + sequence.highest, sequence.keys - 1)
        return (key[None, :] >= lowest[:, None]) & (key[None, :] <= highest[:, None])
    else:
        first_query = tl.where(key < sequence.keys, key - sequence.highest, _PAST_THE_END)
        last_query = key - sequence.lowest
        last_query = tl.where(last_query >= sequence.queries - 1, _PAST_THE_END, last_query)  # so no row is empty
        positions = queries.positions[:, None]
        return (positions >= first_query[None, :]) & (positions <= last_query[None, :])


@triton.jit
def visible(scores: tl.tensor, queries: Queries, keys: Keys, first: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """What `scores_of` gave, with the exact key, the cap, the masks and the band applied in that order."""
    key = first + tl.arange(0, META.block_n)
    if META.corrected:
        scores = tl.where(key[None, :] == keys.exact_key, (queries.exact_scores * queries.gain)[:, None], scores)
    scores = capped_scores(scores, queries, META)
    if META.mask != NO_MASK:
        mask = _mask_tile(queries, keys, key, META)
        if META.additive:
            bias = mask.to(tl.float32)
            scores = tl.where(bias == HIDDEN, HIDDEN, scores + bias)
        else:
            scores = tl.where(mask != 0, scores, HIDDEN)
    if META.blocks:
        scores = tl.where(
            keys_kept(keys.blocks, queries.block_rows, keys.sequence, first, META.block_n), scores, HIDDEN
        )
    return tl.where(_in_band(queries, keys.sequence, key, META), scores, HIDDEN)
