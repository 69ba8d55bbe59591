"""From what size the kernels beat PyTorch's own attention. The benchmark's `drop-in` suite checks these figures."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tritonark.backends import _usable_gpu, backend_for
from tritonark.common._checks import FLOATS

_DECODE_QUERIES = 4  # with more, PyTorch's matrix products catch up
_LEAST_HEAD_DIM = 32  # narrower heads are padded


class Crossover(NamedTuple):
    """The least problems that the kernels win. A score is one query's product with one key."""

    scores_per_row: int  # of Q and K together: each row costs something to prepare
    scores: int  # in the whole call, to pay for its Python
    decode_scores: int  # the same for a few queries, where no row is prepared but each length may be new
    masks: tuple[torch.dtype, ...]  # the kinds under which they still win

    def is_reached(self, q: torch.Size, keys: int, mask: torch.Tensor | None) -> bool:
        queries, scores = q[-2], math.prod(q[:-1]) * keys
        decodes = (queries <= _DECODE_QUERIES) & (scores >= self.decode_scores)
        reached = decodes | ((scores >= self.scores) & (queries * keys >= self.scores_per_row * (queries + keys)))
        if is_dynamo_compiling():  # a length may depend on data, and be unknown
            from torch.fx.experimental.symbolic_shapes import guard_or_true

            reached = guard_or_true(reached)
        return reached and q[-1] >= _LEAST_HEAD_DIM and (mask is None or mask.dtype in self.masks)


_ANY_MASK = (torch.bool, *FLOATS)
NEVER = Crossover(1 << 40, 1 << 62, 1 << 62, ())


def _on_cpu(isa: str | None, is_float32: bool, threads: int) -> Crossover:
    """Short problems have been timed only with AVX2, and nothing has with AMX, which PyTorch uses for halves."""
    if isa in (None, "portable") or (isa == "amx" and not is_float32):
        return NEVER
    if is_float32:
        return Crossover(64 if isa == "avx2" else 512, threads << 16, threads << 15, (torch.bool,))
    return Crossover(24 if isa == "avx2" else 512, threads << 16, threads << 11, _ANY_MASK)


def _on_gpu(is_float32: bool) -> Crossover:
    """As timed on Hopper. PyTorch's float32 kernel is many times slower than its others."""
    return Crossover(64, 1 << 23, 1 << 15, _ANY_MASK) if is_float32 else Crossover(8192, 1 << 30, NEVER.scores, ())


@functools.cache
def _remembered(device: torch.device, is_float32: bool, threads: int) -> Crossover | None:
    if device.type == "cpu":
        return _on_cpu(backend_for(device).isa, is_float32, threads)
    if isinstance(gpu := _usable_gpu(device), str):
        return None
    return _on_gpu(is_float32) if gpu.matrix_units else NEVER


def crossover_on(device: torch.device, is_float32: bool) -> Crossover | None:
    """None for another device that has no kernels."""
    return _remembered(device, is_float32, torch.get_num_threads())


def is_exporting() -> bool:
    """Called directly from compiled code, torch's says yes in 2.11."""
    return torch.compiler.is_exporting()


# As `torch.compiler.assume_constant_result` does, which would import Triton.
crossover_on._dynamo_marked_constant = is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
