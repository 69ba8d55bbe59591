"""The kernels around a mixture's two GEMMs: one sorts the choices by expert, and one sums their results.

A choice is one of a token's k experts. Each valid choice becomes a row.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._launch import Kernel, next_item, program_count
from tritonark.kernels.cpu._rows import load_lanes, load_padded, store_clipped
from tritonark.kernels.cpu.linear._layout import Routing


class Choices(NamedTuple):
    ids: tl.tensor  # [tokens, k]
    rows: tl.tensor  # int64 [tokens, k]: each choice's row, or -1
    cursors: tl.tensor  # int64 [experts]
    tokens: tl.tensor
    k: tl.tensor
    experts: tl.tensor
    batch_rows: tl.tensor


@Kernel
@triton.jit
def _route(counter: tl.tensor, choices: Choices, routing: Routing, ISA: tl.constexpr) -> None:
    """Counting sort of the choices [tokens, k] by expert, in one program.

    It gives each valid choice a row, and cuts each expert's rows into even batches of at most `batch_rows`.
    """
    for expert in range(choices.experts):
        tl.store(choices.cursors + expert, 0)
    for choice in range(choices.tokens * choices.k):
        expert = tl.load(choices.ids + choice).to(tl.int64)
        if (expert >= 0) & (expert < choices.experts):
            tl.store(choices.cursors + expert, tl.load(choices.cursors + expert) + 1)

    rows, batches = choices.k * 0, choices.k * 0
    for expert in range(choices.experts):
        count = tl.load(choices.cursors + expert)
        tl.store(choices.cursors + expert, rows)
        for parts_left in range(tl.cdiv(count, choices.batch_rows), 0, -1):
            size = tl.cdiv(count, parts_left)
            tl.store(routing.batches + 3 * batches, expert)
            tl.store(routing.batches + 3 * batches + 1, rows)
            tl.store(routing.batches + 3 * batches + 2, size)
            count, rows, batches = count - size, rows + size, batches + 1
    tl.store(routing.totals, rows)
    tl.store(routing.totals + 1, batches)

    for choice in range(choices.tokens * choices.k):
        expert, row = tl.load(choices.ids + choice).to(tl.int64), choice * 0 - 1
        if (expert >= 0) & (expert < choices.experts):
            row = tl.load(choices.cursors + expert)
            tl.store(choices.cursors + expert, row + 1)
            tl.store(routing.tokens + row, choice // choices.k)
            tl.store(routing.experts + row, expert)
        tl.store(choices.rows + choice, row)


@Kernel
@triton.jit
def _combine(
    counter: tl.tensor,
    out: tl.tensor,  # [tokens, hidden]
    downs: tl.tensor,  # [rows, hidden]
    weights: tl.tensor,  # [tokens, k]
    rows: tl.tensor,  # [tokens, k]
    tokens: tl.tensor,
    k: tl.tensor,
    hidden: tl.tensor,
    ISA: tl.constexpr,
) -> None:
    """An MoE's weighted sum: out[t] = sum over j of weights[t, j] * downs[rows[t, j]]. A work item is a token."""
    WIDTH: tl.constexpr = 16
    token = next_item(counter)
    while token < tokens:
        for column in range(0, hidden, WIDTH):
            total = tl.zeros([WIDTH], tl.float32)
            for choice in range(token * k, token * k + k):
                row = tl.load(rows + choice)
                if row >= 0:
                    total += load_lanes(weights + choice, None) * load_padded(
                        downs + row * hidden, column, hidden, WIDTH
                    )
            store_clipped(out + token * hidden, column, hidden, total)
        token = next_item(counter)


def route(plan: Plan, ids: Buffer, experts: int, batch_rows: int, isa: Isa) -> tuple[Choices, Routing]:
    def indices(*shape: int) -> Buffer:
        return plan.empty(*shape, dtype=torch.int64)

    (tokens, k), rows = ids.shape, ids.numel()
    choices = Choices(plan.contiguous(ids), indices(tokens, k), indices(experts), tokens, k, experts, batch_rows)
    routing = Routing(indices(2), indices(rows, 3), indices(rows), indices(rows))
    _route.launch(plan, 1, (choices, routing), (), isa)
    return choices, routing


def combine(plan: Plan, downs: Buffer, weights: Buffer, choices: Choices, out: Buffer, isa: Isa) -> None:
    arguments = (out, downs, weights, choices.rows, choices.tokens, choices.k, out.shape[1])
    _combine.launch(plan, program_count(choices.tokens, downs.numel()), arguments, (), isa)
