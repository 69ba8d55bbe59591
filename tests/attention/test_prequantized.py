"""Packing, block quantizing and the pre-packed attention ops."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.attention import oracle
from tests.attention.strategies import layouts, lengths, restrided


@pytest.mark.interpreted(intel=True)
def test_element_2i_is_the_low_nibble(either_backend):
    assert tritonark.pack_int4(torch.tensor([1, 2, -1, 0, -8, 7])).tolist() == [0x21, 0x0F, 0x78]
    every_byte = torch.arange(256, dtype=torch.uint8)
    assert torch.equal(tritonark.unpack_int4(every_byte), oracle.nibbles(every_byte).to(torch.int8))


@given(outer=st.lists(st.integers(0, 20), max_size=2), pairs=lengths)
def test_packing_round_trips(level, outer, pairs):
    x = torch.randint(-8, 8, (*outer, 4 * pairs), dtype=torch.int8)[..., ::2]
    packed = tritonark.pack_int4(x)
    assert packed.dtype == torch.uint8 and torch.equal(oracle.nibbles(packed), x.long())
    assert torch.equal(tritonark.unpack_int4(packed), x)


@pytest.mark.parametrize(("qk_dtype", "top"), [("int8", 127), ("int4", 7)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@given(rows=lengths, pairs=st.integers(1, 128), block_size=st.sampled_from([1, 5, 64, 4096]), layout=layouts)
def test_blocks_round_to_nearest(either_backend, dtype, qk_dtype, top, rows, pairs, block_size, layout):
    q, k, _ = oracle.random_qkv(rows, 70, 2 * pairs, batch=2, heads=2, kv_heads=1, dtype=dtype)
    results = tritonark.quantize_qk(restrided(q, layout), k, qk_dtype, block_size=block_size)
    for x, integers, scales in zip((q, k), results[:2], results[2:], strict=True):
        assert scales.shape == (*x.shape[:2], -(-x.shape[2] // block_size), 1)
        for i in range(0, scales.shape[2], 7):
            block = slice(i * block_size, (i + 1) * block_size)
            scale = x[:, :, block].double().abs().amax((2, 3), keepdim=True) / top
            torch.testing.assert_close(scales[:, :, i : i + 1].double(), scale, rtol=1e-7, atol=0)
            assert (oracle.integers(integers[:, :, block]) - x[:, :, block] / scale).abs().max() <= 0.5 + 2e-5


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_zero_and_nan_blocks(either_backend, qk_dtype):
    q, k, v = oracle.random_qkv(192, 64, heads=1)
    q[:, :, :64], q[0, 0, 100, 3] = 0, torch.nan
    q, k, q_scale, k_scale = tritonark.quantize_qk(q, k, qk_dtype)
    out = (tritonark.sage_s4 if qk_dtype == "int4" else tritonark.sage_s8)(q, k, v, q_scale, k_scale)
    torch.testing.assert_close(out[0, 0, 0], v[0, 0].mean(0), rtol=0, atol=oracle.BFLOAT16_ERROR)
    assert out[0, 0, 64:128].isnan().all() and out[0, 0, 128:].isfinite().all()


@pytest.mark.parametrize(
    ("qk_dtype", "op", "budget"), [("int8", tritonark.sage_s8, 0.02), ("int4", tritonark.sage_s4, 0.3)]
)
@pytest.mark.parametrize("queries", [5, 150])
def test_rows_first_layout_stays_within_budget(either_backend, queries, qk_dtype, op, budget):
    """The budgets are wider than `sageattn`'s, because 32 rows share a scale."""
    q, k, v = oracle.random_qkv(queries, 200, batch=2, heads=4, kv_heads=2)
    expected = oracle.attention(q, k, v).out
    q, k, v = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    q, k, *scales = tritonark.quantize_qk(q, k, qk_dtype, block_size=32, tensor_layout="NHD")
    assert q.is_contiguous() and q.shape[:3] == (2, queries, 4)
    out = op(q, k, v, *scales, block_size=32, tensor_layout="NHD")
    assert oracle.relative_error(out.transpose(1, 2), expected) < budget


@pytest.mark.parametrize("queries", [5, 150])
@pytest.mark.interpreted(intel=True)
def test_prepacked_with_a_mask_and_half_precision_values(queries):
    q, k, v = oracle.random_qkv(queries, 200, dtype=torch.float16)
    q, k, *scales = tritonark.quantize_qk(q, k, "int4")
    oracle.check_prepacked(q, k, v, *scales, attn_mask=torch.rand(queries, 200) < 0.5, sm_scale=0.2)


@pytest.mark.parametrize("queries", [11, 70])
@pytest.mark.parametrize("block_size", [1, 3])
def test_each_block_takes_its_own_scale(queries, block_size):
    q, k, v = oracle.random_qkv(queries, 150, heads=4, kv_heads=2)
    q, k, *scales = tritonark.quantize_qk(q, k, "int8", block_size=block_size)
    oracle.check_prepacked(q, k, v, *[scale * torch.rand_like(scale) for scale in scales], block_size=block_size)
