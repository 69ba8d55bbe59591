"""One panel of queries against one staged tile of keys: scores, online softmax, weighted sum of values.

Functions here take the tile's keys from `start` to `stop`, both multiples of the plan's key step. Per-query values
travel as a tuple of the panel's vectors.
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
from tritonark.kernels.cpu._rows import PITCH
from tritonark.kernels.cpu._vectors import FLOAT_MAX, NEG_INF, align_up, as_words, exp_nonpositive, larger, transpose
from tritonark.kernels.cpu.attention._int16_pv import short_weights
from tritonark.kernels.cpu.attention._layout import KEY_ROWS, Areas, Block, padded_channels, panel_queries, row_words
from tritonark.kernels.cpu.attention._problem import Problem, add_bias, band_keys
from tritonark.kernels.cpu.attention._tiles import stage_bias


@triton.jit
def _load_panel(source: tl.tensor, PLAN: tl.constexpr) -> tl.tuple:
    return [tl.load(source + j * PLAN.lanes + tl.arange(0, PLAN.lanes)) for j in range(PLAN.vectors)]


@triton.jit
def _store_panel(target: tl.tensor, vectors: tl.tuple, PLAN: tl.constexpr) -> None:
    for j in tl.static_range(len(vectors)):
        tl.store(target + j * PLAN.lanes + tl.arange(0, PLAN.lanes), vectors[j])


@triton.jit
def _dequantize(sums: tl.tensor, query: tl.tensor, key: tl.tensor, areas: Areas, PLAN: tl.constexpr) -> tl.tensor:
    """One register of products, as scores. `query` is that of the first lane."""
    lane = tl.arange(0, PLAN.lanes)
    if PLAN.integer_sums:
        total = integer_total(sums, PLAN.qk)
        if unsigned_offset(PLAN.qk) != 0:
            total -= as_words(tl.load(areas.query_offsets + query + lane))
        sums = total.to(tl.float32)
    scale = tl.load(areas.query_scales + query + lane)
    if PLAN.scaled:
        scale *= tl.load(areas.key_scales + key)
    return sums * scale


@triton.jit
def _score(
    dim: tl.tensor, panel: tl.tensor, start: tl.tensor, stop: tl.tensor, areas: Areas, PLAN: tl.constexpr
) -> tl.tuple:
    """Fills `areas.scores`. Returns each query's peak over them."""
    VECTORS: tl.constexpr = PLAN.vectors
    queries, words = panel_queries(areas, panel, dim, PLAN), row_words(dim, PLAN)
    if PLAN.amx_qk:
        products = areas.scores + start * PLAN.panel
        amx_product(products, areas.k_tile + start * PITCH, queries, stop - start, words, PLAN.panel, False, PLAN.qk)
    peaks = (tl.full([PLAN.lanes], -FLOAT_MAX, tl.float32),) * VECTORS
    for first in range(start, stop, KEY_ROWS):
        if not PLAN.amx_qk:
            zeros = (tl.zeros([PLAN.lanes], tl.float32),) * (KEY_ROWS * VECTORS)
            tile = tile_product(zeros, areas.k_tile + first * PITCH, queries, words, PITCH, 1, VECTORS, PLAN.qk)
        for i in tl.static_range(KEY_ROWS):
            key = first + i
            row = areas.scores + key * PLAN.panel
            sums = _load_panel(row, PLAN) if PLAN.amx_qk else tile[i * VECTORS : (i + 1) * VECTORS]
            scores = [_dequantize(sums[j], panel + j * PLAN.lanes, key, areas, PLAN) for j in range(VECTORS)]
            if PLAN.corrected:
                correction = tl.load(areas.corrections + panel // MEAN_BLOCK * PITCH + key)
                scores = [score + correction for score in scores]
            _store_panel(row, scores, PLAN)
            peaks = [larger(scores[j], peaks[j]) for j in range(VECTORS)]
    return peaks


@triton.jit
def _apply_bias(pitch: tl.tensor, start: tl.tensor, stop: tl.tensor, areas: Areas, PLAN: tl.constexpr) -> None:
    LANES: tl.constexpr = PLAN.lanes
    lane = tl.arange(0, LANES)
    for key in range(start, stop, LANES):
        for query in range(0, PLAN.panel, LANES):
            bias = transpose([tl.load(areas.bias + (query + row) * pitch + key + lane) for row in range(LANES)])
            for i in tl.static_range(LANES):
                scores = areas.scores + (key + i) * PLAN.panel + query + lane
                tl.store(scores, add_bias(tl.load(scores), bias[i]))


@triton.jit
def _apply_band(
    low: tl.tensor,  # the panel's query i sees the tile's keys i + low to i + high, if below `end`
    high: tl.tensor,
    end: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    areas: Areas,
    PLAN: tl.constexpr,
) -> tl.tuple:
    """Hides the scores outside the band. Returns the peaks anew."""
    VECTORS: tl.constexpr = PLAN.vectors
    queries = [j * PLAN.lanes + tl.arange(0, PLAN.lanes) for j in range(VECTORS)]
    peaks = (tl.full([PLAN.lanes], -FLOAT_MAX, tl.float32),) * VECTORS
    for key in range(start, stop):
        first = tl.maximum(key - high, 0).to(tl.int32)
        last = tl.where(key < end, tl.minimum(key - low, PLAN.panel), -1).to(tl.int32)
        scores = _load_panel(areas.scores + key * PLAN.panel, PLAN)
        scores = [tl.where((queries[j] >= first) & (queries[j] <= last), scores[j], NEG_INF) for j in range(VECTORS)]
        _store_panel(areas.scores + key * PLAN.panel, scores, PLAN)
        peaks = [larger(scores[j], peaks[j]) for j in range(VECTORS)]
    return peaks


@triton.jit
def _weights(row: tl.tensor, peaks: tl.tuple, PV: tl.constexpr, PLAN: tl.constexpr) -> tl.tuple:
    scores = _load_panel(row, PLAN)
    return [exp_nonpositive(scores[j] - peaks[j], PV != FLOATS) for j in range(PLAN.vectors)]


@triton.jit
def _weigh(
    peaks: tl.tuple, start: tl.tensor, stop: tl.tensor, areas: Areas, PV: tl.constexpr, PLAN: tl.constexpr
) -> tl.tuple:
    """Turns scores into weights e^(score - peak), encoded for the product with V. Returns their totals."""
    VECTORS: tl.constexpr = PLAN.vectors
    KEYS: tl.constexpr = per_word(PV)
    totals = (tl.zeros([PLAN.lanes], tl.float32),) * VECTORS
    for word in range(start // KEYS, stop // KEYS):
        rows = [_weights(areas.scores + (word * KEYS + i) * PLAN.panel, peaks, PV, PLAN) for i in range(KEYS)]
        for i in tl.static_range(KEYS):
            totals = [totals[j] + rows[i][j] for j in range(VECTORS)]
        if PV == BFLOATS:
            encoded = [bfloat16_pairs(rows[0][j], rows[1][j]) for j in range(VECTORS)]
        elif PV == SHORTS:
            encoded = [short_weights(rows[0][j], rows[1][j]) for j in range(VECTORS)]
        else:
            encoded = rows[0]
        _store_panel(areas.scores + word * PLAN.panel, encoded, PLAN)
    return totals


@triton.jit
def _add_values(
    factors: tl.tuple,
    gains: tl.tuple,  # only for SHORTS
    value_dim: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    areas: Areas,
    PV: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """outputs = outputs * factors + V^T weights * gains."""
    VECTORS: tl.constexpr = PLAN.vectors
    ROWS: tl.constexpr = PLAN.channel_rows
    first, words = start // per_word(PV), (stop - start) // per_word(PV)
    weights = areas.scores + first * PLAN.panel
    channels = padded_channels(value_dim, PLAN)
    outputs = areas.outputs + panel * channels
    if PLAN.amx_pv:
        for channel in range(value_dim):
            old = _load_panel(outputs + channel * PLAN.panel, PLAN)
            _store_panel(outputs + channel * PLAN.panel, [old[j] * factors[j] for j in range(VECTORS)], PLAN)
        amx_product(outputs, areas.transposed + first, weights, channels, words, PLAN.panel, True, PV)
    else:
        values = (areas.v_shorts if PV == SHORTS else areas.v_tile) + first * PITCH
        for channel in range(0, value_dim, ROWS):
            zeros = (tl.zeros([PLAN.lanes], tl.float32),) * (ROWS * VECTORS)
            tile = tile_product(zeros, values + channel, weights, words, 1, PITCH, VECTORS, PV)
            for i in tl.static_range(ROWS):
                row, sums = outputs + (channel + i) * PLAN.panel, tile[i * VECTORS : (i + 1) * VECTORS]
                if PV == SHORTS:
                    scale = tl.load(areas.channel_scales + channel + i)
                    sums = [as_words(sums[j]).to(tl.float32) * scale * gains[j] for j in range(VECTORS)]
                old = _load_panel(row, PLAN)
                _store_panel(row, [old[j] * factors[j] + sums[j] for j in range(VECTORS)], PLAN)


@triton.jit
def _absorb(
    tile_peaks: tl.tuple,
    value_dim: tl.tensor,
    panel: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    areas: Areas,
    PV: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """One step of online softmax: earlier tiles shrink by `factors`, and this one's weights and values are added."""
    VECTORS: tl.constexpr = PLAN.vectors
    old_peaks = _load_panel(areas.peaks + panel, PLAN)
    peaks = [larger(tile_peaks[j], old_peaks[j]) for j in range(VECTORS)]
    totals = _weigh(tile_peaks if PV == SHORTS else peaks, start, stop, areas, PV, PLAN)
    gains = [exp_nonpositive(tile_peaks[j] - peaks[j], False) for j in range(VECTORS)]
    if PV == SHORTS:
        totals = [totals[j] * gains[j] for j in range(VECTORS)]

    factors = [exp_nonpositive(old_peaks[j] - peaks[j], False) for j in range(VECTORS)]
    old_totals = _load_panel(areas.totals + panel, PLAN)
    _store_panel(areas.totals + panel, [old_totals[j] * factors[j] + totals[j] for j in range(VECTORS)], PLAN)
    _store_panel(areas.peaks + panel, peaks, PLAN)
    _add_values(factors, gains, value_dim, panel, start, stop, areas, PV, PLAN)


@triton.jit
def attend_panel(
    problem: Problem,
    block: Block,
    panel: tl.tensor,  # its first query, counted from the block's
    tile: tl.tensor,  # its first key
    count: tl.tensor,
    sink: tl.tensor,  # the key whose scores are in `areas.sink_scores`
    has_shorts: tl.tensor,  # whether V is staged as SHORTS too
    areas: Areas,
    PLAN: tl.constexpr,
) -> None:
    query, queries = block.first + panel, tl.minimum(block.queries - panel, PLAN.panel)
    first_key, end_key = band_keys(block.sequence, query, queries)
    begin, end = tl.maximum(first_key - tile, 0), tl.minimum(end_key - tile, count)
    start, stop = begin // PLAN.key_step * PLAN.key_step, align_up(end, PLAN.key_step)
    needed = begin < end
    if PLAN.masked:
        needed, biased = stage_bias(problem, block, panel, tile, start, tl.where(needed, end, start), areas, PLAN)
    if needed:
        peaks = _score(problem.dim, panel, start, stop, areas, PLAN)

        low, high = query + block.sequence.low - tile, query + block.sequence.high - tile
        edited = (stop > end) | (start < queries - 1 + low) | (stop - 1 > high)
        if PLAN.corrected:
            if (sink - tile >= start) & (sink - tile < end):
                sink_scores = _load_panel(areas.sink_scores + panel, PLAN)
                _store_panel(areas.scores + (sink - tile) * PLAN.panel, sink_scores, PLAN)
                edited = True
        if PLAN.masked:
            if biased:
                _apply_bias(tl.where(problem.mask.rows.row_stride == 0, 0, PITCH), start, stop, areas, PLAN)
                edited = True
        if edited:
            peaks = _apply_band(low, high, end, panel, start, stop, areas, PLAN)

        if PLAN.short_pv and has_shorts & ~edited & (stop - start == count):
            _absorb(peaks, problem.value_dim, panel, start, stop, areas, SHORTS, PLAN)
        else:
            _absorb(peaks, problem.value_dim, panel, start, stop, areas, PLAN.pv, PLAN)
