"""What every linear kernel is given: activations, and weights in the K tiles of weights/_k_tiles.py."""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from tritonark.weights import _k_tiles, _panels

K_TILE = tl.constexpr(_k_tiles.K_TILE)
UNITS = tl.constexpr(_k_tiles.UNITS)
PANEL = tl.constexpr(_panels.PANEL)


class Weights(NamedTuple):
    units: tl.tensor
    scales: tl.tensor
    zeros: tl.tensor
    outputs: tl.tensor
    k_tiles: tl.tensor


class Activations(NamedTuple):
    data: tl.tensor
    pitch: tl.tensor
    scales: tl.tensor
    rows: tl.tensor


@triton.jit
def padded_outputs(weights: Weights) -> tl.tensor:
    return tl.cdiv(weights.outputs.to(tl.int32), PANEL) * PANEL


@triton.jit
def block_terms(zeros: tl.tensor, scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Loads a column of each: words with the zero point in their lowest four bits, and float32 scales."""
    words = tl.load(zeros)[:, None]
    if scales.dtype.element_ty == tl.float32:
        return words, tl.load(scales)[:, None]
    else:
        return words, (words & ~15).to(tl.float32, bitcast=True)
