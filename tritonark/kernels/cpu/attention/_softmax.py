"""One panel of queries against one tile of keys: scores, online softmax, weighted sum of values.

Online softmax is from Milakov and Gimelshein, arXiv:1805.02867. Functions here take the tile's keys from `start` to
`stop`, both multiples of `META.key_step`. Per-query values travel as a tuple of the panel's vectors.
"""

import triton
import triton.language as tl

from tritonark.kernels._recipe import MEAN_BLOCK
from tritonark.kernels.cpu._products import (
    BFLOATS,
    FLOATS,
    SHORTS,
    amx_product,
    bfloat16_pairs,
    integer_total,
    per_word,
    tile_product,
    unsigned_offset,
)
from tritonark.kernels.cpu._rows import PITCH, prefetch_row
from tritonark.kernels.cpu._vectors import (
    FLOAT_MAX,
    NEG_INF,
    align_up,
    any_lane,
    as_words,
    exp_nonpositive,
    larger,
    transpose,
)
from tritonark.kernels.cpu.attention._extras import capped, is_kept
from tritonark.kernels.cpu.attention._int8_pv import round_weights
from tritonark.kernels.cpu.attention._int16_pv import short_weights
from tritonark.kernels.cpu.attention._layout import (
    Areas,
    Block,
    load_panel,
    padded_channels,
    panel_queries,
    row_words,
    store_panel,
)
from tritonark.kernels.cpu.attention._problem import Problem, add_bias, band_keys, key_run
from tritonark.kernels.cpu.attention._tiles import load_panel_bias

_OVERSHOOT = tl.constexpr(5.0)


@triton.jit
def _dequantize(sums: tl.tensor, query: tl.tensor, key: tl.tensor, areas: Areas, META: tl.constexpr) -> tl.tensor:
    """One register of products, as scores. `query` is that of the first lane."""
    lane = tl.arange(0, META.lanes)
    if META.integer_sums:
        total = integer_total(sums, META.qk)
        if unsigned_offset(META.qk) != 0:
            total -= as_words(tl.load(areas.query_offsets + query + lane))
        sums = total.to(tl.float32)
    scale = tl.load(areas.query_scales + query + lane)
    if META.scaled:
        scale *= tl.load(areas.key_scales + key)
    return sums * scale


@triton.jit
def _prefetch_keys(runs: tl.tuple, first: tl.tensor, KEYS: tl.constexpr) -> None:
    """With few queries, reading a tile takes as long as multiplying it. So the next is fetched amid the products."""
    for key in range(first, first + KEYS):
        for n in tl.static_range(len(runs)):
            prefetch_row(runs[n].first + key * runs[n].stride, 0, runs[n].length)


