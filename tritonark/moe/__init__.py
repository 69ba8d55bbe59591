"""Mixture-of-experts layers with 4-bit weights."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.common import _checks
from tritonark.kernels._calls import MoeCall
from tritonark.linear._validation import check_weight, rounds
from tritonark.moe import _tuning  # noqa: F401  (it registers with the tuner)
from tritonark.moe._op import moe
from tritonark.moe._validation import checked_gate
from tritonark.weights import Int4Weight

__all__ = ["fused_moe"]


def fused_moe(
    x: torch.Tensor,
    w1: Int4Weight,
    w2: Int4Weight,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    act_dtype: str | None = None,
    activation: str = "silu",
    bias1: torch.Tensor | None = None,
    bias2: torch.Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """For each token, the sum over its experts of `weight * down(act(gate(x)) * up(x))`, in `x`'s shape and dtype.

    Args:
        x: [..., H], in float16, bfloat16 or float32.
        w1: [E, 2 * I, H], the gate's rows and then the up projection's.
        w2: [E, H, I], the down projection.
        topk_weights: [..., k], in any of `x`'s three dtypes. They are used as given, not normalized.
        topk_ids: [..., k], int32 or int64. An id outside 0 to E - 1, such as -1 or E, is skipped.
        act_dtype: None for W4A16, or "int8" to round the inputs of both products as `w4a8_linear` does.
        activation: "silu", "gelu" or "gelu_tanh". "gpt_oss" is `gate * sigmoid(1.702 * gate) * (up + 1)`, with a
            limit of 7. "relu2" is `relu(up) ** 2` and has no gate, so w1 is [E, I, H].
        bias1, bias2: [E, w1's rows] and [E, H], in `x`'s dtype or float32.
        alpha: for "gpt_oss", in place of 1.702.
        limit: first clamps the gate to at most this, and `up` to within it.
        config: tile settings, for experts and tests. Its keys may change between releases.
    """
    is_w4a8, (alpha, limit) = rounds(act_dtype), checked_gate(activation, alpha, limit)
    check_weight("w1", w1, 3)
    check_weight("w2", w2, 3)
    shared = x, topk_weights, topk_ids, is_w4a8, _checks.settings(config), w1._packed, w2._packed
    return moe(MoeCall(*shared, activation, bias1, bias2, alpha, limit))[0]
