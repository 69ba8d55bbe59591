"""Mixture-of-experts layers with 4-bit weights."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from tritonark.common import _checks
from tritonark.kernels._calls import MoeCall
from tritonark.linear._validation import check_weight, rounds
from tritonark.moe import _tuning  # noqa: F401  (it registers with the tuner)
from tritonark.moe._op import moe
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
    config: Mapping[str, int] | None = None,
) -> torch.Tensor:
    """For each token, the sum over its experts of `weight * down(silu(gate(x)) * up(x))`, in `x`'s shape and dtype.

    Args:
        x: [..., H], in float16, bfloat16 or float32.
        w1: [E, 2 * I, H], the gate's rows and then the up projection's.
        w2: [E, H, I], the down projection.
        topk_weights: [..., k], in any of `x`'s three dtypes. They are used as given, not normalized.
        topk_ids: [..., k], int32 or int64. An id outside 0 to E - 1, such as -1 or E, is skipped.
        act_dtype: None for W4A16, or "int8" to round the inputs of both products as `w4a8_linear` does.
        config: tile settings, for experts and tests. Its keys may change between releases.
    """
    is_w4a8 = rounds(act_dtype)
    check_weight("w1", w1, 3)
    check_weight("w2", w2, 3)
    return moe(MoeCall(x, topk_weights, topk_ids, is_w4a8, _checks.settings(config), w1._packed, w2._packed))[0]
