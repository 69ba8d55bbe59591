"""The prefill kernel and its launcher. One work item is a block of queries of one head."""

from __future__ import annotations

import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div
from tritonark.kernels.cpu._launch import Kernel, Scratch, allocate_scratch, next_item, own_areas, program_count
from tritonark.kernels.cpu._products import amx_begin, amx_end
from tritonark.kernels.cpu.attention._int16_pv import stage_shorts
from tritonark.kernels.cpu.attention._layout import Areas, Block, Exact, Plan, area_sizes
from tritonark.kernels.cpu.attention._problem import DECODE_QUERIES, Problem, band_keys, locate
from tritonark.kernels.cpu.attention._softmax import attend_panel
from tritonark.kernels.cpu.attention._tiles import (
    stage_corrections,
    stage_keys,
    stage_queries,
    stage_values,
    write_results,
)


@triton.jit
def _attend_block(
    problem: Problem, exact: Exact, block: Block, block_n: tl.tensor, areas: Areas, PLAN: tl.constexpr
) -> None:
    stage_queries(problem, exact, block, areas, PLAN)
    sink = (
        tl.load(exact.statistics.sinks + block.sequence.batch * problem.kv_heads + block.kv_head)
        if PLAN.corrected
        else -1
    )
    start, end = band_keys(block.sequence, block.first, block.queries)
    for tile in range(start, end, block_n):
        count = tl.minimum(end - tile, block_n)
        stage_keys(problem, block, tile, count, areas, PLAN)
        if PLAN.corrected:
            stage_corrections(exact, problem.scale, block, tile, count, areas, PLAN)
        stage_values(problem, block, tile, count, areas, PLAN)
        has_shorts = count < 0
        if PLAN.short_pv:
            # A mask that differs between queries would let one of them choose the others' rounding.
            if (count % PLAN.key_step == 0) & (problem.mask.rows.row_stride == 0):
                has_shorts = stage_shorts(count, problem.value_dim, areas, PLAN)
        for panel in range(0, block.queries, PLAN.panel):
            attend_panel(problem, block, panel, tile, count, sink, has_shorts, areas, PLAN)
    write_results(problem, block, areas, PLAN)


@Kernel
@triton.jit
def _prefill(
    counter: tl.tensor,
    problem: Problem,
    exact: Exact,
    block_m: tl.tensor,
    block_n: tl.tensor,
    scratch: Scratch,
    PLAN: tl.constexpr,
    ISA: tl.constexpr,
) -> None:
    areas = Areas(*own_areas(scratch))
    if PLAN.amx:
        amx_begin(areas.scores)
    heads, blocks = problem.kv_heads * problem.group, tl.cdiv(problem.sequences.max_queries, block_m)
    item = next_item(counter)
    while item < problem.sequences.total * heads * blocks:
        sequence, head = locate(problem.sequences, item // (heads * blocks)), item // blocks % heads
        first = (blocks - 1 - item % blocks) * block_m  # late causal blocks are the longest, so they go first
        if (first < sequence.queries) & (sequence.queries > DECODE_QUERIES):
            block = Block(sequence, head, head // problem.group, first, tl.minimum(sequence.queries - first, block_m))
            _attend_block(problem, exact, block, block_n, areas, PLAN)
        item = next_item(counter)
    if PLAN.amx:
        amx_end(areas.scores)


def launch_prefill(problem: Problem, exact: Exact, plan: Plan, block_m: int, block_n: int, isa: Isa) -> None:
    sequences = problem.sequences
    rows = sequences.total * problem.kv_heads * problem.group
    programs = program_count(
        rows * ceil_div(sequences.max_queries, block_m),
        rows * sequences.max_queries * (sequences.max_keys + problem.dim),
    )
    scratch = allocate_scratch(programs, area_sizes(plan, block_m, block_n, problem.dim, problem.value_dim))
    _prefill.launch(programs, (problem, exact, block_m, block_n, scratch), (plan,), isa)
