"""What a CPU allows at best: reading memory, dot instructions, and launching a kernel.

Importing this needs Triton's CPU backend, so suites import it only when they run.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

import tritonark
from bench.measure import Call
from tritonark.backends._isa import LEVELS, Isa
from tritonark.common._formulas import Formulas
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels.cpu._instructions import effect
from tritonark.kernels.cpu._launch import Kernel
from tritonark.kernels.cpu._products import (
    AMX_BLOCK,
    BFLOATS,
    BYTES,
    FLOATS,
    SHORTS,
    amx_begin,
    amx_end,
    amx_product,
    integer_encoding,
    per_word,
    tile_product,
)

_WORDS = tl.constexpr(64)  # of a product whose operands stay in the first-level cache
_REPEATS = 1 << 17  # some 20 ms, so that waking the threads does not count


class Probe(NamedTuple):
    call: Call
    amount: float  # the bytes that it reads, or its operations: two to a multiply-add


def _launcher(kernel: Kernel, programs: int, arguments: tuple, constants: tuple) -> Call:
    """A plan of one launch, on contiguous tensors and ints."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    buffers = iter(Buffer(memory, x.dtype, tuple(x.shape), x.stride()) for memory, x in enumerate(tensors, 1))
    plan = Plan(Formulas([]), 1 + len(tensors))
    given = tuple(next(buffers) if isinstance(x, torch.Tensor) else x for x in arguments)
    kernel.launch(plan, programs, given, constants, _isa())
    stage = plan.steps[0].runner.bind(plan.steps, plan)(plan.formulas.evaluate([]))
    return partial(stage, [None, *tensors], [0, *(x.data_ptr() for x in tensors)])


def _isa() -> Isa:
    return LEVELS[tritonark.backend_for("cpu").isa]


@Kernel
@triton.jit
def _read(counter: tl.tensor, memory: tl.tensor, totals: tl.tensor, words: tl.tensor, ISA: tl.constexpr) -> None:
    """Each program adds up its own `words` words, in the pattern that measured fastest: four prefetched streams."""
    own, total = memory + tl.program_id(0) * words, tl.zeros([16], tl.int32)
    for start in range(0, words // 4, 16):
        for stream in tl.static_range(4):
            effect("prefetch", own + stream * (words // 4) + start + 128)
            total += tl.load(own + stream * (words // 4) + start + tl.arange(0, 16))
    tl.store(totals + tl.program_id(0), tl.sum(total))


def reader(memory: torch.Tensor) -> Probe:
    """Reads a contiguous tensor on all threads, and does nothing else."""
    threads = torch.get_num_threads()
    words = memory.nbytes // (256 * threads) * 64
    read = memory.flatten().view(torch.int32)[: threads * words].view(threads, words)
    arguments = (read, torch.zeros(threads, dtype=torch.int32), words)
    call = _launcher(_read, threads, arguments, ())
    call()
    if not torch.equal(arguments[1], read.sum(1, dtype=torch.int32)):
        raise SystemExit("the reading kernel skipped some memory")
    return Probe(call, read.nbytes)


def new_reader(nbytes: int) -> Probe:
    return reader(torch.ones(nbytes // 4, dtype=torch.int32))


@Kernel
@triton.jit
def _dots(
    counter: tl.tensor,
    memory: tl.tensor,  # [programs, 4, _WORDS * _WORDS]: left, right, sums, and AMX's settings
    repeats: tl.tensor,
    ENCODING: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,  # 0 for AMX
    ISA: tl.constexpr,
) -> None:
    left, right, out, settings = [memory + (4 * tl.program_id(0) + n) * _WORDS * _WORDS for n in range(4)]
    if LANES == 0:
        amx_begin(settings)
        for _ in range(repeats):
            amx_product(out, left, right, AMX_BLOCK, _WORDS, AMX_BLOCK, True, ENCODING, _WORDS)
        amx_end(settings)
    else:
        sums = (tl.zeros([LANES], tl.float32),) * (2 * ROWS)
        for _ in range(repeats):
            sums = tile_product(sums, left, right, _WORDS, _WORDS, 1, 2, ENCODING)
        for n in tl.static_range(2 * ROWS):
            tl.store(out + n * LANES + tl.arange(0, LANES), sums[n])


def dots(kind: str) -> Probe:
    """The fastest instruction for `kind`, on all threads: float32, bfloat16, int16, int8, or int4 by either integer."""
    threads, isa = torch.get_num_threads(), _isa()
    if kind == "int16":
        encoding = SHORTS.value
    elif kind.startswith("int"):
        encoding = integer_encoding(int(kind[3:]), isa)
    else:
        encoding = (BFLOATS if kind == "bfloat16" and isa.bf16 else FLOATS).value
    if isa.amx and encoding != FLOATS.value:
        rows, lanes, sums = 0, 0, AMX_BLOCK.value**2
    else:  # the other encodings need a spare register for each product
        rows = 12 if isa.lanes == 16 else 6 if encoding in (FLOATS.value, BYTES.value) else 5
        lanes, sums = isa.lanes, 2 * rows * isa.lanes
    arguments = (torch.zeros(threads, 4, _WORDS.value**2), _REPEATS)
    operations = 2 * threads * _REPEATS * _WORDS.value * per_word(encoding) * sums
    return Probe(_launcher(_dots, threads, arguments, (encoding, rows, lanes)), operations)


def probes_for(*needs: Mapping[str, float], read: Probe) -> dict[str, Probe]:
    return {kind: read if kind == "read" else dots(kind) for each in needs for kind in each}


def calls_of(probes: Mapping[str, Probe]) -> dict[str, Call]:
    """To take turns with the contenders, so that both meet the same machine."""
    return {f"probe {kind}": probe.call for kind, probe in probes.items()}


def rates_of(probes: Mapping[str, Probe], times: Mapping[str, float]) -> dict[str, float]:
    return {kind: probe.amount / times[f"probe {kind}"] for kind, probe in probes.items()}
