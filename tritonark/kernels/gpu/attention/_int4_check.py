"""Decides whether a prefill kernel may use the 4-bit matrix instruction, by running it once on known integers."""

from __future__ import annotations

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from tritonark.backends._gpus import Gpu, is_capturing
from tritonark.common._formulas import Formulas
from tritonark.common._sizes import round_up
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels._recipe import MEAN_BLOCK, SCALE
from tritonark.kernels.gpu._int4_mma import Int4MmaError
from tritonark.kernels.gpu._launch import Variant, signature_of
from tritonark.kernels.gpu._tiles import padded_width
from tritonark.kernels.gpu.attention._masks import Blocks
from tritonark.kernels.gpu.attention._prefill import Arguments
from tritonark.kernels.gpu.attention._problem import ROW_TILE, Rows, Sequences, Tiling, rows_of
from tritonark.kernels.gpu.attention._scores import Meta, Operands, Sinks
from tritonark.kernels.gpu.attention._softcap import cap_of
from tritonark.kernels.gpu.attention._split_k import Parts
from tritonark.kernels.gpu.attention._tile_lists import TileLists

_INNER_TILES = 3  # then comes a part-filled one, so that every loop over keys runs
_TOLERANCE = 1e-4  # of a log-sum-exp. Taking nibbles for bytes moves it by tens

_passed: set[tuple[Variant, Hashable]] = set()
_refusals: dict[Gpu, str] = {}  # why each GPU has gone back to unpacking


class _Tensors:
    """Gathers the memories of a run."""

    def __init__(self, device: torch.device) -> None:
        self.memories: list[Any] = [None]
        self._device = device

    def buffer(self, like: Buffer, x: torch.Tensor) -> Buffer:
        """`x` on the device, with the type that the kernel was compiled for."""
        self.memories.append(x := x.to(like.dtype).to(self._device))
        return replace(like, memory=len(self.memories) - 1, shape=tuple(x.shape), strides=x.stride(), offset=0)

    def rows(self, like: Rows, x: torch.Tensor, transposed: bool = False) -> Rows:
        """`x` is [row, channel]."""
        return rows_of(self.buffer(like.data, (x.mT.contiguous().mT if transposed else x)[None, None]))

    def run(self, plan: Plan) -> None:
        stages = plan.stages()
        scratch = [torch.empty(size, dtype=torch.uint8, device=self._device) for size in plan.scratch]
        memories, values = self.memories + scratch, plan.formulas.evaluate(()) or []
        for stage in stages:
            stage(values)(memories, [0, *(x.data_ptr() for x in memories[1:])])


class _Known(NamedTuple):
    q: torch.Tensor  # nibbles in uint8 [row, byte]
    k: torch.Tensor  # padded to whole tiles
    keys: int
    scale: float
    lse: torch.Tensor


def _known_problem(meta: Meta, gpu: Gpu) -> _Known:
    keys, generator = _INNER_TILES * meta.block_n * meta.steps + 5, torch.Generator("cpu").manual_seed(0)
    width = meta.pieces * meta.width
    q, k = (
        torch.randint(-8, 8, (rows, width, 2), generator=generator)
        for rows in (meta.block_m, round_up(keys, ROW_TILE.value))
    )
    scale = 1 / (32 * width**0.5)  # which gives scores of about 1
    lse = (q.flatten(1).double() @ k[:keys].flatten(1).double().T * scale).logsumexp(1)
    padding = (0, padded_width(width, 1, gpu) - width)
    q, k = (x[..., 0] & 15 | (x[..., 1] & 15) << 4 for x in (q, k))
    return _Known(torch.nn.functional.pad(q, padding), k, keys, scale, lse)


