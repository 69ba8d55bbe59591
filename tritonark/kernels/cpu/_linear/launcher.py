"""Sizes and launches the linear kernel. Small models decode at the speed of this file, so it does little per call."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from tritonark._isa import Isa
from tritonark.kernels.cpu._config import LinearConfig
from tritonark.kernels.cpu._launch import Launch, borrow_scratch, ceil_div, program_count, round_up
from tritonark.kernels.cpu._linear import layout
from tritonark.kernels.cpu._linear.kernel import linear
from tritonark.kernels.cpu._linear.layout import KINDS, Plan, Routing, Sizes
from tritonark.kernels.cpu._products import AMX_BLOCK, BFLOATS, FLOATS, integer_encoding, per_word
from tritonark.kernels.cpu._rows import contiguous_rows
from tritonark.weights._panels import CHUNK, PANEL, Panels

_NO_ROUTING = Routing(0, 0, 0, 0)
NO_BIAS = (0, layout.ABSENT.value)
_LINE = 16  # words


class Prepared(NamedTuple):
    """All of a launch that follows from sizes and dtypes."""

    launch: Launch
    programs: int
    words: int  # of scratch memory
    sizes: Sizes

    def run(
        self, source: tuple[int, ...], weight: Panels, bias: tuple[int, int], out: torch.Tensor, routing: Routing
    ) -> None:
        """`source` holds the fields of a Source, and `bias` an address and a kind."""
        launch, programs, words, sizes = self
        values, scales, zeros, order, _, _, _ = weight
        memory, order_address = borrow_scratch(words), 0 if order is None else order.data_ptr()
        weights = (values.data_ptr(), scales.data_ptr(), KINDS[scales.dtype], zeros.data_ptr(), order_address)
        result = (out.data_ptr(), KINDS[out.dtype], bias[0], bias[1], memory.data_ptr())
        launch(programs, 2, source + weights + result + routing + sizes)


@functools.lru_cache(maxsize=4096)
def prepare(
    rows: int,
    experts: int,
    shape: tuple[int, int, int],  # outputs, slots, block
    dtype: torch.dtype,
    rounds: bool,
    settings: tuple[tuple[str, int], ...],
    isa: Isa,
    threads: int,  # only a key: `program_count` asks for itself
) -> Prepared:
    outputs, slots, block = shape
    config = LinearConfig.of(dict(settings), isa, rounds)
    if rounds:
        encoding = integer_encoding(4, isa)
    else:
        bfloat16 = isa.bf16 and config.bfloat16 and dtype == torch.bfloat16 and rows > experts * config.stream_rows
        encoding = (BFLOATS if bfloat16 else FLOATS).value
    plan = Plan(isa.lanes, isa.amx and encoding != FLOATS.value, encoding, rounds)

    height = AMX_BLOCK.value if plan.amx else layout.tiles_for(plan, True)[0].rows
    batch_rows = min(rows, round_up(ceil_div(rows, ceil_div(rows, config.block_m)), height))
    span = config.block_n // PANEL
    units = max(ceil_div(rows, batch_rows), min(rows, experts)) * ceil_div(outputs, PANEL)
    programs = program_count(units, (rows + 3) * outputs * slots // 16)

    slab, spare = layout.SLAB.value, layout.SPARE_ROWS.value
    factors = (ceil_div(slots, slab * per_word(encoding)) * rows + spare) * slab
    own = factors + round_up(2 * (rows + 1) * ceil_div(slots, block), _LINE)
    own_words = layout.FIXED_WORDS.value + max(span * (batch_rows + 1) * PANEL, 2 * (slots + CHUNK))
    shift = block.bit_length() - 1
    sizes = Sizes(rows, outputs, slots, shift, batch_rows, span, config.stream_rows, factors, own, own_words)
    return Prepared(linear.bind((plan,), isa), programs, own + programs * own_words, sizes)


def source_of(x: torch.Tensor) -> tuple[int, ...]:
    """`x` is [tokens, inputs], with contiguous rows."""
    return x.data_ptr(), KINDS[x.dtype], x.stride(0), x.shape[1], 0


def launch_linear(
    x: torch.Tensor,
    weight: Panels,
    bias: torch.Tensor | None,
    rounds: bool,
    settings: Mapping[str, int],
    out: torch.Tensor,
    isa: Isa,
) -> None:
    inputs, dtype = x.shape[-1], x.dtype
    rows = x.numel() // inputs
    if x.is_contiguous():
        source: tuple[int, ...] = (x.data_ptr(), KINDS[dtype], inputs, inputs, 0)
    else:
        source = source_of(x := contiguous_rows(x.reshape(rows, inputs)))
    biases = NO_BIAS if bias is None else ((bias := bias.contiguous()).data_ptr(), KINDS[bias.dtype])
    pairs = tuple(settings.items()) if settings else ()
    launch = prepare(rows or 1, 1, weight[4:], dtype, rounds, pairs, isa, torch.get_num_threads())
    if rows:
        launch.run(source, weight, biases, out, _NO_ROUTING)
