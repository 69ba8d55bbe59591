"""A mixture of experts in four launches: sort the choices by expert, gate and up, down, and the weighted sum.

A choice is one of a token's k experts. Each valid choice becomes a row. Both products are the linear kernel, which
applies SiLU as it reads the first one's result.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._isa import Isa
from tritonark.kernels._calls import MoeCall, MoeRun, in_pieces
from tritonark.kernels.cpu._launch import Int64s, Kernel, empty, next_item, program_count
from tritonark.kernels.cpu._rows import load_padded, store_clipped
from tritonark.kernels.cpu.linear._layout import DTYPE_CODES, FLOAT32, Routing
from tritonark.kernels.cpu.linear._steps import prepare

_WORDS_AT_ONCE = 1 << 26  # bounds the intermediate results: longer inputs are taken in pieces


class Choices(NamedTuple):
    ids: Int64s  # [tokens, k]
    rows: Int64s  # [tokens, k]: each choice's row, or -1
    cursors: Int64s  # [experts]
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
        expert = tl.load(choices.ids + choice)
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
        expert, row = tl.load(choices.ids + choice), choice * 0 - 1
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
                    total += tl.load(weights + choice) * load_padded(downs + row * hidden, column, hidden, WIDTH)
            store_clipped(out + token * hidden, column, hidden, total)
        token = next_item(counter)


def _bind_piece(like: MoeCall, settings: tuple[tuple[str, int], ...], isa: Isa) -> MoeRun:
    (tokens, k), experts, hidden, inner = like.topk_ids.shape, len(like.w1.words), like.w2.outputs, like.w2.inputs
    rows, threads, dtype_code = tokens * k, torch.get_num_threads(), DTYPE_CODES[like.x.dtype]
    first, second = (
        prepare(max(rows, 1), experts, weight[4:], like.x.dtype, like.rounds, settings, isa, threads)
        for weight in (like.w1, like.w2)
    )
    route, sizes = _route.bind((), isa), (tokens, k, experts, min(first.sizes.batch_rows, second.sizes.batch_rows))
    programs = program_count(tokens, rows * hidden)
    # One buffer holds each choice's row, the cursors, and the four arrays of a Routing.
    *offsets, end = itertools.accumulate([rows, experts, 2, 3 * rows, rows, rows], initial=0)

    def run(call: MoeCall, out: torch.Tensor) -> None:
        x, ids, weights = call.x.contiguous(), call.topk_ids.long().contiguous(), call.topk_weights.float().contiguous()
        table, gates, downs = empty(end, dtype=torch.int64), empty(rows, 2 * inner), empty(rows, hidden)
        address = table.data_ptr()
        choice_rows, cursors, *arrays = [address + 8 * offset for offset in offsets]
        routing = Routing(*arrays)
        route(1, 0, (ids.data_ptr(), choice_rows, cursors, *sizes, *routing))
        first.run((x.data_ptr(), dtype_code, hidden, False), call.w1, None, gates, routing)
        second.run((gates.data_ptr(), FLOAT32.value, inner, True), call.w2, None, downs, routing)
        _combine.launch(programs, (out, downs, weights, table, tokens, k, hidden), (), isa)

    return run


def bind_moe(call: MoeCall, settings: Mapping[str, int], isa: Isa) -> MoeRun:
    words_per_token = call.topk_ids.shape[1] * 2 * (call.w1.outputs + call.w2.outputs)
    step, items = max(1, _WORDS_AT_ONCE // max(words_per_token, 1)), tuple(settings.items())
    return in_pieces(call, step, lambda piece: _bind_piece(piece, items, isa))
