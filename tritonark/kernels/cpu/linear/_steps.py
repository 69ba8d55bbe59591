"""Sizes and launches the linear kernel. Small models decode at the speed of this file, so it does little per call."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, round_up
from tritonark.kernels._calls import LinearRun
from tritonark.kernels.cpu._config import LinearConfig
from tritonark.kernels.cpu._launch import LINE_WORDS, Launch, borrow_scratch, program_count
from tritonark.kernels.cpu._products import AMX_BLOCK, BFLOATS, FLOATS, integer_encoding, per_word
from tritonark.kernels.cpu.linear import _layout
from tritonark.kernels.cpu.linear._gemm import gemm
from tritonark.kernels.cpu.linear._layout import DTYPE_CODES, Meta, Routing, Sizes
from tritonark.weights._panels import CHUNK, PANEL, Panels

_NO_ROUTING = Routing(0, 0, 0, 0)
_NO_BIAS = (0, 0)


class Prepared(NamedTuple):
    """All of a launch that follows from sizes and dtypes."""

    launch: Launch
    programs: int
    words: int  # of scratch memory
    sizes: Sizes

    def run(
        self, source: tuple[int, ...], weight: Panels, bias: torch.Tensor | None, out: torch.Tensor, routing: Routing
    ) -> None:
        """`source` holds the fields of a Source. The tensors are contiguous."""
        launch, programs, words, sizes = self
        values, scales, zeros, order = weight.words, weight.scales, weight.zeros, weight.order
        memory, order_address = borrow_scratch(words), 0 if order is None else order.data_ptr()
        weights = (values.data_ptr(), scales.data_ptr(), DTYPE_CODES[scales.dtype], zeros.data_ptr(), order_address)
        result = (memory.data_ptr(), out.data_ptr(), DTYPE_CODES[out.dtype])
        biases = _NO_BIAS if bias is None else (bias.data_ptr(), DTYPE_CODES[bias.dtype])
        launch(programs, 2, source + weights + result + biases + routing + sizes)


@functools.lru_cache(maxsize=4096)
def prepare(
    rows: int,
    experts: int,
    shape: tuple[int, ...],  # the numbers in Panels
    dtype: torch.dtype,
    rounds: bool,
    settings: tuple[tuple[str, int], ...],
    isa: Isa,
    threads: int,  # only a key: `program_count` asks for itself
) -> Prepared:
    outputs, _, slots, block, _ = shape
    config = LinearConfig.of(dict(settings), isa, dtype, rounds)
    if rounds:
        encoding = integer_encoding(4, isa)
    else:
        # Intel's vector unit multiplies bfloat16 no faster than float32, so there it pays only on the matrix unit.
        pays = not isa.amx or rows > experts * config.stream_rows
        encoding = (BFLOATS if config.bfloat16 and pays else FLOATS).value
    meta = Meta(isa.lanes, isa.amx and encoding != FLOATS.value, encoding, rounds)

    height = AMX_BLOCK.value if meta.amx else _layout.tiles_for(meta, True)[0].rows
    batch_rows = min(rows, round_up(ceil_div(rows, ceil_div(rows, config.block_m)), height))
    block_panels = config.block_n // PANEL
    units = max(ceil_div(rows, batch_rows), min(rows, experts)) * ceil_div(outputs, PANEL)
    programs = program_count(units, (rows + 3) * outputs * slots // 16)

    k_tile, spare = _layout.K_TILE.value, _layout.SPARE_ROWS.value
    factors = (ceil_div(slots, k_tile * per_word(encoding)) * rows + spare) * k_tile
    own = factors + round_up(2 * (rows + 1) * ceil_div(slots, block), LINE_WORDS)
    own_words = _layout.FIXED_WORDS.value + max(block_panels * (batch_rows + 1) * PANEL, 2 * (slots + CHUNK))
    shift = block.bit_length() - 1
    sizes = Sizes(rows, outputs, slots, shift, batch_rows, block_panels, config.stream_rows, factors, own, own_words)
    return Prepared(gemm.bind((meta,), isa), programs, own + programs * own_words, sizes)


def bind_linear(like: torch.Tensor, weight: Panels, rounds: bool, settings: Mapping[str, int], isa: Isa) -> LinearRun:
    inputs, dtype_code = like.shape[-1], DTYPE_CODES[like.dtype]
    rows, threads = like.numel() // inputs, torch.get_num_threads()
    prepared = prepare(max(rows, 1), 1, weight[4:], like.dtype, rounds, tuple(settings.items()), isa, threads)

    def run(x: torch.Tensor, weight: Panels, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        x, bias = x.contiguous(), None if bias is None else bias.contiguous()
        prepared.run((x.data_ptr(), dtype_code, inputs, False), weight, bias, out, _NO_ROUTING)

    return run if rows else lambda *_: None
