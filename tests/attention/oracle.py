"""Attention in float64, written apart from the package, and the bounds that results are held to."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import tritonark
from tests import devices
from tests.launches import fill_kept_scratch, launched

# Relative RMS error against full precision on Gaussian inputs, the hardest case for rounding: no key stands out.
BUDGET = {None: 1e-5, "int8": 0.015, "int4": 0.18}
FLOAT32_ERROR = 2e-5
COARSE_EXP_ERROR = 3e-4
BFLOAT16_ERROR = 2**-8 + COARSE_EXP_ERROR


class Allowance(NamedTuple):
    """Kernel error, as shares of the fields of `Expected`."""

    magnitude: float
    reach: float = 0  # tiny weights are off by a share of the row's largest
    peak: float = 0  # and integer values by a share of their channel's
    rounding: Callable = lambda expected: 0  # of weights to integers


# Weights are rounded to the dtype that P.V runs in.
ALLOWANCES = {
    torch.float32: Allowance(FLOAT32_ERROR),
    torch.float16: Allowance(2**-11 + FLOAT32_ERROR, 2**-25),
    torch.bfloat16: Allowance(BFLOAT16_ERROR),
    torch.float8_e4m3fn: Allowance(2**-4 + 2**-7, 2**-18),  # the second term for the sums of one tile
}
FLOAT32 = ALLOWANCES[torch.float32]


class Expected(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    magnitude: torch.Tensor  # sum(weight * |v|)
    reach: torch.Tensor  # the largest weight times sum(|v|) over the visible keys
    peak: torch.Tensor  # max(|v|) over the keys that any query sees
    weights: torch.Tensor


def random_qkv(queries, keys, dim=64, *, batch=1, heads=2, kv_heads=None, value_dim=None, dtype=torch.float32):
    kv_heads = kv_heads or heads
    shapes = (heads, queries, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim)
    return [torch.randn(batch, *shape).to(dtype) for shape in shapes]


def per_query_head(x, heads):
    return x.double().repeat_interleave(heads // x.shape[1], 1)


def dots(q, k):
    return q.double() @ per_query_head(k, q.shape[1]).mT


def dense_mask(block_mask, queries, keys, mask_block=(128, 64)):
    rows, columns = mask_block
    blocks = block_mask.expand(*block_mask.shape[:-2], -(-queries // rows), -(-keys // columns))
    return blocks.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., :queries, :keys]


def softmax_attention(
    products,
    v,
    *,
    sm_scale,
    attn_mask=None,
    is_causal=False,
    causal_align=None,
    window_size=None,
    pv_dtype=None,
    softcap=None,
    sinks=None,
    block_mask=None,
    mask_block=(128, 64),
):
    scores = products * sm_scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    _, heads, queries, keys = scores.shape
    diagonal = torch.arange(queries)[:, None] + (keys - queries if causal_align == "bottom_right" else 0)
    ahead = torch.arange(keys) - diagonal
    left, right = [torch.inf if side in (None, -1) else side for side in window_size or (None, None)]
    visible = (ahead >= -left) & (ahead <= (0 if is_causal else right))
    if block_mask is not None:
        visible = visible & dense_mask(block_mask, queries, keys, mask_block)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        visible = visible & attn_mask
    elif attn_mask is not None:
        visible, scores = visible & (attn_mask > -torch.inf), scores + attn_mask
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None, None].expand(*scores.shape[:3], 1)], 3)
    lse = scores.logsumexp(-1)
    weights = scores.softmax(-1)[..., :keys].masked_fill(lse[..., None] == -torch.inf, 0)
    v = per_query_head(v, heads)
    visible, sizes = visible.expand_as(weights), v.abs()
    largest = weights.amax(-1, keepdim=True) if keys else 0
    peak = sizes.masked_fill(~visible.any(2)[..., None], 0).amax(2, keepdim=True) if keys else 0
    return Expected(weights @ v, lse, weights @ sizes, largest * (visible.double() @ sizes), peak, weights)


def attention(q, k, v, *, sm_scale=None, **options):
    return softmax_attention(dots(q, k), v, sm_scale=q.shape[3] ** -0.5 if sm_scale is None else sm_scale, **options)


def nibbles(packed):
    halves = torch.stack([packed.long() % 16, packed.long() // 16], -1).flatten(-2)
    return torch.where(halves > 7, halves - 16, halves)


def integers(x):
    return (nibbles(x) if x.dtype == torch.uint8 else x).double()


def dequantized(x, scales, block_size):
    return integers(x) * scales.double().repeat_interleave(block_size, 2)[:, :, : x.shape[2]]


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp_min(1e-300)).item()


def assert_within_budget(out, expected, qk_dtype):
    assert out.shape == expected.shape
    assert relative_error(out, expected) <= max(BUDGET[qk_dtype], torch.finfo(out.dtype).eps)


def assert_tight(out, lse, expected, allowed=FLOAT32):
    """Element by element. The output's own rounding comes on top of what is `allowed`."""
    assert out.shape == expected.out.shape
    info = torch.finfo(out.dtype)
    bound = allowed.magnitude * expected.magnitude + info.eps / 2 * expected.out.abs().clamp_min(info.tiny)
    bound += allowed.reach * expected.reach + allowed.peak * expected.peak + allowed.rounding(expected)
    excess = (out.double() - expected.out).abs() - bound
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} of {out.numel()} values are off, by up to {excess.max()}"
    torch.testing.assert_close(lse.double(), expected.lse, rtol=2e-6, atol=min(allowed.magnitude, 2e-4))


