"""Gemma 2's soft cap (arXiv:2408.00118): a score s becomes cap * tanh(s / cap).

That is s times a ratio of polynomials in (s / cap) ** 2, a minimax fit of tanh(x) / x up to x = _FLAT. Its relative
error is under 4e-7 for any s and cap. The GPUs' own tanh keeps 11 bits, and one made of exp loses small arguments.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

_FLAT = 8.5  # from where tanh is 1 in float32


class Cap(NamedTuple):
    limit: float  # of scores, beyond which they all give the cap
    reciprocal: float


def cap_of(size: float) -> Cap:
    """`size` is in the units of the scores, and may lie beyond float32's range."""
    return Cap(min(_FLAT * size, torch.finfo(torch.float32).max), 1 / size)


@triton.jit
def capped(scores: tl.tensor, cap: Cap, PTX: tl.constexpr) -> tl.tensor:
    scores = tl.clamp(scores, -cap.limit, cap.limit, propagate_nan=tl.PropagateNan.ALL)
    x = scores * cap.reciprocal
    u = x * x
    above = tl.fma(tl.fma(tl.fma(tl.fma(u, 1.4333032e-8, 2.129939e-5), u, 3.5370789e-3), u, 0.1341586), u, 1.0)
    below = tl.fma(tl.fma(tl.fma(tl.fma(u, 8.171891e-7, 3.353773e-4), u, 2.6034493e-2), u, 0.46749187), u, 1.0)
    if PTX:  # a division would also guard against divisors that cannot occur
        ratio = above * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [below], tl.float32, True, 1)
    else:
        ratio = above / below
    return scores * ratio
