"""The prefill kernel: FlashAttention for sequences of more than DECODE_QUERIES queries.

`_tiles.py` moves operands into scratch memory and results out of it, and `_softmax.py` has the inner step.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, round_up, smallest
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._launch import Kernel, Scratch, allocate_scratch, next_item, own_areas, program_count, tally
from tritonark.kernels.cpu._products import amx_begin, amx_end
from tritonark.kernels.cpu._rows import row_at
from tritonark.kernels.cpu.attention._extras import is_kept, keys_to_block_end
from tritonark.kernels.cpu.attention._int16_pv import round_to_shorts
from tritonark.kernels.cpu.attention._layout import Areas, Block, Exact, Meta, area_sizes, narrow_start
from tritonark.kernels.cpu.attention._problem import DECODE_QUERIES, Problem, band_keys, locate, shows_any
from tritonark.kernels.cpu.attention._softmax import attend_panel
from tritonark.kernels.cpu.attention._splits import Splits, copy_state, merge_states, split_count, split_keys
from tritonark.kernels.cpu.attention._tiles import (
    compute_corrections,
    load_keys,
    load_queries,
    load_values,
    write_results,
)


@triton.jit
def _is_seen(problem: Problem, block: Block, tile: tl.tensor, count: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """False for a tile that the block mask, or padding, hides from the whole block. Panels skip more by themselves."""
    seen, batch = count > 0, block.sequence.batch
    if META.extended:
        seen = is_kept(problem.extras.blocks, batch, block.head, block.first, block.first + block.queries, tile)
    if META.masked:
        if problem.mask.rows.row_stride == 0:
            seen &= shows_any(problem.mask, row_at(problem.mask.rows, batch, block.head, 0), tile, count, META.lanes)
    return seen


@triton.jit
def _attend_tile(
    problem: Problem,
    exact: Exact,
    block: Block,
    tile: tl.tensor,
    count: tl.tensor,
    exact_key: tl.tensor,
    areas: Areas,
    META: tl.constexpr,
) -> None:
    load_keys(problem, block, tile, count, areas, META)
    if META.corrected:
        compute_corrections(exact, problem.scale, block, tile, count, areas, META)
    load_values(problem, block, tile, count, areas, META)
    has_shorts = count < 0
    if META.short_pv:
        # A mask that differs between queries would let one of them choose the others' rounding.
        if (count % META.key_step == 0) & (problem.mask.rows.row_stride == 0):
            has_shorts = round_to_shorts(count, problem.value_dim, areas, META)
    for panel in range(0, narrow_start(block, META), META.panel):
        attend_panel(problem, block, panel, tile, count, exact_key, has_shorts, areas, META)
    if META.has_narrow:
        for panel in range(narrow_start(block, META), block.queries, META.lanes):
            attend_panel(problem, block, panel, tile, count, exact_key, has_shorts, areas, META.narrow)


@triton.jit
def _attend_keys(
    problem: Problem,
    exact: Exact,
    block: Block,
    tile: tl.tensor,
    end: tl.tensor,
    block_n: tl.tensor,
    areas: Areas,
    META: tl.constexpr,
) -> None:
    load_queries(problem, exact, block, areas, META)
    exact_key = (
        tl.load(exact.statistics.exact_keys + block.sequence.batch * problem.kv_heads + block.kv_head)
        if META.corrected
        else -1
    )
    while tile < end:
        count = tl.minimum(end - tile, block_n)
        if META.extended:
            count = keys_to_block_end(problem.extras.blocks, tile, count)
        if _is_seen(problem, block, tile, count, META):
            _attend_tile(problem, exact, block, tile, count, exact_key, areas, META)
        tile += count


@triton.jit
def place_of(turn: tl.tensor, heads: tl.tensor, blocks: tl.tensor, programs: tl.tensor) -> tl.tuple:
    """The head, counted through all the sequences, and the block that come at `turn` in the order of work.

    Late causal blocks are the longest, so they go first. Heads take turns in sets that have two blocks for each
    program, or else the last head's longest block would start when the other programs have little left to do.
    """
    together, from_end = (2 * programs + blocks - 1) // blocks, heads * blocks - 1 - turn
    later_heads, place = from_end // (together * blocks) * together, from_end % (together * blocks)
    size = min(together, heads - later_heads)
    return heads - 1 - later_heads - place % size, place // size


@Kernel
@triton.jit
def _prefill(
    counter: tl.tensor,
    problem: Problem,
    exact: Exact,
    block_m: tl.tensor,
    block_n: tl.tensor,
    scratch: Scratch,
    splits: Splits,
    META: tl.constexpr,
    ISA: tl.constexpr,
) -> None:
    """FlashAttention-2's forward pass (Dao, arXiv:2307.08691), with SageAttention's integer Q.K (arXiv:2410.02367).

        q: [batch, head, query, dim]; k: [batch, key head, key, dim], floats or integers with scales
        v: [batch, key head, key, value dim]
        out: [batch, head, query, value dim]; lse: float32 [batch, head, query]

    A work item is `block_m` queries of one head. It unpacks each tile of `block_n` keys once, and takes every panel of
    its queries through one step of online softmax on that tile. Tiles that are hidden whole are skipped.
    If such blocks are few, an item takes one split of a block's keys: see _splits.py.
    """
    areas = Areas(*own_areas(scratch))
    if META.amx:
        amx_begin(areas.scores)
    heads, blocks = problem.kv_heads * problem.group, tl.cdiv(problem.sequences.max_queries, block_m)
    item = next_item(counter)
    while item < problem.sequences.total * heads * blocks * splits.most:
        turn, split = item // splits.most, item % splits.most
        unit, index = place_of(turn, problem.sequences.total * heads, blocks, tl.num_programs(0))
        sequence, head, first = locate(problem.sequences, unit // heads), unit % heads, index * block_m
        block = Block(sequence, head, head // problem.group, first, tl.minimum(sequence.queries - first, block_m))
        start, end = band_keys(sequence, first, block.queries)
        step = split_keys(end - start, splits.most)
        used = tl.maximum(tl.cdiv(end - start, step), 1)
        if (first < sequence.queries) & (sequence.queries > DECODE_QUERIES) & (split < used):
            start += split * step
            _attend_keys(problem, exact, block, start, tl.minimum(start + step, end), block_n, areas, META)
            is_last = used == 1
            if used > 1:
                states = splits.states + turn * splits.most * splits.words
                copy_state(states + split * splits.words, areas.maxima, splits.words, META.lanes)
                is_last = tally(counter, turn) == used - 1
                if is_last:
                    merge_states(states, used, splits.words, block, block_m, problem.value_dim, areas, META)
            if is_last:
                write_results(problem, block, areas, META)
        item = next_item(counter)
    if META.amx:
        amx_end(areas.scores)


def launch_prefill(
    plan: Plan, problem: Problem, exact: Exact, meta: Meta, block_m: int, block_n: int, isa: Isa
) -> None:
    sequences, block_n = problem.sequences, round_up(block_n, meta.key_step)
    rows = sequences.total * problem.kv_heads * problem.group
    blocks = rows * ceil_div(sequences.max_queries, block_m)
    most = split_count(blocks, sequences.max_keys)
    programs = program_count(blocks * most, rows * sequences.max_queries * (sequences.max_keys + problem.dim))
    sizes = area_sizes(meta, block_m, block_n, problem.dim, problem.value_dim)
    tallies, words = blocks * smallest(most - 1, 1), sizes.maxima + sizes.totals + sizes.outputs
    splits = Splits(plan.empty(tallies * most, words), most, words)
    arguments = problem, exact, block_m, block_n, allocate_scratch(plan, programs, sizes), splits
    _prefill.launch(plan, programs, arguments, (meta,), isa, tallies)
