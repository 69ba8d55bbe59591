"""The steps of a linear or MoE call.

Linear: one launch of `_gemm.py`.
MoE: routing, the GEMM for gate and up, the GEMM for down, which applies the gate as it reads, and the weighted sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, largest, round_up, smallest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._calls import LinearCall, MoeCall
from tritonark.kernels._gating import Gating, gating_of
from tritonark.kernels._plan import Plan
from tritonark.kernels._space import Settings
from tritonark.kernels.cpu._config import LinearConfig
from tritonark.kernels.cpu._launch import LINE_WORDS, program_count
from tritonark.kernels.cpu._products import AMX_BLOCK, BFLOATS, FLOATS, integer_encoding, per_word
from tritonark.kernels.cpu.linear import _experts, _layout
from tritonark.kernels.cpu.linear._gemm import gemm
from tritonark.kernels.cpu.linear._layout import DTYPE_CODES, Meta, Result, Routing, Sizes, Source, Weights
from tritonark.weights._packed import PackedWeight
from tritonark.weights._panels import CHUNK, PANEL

_WORDS_AT_ONCE = 1 << 26  # of an MoE's intermediate results
_UNITS_PER_THREAD = 2
_SLICE_STEP = 8  # rows: whole tiles of every GEMV, whose sums depend on the tile that a row lies in
_NO_ROUTING = Routing(*[Buffer.null(torch.int64)] * 4)


def _untyped(x: Buffer) -> tuple[Buffer, int]:
    return x.pointer(torch.uint8), DTYPE_CODES[x.dtype]


class _Gemm(NamedTuple):
    """All of a launch that follows from sizes and dtypes."""

    weight: PackedWeight
    meta: Meta
    sizes: Sizes
    programs: int
    isa: Isa

    @classmethod
    def of(cls, rows: int, weight: PackedWeight, config: LinearConfig, rounds: bool, isa: Isa) -> _Gemm:
        outputs, slots, block = weight.format.outputs, weight.format.slots, weight.format.block
        if rounds:
            encoding = integer_encoding(4, isa)
        else:
            # Intel's vector unit multiplies bfloat16 no faster than float32, so there it pays only on the matrix unit.
            pays = config.bfloat16 and (not isa.amx or rows > weight.format.experts * config.stream_rows)
            encoding = (BFLOATS if pays else FLOATS).value
        meta = Meta(isa.lanes, isa.amx and encoding != FLOATS.value, encoding, rounds, weight.format.is_mxfp4)

        height = AMX_BLOCK.value if meta.amx else _layout.tiles_for(meta, True)[0].rows
        batch_rows = smallest(rows, round_up(ceil_div(rows, ceil_div(rows, config.block_m)), height))
        units = largest(ceil_div(rows, batch_rows), smallest(rows, weight.format.experts)) * ceil_div(outputs, PANEL)
        slices = ceil_div(_UNITS_PER_THREAD * torch.get_num_threads(), largest(units, 1))
        slice_rows = round_up(ceil_div(batch_rows, slices), AMX_BLOCK.value if meta.amx else _SLICE_STEP)
        programs = program_count(units * ceil_div(batch_rows, slice_rows), (rows + 3) * (outputs * slots) // 16)

        k_tile, spare, panels = _layout.K_TILE.value, _layout.SPARE_ROWS.value, config.block_n // PANEL
        factors = (ceil_div(slots, k_tile * per_word(encoding)) * rows + spare) * k_tile
        own = factors + round_up((rows + 1) * 2 * ceil_div(slots, block), LINE_WORDS)
        own_words = _layout.FIXED_WORDS.value + largest(panels * PANEL * (batch_rows + 1), 2 * (slots + CHUNK))
        shift = block.bit_length() - 1
        tiling = batch_rows, slice_rows, panels, config.stream_rows
        sizes = Sizes(rows, outputs, slots, shift, *tiling, factors, own, own_words)
        return cls(weight, meta, sizes, programs, isa)

    @property
    def words(self) -> int:
        """Of scratch."""
        words: int = self.sizes.own + self.programs * self.sizes.own_words
        return words

    def launch(self, plan: Plan, x: Buffer, gating: Gating, bias: Buffer | None, routing: Routing, out: Buffer) -> None:
        with plan.temporary_scratch():
            self.launch_in(plan, plan.empty(self.words), x, gating, bias, routing, out)

    def launch_in(
        self, plan: Plan, memory: Buffer, x: Buffer, gating: Gating, bias: Buffer | None, routing: Routing, out: Buffer
    ) -> None:
        weight, sizes = self.weight, self.sizes
        source = Source(*_untyped(x), weight.format.inputs, x.shape[1], gating)
        weights = Weights(
            weight.words, *_untyped(weight.scales), weight.zeros, weight.order or Buffer.null(torch.int32)
        )
        result = Result(
            memory, *_untyped(out), *_untyped(plan.contiguous(bias) if bias else Buffer.null(torch.float32))
        )
        arguments = source, weights, result, routing, sizes
        gemm.launch(plan, self.programs, arguments, (self.meta,), self.isa, 2, overlaps=not sizes.encodes)


def launch_joined(plan: Plan, calls: Sequence[LinearCall], outs: Sequence[Buffer], isa: Isa) -> None:
    """For calls that `can_share_input`. The first encodes it, and no thread waits between one and the next."""
    x, rounds = calls[0].x, calls[0].rounds
    config = LinearConfig.of({}, isa, x.dtype, rounds)
    products = [_Gemm.of(x.shape[0], call.weight, config, rounds, isa) for call in calls]
    programs = smallest(torch.get_num_threads(), sum(product.programs for product in products))
    with plan.temporary_scratch():
        memory = plan.empty(products[0]._replace(programs=programs).words)
        for index, (call, product, out) in enumerate(zip(calls, products, outs, strict=True)):
            product = product._replace(programs=programs, sizes=product.sizes._replace(encodes=int(index == 0)))
            product.launch_in(plan, memory, x, Gating(), call.bias, _NO_ROUTING, out)


def launch_linear(plan: Plan, call: LinearCall, settings: Settings, out: Buffer, isa: Isa) -> None:
    config = LinearConfig.of(settings, isa, call.x.dtype, call.rounds)
    product = _Gemm.of(call.x.shape[0], call.weight, config, call.rounds, isa)
    product.launch(plan, plan.contiguous(call.x), Gating(), call.bias, _NO_ROUTING, out)


def moe_tokens(call: MoeCall) -> int:
    words_per_token: int = call.topk_ids.shape[-1] * 2 * (call.w1.format.outputs + call.w2.format.outputs)
    return max(1, _WORDS_AT_ONCE // words_per_token)


def launch_moe(plan: Plan, call: MoeCall, settings: Settings, out: Buffer, isa: Isa) -> None:
    x, weights = plan.contiguous(call.x), plan.contiguous(call.topk_weights)
    rows, config = call.topk_ids.numel(), LinearConfig.of(settings, isa, x.dtype, call.rounds)
    up, down = (_Gemm.of(rows, weight, config, call.rounds, isa) for weight in (call.w1, call.w2))
    gates, downs = (plan.empty(rows, weight.format.outputs) for weight in (call.w1, call.w2))

    batch_rows = smallest(up.sizes.batch_rows, down.sizes.batch_rows)
    choices, routing = _experts.route(plan, call.topk_ids, call.w1.format.experts, batch_rows, isa)
    up.launch(plan, x, Gating(), call.bias1, routing, gates)
    down.launch(plan, gates, gating_of(call), call.bias2, routing, downs)
    _experts.combine(plan, downs, weights, choices, out, isa)
