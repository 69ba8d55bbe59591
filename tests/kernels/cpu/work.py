"""Counts the work items of a call's CPU launches, without compiling or running any.

An item's cost is the values that it reads, or an eighth of its multiply-adds: some 10,000 to a microsecond.
"""

import dataclasses
import heapq
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from tests.launches import each_run, new_plans
from tritonark.backends import _isa
from tritonark.kernels import _interface
from tritonark.kernels._plan import IN_TORCH, evaluated, with_tensors


class Work(NamedTuple):
    """Of launches that no thread waits between, up to a wait."""

    kernel: str
    programs: int
    costs: list  # of the items, in the order that programs take them

    @property
    def longest(self):
        """What the busiest program does, if each takes the next item as soon as it is free."""
        loads = [0] * self.programs
        for cost in self.costs:
            heapq.heapreplace(loads, loads[0] + cost)
        return max(loads)


def cut(length, step):
    return [min(step, length - start) for start in range(0, length, step)]


def even_splits(keys, splits, least, step):
    return cut(keys, -(-max(-(-keys // splits), least) // step) * step)


def runs(problem, heads, rows):
    from tritonark.kernels.cpu.attention._moments import RUN

    return [run * problem.dim for run in cut(rows, RUN.value)] * (problem.sequences.total * heads)


def smoothing(_, problem, *__):
    keys = runs(problem, problem.kv_heads, problem.sequences.max_keys)
    return [runs(problem, problem.kv_heads * problem.group, problem.sequences.max_queries) + keys, keys]


def quantize_values(_, problem, *__):
    return [runs(problem, problem.kv_heads, problem.sequences.max_keys)] * 3


def quantize(_, problem, *__):
    rows = cut(problem.sequences.max_queries, 64) * problem.group + cut(problem.sequences.max_keys, 64)
    return [[count * problem.dim for count in rows] * (problem.sequences.total * problem.kv_heads)]


def prefill(programs, problem, _exact, block_m, _block_n, _scratch, splits):
    from tritonark.kernels.cpu.attention._prefill import place_of
    from tritonark.kernels.cpu.attention._splits import split_keys

    sequences = problem.sequences
    heads, blocks = sequences.total * problem.kv_heads * problem.group, cut(sequences.max_queries, block_m)
    places = [place_of.fn(turn, heads, len(blocks), programs) for turn in range(heads * len(blocks))]
    assert sorted(places) == [(head, block) for head in range(heads) for block in range(len(blocks))]
    costs, shift = [], sequences.bottom_right * (sequences.max_keys - sequences.max_queries)
    for _, block in places:
        keys = min(block * block_m + blocks[block] + shift + sequences.right, sequences.max_keys)
        costs += [
            count * blocks[block] * problem.dim // 4 for count in cut(keys, int(split_keys.fn(keys, splits.most)))
        ]
    return [costs]


def decode(_, problem, partials, __):
    from tritonark.kernels.cpu.attention._decode import _LEAST_SPLIT_KEYS, _TILE

    splits = even_splits(problem.sequences.max_keys, partials.splits, _LEAST_SPLIT_KEYS.value, _TILE.value)
    return [[2 * keys * problem.dim for keys in splits] * (problem.sequences.total * problem.kv_heads)]


def paged_attention(_, problem, partials, __):
    """For one query of each sequence."""
    from tritonark.kernels.cpu.paged._attend import _LEAST_SPLIT_KEYS, TILE

    costs = []
    for length in reversed(problem.seqlens.tolist()):
        splits = even_splits(length, partials.splits, _LEAST_SPLIT_KEYS.value, TILE.value)
        costs += [2 * keys * problem.k.dim for keys in splits] * problem.kv_heads
    return [costs]


def gemm(_, source, weights, result, routing, sizes):
    """Choices are spread over as many experts as there can be. Unpacking weights takes about as long as three rows."""
    experts = min(len(weights.words), sizes.rows)
    slices = [rows for batch in cut(sizes.rows // experts, sizes.batch_rows) for rows in cut(batch, sizes.slice_rows)]
    units = [(rows + 3) * outputs * sizes.slots // 16 for rows in slices for outputs in cut(sizes.outputs, 32)]
    return [[sizes.slots] * sizes.rows * sizes.encodes, units * experts]


def gate_rows(*arguments):
    from tritonark.kernels.cpu.decoder._rows import GATE_COLUMNS

    return [[8 * columns for columns in cut(arguments[-1], GATE_COLUMNS.value)] * arguments[-2]]


def choose_experts(_, tokens, __):
    ends = [split * tokens.experts // tokens.splits for split in range(tokens.splits + 1)]
    return [[(ends[split + 1] - ends[split]) * tokens.width for split in range(tokens.splits)] * tokens.total]


# From a launch's programs and arguments to the costs of its items, in a list for each of its phases.
COSTS = {
    "_smoothing": smoothing,
    "_quantize": quantize,
    "_quantize_values": quantize_values,
    "_quantize_blocks": lambda *given: [[given[-1] * given[-2]] * given[4]],
    "_prefill": prefill,
    "_decode": decode,
    "_paged_attention": paged_attention,
    "_write_pages": lambda _, tokens, side, __: [[side.dim] * (tokens.total * tokens.heads)],
    "gemm": gemm,
    "_route": lambda _, choices, __: [[8 * choices.tokens * choices.k]],
    "_combine": lambda *given: [[given[-1] * given[-2]] * given[-3]],
    "add_and_normalize": lambda _, __, rows, width: [[4 * width] * rows],
    "rotate_heads": lambda _, q, k, v, __, rows, dim: [[4 * q.heads * dim] * rows],
    "gate_rows": gate_rows,
    "choose_experts": choose_experts,
}


@contextmanager
def counted(level):
    """The `Work` of every call within, at that instruction-set level. Their results hold anything."""
    from tritonark.kernels.cpu import _launch
    from tritonark.kernels.cpu._backend import CpuKernels

    seen, kernels = [], CpuKernels(dataclasses.replace(_isa.LEVELS[level]))  # a copy, for which nothing is loaded

    def record(sized, memories):
        for step in (step for step in sized.plan.steps if step.runner is not IN_TORCH):
            programs, arguments = with_tensors(evaluated((step.programs, step.arguments), sized.values), memories)
            phases = COSTS[step.function.name](programs, *arguments)
            if step.function.overlaps:
                seen[-1].costs.extend(phases[-1])
            else:
                seen.extend(Work(step.function.name, programs, costs) for costs in phases)

    torch.use_deterministic_algorithms(False)  # so that large tensors are never touched
    with (
        new_plans(),
        each_run(record),
        mock.patch.object(_launch, "entry_of", lambda *_: 0),
        mock.patch.object(_launch._Runner, "start"),
        mock.patch.object(_interface, "_kernels_of", lambda _: kernels),
    ):
        yield seen
