"""Each op's call as one frozen record, which is all that its checks, its PyTorch op and the backends are given.

A field's annotation says what it is: a `Tensor`, a `Length`, a weight, or else an option. plans/_op.py derives the
call's description from that, and plans/_registration.py the schema of its PyTorch op. Exported graphs hold those
schemas, so a new field goes last, with a default that means what its absence meant. Options are checked values of
exactly their annotated type.
"""

from __future__ import annotations

from typing import Annotated, Any, NamedTuple

import torch

from tritonark.weights._packed import PackedWeight

MAX_HEAD_DIM = 576
MASK_STEP = 64  # the sides of a block mask's blocks are multiples of this
DECODE_QUERIES = 16  # a sequence with at most this many queries is not quantized
KEYS_STEP = 256  # a paged call's `max_keys` is a multiple of this, so that a growing cache seldom changes the call
UNLIMITED = 1 << 60  # a side of the band that hides nothing

# While a plan is bound, a tensor is a `Buffer` and a length a `Symbol`.
Tensor = Annotated[Any, "Tensor"]
OptionalTensor = Annotated[Any, "Tensor?"]
Length = Annotated[int, "SymInt"]
Config = tuple[tuple[str, int], ...]  # the user's own tile settings


class AttentionCall(NamedTuple):
    """Backends get it `canonical`: tensors are [batch, head, row, channel], and the scale and the lengths are set.

    Packed sequences lie end to end in a batch of one. Query i sees keys `i + shift - left` to `i + shift + right`,
    where `shift` is keys - queries if `bottom_right`, else 0, and of those only the ones that both masks allow.
    A score is scaled, then capped, and then `mask` is added to it.
    """

    q: Tensor  # floats; or int8, or nibbles in uint8, when there are scales
    k: Tensor
    v: Tensor
    mask: OptionalTensor = None  # broadcasts to [batch, query head, query, key]
    max_queries: Length = 0  # in one sequence; only a packed call need state these
    max_keys: Length = 0
    scale: float | None = None
    left: int = UNLIMITED
    right: int = UNLIMITED
    align: str | None = None
    bits: int = 0  # 8 or 4 to quantize floating-point q and k
    smooth_k: bool = False
    q_scale: OptionalTensor = None  # float32 [batch, head, ceil(rows / block_size)], perhaps with a last axis of 1
    k_scale: OptionalTensor = None
    block_size: int = 1
    offsets: OptionalTensor = None  # int64 [2, sequences + 1]: where each sequence's queries and keys start
    rows_first: bool = False  # an "HND" output lies in memory as an "NHD" one does
    config: Config = ()
    fp8: bool = False  # for P.V
    layout: str = "HND"  # of q, k, v and the output
    decode_queries: Length = 0  # where the host reads offsets: the most queries of a sequence that decodes
    int8_pv: bool = False
    softcap: float | None = None  # scores become softcap * tanh(scores / softcap)
    sinks: OptionalTensor = None  # [query head]: one more score in each row's softmax, with no value
    # Bool, and broadcasts to [sequence, query head, block of queries, block of keys]. Blocks are counted from each
    # sequence's first query and key. A packed call has blocks for `max_queries` and `max_keys`.
    block_mask: OptionalTensor = None
    block_queries: int = 128
    block_keys: int = 64

    @property
    def bottom_right(self) -> bool:
        return self.align == "bottom_right"

    @property
    def needs_equal_lengths(self) -> bool:
        """Whether it is causal or windowed, and does not say where its diagonal lies."""
        return self.align is None and min(self.left, self.right) < UNLIMITED


def canonical(call: AttentionCall) -> AttentionCall:
    q, k, v = [x if call.layout == "HND" else x.transpose(1, 2) for x in (call.q, call.k, call.v)]
    queries, keys = (q.shape[2], k.shape[2]) if call.offsets is None else (call.max_queries, call.max_keys)
    scale = float(head_dim(q) ** -0.5) if call.scale is None else call.scale
    return call._replace(q=q, k=k, v=v, max_queries=queries, max_keys=keys, scale=scale, layout="HND")


def head_dim(x: Tensor) -> int:
    """Elements in a row, counting two to a byte of packed nibbles."""
    width: int = x.shape[-1]
    return width * (2 if x.dtype == torch.uint8 else 1)


class PagedCall(NamedTuple):
    """Attention on a paged cache. kernels/_pages.py describes its tensors. The band is aligned bottom right."""

    q: Tensor  # [row, head, channel]
    block_table: Tensor  # [sequence, page]
    seqlens: Tensor
    cu_seqlens_q: OptionalTensor  # else each sequence has one row
    k_pages: Tensor
    v_pages: Tensor
    k_scales: OptionalTensor
    v_scales: OptionalTensor
    k_mean: OptionalTensor
    k_bits: int  # 0 for floats
    v_bits: int
    value_dim: int
    max_queries: Length
    scale: float
    left: int = UNLIMITED
    right: int = UNLIMITED
    softcap: float | None = None
    sinks: OptionalTensor = None
    key_mask: OptionalTensor = None  # bool [sequence, key]; False for padding
    max_keys: Length = 0  # where the host reads the lengths: the most that one sequence's queries see


class WriteCall(NamedTuple):
    k: Tensor  # [token, head, channel]
    v: Tensor
    slots: Tensor
    k_pages: Tensor
    v_pages: Tensor
    k_scales: OptionalTensor
    v_scales: OptionalTensor
    k_mean: OptionalTensor
    k_bits: int
    v_bits: int


class QuantizeCall(NamedTuple):
    x: Tensor  # [batch, head, row, channel]
    bits: int
    block_size: int
    rows_first: bool


class NibbleCall(NamedTuple):
    x: Tensor
    pack: bool


class LinearCall(NamedTuple):
    x: Tensor  # [..., K]
    bias: OptionalTensor
    rounds: bool  # W4A8
    config: Config
    weight: PackedWeight


class MoeCall(NamedTuple):
    """Backends get the tokens' tensors as matrices."""

    x: Tensor  # [..., H]
    topk_weights: Tensor  # [..., k]
    topk_ids: Tensor  # [..., k]
    rounds: bool  # W4A8
    config: Config
    w1: PackedWeight
    w2: PackedWeight
    activation: str = "silu"
    bias1: OptionalTensor = None  # [E, w1's outputs]
    bias2: OptionalTensor = None
    alpha: float | None = None  # of the sigmoid, if it is not the activation's own
    limit: float | None = None  # likewise
    interleaved: bool = False  # w1's rows are a gate's and an up projection's in turn
