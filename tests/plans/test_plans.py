"""A kind of call that has been seen skips its checks and planning. That must change nothing."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention import oracle
from tests.autotune.calls import call_of
from tritonark import Int4Weight
from tritonark.attention import _op

LONG_WAY = {"config": {"block_n": 64}}
MASKS = {
    None: lambda keys: None,
    "padding": lambda keys: torch.rand(2, 1, 1, keys) > 0.3,
    "strided bias": lambda keys: torch.randn(4, 1, 2 * keys)[..., ::2],
}


@given(
    queries=st.sampled_from([1, 3, 16]),
    keys=st.sampled_from([0, 1, 70, 900]),
    layout=st.sampled_from(["HND", "NHD"]),
    mask=st.sampled_from(list(MASKS)),
    window_size=st.sampled_from([None, (9, 0)]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_warm_decoding_reads_each_calls_own_tensors(queries, keys, layout, mask, window_size, dtype):
    options = {"return_lse": True, "window_size": window_size, "causal_align": "bottom_right"}
    for turn in range(4):
        q, k, v = oracle.random_qkv(queries, keys + 5, batch=2, heads=4, kv_heads=2, value_dim=40, dtype=dtype)
        tensors = [x if layout == "HND" else x.transpose(1, 2) for x in (q, k[:, :, 5:], v[:, :, 5:])]
        options["attn_mask"] = MASKS[mask](keys)
        expected = tritonark.sageattn(*tensors, layout, **options, **LONG_WAY)
        with (
            devices.unobserved(),
            mock.patch.object(_op, "attention", wraps=_op.attention) as long_way,
        ):
            actual = tritonark.sageattn(*tensors, layout, **options)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
        assert turn < 2 or not long_way.called or (devices.is_gpu() and not keys)


def test_a_warm_kind_may_come_unaligned_and_holds_no_tensor():
    q, *memories = oracle.random_qkv(1, 71, heads=1)
    for start in (0, 0, 0, 1, 1, 1, 4):
        k, v = (memory.flatten()[start:][: 70 * 64].view(1, 1, 70, 64) for memory in memories)
        with devices.unobserved():
            assert torch.equal(tritonark.sageattn(q, k, v), tritonark.sageattn(q, k, v, **LONG_WAY))
    watched = [weakref.ref(x) for x in (q, k, v, *memories)]
    del q, k, v, memories
    gc.collect()
    assert [each() for each in watched] == [None] * 5


def test_a_kind_that_cannot_be_bound_is_tried_once():
    qkv = oracle.random_qkv(19, 23, heads=1)
    with devices.unobserved(), mock.patch.object(_op, "bound", wraps=_op.bound) as bound:
        first, *others = (tritonark.sageattn(*qkv, sm_scale=0.1357) for _ in range(4))
    assert bound.call_count == 1 and all(torch.equal(first, each) for each in others)


def test_tensors_that_were_one_may_differ_later_and_so_may_strides():
    q, k, v = torch.randn(3, 1, 2, 8, 8)
    for tensors in [(q, q, q)] * 3 + [(q, k, v), *[(q, k.mT, v)] * 3, (q, k, v.flip(0).mT)]:
        with devices.unobserved():
            assert torch.equal(tritonark.sageattn(*tensors), tritonark.sageattn(*tensors, **LONG_WAY))


@pytest.mark.cpu_only
def test_a_warm_kind_excuses_no_bad_argument():
    q, k, v = oracle.random_qkv(1, 9)
    x, w1, w2, weights, ids = call_of("moe").arguments
    for _ in range(3):
        tritonark.sageattn(q, k, v, sm_scale=1.0)
        tritonark.sageattn(q, k, v, window_size=(1, 0), causal_align="top_left")
        tritonark.fused_moe(x, w1, w2, weights, ids)
    for call in (
        lambda: tritonark.sageattn(q, k, v, sm_scale=True),
        lambda: tritonark.sageattn(q, k, v, window_size=(1.0, 0), causal_align="top_left"),
        lambda: tritonark.sageattn(q, k.to("meta"), v, sm_scale=1.0),
        lambda: tritonark.sageattn(q, k.to_sparse(), v, sm_scale=1.0),
        lambda: tritonark.fused_moe(x, w1, w2.to("meta"), weights, ids),
        lambda: tritonark.fused_moe(x, w1, w2, weights, ids.float()),
        lambda: tritonark.fused_moe(x, w1, None, weights, ids),
    ):
        with pytest.raises((TypeError, ValueError), match="it must be"):
            call()
    with pytest.raises(RuntimeError, match="no backward pass"):
        tritonark.sageattn(q.requires_grad_(), k, v, sm_scale=1.0).sum().backward()


@pytest.mark.cpu_only
def test_experts_of_one_shape_may_differ_in_all_else():
    x, *_, weights, ids = call_of("moe").arguments
    for group_size in (128, 32, 128, 64):
        w1, w2 = (Int4Weight.quantize(torch.randn(4, 128, inputs) / 8, group_size) for inputs in (128, 64))
        arguments = (x, w1, w2, weights, ids.roll(group_size // 32, 0))
        assert torch.equal(tritonark.fused_moe(*arguments), tritonark.fused_moe(*arguments, config={"bfloat16": 1}))


@pytest.mark.cpu_only
def test_a_graphs_weight_is_checked_whatever_came_before():
    x, weight = call_of("linear").arguments
    words, *rest = weight._panels
    for each in (words, words, words.mT.contiguous().mT, words.mT.contiguous().mT):
        assert torch.equal(
            torch.ops.tritonark._linear(x, None, False, [], [], each, *rest), tritonark.w4a16_linear(x, weight)
        )
    with pytest.raises(ValueError, match="replaced by ones of other shapes"):
        torch.ops.tritonark._linear(x, None, False, [], [], words[:, :2].contiguous(), *rest)
