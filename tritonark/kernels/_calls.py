"""What a validated call hands to a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from tritonark.weights._panels import Panels

MAX_HEAD_DIM = 256
DECODE_QUERIES = 16  # a sequence with at most this many queries is not quantized
UNLIMITED = 1 << 60  # a side of the band that hides nothing


class AttentionCall(NamedTuple):
    """Tensors are [batch, head, row, channel] views. Packed sequences lie end to end in a batch of one.

    Query i sees keys `i + shift - left` to `i + shift + right`, where `shift` is keys - queries if `bottom_right`,
    else 0, and of those only the ones that `mask` allows.
    """

    q: torch.Tensor  # floats; or int8, or nibbles in uint8, when there are scales
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None  # broadcasts to [batch, query head, query, key]
    max_queries: int  # in one sequence
    max_keys: int
    scale: float
    left: int
    right: int
    align: str | None
    bits: int = 0  # 8 or 4 to quantize floating-point q and k
    smooth_k: bool = False
    q_scale: torch.Tensor | None = None  # float32 [batch, head, ceil(rows / block_size)]
    k_scale: torch.Tensor | None = None
    block_size: int = 1
    offsets: torch.Tensor | None = None  # int64 [2, sequences + 1]: where each sequence's queries and keys start
    fp8: bool = False  # for P.V

    @property
    def bottom_right(self) -> bool:
        return self.align == "bottom_right"


# Takes q, k, v, the mask, the output and the LSE. Only their addresses are read.
AttentionRun = Callable[..., None]


def needs_equal_lengths(call: AttentionCall) -> bool:
    """Whether the call is causal or windowed, and does not say where its diagonal lies."""
    return call.align is None and min(call.left, call.right) < UNLIMITED


def head_dim(x: torch.Tensor) -> int:
    """Elements in a row, counting two to a byte of packed nibbles."""
    return x.shape[-1] * (2 if x.dtype == torch.uint8 else 1)


# The fields of Panels as arguments of an op, given a prefix for their names.
PANELS_SCHEMA = (
    "Tensor {0}_words, Tensor {0}_scales, Tensor {0}_zeros, Tensor? {0}_order, SymInt {0}_outputs, SymInt {0}_inputs, "
    "SymInt {0}_slots, SymInt {0}_block, SymInt {0}_layout"
)


# Takes x, the weight, the bias and a contiguous output to fill.
LinearRun = Callable[[torch.Tensor, Panels, torch.Tensor | None, torch.Tensor], None]


class MoeCall(NamedTuple):
    """A checked call of `fused_moe`. Backends get it flattened."""

    x: torch.Tensor  # [tokens, H]
    topk_weights: torch.Tensor  # [tokens, k]
    topk_ids: torch.Tensor  # [tokens, k]
    rounds: bool  # W4A8
    w1: Panels
    w2: Panels

    def flattened(self) -> MoeCall:
        if self.x.ndim == 2:
            return self
        x, weights, ids = (rows[None].flatten(0, -2) for rows in self[:3])
        return MoeCall(x, weights, ids, *self[3:])


# Takes the call, and a contiguous output to fill.
MoeRun = Callable[[MoeCall, torch.Tensor], None]


def in_pieces(call: MoeCall, step: int, bind: Callable[[MoeCall], MoeRun]) -> MoeRun:
    """Bounds a long call's intermediate results, by taking `step` tokens at a time."""
    if call.x.shape[0] <= step:
        return bind(call)

    def run(call: MoeCall, out: torch.Tensor) -> None:
        for x, weights, ids, result in zip(*(whole.split(step) for whole in (*call[:3], out)), strict=True):
            piece = MoeCall(x, weights, ids, *call[3:])
            bind(piece)(piece, result)

    return run
