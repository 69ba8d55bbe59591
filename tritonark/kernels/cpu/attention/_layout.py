"""What the parts of the prefill kernel share: its variant, its scratch memory and its work item.

Queries lie across vector lanes, so the kernel computes S^T = K Q^T and O^T = V^T P^T. Softmax then needs no sums
across lanes. A panel is the queries of one register tile. A block is the panels that share one unpacking of K and V.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.common._sizes import round_up
from tritonark.kernels._recipe import MEAN_BLOCK
from tritonark.kernels.cpu._products import AMX_BLOCK, AMX_WORDS, BFLOATS, FLOATS, per_word
from tritonark.kernels.cpu._rows import PITCH, WIDE_PITCH, Rows
from tritonark.kernels.cpu._vectors import align_up
from tritonark.kernels.cpu.attention._problem import Sequence
from tritonark.kernels.cpu.attention._smoothing import Statistics

MEAN_ROWS = tl.constexpr(4)  # means of Q multiplied with K at once


@dataclass(frozen=True)
class Meta:
    """One compiled variant."""

    lanes: int
    amx: bool
    qk: int  # the encoding of Q and K
    pv: int  # the encoding of P and V
    short_pv: bool  # tiles that allow it take SHORTS instead: see _int16_pv.py
    scaled: bool  # Q and K are integers with scales
    smoothed: bool  # they come from our quantizer, with an LSE shift
    corrected: bool  # and with means of Q and one key's exact score
    masked: bool
    int8_pv: bool  # see _int8_pv.py
    extended: bool  # for calls that have anything of _extras.py, or heads too wide for PITCH
    is_narrow: bool = False  # for the panels of one vector that end a block: see `narrow_start`

    @property
    def vectors(self) -> int:
        return 1 if self.is_narrow else 4 if self.lanes == 16 else 2

    @property
    def pitch(self) -> int:
        """Words between rows of Q, K or V in scratch memory."""
        return int((WIDE_PITCH if self.extended else PITCH).value)

    @property
    def narrow(self) -> Meta:
        return replace(self, is_narrow=True)

    @property
    def has_narrow(self) -> bool:
        """Few queries are never quantized, and only with few does a part-filled panel matter."""
        return not (self.scaled or self.int8_pv or self.amx or self.lanes == 4)

    @property
    def key_rows(self) -> int:
        """Keys in a register tile of scores."""
        return 8 if self.is_narrow else 4

    @property
    def panel(self) -> int:
        return self.vectors * self.lanes

    @property
    def integer_sums(self) -> bool:
        return self.qk not in (FLOATS.value, BFLOATS.value)

    @property
    def amx_qk(self) -> bool:
        return self.amx and self.qk != FLOATS.value

    @property
    def amx_pv(self) -> bool:
        return self.amx and self.pv != FLOATS.value

    @property
    def key_step(self) -> int:
        """A panel takes a tile's keys in multiples of this."""
        return int(AMX_BLOCK.value) * (1 + self.int8_pv) if self.amx else self.lanes

    @property
    def channel_step(self) -> int:
        """Channels are padded to a multiple of this, and then to whole vectors, which suits narrow panels too."""
        return replace(self, is_narrow=False).channel_rows

    @property
    def channel_rows(self) -> int:
        """Channels in a register tile of output."""
        return int(AMX_BLOCK.value) if self.amx_pv else 8 if self.is_narrow else 4 if self.lanes == 16 else 6


