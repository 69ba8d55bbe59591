"""Soft caps, sinks, block masks and wide heads."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention import oracle
from tests.attention.oracle import assert_within_budget, check_prepacked, check_sageattn, dense_mask, random_qkv
from tests.attention.strategies import bands, lengths, problems, score_options
from tests.attention.test_attention import assert_same_bits, modes, paths
from tests.attention.test_varlen import dense, packed


def all_three(q, k):
    blocks = -(-q.shape[2] // 128), -(-k.shape[2] // 64)
    kept = (torch.rand(*q.shape[:2], *blocks) < 0.6).index_fill(3, torch.tensor([blocks[1] - 1]), True)
    return {"softcap": 2.0, "sinks": torch.randn(q.shape[1]) + 3, "block_mask": kept}


@pytest.mark.parametrize(("qk_dtype", "mask_dtype"), [("int8", None), ("int4", torch.bool), (None, torch.float32)])
@given(data=st.data())
def test_any_problem(qk_dtype, mask_dtype, data):
    qkv, options = data.draw(problems(torch.float32, mask_dtype, extras=True))
    check_sageattn(*qkv, qk_dtype=qk_dtype, **options)


@modes
@paths
def test_all_together(queries, qk_dtype, either_backend):
    q, k, v = random_qkv(queries * 3, 300, heads=4, kv_heads=2)
    options = {"is_causal": True, "causal_align": "bottom_right", **all_three(q, k)}
    out, _ = check_sageattn(q, k, v, qk_dtype=qk_dtype, **options)
    assert_within_budget(out, oracle.attention(q, k, v, **options).out, qk_dtype)


@modes
def test_a_cap_sees_the_mean_that_smoothing_removes(qk_dtype):
    q, k, v = random_qkv(130, 200)
    k += 3 * torch.randn(64)
    out, lse = check_sageattn(q, k, v, qk_dtype=qk_dtype, softcap=4.0)
    expected = oracle.attention(q, k, v, softcap=4.0)
    assert_within_budget(out, expected.out, qk_dtype)
    assert (lse - expected.lse).abs().max() < (0.1 if qk_dtype == "int4" else 0.01)


@paths
@pytest.mark.parametrize(("softcap", "size"), [(1e-30, 1), (1e6, 1), (3e38, 1), (30.0, 1e17)])
def test_caps_and_scores_of_any_size(queries, softcap, size):
    q, k, v = random_qkv(queries, 150)
    check_sageattn(q * size, k * size, v, qk_dtype=None, softcap=softcap)


@modes
@paths
@pytest.mark.parametrize("keys", [0, 100])
def test_a_query_that_sees_no_key_has_its_sink(queries, keys, qk_dtype, either_backend):
    q, k, v = random_qkv(queries, keys, heads=3)
    sinks, nothing = torch.tensor([1.5, -torch.inf, -200]), torch.zeros(1, dtype=torch.bool)
    out, lse = tritonark.sageattn(q, k, v, return_lse=True, qk_dtype=qk_dtype, sinks=sinks, block_mask=nothing)
    assert (out == 0).all()
    torch.testing.assert_close(lse, sinks[None, :, None].expand_as(lse))


@paths
def test_sinks_far_from_the_scores_and_in_another_dtype(queries):
    sinks = torch.tensor([-1e30, -100, 0.5, 60, 1e30], dtype=torch.bfloat16)
    check_sageattn(*random_qkv(queries, 90, heads=5), qk_dtype=None, sinks=sinks)


@modes
@paths
def test_hidden_blocks_reach_nothing(queries, qk_dtype):
    q, k, v = random_qkv(queries * 3, 330)
    kept = torch.tensor([False, True, False, False, True, True])
    before = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, block_mask=kept)
    hidden = ~dense_mask(kept[None], 1, 330)[0]
    assert_within_budget(before, oracle.attention(q, k, v, attn_mask=~hidden).out, qk_dtype)
    k[:, :, hidden], v[:, :, hidden] = 3.0, 1e4
    assert_same_bits(tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, block_mask=kept), before)


@paths
@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_prepacked(queries, qk_dtype):
    q, k, v = random_qkv(queries * 3, 200)
    qi, ki, q_scale, k_scale = tritonark.quantize_qk(q, k, qk_dtype)
    check_prepacked(qi, ki, v, q_scale, k_scale, **all_three(q, k))


@modes
@given(pairs=st.lists(st.tuples(lengths, lengths), min_size=1, max_size=3), band=bands, data=st.data())
def test_each_packed_sequence_equals_its_own_call(qk_dtype, pairs, band, data):
    q, k, v, starts_q, starts_k, queries, keys = packed(*zip(*pairs, strict=True))
    extras = data.draw(score_options(len(pairs), 4, queries + 100, keys + 100))
    options = {"qk_dtype": qk_dtype, "config": {"bfloat16_pv": 0}, **band, **extras}
    out, lse = tritonark.sageattn_varlen(
        q, k, v, starts_q, starts_k, queries + 100, keys + 100, return_lse=True, **options
    )
    for i, (rows, columns) in enumerate(pairs):
        if (kept := extras.get("block_mask")) is not None:
            height, width = extras["mask_block"]
            options["block_mask"] = kept[None, i % len(kept), :, : -(-rows // height), : -(-columns // width)]
        alone = check_sageattn(dense(q, starts_q, i), dense(k, starts_k, i), dense(v, starts_k, i), **options)
        torch.testing.assert_close((dense(out, starts_q, i), dense(lse.T, starts_q, i)), alone, rtol=1e-5, atol=1e-5)


@modes
@paths
@pytest.mark.parametrize(("dim", "value_dim"), [(512, 512), (576, 512), (257, 40), (64, 576)])
def test_wide_heads(dim, value_dim, queries, qk_dtype):
    dtype = torch.float16 if devices.is_gpu() and value_dim == 512 else torch.float32
    q, k, v = random_qkv(queries, 150, dim, value_dim=value_dim, heads=4, kv_heads=1, dtype=dtype)
    options = {"is_causal": True, "causal_align": "bottom_right", **all_three(q, k)}
    out, _ = check_sageattn(q, k, v, qk_dtype=qk_dtype, **options)
    assert_within_budget(out, oracle.attention(q, k, v, **options).out, qk_dtype)


def test_the_largest_products_of_wide_nibbles():
    q, k = (tritonark.pack_int4(torch.full((1, 1, 70, 576), value)) for value in (-8, 7))
    scale = torch.full((1, 1, 2, 1), 0.05)
    check_prepacked(q, k, torch.randn(1, 1, 70, 64), scale, scale, **all_three(q, k))


def test_all_together_under_compile():
    q, k, v = random_qkv(140, 140)
    offsets = torch.tensor([0, 140])

    def both(q, k, v, options):
        rows = [x[0].transpose(0, 1) for x in (q, k, v)]
        packed = tritonark.sageattn_varlen(*rows, offsets, offsets, 140, 140, **options)
        return tritonark.sageattn(q, k, v, return_lse=True, **options), packed

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    for softcap in (2.0, 3.0):
        options = {**all_three(q, k), "softcap": softcap}
        assert_same_bits(compiled(q, k, v, options), both(q, k, v, options))
