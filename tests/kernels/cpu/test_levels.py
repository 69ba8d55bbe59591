"""Every kernel against float64 on random problems, at each instruction-set level."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.attention import oracle
from tests.attention.strategies import dims, layouts, problems, restrided

# Each row compiles kernels of its own, so these cover every dtype, mode and kind of mask without crossing them all.
VARIANTS = [
    pytest.param(torch.float32, "int8", None, id="float32-int8"),
    pytest.param(torch.bfloat16, "int4", torch.bool, id="bfloat16-int4-bool"),
    pytest.param(torch.float16, None, torch.float16, id="float16-unquantized-additive"),
    pytest.param(torch.bfloat16, None, torch.bfloat16, id="bfloat16-unquantized-additive"),
]
even_dims = st.sampled_from([2, 40, 64, 128, 256]) | st.integers(1, 128).map(lambda half: 2 * half)


@pytest.mark.parametrize(("dtype", "qk_dtype", "mask_dtype"), VARIANTS)
@given(data=st.data())
def test_sageattn_matches_float64(level, dtype, qk_dtype, mask_dtype, data):
    qkv, options = data.draw(problems(dtype, mask_dtype))
    oracle.check_sageattn(*qkv, qk_dtype=qk_dtype, smooth_k=data.draw(st.booleans()), **options)


@pytest.mark.cpu_only
@pytest.mark.levels("portable", "avx2", "avx512_vnni", "amx")
@given(problem=problems(torch.float32, torch.bool, dims=dims | st.sampled_from([300, 576]), extras=True))
def test_so_do_integer_values_wide_heads_caps_sinks_and_blocks(level, problem):
    oracle.check_sageattn(*problem[0], qk_dtype="int4", pv_dtype="int8", **problem[1])


@pytest.mark.cpu_only
@pytest.mark.levels("avx_vnni", "avx512_vnni")
@given(problem=problems(torch.float32))
def test_float32_products_match_it_more_closely(level, problem):
    qkv, options = problem
    oracle.check_sageattn(*qkv, qk_dtype="int8", **options | {"config": options["config"] | {"bfloat16_pv": 0}})


@pytest.mark.parametrize(("dtype", "qk_dtype"), [(torch.float32, "int8"), (torch.bfloat16, "int4")])
@pytest.mark.parametrize("dim", [40, 128])
def test_quantizing_stays_within_budget(level, dtype, qk_dtype, dim):
    q, k, v = oracle.random_qkv(300, 300, dim, heads=4, kv_heads=2, dtype=dtype)
    mask = torch.ones(300, dtype=torch.bool) if qk_dtype == "int4" else None
    out = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, attn_mask=mask)
    oracle.assert_within_budget(out, oracle.attention(q, k, v).out, qk_dtype)


@given(problem=problems(torch.float32, dims=even_dims), block_size=st.sampled_from([1, 7, 64, 1000]), layout=layouts)
def test_s4_and_s8_give_the_same_bits(level, problem, block_size, layout):
    (q, k, v), options = problem
    q4, k4, *scales = tritonark.quantize_qk(q, k, "int4", block_size=block_size)
    q4, k4 = restrided(q4, layout), restrided(k4, layout)
    q8, k8 = tritonark.unpack_int4(q4), tritonark.unpack_int4(k4)
    packed = oracle.check_prepacked(q4, k4, v, *scales, block_size=block_size, **options)
    unpacked = oracle.check_prepacked(q8, k8, v, *scales, block_size=block_size, **options)
    torch.testing.assert_close(packed, unpacked, rtol=0, atol=0)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("low", "high"), [(-8, 7), (-128, 127)])
def test_extreme_integers_do_not_saturate(level, low, high, queries):
    q, k = [torch.where(torch.rand(1, 2, rows, 256) < 0.5, low, high).to(torch.int8) for rows in (queries, 40)]
    q[:, 0, 0], q[:, 1, 0], k[:, :, 0], k[:, :, 1] = low, high, low, high
    if high == 7:
        q, k = tritonark.pack_int4(q), tritonark.pack_int4(k)
    scale = torch.full((1, 2, 1, 1), 0.5 / high)
    oracle.check_prepacked(q, k, torch.randn(1, 2, 40, 32), scale, scale)


@pytest.mark.hardware
def test_band_edges_at_every_offset_in_a_tile(level):
    qkv = oracle.random_qkv(70, 140, 8, heads=1)
    for side in range(66):
        oracle.check_sageattn(*qkv, qk_dtype="int8", causal_align="top_left", window_size=(side, None))
        oracle.check_sageattn(*qkv, qk_dtype="int8", causal_align="top_left", window_size=(None, side))
        oracle.check_sageattn(*qkv, qk_dtype="int8", causal_align="bottom_right", window_size=(side, 65 - side))
