"""`pv_dtype="int8"`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention import oracle
from tests.attention.oracle import check_prepacked, check_sageattn, random_qkv, relative_error
from tests.attention.strategies import problems
from tests.attention.test_attention import assert_same_bits, modes
from tests.attention.test_varlen import dense, packed

# On Gaussian inputs; they add to Q.K's in squares. A GPU's weights have 127 steps, not 255, over up to twice the keys.
CPU_BUDGET, GPU_BUDGET = 0.012, 0.018


def attend(*qkv, **options):
    return tritonark.sageattn(*qkv, pv_dtype="int8", **options)


def assert_within_budget(out, expected, qk_dtype="int8"):
    budget = GPU_BUDGET if devices.is_gpu() else CPU_BUDGET
    assert relative_error(out, expected) < (budget**2 + oracle.BUDGET[qk_dtype] ** 2) ** 0.5


@given(data=st.data())
def test_any_problem(data):
    qkv, options = data.draw(problems(torch.float32, torch.bool, extras=True))
    check_sageattn(*qkv, qk_dtype="int4", pv_dtype="int8", **options)


@modes
def test_the_budget_holds_with_a_mean_and_unequal_channels(qk_dtype, either_backend):
    q, k, v = random_qkv(200, 700, heads=4, kv_heads=2)
    sizes, mean = torch.logspace(-0.5, 0.5, 64), 30 * torch.randn(64)
    out = attend(q, k, v * sizes + mean, qk_dtype=qk_dtype)
    assert_within_budget((out - mean) / sizes, oracle.attention(q, k, v).out, qk_dtype)


@pytest.mark.hardware
def test_the_budget_holds_over_many_keys_in_half_precision():
    qkv = random_qkv(64, 4096, dtype=torch.float16)
    assert_within_budget(attend(*qkv), oracle.attention(*qkv).out)


@pytest.mark.cpu_only
def test_the_error_is_that_of_rounding_each_tile_to_255_steps():
    q, k, v = random_qkv(200, 640)
    with oracle.prefill_launches() as launches:
        out = attend(q, k, v, qk_dtype=None)
    rounded, _ = oracle.as_multiplied(v, launches)
    exact, scales = oracle.attention(q, k, rounded), oracle.operands_of(launches[0]).v_scales.keys.data[:, :, None]
    tiles = (exact.weights * scales).unflatten(3, (-1, 64))
    steps = tiles.amax(4, keepdim=True) / 255
    errors = ((tiles / steps).round() * steps - tiles).flatten(3) / scales
    simulated = exact.out + errors @ (rounded - rounded.mean(2, keepdim=True))
    assert relative_error(out, simulated) < 0.6 * relative_error(exact.out, simulated)  # exp moves a few ties


@pytest.mark.parametrize("huge", [1e3, 1e30, 3e38])
@pytest.mark.parametrize("hidden_by", ["causality", "its score"])
def test_a_huge_row_spoils_no_query_that_does_not_attend_to_it(huge, hidden_by):
    q, k, v = random_qkv(200, 200)
    v[:, :, 150] = huge
    if hidden_by == "its score":
        q[..., 0], k[..., 0] = torch.where(torch.arange(200) < 150, -30.0, 0), 0
        k[:, :, 150, 0] = 40
    options = {"qk_dtype": None, "is_causal": hidden_by == "causality"}
    out, expected = attend(q, k, v, **options), oracle.attention(q, k, v, is_causal=options["is_causal"]).out
    for rows in (slice(128, 150), slice(150, None)):
        assert_within_budget(out[:, :, rows], expected[:, :, rows], None)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_the_rows_that_see_it(bad):
    q, k, v = random_qkv(100, 100)
    v[:, 0, 70, 3] = bad
    out = attend(q, k, v)
    assert not out[:, 0, :, 3].isfinite().any() and out[:, 1].isfinite().all()


@pytest.mark.parametrize("size", [0, 1e-25, 1e25])
def test_values_of_any_size(size):
    q, k, v = random_qkv(100, 100)
    assert_within_budget(attend(q, k, v * size), oracle.attention(q, k, v * size).out)


def test_few_queries_are_not_quantized():
    qkv = random_qkv(16, 300)
    assert_same_bits(attend(*qkv), tritonark.sageattn(*qkv))


def test_packed_sequences_are_quantized_apart():
    arguments = q, k, v, starts, *_ = packed([70, 0, 3, 130], [70, 0, 3, 130])
    v[:70] += 1000
    out = tritonark.sageattn_varlen(*arguments, pv_dtype="int8")
    for i in (0, 2, 3):
        alone, _ = check_sageattn(*[dense(x, starts, i) for x in (q, k, v)], qk_dtype="int8", pv_dtype="int8")
        torch.testing.assert_close(dense(out, starts, i), alone, rtol=1e-5, atol=1e-5)


def test_prepacked():
    q, k, v = random_qkv(100, 200)
    q, k, *scales = tritonark.quantize_qk(q, k, "int4")
    check_prepacked(q, k, v, *scales, pv_dtype="int8")


def test_under_compile():
    qkv = random_qkv(70, 70)
    assert_same_bits(torch.compile(attend, fullgraph=True, backend="aot_eager")(*qkv), attend(*qkv))
