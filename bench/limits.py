"""What the machine allows at best: reading memory, and launching a kernel."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

import tritonark
from bench.measure import Call
from tritonark._isa import LEVELS
from tritonark.kernels.cpu._instructions import effect
from tritonark.kernels.cpu._launch import Kernel

COLD_BYTES = 192 << 20  # several times a typical last-level cache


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


def reader(nbytes: int) -> Call:
    """Reads a buffer of its own on all threads, and does nothing else."""
    threads, isa = torch.get_num_threads(), LEVELS[tritonark.backend_for("cpu").isa]
    words = nbytes // (256 * threads) * 64
    arguments = (torch.ones(threads, words, dtype=torch.int32), torch.zeros(threads, dtype=torch.int32), words)
    _read.launch(threads, arguments, (), isa)
    if arguments[1].tolist() != [words] * threads:
        raise SystemExit("the reading kernel skipped some memory")
    return lambda: _read.launch(threads, arguments, (), isa)


@triton.jit
def _add(x: tl.tensor, y: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + index, tl.load(x + index, index < count) + tl.load(y + index, index < count), index < count)


def plain_launch() -> Call:
    """One program that adds 64 numbers, launched in Triton's usual way, into an output that exists already."""
    x, y, out = torch.ones(3, 64)
    return lambda: _add[(1,)](x, y, out, 64, BLOCK=64)
