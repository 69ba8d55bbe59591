"""The steps of a linear or MoE call.

Linear: `staging.py` unless x can be read where it lies, `gemm.py`, and `summing.py` if the inputs were split.
MoE: `routing.py`, then staging and product for gate and up, the same for down, and summing.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div
from tritonark.kernels._calls import LinearRun, MoeCall, MoeRun, in_pieces
from tritonark.kernels.gpu._config import LINEAR_SETTINGS, LinearConfig, check_settings, linear_config
from tritonark.kernels.gpu._launch import ALIGNMENT, Options
from tritonark.kernels.gpu._tiles import describable, is_readable
from tritonark.kernels.gpu.linear import _activations, _gemm, _reduce, _routing
from tritonark.kernels.gpu.linear._gemm import Activations
from tritonark.kernels.gpu.linear._routing import Routes
from tritonark.weights._k_tiles import K_TILE
from tritonark.weights._panels import Panels

_FLOATS_AT_ONCE = 1 << 27  # between an MoE's two products
_CHOICES_AT_ONCE = 1 << 16  # since each expert's program reads them all


def _is_scaled(dtype: torch.dtype, gated: bool) -> bool:
    """Whether prepared activations have scales. Gated float16 needs them, since silu(gate) * up could overflow."""
    return dtype == torch.int8 or (gated and dtype == torch.float16)


def _can_prescale(weight: Panels, dtype: torch.dtype, gated: bool) -> bool:
    return dtype == weight.scales.dtype != torch.float32 and not _is_scaled(dtype, gated)


class _Gemm:
    """The launches that multiply `choices` rows by weights of one shape and dtype."""

    def __init__(
        self,
        weight: Panels,
        choices: int,
        dtype: torch.dtype,
        config: LinearConfig,
        gpu: Gpu,
        *,
        routed: bool = False,
        gated: bool = False,
    ) -> None:
        self._gpu, self._choices, self._dtype, self._gated = gpu, choices, dtype, gated
        self._k_tiles = ceil_div(weight.slots, K_TILE)
        self._split_tiles = ceil_div(self._k_tiles, config.splits)
        self.splits = ceil_div(self._k_tiles, self._split_tiles)
        experts, block_m = len(weight.words), config.block_m
        self.row_tiles = _routing.tile_count(choices, experts, block_m) if routed else ceil_div(choices, block_m)
        self._rows = self.row_tiles * block_m if routed else choices
        self._programs = self.splits * self.row_tiles * ceil_div(weight.outputs, config.block_n)

        scaled, prescaled = _is_scaled(dtype, gated), bool(config.prescale) and _can_prescale(weight, dtype, gated)
        described = bool(config.descriptors) and describable(weight.words.shape[1:3].numel(), 4 * weight.slots, gpu)
        self.meta = _gemm.Meta(
            block_m=block_m,
            block_n=config.block_n,
            stages=config.stages,
            block=weight.block,
            depth=min(config.depth, weight.block),
            scaled=scaled,
            prescaled=prescaled,
            totaled=dtype == torch.int8 and (4 * block_m <= weight.block),
            overlapped=prescaled and gpu.nvidia and gpu.capability == 90 and config.warps >= 4,
            routed=routed,
            biased=False,
            even=weight.outputs % (ALIGNMENT // 2) == 0,
            x_described=described,
            units_described=described and not gpu.nvidia,
            nvidia=gpu.nvidia,
            early=gpu.launches_early,
        )
        # Started beside a busy prologue, programs crowd onto the multiprocessors that are free.
        early = gpu.launches_early and not (scaled and choices > 16)
        options = Options(config.warps, config.stages, config.registers, early, spread=early)
        self._plain = _gemm.gemm.on(gpu, self.meta, options)
        self._biased = _gemm.gemm.on(gpu, self.meta._replace(biased=True), options)

    def prepare(self, x: torch.Tensor, weight: Panels, routes: Routes) -> Activations:
        """From [token, input], or if gated from the parts of an earlier product."""
        meta, width, padded_rows = self.meta, self._k_tiles * K_TILE, self.row_tiles * self.meta.block_m
        data = x.new_empty(self._rows, width, dtype=self._dtype)
        scale_dtype = torch.int64 if meta.totaled else torch.float32
        scales = x.new_empty(width // meta.block, padded_rows, dtype=scale_dtype) if meta.scaled else data
        target = Activations(data, width, scales, self._rows)

        *_, row_stride, input_stride = x.stride()
        ordered, splits = weight.order is not None, x.shape[0] if self._gated else 1
        source = _activations.Source(
            x, weight.inputs, row_stride, input_stride, splits, weight.order if ordered else data, weight.slots
        )
        even = not ordered and input_stride == 1 and (row_stride | weight.inputs) * x.element_size() % ALIGNMENT == 0
        launch = _activations.prepare_activations.on(
            self._gpu,
            _activations.Meta(
                meta.block if meta.scaled else K_TILE, meta.scaled, ordered, meta.routed, self._gated, even, meta.early
            ),
            Options(early=meta.early),
        )
        launch(self._choices * ceil_div(width, _activations.WIDTH.value), source, routes, target, padded_rows)
        return target

    def into(
        self, out: torch.Tensor, x: Activations, weight: Panels, tiles: torch.Tensor, bias: torch.Tensor | None
    ) -> None:
        weights = _gemm.Weights(weight.words, weight.scales, weight.zeros, weight.outputs, self._k_tiles)
        launch, bias = (self._plain, out) if bias is None else (self._biased, bias)
        launch(self._programs, x, weights, tiles, self.row_tiles, self._split_tiles, bias, out)

    def parts(self, x: Activations, weight: Panels, tiles: torch.Tensor) -> torch.Tensor:
        parts = x.data.new_empty(self.splits, self._rows, weight.outputs, dtype=torch.float32)
        self.into(parts, x, weight, tiles, None)
        return parts


def bind_linear(x: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int], gpu: Gpu) -> LinearRun:
    rows, dtype = x.shape[:-1].numel(), torch.int8 if rounds else x.dtype
    multiply = _Gemm(weight, rows, dtype, _config(rows, weight, dtype, settings, gpu), gpu)
    may_read_in_place = not rounds and weight.inputs % K_TILE == 0

    def run(x: torch.Tensor, weight: Panels, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        if not rows:
            return
        x, no_routes = x if x.ndim == 2 else x.reshape(rows, weight.inputs), Routes(out, out, 1, 1)
        bias = None if bias is None else bias.contiguous()
        if may_read_in_place and weight.order is None and is_readable(x, gpu):
            activations = Activations(x, x.stride(0), x, rows)
        else:
            activations = multiply.prepare(x, weight, no_routes)
        if multiply.splits == 1:
            multiply.into(out, activations, weight, out, bias)
        else:
            _reduce.launch_sum(multiply.parts(activations, weight, out), no_routes, None, bias, out, gpu)

    return run


def _config(
    choices: int, weight: Panels, dtype: torch.dtype, settings: Mapping[str, int], gpu: Gpu, gated: bool = False
) -> LinearConfig:
    return linear_config(choices, weight, dtype, _can_prescale(weight, dtype, gated), settings, gpu)


def bind_moe(call: MoeCall, settings: Mapping[str, int], gpu: Gpu) -> MoeRun:
    check_settings(settings, LINEAR_SETTINGS)
    if not call.topk_ids.numel():
        return _choose_nothing
    step = min(_FLOATS_AT_ONCE // max(call.w1.outputs, call.w2.outputs), _CHOICES_AT_ONCE) // call.topk_ids.shape[1]
    return in_pieces(call, max(step, 1), lambda piece: _bind_piece(piece, settings, gpu))


def _choose_nothing(_call: MoeCall, out: torch.Tensor) -> None:
    out.zero_()


def _bind_piece(like: MoeCall, settings: Mapping[str, int], gpu: Gpu) -> MoeRun:
    choices, experts, dtype = like.topk_ids.numel(), len(like.w1.words), torch.int8 if like.rounds else like.x.dtype
    products = ((like.w1, False), (like.w2, True))
    block_m = min(_config(choices, w, dtype, settings, gpu, gated).block_m for w, gated in products)  # they share tiles
    first, second = (_config(choices, w, dtype, {**settings, "block_m": block_m}, gpu, gated) for w, gated in products)
    up = _Gemm(like.w1, choices, dtype, first, gpu, routed=True)
    down = _Gemm(like.w2, choices, dtype, second, gpu, routed=True, gated=True)

    def run(call: MoeCall, out: torch.Tensor) -> None:
        x, topk_weights, topk_ids, _, w1, w2 = call
        routes, tiles = _routing.launch_routing(topk_ids, experts, block_m, gpu)
        gate_and_up = up.parts(up.prepare(x, w1, routes), w1, tiles)
        parts = down.parts(down.prepare(gate_and_up, w2, routes), w2, tiles)
        _reduce.launch_sum(parts, routes, topk_weights.contiguous(), None, out, gpu)

    return run