def prefill_launches():
    """Records each launch of the prefill kernel."""
    return launched("prefill", "_prefill")


def operands_of(launch):
    return launch.arguments[1 if devices.is_gpu() else 0]


def integer_values(integers, scales, factors, mean, levels):
    """V from its parts, which are [batch, head, key, channel] or broadcast to that, and the allowance for it.

    A weight times its key's scale is off by at most itself, and by half a step of `levels` in the row's largest.
    """
    sizes = integers.double() / factors

    def rounding(expected):
        heads = expected.weights.shape[1]
        scaled = expected.weights * per_query_head(scales, heads).mT
        errors = torch.minimum(scaled, scaled.amax(-1, keepdim=True) / (2 * levels)) + COARSE_EXP_ERROR * scaled
        return errors @ per_query_head(sizes.abs(), heads) + FLOAT32_ERROR * per_query_head(mean.abs(), heads)

    return sizes * scales + mean, Allowance(COARSE_EXP_ERROR, rounding=rounding)


def as_multiplied(v, launches):
    """V as the kernel rounds it, and the error allowed for its product with the weights."""
    if devices.is_gpu():
        from tests.kernels.gpu import scratch

        dtype = operands_of(launches[0]).v.data.dtype if launches else v.dtype
        if dtype == torch.int8:
            return scratch.integer_values(v, launches[0])
        return scratch.values(v, launches[0]) if dtype == torch.float8_e4m3fn else v.to(dtype), ALLOWANCES[dtype]
    from tritonark.kernels.cpu._products import BFLOATS

    if not launches:
        return v, FLOAT32
    (meta,), (problem, _, _, block_n, *_) = launches[0]
    if meta.int8_pv:
        mean, factors = problem.v_scales.channels.data[..., : v.shape[3]].split(1, 2)
        return integer_values(
            problem.v.data[..., : v.shape[3]], problem.v_scales.keys.data[..., None], factors, mean, 255
        )
    if meta.pv == BFLOATS.value:
        return v.bfloat16(), ALLOWANCES[torch.bfloat16]
    if meta.short_pv and problem.mask.rows.row_stride == 0:  # half a step of the weights, and half a step of V
        return v, Allowance(COARSE_EXP_ERROR, 2**-14, block_n * 2**-19)
    return v, FLOAT32


def quantized_dots(problem, exact):
    """Q.K as docs/accuracy.md defines it, from the integers, scales and means that the CPU's kernel was given."""
    scale, shift, exact_score = problem.q_scales.data.double().unbind(3)
    q, k = integers(problem.q.data) * scale[..., None], integers(problem.k.data) * problem.k_scales.data[..., None]
    products = dots(q, k)
    if problem.q.data.dtype == torch.uint8:
        means = exact.statistics.query_means.data[..., : exact.dim].repeat_interleave(64, 2)[:, :, : q.shape[2]]
        products += dots(means, exact.k.data)
        is_exact = torch.arange(k.shape[2]) == per_query_head(exact.statistics.exact_keys, q.shape[1])[..., None, None]
        products = torch.where(is_exact, exact_score[..., None], products)
    return products + shift[..., None]


def check_sageattn(q, k, v, *, qk_dtype, sm_scale=None, smooth_k=True, config=None, **options):
    """Holds `sageattn` tightly to float64 on the same quantized values. Returns its output and LSE."""
    fill_kept_scratch()
    with prefill_launches() as launches, launched("_quantize") as quantizers:
        out, lse = tritonark.sageattn(
            q, k, v, sm_scale=sm_scale, return_lse=True, qk_dtype=qk_dtype, smooth_k=smooth_k, config=config, **options
        )
    if quantizers and devices.is_gpu():
        from tests.kernels.gpu import scratch

        products = scratch.quantized_dots(q, k, quantizers[0])
    else:
        products = quantized_dots(*launches[0].arguments[:2]) if launches and qk_dtype else dots(q, k)
    rounded, allowed = as_multiplied(v, launches)
    scale = q.shape[3] ** -0.5 if sm_scale is None else sm_scale
    assert out.dtype == q.dtype
    assert_tight(out, lse, softmax_attention(products, rounded, sm_scale=scale, **options), allowed)
    return out, lse


def check_prepacked(q, k, v, q_scale, k_scale, *, block_size=64, config=None, **options):
    """The same for `sage_s8` or `sage_s4`."""
    op = tritonark.sage_s4 if q.dtype == torch.uint8 else tritonark.sage_s8
    with prefill_launches() as launches:
        out, lse = op(q, k, v, q_scale, k_scale, block_size=block_size, return_lse=True, config=config, **options)
    rounded, allowed = as_multiplied(v, launches)
    q, k = dequantized(q, q_scale, block_size), dequantized(k, k_scale, block_size)
    assert out.dtype == v.dtype
    assert_tight(out, lse, attention(q, k, rounded, **options), allowed)
    return out, lse