@triton.jit
def _score(
    dim: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    upcoming: tl.tuple,
    areas: Areas,
    META: tl.constexpr,
) -> tl.tuple:
    """Fills `areas.scores`. Returns each query's maximum over them. `upcoming` is the next tile's K and V."""
    VECTORS: tl.constexpr = META.vectors
    KEY_ROWS: tl.constexpr = META.key_rows
    queries, words = panel_queries(areas, panel, dim, META), row_words(dim, META)
    if META.amx_qk:
        products, keys = areas.scores + start * META.panel, areas.k_tile + start * META.pitch
        amx_product(products, keys, queries, stop - start, words, META.panel, False, META.qk, META.pitch)
    maxima = (tl.full([META.lanes], -FLOAT_MAX, tl.float32),) * VECTORS
    for first in range(start, stop, KEY_ROWS):
        if not META.scaled:
            if panel == 0:
                _prefetch_keys(upcoming, first, KEY_ROWS)
        if not META.amx_qk:
            zeros = (tl.zeros([META.lanes], tl.float32),) * (KEY_ROWS * VECTORS)
            tile = tile_product(
                zeros, areas.k_tile + first * META.pitch, queries, words, META.pitch, 1, VECTORS, META.qk
            )
        for i in tl.static_range(KEY_ROWS):
            key = first + i
            row = areas.scores + key * META.panel
            sums = load_panel(row, META) if META.amx_qk else tile[i * VECTORS : (i + 1) * VECTORS]
            scores = [_dequantize(sums[j], panel + j * META.lanes, key, areas, META) for j in range(VECTORS)]
            if META.corrected:
                correction = tl.load(areas.corrections + panel // MEAN_BLOCK * PITCH + key)
                scores = [score + correction for score in scores]
            store_panel(row, scores, META)
            maxima = [larger(scores[j], maxima[j]) for j in range(VECTORS)]
    return maxima


@triton.jit
def _apply_cap(
    softcap: tl.tensor, panel: tl.tensor, start: tl.tensor, stop: tl.tensor, areas: Areas, META: tl.constexpr
) -> tl.tuple:
    """Caps the true scores, so it first gives back what smoothing K took from them. Returns the maxima anew."""
    VECTORS: tl.constexpr = META.vectors
    maxima = (tl.full([META.lanes], -FLOAT_MAX, tl.float32),) * VECTORS
    for key in range(start, stop):
        scores = load_panel(areas.scores + key * META.panel, META)
        if META.smoothed:
            shifts = load_panel(areas.lse_shifts + panel, META)
            scores = [scores[j] + shifts[j] for j in range(VECTORS)]
        scores = [capped(score, softcap) for score in scores]
        store_panel(areas.scores + key * META.panel, scores, META)
        maxima = [larger(scores[j], maxima[j]) for j in range(VECTORS)]
    return maxima


@triton.jit
def _apply_bias(pitch: tl.tensor, start: tl.tensor, stop: tl.tensor, areas: Areas, META: tl.constexpr) -> None:
    LANES: tl.constexpr = META.lanes
    lane = tl.arange(0, LANES)
    for key in range(start, stop, LANES):
        for query in range(0, META.panel, LANES):
            bias = transpose([tl.load(areas.bias + (query + row) * pitch + key + lane) for row in range(LANES)])
            for i in tl.static_range(LANES):
                scores = areas.scores + (key + i) * META.panel + query + lane
                tl.store(scores, add_bias(tl.load(scores), bias[i]))


@triton.jit
def _apply_band(
    low: tl.tensor,  # the panel's query i sees the tile's keys i + low to i + high, if below `end`
    high: tl.tensor,
    end: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    areas: Areas,
    META: tl.constexpr,
) -> tl.tuple:
    """Hides the scores outside the band. Returns the maxima anew."""
    VECTORS: tl.constexpr = META.vectors
    queries = [j * META.lanes + tl.arange(0, META.lanes) for j in range(VECTORS)]
    maxima = (tl.full([META.lanes], -FLOAT_MAX, tl.float32),) * VECTORS
    for key in range(start, stop):
        first = tl.maximum(key - high, 0).to(tl.int32)
        last = tl.where(key < end, tl.minimum(key - low, META.panel), -1).to(tl.int32)
        scores = load_panel(areas.scores + key * META.panel, META)
        scores = [tl.where((queries[j] >= first) & (queries[j] <= last), scores[j], NEG_INF) for j in range(VECTORS)]
        store_panel(areas.scores + key * META.panel, scores, META)
        maxima = [larger(scores[j], maxima[j]) for j in range(VECTORS)]
    return maxima


@triton.jit
def _weights(row: tl.tensor, maxima: tl.tuple, PV: tl.constexpr, META: tl.constexpr) -> tl.tuple:
    scores = load_panel(row, META)
    return [exp_nonpositive(scores[j] - maxima[j], PV != FLOATS) for j in range(META.vectors)]


@triton.jit
def _weigh(
    maxima: tl.tuple, start: tl.tensor, stop: tl.tensor, areas: Areas, PV: tl.constexpr, META: tl.constexpr
) -> tl.tuple:
    """Turns scores into weights e^(score - maximum), encoded for the product with V. Returns their totals."""
    VECTORS: tl.constexpr = META.vectors
    KEYS: tl.constexpr = per_word(PV)
    totals = (tl.zeros([META.lanes], tl.float32),) * VECTORS
    for word in range(start // KEYS, stop // KEYS):
        rows = [_weights(areas.scores + (word * KEYS + i) * META.panel, maxima, PV, META) for i in range(KEYS)]
        for i in tl.static_range(KEYS):
            totals = [totals[j] + rows[i][j] for j in range(VECTORS)]
        if PV == BFLOATS:
            encoded = [bfloat16_pairs(rows[0][j], rows[1][j]) for j in range(VECTORS)]
        elif PV == SHORTS:
            encoded = [short_weights(rows[0][j], rows[1][j]) for j in range(VECTORS)]
        else:
            encoded = rows[0]
        store_panel(areas.scores + word * META.panel, encoded, META)
    return totals


@triton.jit
def _add_values(
    factors: tl.tuple,
    gains: tl.tuple,  # only for integers
    value_dim: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    areas: Areas,
    PV: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """outputs = outputs * factors + V^T weights * gains."""
    VECTORS: tl.constexpr = META.vectors
    ROWS: tl.constexpr = META.channel_rows
    first, words = start // per_word(PV), (stop - start) // per_word(PV)
    weights = areas.scores + first * META.panel
    channels = padded_channels(value_dim, META)
    outputs = areas.outputs + panel * channels
    if META.amx_pv and META.int8_pv:
        amx_product(
            areas.products, areas.transposed + first, weights, channels, words, META.panel, False, PV, PITCH, "su"
        )
        for channel in range(value_dim):
            row, sums = outputs + channel * META.panel, load_panel(areas.products + channel * META.panel, META)
            old, sums = load_panel(row, META), [as_words(x).to(tl.float32) for x in sums]
            store_panel(row, [old[j] * factors[j] + sums[j] * gains[j] for j in range(VECTORS)], META)
    elif META.amx_pv:
        shrinks = factors[0] != 1
        for j in tl.static_range(1, VECTORS):
            shrinks |= factors[j] != 1
        for channel in range(tl.where(any_lane(shrinks), value_dim, 0)):
            old = load_panel(outputs + channel * META.panel, META)
            store_panel(outputs + channel * META.panel, [old[j] * factors[j] for j in range(VECTORS)], META)
        amx_product(outputs, areas.transposed + first, weights, channels, words, META.panel, True, PV)
    else:
        values = (areas.v_tile if META.pv == PV else areas.v_shorts) + first * META.pitch
        for channel in range(0, value_dim, ROWS):
            zeros = (tl.zeros([META.lanes], tl.float32),) * (ROWS * VECTORS)
            tile = tile_product(zeros, values + channel, weights, words, 1, META.pitch, VECTORS, PV, META.int8_pv)
            for i in tl.static_range(ROWS):
                row, sums = outputs + (channel + i) * META.panel, tile[i * VECTORS : (i + 1) * VECTORS]
                if META.int8_pv:
                    sums = [sums[j] if PV == FLOATS else as_words(sums[j]).to(tl.float32) for j in range(VECTORS)]
                    sums = [sums[j] * gains[j] for j in range(VECTORS)]
                elif PV == SHORTS:
                    scale = tl.load(areas.channel_scales + channel + i)
                    sums = [as_words(sums[j]).to(tl.float32) * scale * gains[j] for j in range(VECTORS)]
                old = load_panel(row, META)
                store_panel(row, [old[j] * factors[j] + sums[j] for j in range(VECTORS)], META)


@triton.jit
def _online_softmax_step(
    tile_maxima: tl.tuple,
    value_dim: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    areas: Areas,
    PV: tl.constexpr,
    META: tl.constexpr,
) -> None:
    """One step of online softmax: earlier tiles shrink by `factors`, and this one's weights and values are added.

    On the matrix unit, shrinking is a pass of its own. So there a maximum that rises overshoots, and seldom has to
    rise again: conditional rescaling, as in FlashAttention-4.
    """
    VECTORS: tl.constexpr = META.vectors
    old_maxima = load_panel(areas.maxima + panel, META)
    maxima = [larger(tile_maxima[j], old_maxima[j]) for j in range(VECTORS)]
    if META.amx_pv and not META.int8_pv:
        maxima = [tl.where(maxima[j] > old_maxima[j], maxima[j] + _OVERSHOOT, maxima[j]) for j in range(VECTORS)]
    if META.int8_pv:
        totals, gains = round_weights(maxima, start, stop, areas, META)
    elif PV == SHORTS:
        totals = _weigh(tile_maxima, start, stop, areas, PV, META)
        gains = [exp_nonpositive(tile_maxima[j] - maxima[j], False) for j in range(VECTORS)]
        totals = [totals[j] * gains[j] for j in range(VECTORS)]
    else:
        totals, gains = _weigh(maxima, start, stop, areas, PV, META), ()

    factors = [exp_nonpositive(old_maxima[j] - maxima[j], False) for j in range(VECTORS)]
    old_totals = load_panel(areas.totals + panel, META)
    store_panel(areas.totals + panel, [old_totals[j] * factors[j] + totals[j] for j in range(VECTORS)], META)
    store_panel(areas.maxima + panel, maxima, META)
    _add_values(factors, gains, value_dim, panel, start, stop, areas, PV, META)


@triton.jit
def attend_panel(
    problem: Problem,
    block: Block,
    panel: tl.tensor,  # its first query, counted from the block's
    tile: tl.tensor,  # its first key
    count: tl.tensor,
    exact_key: tl.tensor,  # the key whose scores are in `areas.exact_scores`
    has_shorts: tl.tensor,  # whether V was loaded as SHORTS too
    areas: Areas,
    META: tl.constexpr,
) -> None:
    query, queries = block.first + panel, tl.minimum(block.queries - panel, META.panel)
    first_key, end_key = band_keys(block.sequence, query, queries)
    begin, end = tl.maximum(first_key - tile, 0), tl.minimum(end_key - tile, count)
    start, stop = begin // META.key_step * META.key_step, align_up(end, META.key_step)
    needed = begin < end
    if META.extended:
        needed &= is_kept(problem.extras.blocks, block.sequence.batch, block.head, query, query + 1, tile)
    if META.masked:
        needed, biased = load_panel_bias(problem, block, panel, tile, start, tl.where(needed, end, start), areas, META)
    if needed:
        upcoming = (
            key_run(problem.k, block.sequence, block.kv_head, tile + count, count, problem.dim),
            key_run(problem.v, block.sequence, block.kv_head, tile + count, count, problem.value_dim),
        )
        maxima = _score(problem.dim, panel, start, stop, upcoming, areas, META)

        low, high = query + block.sequence.low - tile, query + block.sequence.high - tile
        edited = (stop > end) | (start < queries - 1 + low) | (stop - 1 > high)
        if META.corrected:
            if (exact_key - tile >= start) & (exact_key - tile < end):
                exact_scores = load_panel(areas.exact_scores + panel, META)
                store_panel(areas.scores + (exact_key - tile) * META.panel, exact_scores, META)
                edited = True
        if META.extended:
            if problem.extras.softcap != 0:
                maxima = _apply_cap(problem.extras.softcap, panel, start, stop, areas, META)
        if META.masked:
            if biased:
                _apply_bias(tl.where(problem.mask.rows.row_stride == 0, 0, PITCH), start, stop, areas, META)
                edited = True
        if edited:
            maxima = _apply_band(low, high, end, start, stop, areas, META)

        if META.short_pv and has_shorts & ~edited & (stop - start == count):
            _online_softmax_step(maxima, problem.value_dim, panel, start, stop, areas, SHORTS, META)
        else:
            _online_softmax_step(maxima, problem.value_dim, panel, start, stop, areas, META.pv, META)
