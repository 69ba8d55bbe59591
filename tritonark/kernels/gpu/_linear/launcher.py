"""The steps of a linear or MoE call.

Linear: `staging.py` unless x can be read where it lies, `product.py`, and `summing.py` if the inputs were split.
MoE: `routing.py`, then staging and product for gate and up, the same for down, and summing.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark._calls import LinearRun, MoeCall
from tritonark._gpus import Gpu
from tritonark.kernels.gpu._config import LinearConfig, linear_config
from tritonark.kernels.gpu._launch import ALIGNMENT, Options, ceil_div
from tritonark.kernels.gpu._linear import product, staging, summing
from tritonark.kernels.gpu._linear.product import Activations
from tritonark.kernels.gpu._linear.routing import Routes, route, tile_count
from tritonark.kernels.gpu._tiles import describable, is_readable
from tritonark.weights._panels import Panels
from tritonark.weights._spans import SPAN, UNITS

_FLOATS_AT_ONCE = 1 << 27  # between an MoE's two products
_CHOICES_AT_ONCE = 1 << 16  # since each expert's program reads them all


class _Product:
    """The launches that multiply `rows` rows by a weight of one shape."""

    def __init__(
        self, weight: Panels, rows: int, dtype: torch.dtype, config: LinearConfig, gpu: Gpu, routed: bool, gated: bool
    ) -> None:
        self.gpu, self.choices, self.dtype, self.config, self.routed, self.gated = gpu, rows, dtype, config, routed, gated
        self.spans, self.block = ceil_div(weight.slots, SPAN), weight.block
        # Scales keep silu(gate) * up within float16's range.
        self.scaled = dtype == torch.int8 or (gated and dtype == torch.float16)
        self.row_tiles = tile_count(rows, len(weight.words), config.block_m) if routed else ceil_div(rows, config.block_m)
        self.rows = self.row_tiles * config.block_m if routed else rows
        self.splits = min(config.splits, self.spans)
        self.programs = self.splits * self.row_tiles * ceil_div(weight.outputs, config.block_n)
        self._launches = [self._variant(weight, biased) for biased in (False, True)]

    def _variant(self, weight: Panels, biased: bool) -> product.Kernel:
        config, gpu = self.config, self.gpu
        plan = product.Plan(
            block_m=config.block_m,
            block_n=config.block_n,
            block=self.block,
            depth=min(config.depth, self.block),
            scaled=self.scaled,
            routed=self.routed,
            biased=biased,
            even=weight.outputs % (ALIGNMENT // 2) == 0,
            stages=config.stages,
            described_w=bool(config.descriptors & 2),
            described_s=bool(config.descriptors & 4) and self.scaled,
            described=bool(config.descriptors & 1) and describable(weight.words[0].numel() // UNITS, 4 * weight.slots, gpu),
            nvidia=gpu.nvidia,
            unroll=config.unroll,
            magic=config.magic,
            pdl=config.pdl,
        )
        return product.product.on(gpu, plan, config.options)

    def stage(self, x: torch.Tensor, weight: Panels, routes: Routes) -> Activations:
        """From [token, input], or if gated from the parts of an earlier product."""
        width, ordered = self.spans * SPAN, weight.order is not None
        data = x.new_empty(self.rows, width, dtype=self.dtype)
        scale_pitch = self.row_tiles * self.config.block_m
        scales = x.new_empty(width // self.block, scale_pitch, dtype=torch.float32) if self.scaled else data
        target = Activations(data, width, scales, self.rows)
        *_, row_stride, input_stride = x.stride()
        even = not (ordered or input_stride != 1 or (row_stride | weight.inputs) * x.element_size() % ALIGNMENT)
        order, splits = weight.order if ordered else data, len(x) if self.gated else 1
        source = staging.Source(x, weight.inputs, row_stride, input_stride, splits, order, weight.slots)
        plan = staging.Plan(self.block if self.scaled else SPAN, self.scaled, ordered, self.routed, self.gated, even, self.config.pdl)
        staging.stage.on(self.gpu, plan, Options(pdl=self.config.pdl))(self.choices * ceil_div(width, staging.WIDTH.value), source, routes, target, scale_pitch)
        return target

    def into(self, out: torch.Tensor, x: Activations, weight: Panels, tiles: torch.Tensor, bias: torch.Tensor | None) -> None:
        weights = product.Weights(weight.words, weight.scales, weight.zeros, weight.outputs, self.spans)
        launch = self._launches[bias is not None]
        launch(self.programs, x, weights, tiles, self.row_tiles, self.splits, out if bias is None else bias, out)

    def parts(self, x: Activations, weight: Panels, tiles: torch.Tensor) -> torch.Tensor:
        parts = x.data.new_empty(self.splits, self.rows, weight.outputs, dtype=torch.float32)
        self.into(parts, x, weight, tiles, None)
        return parts


def _add_parts(parts: torch.Tensor, routes: Routes, extra: torch.Tensor | None, out: torch.Tensor, routed: bool, gpu: Gpu, pdl: int) -> None:
    splits, rows, outputs = parts.shape
    launch = summing.add_parts.on(gpu, summing.Plan(routed, extra is not None and not routed, pdl), Options(pdl=pdl))
    programs = out.numel() // outputs * ceil_div(outputs, summing.WIDTH.value)
    launch(programs, parts, splits, rows, outputs, routes, out if extra is None else extra, out)


def bind_linear(x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int], gpu: Gpu) -> LinearRun:
    rows, dtype = x.shape[:-1].numel(), torch.int8 if rounds else x.dtype
    config = linear_config(rows, 1, weight, dtype, settings, gpu)
    multiply = _Product(weight, rows, dtype, config, gpu, routed=False, gated=False)

    def run(x: torch.Tensor, weight: Panels, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        if not rows:
            return
        x, no_routes = x.reshape(rows, weight.inputs), Routes(out, out, 1, 1)
        bias = None if bias is None else bias.contiguous()
        if not rounds and weight.order is None and weight.inputs % SPAN == 0 and is_readable(x, gpu):
            activations = Activations(x, x.stride(0), x, rows)
        else:
            activations = multiply.stage(x, weight, no_routes)
        if multiply.splits == 1:
            multiply.into(out, activations, weight, out, bias)
        else:
            _add_parts(multiply.parts(activations, weight, out), no_routes, bias, out, False, gpu, config.pdl)

    return run


def launch_moe(call: MoeCall, settings: Mapping[str, int], out: torch.Tensor, gpu: Gpu) -> None:
    tokens, top = call.topk_ids.shape
    if not top:
        out.zero_()
        return
    step = max(1, min(_FLOATS_AT_ONCE // max(call.w1.outputs, call.w2.outputs), _CHOICES_AT_ONCE) // top)
    for first in range(0, tokens, step):
        *inputs, result = (rows if step >= tokens else rows[first : first + step] for rows in (*call[:3], out))
        _mix(MoeCall(*inputs, *call[3:]), settings, result, gpu)


def _mix(call: MoeCall, settings: Mapping[str, int], out: torch.Tensor, gpu: Gpu) -> None:
    x, topk_weights, topk_ids, rounds, w1, w2 = call
    choices, experts, dtype = topk_ids.numel(), len(w1.words), torch.int8 if rounds else x.dtype
    up, down = (
        _Product(w, choices, dtype, linear_config(choices, experts, w, dtype, settings, gpu), gpu, routed=True, gated=gated)
        for w, gated in ((w1, False), (w2, True))
    )
    routes = Routes(topk_ids.contiguous(), x.new_empty(choices, dtype=torch.int32), topk_ids.shape[1], experts)
    tiles = x.new_empty(up.row_tiles, 2, dtype=torch.int32)
    route.on(gpu, None)(experts, routes, choices, up.config.block_m, tiles, up.row_tiles)
    gate_and_up = up.parts(up.stage(x, w1, routes), w1, tiles)
    parts = down.parts(down.stage(gate_and_up, w2, routes), w2, tiles)
    _add_parts(parts, routes, topk_weights.contiguous(), out, True, gpu, up.config.pdl)
