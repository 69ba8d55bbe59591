"""The statistics and integers behind `sageattn`, against the recipe in float64."""

import pytest
import torch

import tritonark
from tests.attention import oracle


def rotated(x):
    hadamard = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(5):
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), hadamard) / 2**0.5
    return (x.unflatten(3, (-1, 32)) @ hadamard).flatten(3)


def assert_rounds(exact, integers, scales, bits):
    extreme = exact.gather(3, exact.abs().argmax(3, keepdim=True))
    levels = exact / extreme * -8 if bits == 4 else exact / extreme.abs() * 127
    integers = oracle.integers(integers)
    assert (integers - levels.clamp_max(2 ** (bits - 1) - 1)).abs().max() <= 0.5 + 1e-3
    unbiased = (exact * exact).sum(3) / (exact * integers).sum(3)
    torch.testing.assert_close(scales.double(), unbiased, rtol=1e-4, atol=0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("dtype", "bits"), [(torch.float32, 8), (torch.bfloat16, 4)])
def test_operands_follow_the_recipe(level, dtype, bits):
    q, k, v = oracle.random_qkv(128, 100, 96, heads=1, batch=2)
    q, k = [(x * torch.rand(96).add(0.2) + torch.randn(96)).to(dtype) for x in (q, k)]
    mask = torch.ones(100, dtype=torch.bool) if bits == 4 else None
    with oracle.prefill_launches() as launches:
        tritonark.sageattn(q, k, v.to(dtype), qk_dtype=f"int{bits}", attn_mask=mask)
    problem, exact = launches[0].arguments[:2]

    q, k = q.double(), k.double()
    key_mean, query_means = k.mean(2, keepdim=True), torch.zeros_like(q)
    if bits == 4:
        block_means = q.unflatten(2, (-1, 64)).mean(3)
        torch.testing.assert_close(exact.statistics.query_means.data[:, :, :2], block_means.float())
        query_means = block_means.repeat_interleave(64, 2)
    variances = [x.square().mean(2, keepdim=True) for x in (k - key_mean, q - query_means)]
    of_keys, of_queries = [x / x.mean(3, keepdim=True) + 1e-4 for x in variances]
    factors = (of_keys / of_queries) ** 0.25
    scales, shifts, sink_scores = problem.q_scales.data.unbind(3)
    assert_rounds(rotated((q - query_means) * factors), problem.q.data, scales, bits)
    assert_rounds(rotated((k - key_mean) / factors), problem.k.data, problem.k_scales.data, bits)
    torch.testing.assert_close(shifts.double(), ((q - query_means) * key_mean).sum(3), rtol=0, atol=1e-4)
    if bits == 4:
        torch.testing.assert_close((sink_scores + shifts).double(), (q * k[:, :, :1]).sum(3), rtol=0, atol=1e-4)


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_a_far_outlier_key_does_not_spoil_earlier_rows(qk_dtype):
    q, k, v = oracle.random_qkv(200, 200)
    k[:, :, -1] *= 1e6
    out = tritonark.sageattn(q, k, v, is_causal=True, qk_dtype=qk_dtype)
    oracle.assert_within_budget(out[:, :, :-1], oracle.attention(q, k, v, is_causal=True).out[:, :, :-1], qk_dtype)


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
@pytest.mark.parametrize("gain", [100, 0.01])
def test_an_outlier_channel_is_balanced(qk_dtype, gain):
    q, k, v = oracle.random_qkv(200, 200)
    q[..., 3] /= gain
    k[..., 3] *= gain
    oracle.assert_within_budget(tritonark.sageattn(q, k, v, qk_dtype=qk_dtype), oracle.attention(q, k, v).out, qk_dtype)
