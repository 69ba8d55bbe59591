"""Prepares what the loop over keys needs from the operands of `sage_s8` and `sage_s4`. Such calls are never packed."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel
from tritonark.kernels.gpu.attention._problem import Rows, Sequences, key_offset, locate, padded_shape, rows_of

_KEYS = tl.constexpr(1024)


@Kernel
@triton.jit
def _expand_scales(sequences: Sequences, scales: Rows, block_size: tl.tensor, result: Rows, META: tl.constexpr) -> None:
    """Repeats scales [batch, head, block] for each key of a block: [batch, head, key]. A program takes _KEYS keys."""
    pieces = tl.cdiv(sequences.max_keys, _KEYS)
    item, key = tl.program_id(0) // pieces, tl.program_id(0) % pieces * _KEYS + tl.arange(0, _KEYS)
    sequence, head = locate(sequences, item // sequences.kv_heads), item % sequences.kv_heads
    blocks = (sequence.first_key + key) // block_size
    sources = (
        scales.data + sequence.batch * scales.batch_stride + head * scales.head_stride + blocks * scales.row_stride
    )
    tl.store(
        result.data + key_offset(result, sequence, head) + key,
        tl.load(sources, key < sequence.keys),
        key < sequence.keys,
    )


def key_scales(plan: Plan, k: Buffer, scales: Buffer, block_size: int, sequences: Sequences, gpu: Gpu) -> Rows:
    """A scale for each key."""
    result = rows_of(plan.empty(*padded_shape(k, sequences)), padded=True)
    programs = sequences.total * sequences.kv_heads * ceil_div(sequences.max_keys, _KEYS.value)
    _expand_scales.on(gpu, None).launch(plan, programs, sequences, rows_of(scales), block_size, result)
    return result


def transposed_keys(plan: Plan, k: Buffer, width: int, sequences: Sequences) -> Rows:
    """Up to `width` channels of K, as the quantizer lays them out for Intel GPUs. Nibbles stay packed."""
    cut = largest((sequences.max_keys - sequences.max_queries) * sequences.bottom_right - sequences.left, 0)
    k = k.narrow(2, cut, k.shape[2] - cut).narrow(3, 0, min(width, k.shape[3]))
    batch, heads, keys = padded_shape(k, sequences)
    copy = plan.empty(batch, heads, k.shape[3], keys, dtype=k.dtype).mT
    plan.in_torch(torch.Tensor.copy_, copy.narrow(2, 0, k.shape[2]), k)
    return rows_of(copy, padded=True)