def _arguments_for(known: _Known, like: Arguments, tensors: _Tensors, meta: Meta, gpu: Gpu) -> Arguments:
    """One tile of queries, with scales of 1, nothing hidden and no corrections. A cap or a sink changes nothing."""
    queries, keys, rows, own = len(known.q), len(known.k), tensors.rows, like.operands
    channels, terms = padded_width(meta.value_dim, 1, gpu), torch.zeros(queries, 3)
    terms[:, SCALE.value] = 1
    operands = Operands(
        q=rows(own.q, known.q),
        k=rows(own.k, known.k, meta.keys_transposed),
        v=rows(own.v, torch.zeros(keys, channels), meta.fp8),
        q_scales=rows(own.q_scales, terms),
        scale_block=1,
        k_scales=rows(own.k_scales, torch.ones(keys, 1)),
        mask=rows(own.mask, torch.full((queries, keys), float(not meta.additive))),
        corrections=rows(own.corrections, torch.zeros(keys, -(-queries // MEAN_BLOCK.value)), True),
        exact_keys=tensors.buffer(own.exact_keys, torch.full((1,), -1.0)),
        value_peaks=tensors.buffer(own.value_peaks, torch.zeros(channels)),
        scale=known.scale,
        cap=own.cap and cap_of(1e30),
        sinks=own.sinks and Sinks(tensors.buffer(own.sinks.data, torch.full((1,), -torch.inf)), 0),
        blocks=own.blocks and Blocks(tensors.buffer(own.blocks.data, torch.ones(1)), 0, 0, 0, 0, queries, keys),
    )
    tiles = _INNER_TILES + 1
    every_tile = torch.tensor([0, tiles, *range(tiles + 1), *range(tiles)])
    lists = like.lists and TileLists(tensors.buffer(like.lists.data, every_tile), 0, 0, 0, queries, tiles)
    offsets, everything = tensors.buffer(like.sequences.offsets, torch.zeros(4)), queries + keys
    sequences = Sequences(offsets, 0, 1, queries, known.keys, everything, everything, 0, 1, 1)
    out = rows(like.out, torch.zeros(queries, channels))
    parts = Parts._make([*(tensors.buffer(x, torch.zeros(1)) for x in like.parts[:3]), 0, 1])
    lse = rows(like.lse, torch.full((queries, 1), torch.nan))
    return Arguments(sequences, operands, 0, Tiling(1, 1), out, lse, parts, known.keys, lists)


def _check(kernel: Variant, like: Arguments, meta: Meta) -> None:
    """A row's log-sum-exp depends on each of its integer products, and on nothing that is rounded to 16 bits."""
    tensors = _Tensors(kernel.gpu.device)
    with torch.device("cpu"):
        known = _known_problem(meta, kernel.gpu)
        arguments = _arguments_for(known, like, tensors, meta, kernel.gpu)
    plan = Plan(Formulas(()), len(tensors.memories))
    kernel.launch(plan, 1, *arguments)
    tensors.run(plan)
    error = float((tensors.memories[arguments.lse.data.memory].cpu().flatten() - known.lse).abs().max())
    if not error <= _TOLERANCE:
        raise Int4MmaError(f"on known integers, its log-sum-exp was off by {error:.3g}")


def is_trusted(plan: Plan, kernel: Variant, arguments: Arguments, meta: Meta) -> bool:
    """Whether `kernel`, which is in the 4-bit form, may be launched with `arguments`.

    The first time, this waits for the GPU. It cannot while a graph is captured, and then says no for this call alone.
    """
    gpu, key = kernel.gpu, (kernel, signature_of(arguments))
    if gpu in _refusals:
        return False
    if key in _passed or plan.is_rehearsal:
        return True
    if is_capturing(gpu.device):
        plan.is_provisional = True
        return False
    try:
        _check(kernel, arguments, meta)
    except Int4MmaError as error:
        _refusals[gpu] = str(error)
        message = f"tritonark is unpacking INT4 on {gpu.device}, which is slower. The 4-bit kernel failed a check"
        warnings.warn(f"{message}: {error}.", RuntimeWarning, stacklevel=2)
        return False
    _passed.add(key)
    return True


def int4_form(gpu: Gpu) -> str:
    if not gpu.int4_mma:
        return "unpacked to int8, since it has no 4-bit matrix instruction"
    if gpu in _refusals:
        return f"unpacked to int8, since the 4-bit kernel failed a check: {_refusals[gpu]}"
    checked = any(kernel.gpu == gpu for kernel, _ in _passed)
    return f"on the 4-bit matrix instruction, {'checked' if checked else 'to be checked'} on known integers"