class Areas(NamedTuple):
    """Per-query areas hold the block's panels one after another. _splits.py needs `maxima` to `outputs` together."""

    queries: tl.tensor  # [panels, words, panel]
    query_scales: tl.tensor  # [queries], times the softmax scale
    query_offsets: tl.tensor  # int32 [queries]: what making K unsigned adds to each product
    exact_scores: tl.tensor  # [queries]
    lse_shifts: tl.tensor  # [queries]
    maxima: tl.tensor  # [queries]: the largest score so far
    totals: tl.tensor  # [queries]: the sum of e^(score - maximum) so far
    outputs: tl.tensor  # [panels, channels, panel]: the sum of e^(score - maximum) v so far
    means: tl.tensor  # [means of Q, pitch]
    k_tile: tl.tensor  # [tile, pitch]
    key_scales: tl.tensor  # [tile]
    corrections: tl.tensor  # [means of Q, PITCH]: each mean's score for each key of the tile
    v_tile: tl.tensor  # [the tile's words, pitch]
    value_scales: tl.tensor  # [tile], of integer V
    v_shorts: tl.tensor  # [the tile's pairs, pitch]
    channel_scales: tl.tensor  # [channels]: of the products with `v_shorts`
    transposed: tl.tensor  # AMX: `v_tile` as [channels, PITCH]
    products: tl.tensor  # AMX: int32 [channels, panel], of one tile of integer V
    scores: tl.tensor  # [tile, panel]; then the weights. `_tiles.py` borrows it
    bias: tl.tensor  # [panel, PITCH]


def area_sizes(meta: Meta, block_m: int, block_n: int, dim: int, value_dim: int) -> Areas:
    pitch, tile_pitch = meta.pitch, PITCH.value
    channels = round_up(round_up(value_dim, meta.channel_step), meta.lanes)
    means = round_up(block_m // MEAN_BLOCK.value, MEAN_ROWS.value) * meta.corrected
    return Areas(
        block_m * round_up(dim, 16),
        *(block_m,) * 6,
        outputs=block_m * channels,
        means=means * pitch,
        k_tile=block_n * pitch,
        key_scales=block_n,
        corrections=means * tile_pitch,
        v_tile=block_n * pitch,
        value_scales=block_n * meta.int8_pv,
        v_shorts=block_n // 2 * pitch * meta.short_pv,
        channel_scales=channels * meta.short_pv,
        transposed=channels * tile_pitch * meta.amx_pv,
        products=channels * meta.panel * (meta.amx_pv and meta.int8_pv),
        scores=block_n * max(meta.panel, MEAN_ROWS.value * meta.lanes),
        bias=meta.panel * tile_pitch * meta.masked,
    )


class Exact(NamedTuple):
    """The unquantized side of INT4 scores."""

    k: Rows
    dim: tl.tensor
    statistics: Statistics


class Block(NamedTuple):
    sequence: Sequence
    head: tl.tensor
    kv_head: tl.tensor
    first: tl.tensor  # query
    queries: tl.tensor


@triton.jit
def load_panel(source: tl.tensor, META: tl.constexpr) -> tl.tuple:
    return [tl.load(source + j * META.lanes + tl.arange(0, META.lanes)) for j in range(META.vectors)]


@triton.jit
def store_panel(target: tl.tensor, vectors: tl.tuple, META: tl.constexpr) -> None:
    for j in tl.static_range(len(vectors)):
        tl.store(target + j * META.lanes + tl.arange(0, META.lanes), vectors[j])


@triton.jit
def row_words(dim: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Words that a product runs over in a row of Q or K."""
    return align_up(tl.cdiv(dim, per_word(META.qk)), AMX_WORDS if META.amx_qk else 1)


@triton.jit
def panel_queries(areas: Areas, panel: tl.tensor, dim: tl.tensor, META: tl.constexpr) -> tl.tensor:
    """Where the panel that starts at the block's query `panel` has its queries."""
    return areas.queries + panel * align_up(row_words(dim, META), META.lanes)


@triton.jit
def padded_channels(value_dim: tl.tensor, META: tl.constexpr) -> tl.tensor:
    return align_up(align_up(value_dim, META.channel_step), META.lanes)


@triton.jit
def narrow_start(block: Block, META: tl.constexpr) -> tl.tensor:
    """The block's queries from here on lie in narrow panels, since they would leave a whole vector of one empty."""
    if META.has_narrow:
        start = align_up(block.queries, META.lanes) // META.panel * META.panel
    else:
        start = align_up(block.queries, META.panel)
    return start


@triton.jit
def panel_of(block: Block, query: tl.tensor, META: tl.constexpr) -> tl.tuple:
    """The first query and the width of the panel that holds `query`."""
    width = tl.where(query < narrow_start(block, META), META.panel, META.lanes) if META.has_narrow else META.panel
    return query // width * width, width
