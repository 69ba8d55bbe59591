"""P.V in int16: where it is used, where it must not be, and that its sums hold."""

import pytest
import torch

import tritonark
from tests.attention import oracle

FLOAT32_PV = {"bfloat16_pv": 0}

pytestmark = [pytest.mark.cpu_only, pytest.mark.levels("avx2", "avx_vnni", "avx512_vnni")]


def change_from_float32(q, k, v):
    return oracle.relative_error(tritonark.sageattn(q, k, v), tritonark.sageattn(q, k, v, config=FLOAT32_PV))


def test_it_is_used_and_barely_moves_the_output(level):
    qkv = oracle.random_qkv(100, 512)
    assert 2e-5 < change_from_float32(*qkv) < 3e-4
    oracle.check_sageattn(*qkv, qk_dtype="int8")
    oracle.check_sageattn(*qkv, qk_dtype="int8", config=FLOAT32_PV)


@pytest.mark.parametrize("factor", [0, 1e-3, 1e3])
def test_a_tile_with_an_odd_row_stays_in_float32(level, factor):
    q, k, v = oracle.random_qkv(100, 128)
    v[:, :, 5::64] *= factor
    assert change_from_float32(q, k, v) == 0


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_so_does_one_whose_scales_would_leave_float32(level, size):
    q, k, v = oracle.random_qkv(100, 128)
    assert change_from_float32(q, k, v * size) == 0


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_its_channel_alone(level, value):
    q, k, v = oracle.random_qkv(100, 128)
    v[:, :, 70, 3] = value
    finite = tritonark.sageattn(q, k, v).isfinite()
    assert torch.equal(finite, (torch.arange(64) != 3).expand_as(finite))


def test_later_values_do_not_change_earlier_outputs(level):
    q, k, v = oracle.random_qkv(300, 300)
    expected = tritonark.sageattn(q, k, v, is_causal=True)[:, :, :150]
    v[:, :, 150:] *= 3
    assert torch.equal(tritonark.sageattn(q, k, v, is_causal=True)[:, :, :150], expected)


def test_small_channels_keep_their_precision(level):
    q, k, v = oracle.random_qkv(100, 256)
    v[..., 1::2] *= 1e-6
    v[..., 1] = 0
    oracle.check_sageattn(q, k, v, qk_dtype="int8")


@pytest.mark.parametrize("block_n", [32, 64, 256])
@pytest.mark.parametrize("value", [-1.0, 0.7, 1.0])
def test_equal_weights_on_equal_values_do_not_overflow(level, value, block_n):
    q, k, v = oracle.random_qkv(40, 256)
    oracle.check_sageattn(q.zero_(), k, v.fill_(value), qk_dtype="int8", config={"block_n": block_n})
