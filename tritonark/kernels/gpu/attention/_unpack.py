"""Unpacks INT4 Q and K to int8 ahead of the loop over keys, for a GPU that is not using a 4-bit instruction.

In the loop, every tile of queries would unpack all of K again. On Intel, where a byte takes a lane of its own, that is
six times the instructions of the rest of the loop. Unpacked once, the loop is INT8's.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu._nibbles import signed_halves
from tritonark.kernels.gpu._tiles import aligned, padded_copy
from tritonark.kernels.gpu.attention._block_quantize import launch_convert
from tritonark.kernels.gpu.attention._problem import Rows, rows_of
from tritonark.kernels.gpu.attention._scores import Operands

_KEYS = tl.constexpr(2048)


@Kernel
@triton.jit
def _unpack_keys(packed: tl.tensor, integers: tl.tensor, keys: tl.tensor, META: tl.constexpr) -> None:
    """Nibble unpacking of a transposed K: uint8 [line, key] to int8 [line, 2, key]. A program takes _KEYS of a line."""
    keys, pieces = aligned(keys, packed), tl.cdiv(keys, _KEYS)
    line, key = tl.program_id(0) // pieces, tl.program_id(0) % pieces * _KEYS + tl.arange(0, _KEYS)
    low, high = signed_halves(tl.load(packed + line * keys + key, key < keys, 0))
    tl.store(integers + 2 * line * keys + key, low, key < keys)
    tl.store(integers + (2 * line + 1) * keys + key, high, key < keys)


def _rows(plan: Plan, x: Rows, gpu: Gpu) -> Rows:
    packed = x.data if x.data.is_contiguous() else padded_copy(plan, x.data, gpu)
    integers = plan.empty(*packed.shape[:3], 2 * packed.shape[3], dtype=torch.int8)
    launch_convert(plan, packed, integers, gpu)
    return rows_of(integers, bool(x.padded))


def _columns(plan: Plan, k: Rows, gpu: Gpu) -> Rows:
    batch, heads, keys, width = k.data.shape
    integers = plan.empty(batch, heads, 2 * width, keys, dtype=torch.int8)
    programs = batch * heads * width * ceil_div(keys, _KEYS.value)
    _unpack_keys.on(gpu, None, Options.for_tile(_KEYS.value, 16, gpu)).launch(plan, programs, k.data, integers, keys)
    return rows_of(integers.mT, padded=True)


def unpacked(plan: Plan, operands: Operands, gpu: Gpu) -> Operands:
    """On Intel, K must be padded and transposed."""
    return operands._replace(
        q=_rows(plan, operands.q, gpu), k=(_columns if gpu.intel else _rows)(plan, operands.k, gpu)
    )
