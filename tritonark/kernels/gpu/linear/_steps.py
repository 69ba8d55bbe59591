"""The steps of a linear or MoE call.

Linear: `_activations.py` unless x can be read where it lies, `_gemm.py`, and `_reduce.py` if K was split.
On Intel GPUs, `_gemv.py` takes the place of `_gemm.py` for one row, and `_dense.py` for many.
MoE: `_routing.py`, then activations and GEMM for gate and up, the same for down, and the reduction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, round_up
from tritonark.kernels._buffers import ALIGNMENT, Buffer
from tritonark.kernels._calls import LinearCall, MoeCall
from tritonark.kernels._decoder import can_share_input
from tritonark.kernels._gating import Gating, gating_of
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.kernels.gpu._config import is_like_hopper
from tritonark.kernels.gpu._launch import Options
from tritonark.kernels.gpu._tiles import describable, is_readable
from tritonark.kernels.gpu.linear import _activations, _dense, _gemm, _gemv, _reduce, _routing
from tritonark.kernels.gpu.linear._config import STRIP_ROWS, LinearConfig, dense_config, gemv_config, linear_config
from tritonark.kernels.gpu.linear._operands import Activations, Weights
from tritonark.kernels.gpu.linear._routing import Routes
from tritonark.weights._k_tiles import K_TILE, UNITS
from tritonark.weights._packed import PackedWeight

_FLOATS_AT_ONCE = 1 << 27  # between an MoE's two products
_UNPACKED_BYTES = 1 << 26
_UNGATED = Gating()
_CHOICES_AT_ONCE = 1 << 16  # since each expert's program reads them all


class _Operand(NamedTuple):
    """What a GEMM's activations are, once prepared."""

    dtype: torch.dtype
    rounds: bool  # to 8 bits
    gated: bool

    @classmethod
    def of(cls, call: LinearCall | MoeCall, weight: PackedWeight, gpu: Gpu, gated: bool = False) -> _Operand:
        """On Hopper, integer dots as short as 32 are slower than float16 ones, which hold the same integers exactly."""
        integers = torch.float16 if weight.format.block == 32 and is_like_hopper(gpu) else torch.int8
        return cls(integers if call.rounds else call.x.dtype, call.rounds, gated)

    @property
    def is_scaled(self) -> bool:
        """Gated float16 needs scales too, since the gate's result could overflow."""
        return self.rounds or (self.gated and self.dtype == torch.float16)

    def can_prescale(self, weight: PackedWeight) -> bool:
        """Rounding the two halves of an 8-bit weight would not give what rounding the whole does."""
        return self.dtype == weight.scales.dtype != torch.float32 and not (self.is_scaled or weight.format.has_halves)


