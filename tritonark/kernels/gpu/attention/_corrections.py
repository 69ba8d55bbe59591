"""INT4: the exact product of each block's mean query with each key, which the quantized scores leave out.

All of them would take memory quadratic in the length. So attention runs in chunks of queries, and a chunk is
corrected only for the keys in its band.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, smallest
from tritonark.kernels._calls import AttentionCall
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import MEAN_BLOCK
from tritonark.kernels.gpu._arithmetic import multiply
from tritonark.kernels.gpu._launch import Kernel, Options
from tritonark.kernels.gpu.attention._problem import (
    DECODE_QUERIES,
    ROW_TILE,
    Rows,
    Sequence,
    Sequences,
    Tiling,
    key_offset,
    load_rows,
    locate_keys,
    padded_shape,
    rows_of,
    tiling_of,
)
from tritonark.kernels.gpu.attention._quantize import block_mean

_KEY_TILE = tl.constexpr(256)  # prefill reads whole tiles of keys, and every `block_n` divides this


class _Meta(NamedTuple):
    dim: int
    depth: int  # of one dot
    chunk: int  # queries


@triton.jit
def _band_of_chunk(sequence: Sequence, first_query: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The start and end of the tiles of keys that the chunk's queries see."""
    first = first_query.to(tl.int32)
    start, end = tl.maximum(first + sequence.lowest, 0), tl.maximum(first + CHUNK + sequence.highest, 0)
    return start // _KEY_TILE * _KEY_TILE, tl.minimum(tl.cdiv(end, _KEY_TILE) * _KEY_TILE, sequence.keys)


@Kernel
@triton.jit
def _correct(
    sequences: Sequences,
    tiling: Tiling,
    means: Rows,
    k: Rows,
    first_query: tl.tensor,
    corrections: Rows,
    META: tl.constexpr,
) -> None:
    """SageAttention2's correction for smoothing Q (arXiv:2411.10958): the GEMM k[key, dim] @ means[block, dim].T.

    A program takes ROW_TILE keys of one query head, against the chunk of queries from `first_query`. `tiling` counts
    from the start of the chunk's band.

        corrections: float32 [batch, query head, key, block in the chunk], padded, with keys contiguous
    """
    sequence, head, first_key = locate_keys(sequences, tiling, ROW_TILE)
    start, end = _band_of_chunk(sequence, first_query, META.chunk)
    first_key += start
    if (sequence.queries > tl.maximum(first_query, DECODE_QUERIES)) & (first_key < end):
        key, place = first_key + tl.arange(0, ROW_TILE), tl.arange(0, META.chunk // MEAN_BLOCK)
        block = first_query // MEAN_BLOCK + place
        wanted = block * MEAN_BLOCK < sequence.queries
        keys = key_offset(k, sequence, head // sequences.group) + key * k.row_stride
        products = tl.zeros([ROW_TILE, META.chunk // MEAN_BLOCK], tl.float32)
        for channel in range(0, META.dim, META.depth):
            of_keys = load_rows(k, keys, key < sequence.keys, META.depth, channel)
            of_means = load_rows(means, block_mean(means, sequence, head, block), wanted, META.depth, channel)
            products = multiply(of_keys, tl.trans(of_means), products)
        target = corrections.data + key_offset(corrections, sequence, head)
        tl.store(target + key[:, None] + place[None, :] * corrections.channel_stride, products, wanted[None, :])


def chunk_queries(k: Rows) -> int:
    """For a quantized K. Narrow heads that are not packed take fewer, so that scratch stays smaller than the inputs."""
    return 1024 if k.data.dtype == torch.int8 and k.width <= 64 else 2048


def new_corrections(plan: Plan, call: AttentionCall, sequences: Sequences, chunk: int) -> Rows:
    batch, _, keys = padded_shape(call.k, sequences)
    blocks = ceil_div(smallest(sequences.max_queries, chunk), MEAN_BLOCK.value)
    return rows_of(plan.empty(batch, call.q.shape[1], blocks, keys).mT, padded=True)


def correct_chunk(
    plan: Plan,
    call: AttentionCall,
    sequences: Sequences,
    means: Rows,
    first_query: int,
    chunk: int,
    corrections: Rows,
    gpu: Gpu,
) -> None:
    band = sequences.left + chunk + sequences.right + 2 * _KEY_TILE.value
    tiling = tiling_of(sequences, call.k.shape[2], smallest(sequences.max_keys, band), ROW_TILE.value)
    meta = _Meta(means.width, 128 // call.k.itemsize, chunk)
    kernel = _correct.on(gpu, meta, Options(16, registers=256) if gpu.intel else Options(stages=3))
    kernel.launch(
        plan, call.q.shape[1] * tiling.total, sequences, tiling, means, rows_of(call.k), first_query, corrections
    )