class _Gemm:
    """The launches that multiply `choices` rows by a weight."""

    takes_totals = True  # see `_gemm.Meta.totaled`

    def __init__(
        self,
        plan: Plan,
        weight: PackedWeight,
        choices: int,
        operand: _Operand,
        config: LinearConfig,
        gpu: Gpu,
        *,
        routed: bool = False,
    ) -> None:
        self._plan, self._weight = plan, weight
        self._gpu, self._choices, (self._dtype, self._rounds, self._gated) = gpu, choices, operand
        self._k_tiles = ceil_div(weight.format.slots, K_TILE)
        self._weights = Weights(weight.words, weight.scales, weight.zeros, weight.format.outputs, self._k_tiles)
        self._split_tiles = ceil_div(self._k_tiles, config.splits)
        self.splits = ceil_div(self._k_tiles, self._split_tiles)
        experts, block_m = weight.format.experts, config.block_m
        self.row_tiles = _routing.tile_count(choices, experts, block_m) if routed else ceil_div(choices, block_m)
        self._rows = self.row_tiles * block_m if routed else choices
        self._programs = self.splits * self.row_tiles * ceil_div(weight.format.outputs, config.block_n)

        scaled, prescaled = operand.is_scaled, bool(config.prescale) and operand.can_prescale(weight)
        described = bool(config.descriptors) and describable(
            math.prod(weight.words.shape[1:3]), 4 * weight.format.slots, gpu
        )
        self.meta = _gemm.Meta(
            block_m=block_m,
            block_n=config.block_n,
            dot_m=block_m if prescaled or gpu.intel else min(block_m, STRIP_ROWS),
            stages=config.stages,
            block=weight.format.block,
            depth=min(config.depth, weight.format.block),
            mxfp4=weight.format.is_mxfp4,
            scaled=scaled,
            prescaled=prescaled,
            totaled=self.takes_totals and operand.dtype == torch.int8 and (4 * block_m <= weight.format.block),
            overlapped=prescaled and gpu.nvidia and gpu.capability == 90 and config.warps >= 4,
            routed=routed,
            biased=False,
            even=weight.format.outputs % (ALIGNMENT // 2) == 0,
            x_described=described,
            units_described=described and not gpu.nvidia and weight.words.aligned,
            nvidia=gpu.nvidia,
            early=gpu.launches_early,
        )
        # Started beside a busy prologue, programs crowd onto the multiprocessors that are free.
        early = gpu.launches_early and not (scaled and choices > 16)
        self._options = Options(config.warps, config.stages, config.registers, early, spread=early)

    def prepare(self, x: Buffer, routes: Routes, gating: Gating = _UNGATED) -> Activations:
        """From [token, input], or if gated from the parts of an earlier GEMM."""
        plan, meta, weight = self._plan, self.meta, self._weight
        width, padded_rows = self._k_tiles * K_TILE, self.row_tiles * meta.block_m
        data = plan.empty(self._rows, width, dtype=self._dtype)
        scale_dtype = torch.int64 if meta.totaled else torch.float32
        scales = plan.empty(width // meta.block, padded_rows, dtype=scale_dtype) if meta.scaled else data
        target = Activations(data, width, scales, self._rows)

        (*_, row_stride, input_stride), inputs = x.strides, weight.format.inputs
        ordered, splits = weight.order is not None, x.shape[0] if self._gated else 1
        input_stride, order = input_stride * gating.step, weight.order or data
        source = _activations.Source(
            x, inputs, row_stride, input_stride, splits, order, weight.format.slots, gating if self._gated else ()
        )
        even = bool(not ordered and input_stride == 1 and (row_stride | inputs) * x.itemsize % ALIGNMENT == 0)
        block = meta.block if meta.scaled else K_TILE
        own_meta = _activations.Meta(
            block, meta.scaled, self._rounds, ordered, meta.routed, self._gated, even, meta.early
        )
        kernel = _activations.prepare_activations.on(self._gpu, own_meta, Options(early=meta.early))
        programs = self._choices * ceil_div(width, _activations.WIDTH.value)
        kernel.launch(plan, programs, source, routes, target, padded_rows)
        return target

    def read(self, x: Buffer) -> Activations:
        """Of a linear layer; where it lies, if it can be."""
        weight = self._weight
        if self._rounds or weight.format.inputs % K_TILE or weight.order is not None or not is_readable(x, self._gpu):
            return self.prepare(x, Routes(x, x, 1, 1))
        return Activations(x, x.strides[0], x, x.shape[0])

    def into(self, out: Buffer, x: Activations, tiles: Buffer, bias: Buffer | None) -> None:
        kernel = _gemm.gemm.on(self._gpu, self.meta._replace(biased=bias is not None), self._options)
        arguments = x, self._weights, tiles, self.row_tiles, self._split_tiles, bias or out, (), out
        kernel.launch(self._plan, self._programs, *arguments)

    def joined_parts(self, calls: Sequence[LinearCall]) -> list[Buffer]:
        """In one launch, for calls that `can_share_input`. This was made for a weight with all their outputs."""
        x, widths = self.read(calls[0].x), [call.weight.format.outputs for call in calls]
        out = self._plan.empty(self.splits, self._rows, sum(widths))
        first, *others = [
            _gemm.Joined(Weights._make([*call.weight.tensors[:3], width, self._k_tiles]), call.bias or out)
            for call, width in zip(calls, widths, strict=True)
        ]
        meta = self.meta._replace(biased=calls[0].bias is not None, even=math.gcd(*widths) % (ALIGNMENT // 2) == 0)
        programs = self.splits * self.row_tiles * sum(ceil_div(width, meta.block_n) for width in widths)
        arguments = x, first.weights, out, self.row_tiles, self._split_tiles, first.bias, tuple(others), out
        _gemm.gemm.on(self._gpu, meta, self._options).launch(self._plan, programs, *arguments)
        return [out.narrow(2, sum(widths[:index]), width) for index, width in enumerate(widths)]

    def parts(self, x: Activations, tiles: Buffer, bias: Buffer | None = None) -> Buffer:
        parts = self._plan.empty(self.splits, self._rows, self._weight.format.outputs)
        self.into(parts, x, tiles, bias and self._plan.contiguous(bias))
        return parts


class _Gemv(_Gemm):
    takes_totals = False

    def into(self, out: Buffer, x: Activations, tiles: Buffer, bias: Buffer | None) -> None:
        meta = _gemv.Meta(self.meta.block_n, self.meta.block, self.meta.mxfp4, self.meta.scaled, bias is not None)
        kernel = _gemv.gemv.on(self._gpu, meta, self._options._replace(early=False, spread=False))
        kernel.launch(self._plan, self._programs, x, self._weights, self._split_tiles, bias or out, out)


class _DenseGemm(_Gemm):
    takes_totals = False

    def into(self, out: Buffer, x: Activations, tiles: Buffer, bias: Buffer | None) -> None:
        """A run of outputs at a time, through the same scratch."""
        plan, tile, slots, outputs = self._plan, self.meta, self._k_tiles * K_TILE, self._weight.format.outputs
        step = max(tile.block_n, _dense.UNPACKED_OUTPUTS.value)
        runs = ceil_div(outputs, max(_UNPACKED_BYTES // (slots * self._dtype.itemsize) // step, 1) * step)
        run = round_up(ceil_div(outputs, runs), step)
        integers, scales = plan.empty(slots, run, dtype=self._dtype), plan.empty(slots // tile.block, run)

        options = Options.for_tile(_dense.UNPACKED_OUTPUTS.value * UNITS, 16, self._gpu)
        unpack = _dense.unpack_weights.on(self._gpu, _dense.UnpackMeta(tile.block, tile.mxfp4), options)
        meta = _dense.Meta(
            tile.block_m, tile.block_n, tile.stages, tile.block, tile.scaled, bias is not None, tile.x_described
        )
        multiply = _dense.dense_gemm.on(self._gpu, meta, self._options._replace(early=False, spread=False))
        for first in range(0, outputs, run):
            unpacked = _dense.Unpacked(integers, run, scales, first, min(run, outputs - first))
            unpack.launch(plan, self._k_tiles * run // _dense.UNPACKED_OUTPUTS.value, self._weights, unpacked)
            programs = self.row_tiles * ceil_div(unpacked.outputs, tile.block_n)
            multiply.launch(plan, programs, x, unpacked, slots, bias or out, out, outputs)


def _linear_product(plan: Plan, weight: PackedWeight, rows: int, x: _Operand, settings: Settings, gpu: Gpu) -> _Gemm:
    if (config := gemv_config(weight, settings, gpu)) and rows == 1:
        return _Gemv(plan, weight, rows, x, config, gpu)
    if config := dense_config(rows, x.dtype, settings, gpu):
        return _DenseGemm(plan, weight, rows, x, config, gpu)
    return _Gemm(plan, weight, rows, x, _config(rows, weight, x, settings, gpu), gpu)


def launch_linear(plan: Plan, call: LinearCall, settings: Settings, out: Buffer, gpu: Gpu) -> None:
    product = _linear_product(plan, call.weight, call.x.shape[0], _Operand.of(call, call.weight, gpu), settings, gpu)
    activations, no_routes = product.read(call.x), Routes(out, out, 1, 1)
    if product.splits == 1:
        product.into(out, activations, out, call.bias)
    else:
        _reduce.launch_reduce(plan, product.parts(activations, out), no_routes, None, call.bias, out, gpu)


def launch_projections(plan: Plan, calls: Sequence[LinearCall], gpu: Gpu) -> list[Buffer]:
    """The parts of each call's product. The kernels that Intel has for one row and for many take one matrix."""
    call, outputs = calls[0], sum(call.weight.format.outputs for call in calls)
    weight = call.weight._replace(format=call.weight.format._replace(outputs=outputs))
    product = _linear_product(plan, weight, call.x.shape[0], _Operand.of(call, weight, gpu), {}, gpu)
    if len(calls) == 1:
        return [product.parts(product.read(call.x), call.x, call.bias)]
    if type(product) is _Gemm and can_share_input(calls):
        return product.joined_parts(calls)
    return [launch_projections(plan, [call], gpu)[0] for call in calls]


def _config(choices: int, weight: PackedWeight, x: _Operand, settings: Settings, gpu: Gpu) -> LinearConfig:
    return linear_config(choices, weight, x.dtype, x.can_prescale(weight), settings, gpu)


def moe_tokens(call: MoeCall) -> int:
    choices = min(_FLOATS_AT_ONCE // max(call.w1.format.outputs, call.w2.format.outputs), _CHOICES_AT_ONCE)
    top: int = call.topk_ids.shape[-1]
    return max(choices // top, 1)


def launch_moe(plan: Plan, call: MoeCall, settings: Settings, out: Buffer, gpu: Gpu) -> None:
    choices = call.topk_ids.numel()
    products = [
        (weight, _Operand.of(call, weight, gpu, gated)) for weight, gated in ((call.w1, False), (call.w2, True))
    ]
    block_m = min(_config(choices, *each, settings, gpu).block_m for each in products)  # they share tiles
    up, down = (
        _Gemm(
            plan,
            weight,
            choices,
            x,
            _config(choices, weight, x, {**settings, "block_m": block_m}, gpu),
            gpu,
            routed=True,
        )
        for weight, x in products
    )

    weights = plan.contiguous(call.topk_weights)
    routes, tiles = _routing.launch_routing(plan, call.topk_ids, call.w1.format.experts, block_m, gpu)
    gate_and_up = up.parts(up.prepare(call.x, routes), tiles, call.bias1)
    parts = down.parts(down.prepare(gate_and_up, routes, gating_of(call)), tiles, call.bias2)
    _reduce.launch_reduce(plan, parts, routes, weights, None, out, gpu)
