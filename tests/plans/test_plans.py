"""A plan is bound once and serves many calls. That must change no result, and excuse no bad argument."""

import gc
import math
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention import oracle
from tests.attention.test_varlen import packed
from tests.autotune.calls import SHAPES, call_of
from tests.launches import bindings, each_run, fill_kept_scratch, new_plans
from tests.linear.oracle import Truth
from tritonark import Int4Weight
from tritonark.attention._op import Attention
from tritonark.kernels._calls import AttentionCall, LinearCall, OptionalTensor, Tensor
from tritonark.linear._op import LINEAR
from tritonark.plans import _op
from tritonark.plans._registration import register

MASKS = {
    None: lambda keys: None,
    "padding": lambda keys: torch.rand(2, 1, 1, keys) > 0.3,
    "strided bias": lambda keys: torch.randn(4, 1, 2 * keys)[..., ::2],
}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def assert_as_if_alone(calls):
    """Each call gives what it gives with plans of its own: after the others, and when its sizes come again."""
    expected = []
    for call in calls:
        with new_plans():
            expected.append(call())
    with devices.unobserved():
        for _ in range(2):
            assert_same([call() for call in calls], expected)


@given(
    lengths=st.lists(st.tuples(st.sampled_from([1, 3, 16, 17, 70]), st.sampled_from([0, 1, 70, 600])), min_size=3),
    layout=st.sampled_from(["HND", "NHD"]),
    mask=st.sampled_from(list(MASKS)),
    window_size=st.sampled_from([None, (9, 0)]),
)
@pytest.mark.hardware
def test_an_attention_plan_serves_other_lengths(lengths, layout, mask, window_size):
    def call_with(queries, keys):
        q, k, v = oracle.random_qkv(queries, keys + 5, batch=2, heads=4, kv_heads=2, value_dim=40)
        tensors = [x if layout == "HND" else x.transpose(1, 2) for x in (q, k[:, :, 5:], v[:, :, 5:])]
        options = {"attn_mask": MASKS[mask](keys), "window_size": window_size, "causal_align": "bottom_right"}
        return lambda: tritonark.sageattn(*tensors, layout, return_lse=True, **options)

    assert_as_if_alone([call_with(*pair) for pair in lengths[:5]])


@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from([1, 2, 5, 17, 40, 130]), st.booleans()), min_size=3))
@pytest.mark.hardware
def test_a_linear_plan_serves_other_rows_and_strides(sizes):
    weight, bias = Truth.random(96, 1024).weight(), torch.randn(96)
    inputs = [torch.randn(batch, rows + sliced, 1024)[:, :rows] for batch, rows, sliced in sizes[:5]]
    assert_as_if_alone([lambda x=x: tritonark.w4a16_linear(x, weight, bias) for x in inputs])
    for x in inputs:
        assert torch.equal(tritonark.w4a16_linear(x, weight), tritonark.w4a16_linear(x.contiguous(), weight))


@pytest.mark.hardware
def test_so_do_packed_and_prepacked_ones():
    def s4(queries, keys):
        q, k, v = oracle.random_qkv(queries, keys)
        q, k, *scales = tritonark.quantize_qk(q, k, "int4")
        return lambda: tritonark.sage_s4(q, k, v, *scales)

    sequences = [packed(each, each) for each in ([20, 3], [70, 90], [1, 1], [0, 40, 16], [33, 200])]
    assert_as_if_alone([lambda each=each: tritonark.sageattn_varlen(*each) for each in sequences])
    assert_as_if_alone([s4(*lengths) for lengths in ((70, 70), (1, 70), (200, 31), (17, 300))])


@pytest.mark.hardware
def test_5000_decode_steps_bind_a_few_plans():
    q, k, v = oracle.random_qkv(1, 5000, heads=4, kv_heads=2, dtype=torch.float16)
    with devices.unobserved(), bindings() as bound:
        for keys in range(1, 5001):
            out = tritonark.sageattn(q, k[:, :, :keys], v[:, :, :keys].contiguous())
    assert bound.call_count <= 2 and len(_op._recent) <= _op._MOST_REMEMBERED
    oracle.assert_within_budget(out, oracle.attention(q, k, v).out, None)


@pytest.mark.hardware
@pytest.mark.parametrize("op", SHAPES)
def test_200_lengths_bind_a_few_plans(op):
    with bindings() as bound:
        for length in range(1, 201):
            call_of(op, length)()
    assert bound.call_count <= (8 if devices.is_gpu() else 3)


@pytest.mark.interpreted(nvidia=True)
def test_a_call_may_come_unaligned_and_no_plan_holds_its_tensors():
    q, *memories = oracle.random_qkv(1, 71, heads=1)
    for start in (0, 0, 1, 1, 4):
        k, v = (memory.flatten()[start:][: 70 * 64].view(1, 1, 70, 64) for memory in memories)
        with devices.unobserved():
            assert torch.equal(tritonark.sageattn(q, k, v), tritonark.sageattn(q, k.clone(), v.clone()))
    watched = [weakref.ref(x) for x in (q, k, v, *memories)]
    del q, k, v, memories
    gc.collect()
    assert [each() for each in watched] == [None] * 5


def test_tensors_that_were_one_may_differ_later_and_so_may_strides():
    q, k, v = torch.randn(3, 1, 2, 8, 8)
    triples = [(q, q, q), (q, k, v), (q, k.mT, v), (q, k, v.flip(0).mT)]
    assert_as_if_alone([lambda qkv=qkv: tritonark.sageattn(*qkv) for qkv in triples])


@pytest.mark.cpu_only
def test_a_known_call_excuses_no_bad_argument():
    q, k, v = oracle.random_qkv(1, 9)
    x, w1, w2, weights, ids = call_of("moe").arguments
    tritonark.sageattn(q, k, v, sm_scale=1.0)
    tritonark.sageattn(q, k, v, window_size=(1, 0), causal_align="top_left")
    tritonark.fused_moe(x, w1, w2, weights, ids)
    for call in (
        lambda: tritonark.sageattn(q, k, v, sm_scale=True),
        lambda: tritonark.sageattn(q, k, v, window_size=(1.0, 0), causal_align="top_left"),
        lambda: tritonark.sageattn(q, k.to("meta"), v, sm_scale=1.0),
        lambda: tritonark.sageattn(q, k.to_sparse(), v, sm_scale=1.0),
        lambda: tritonark.sageattn(q, k[:, :, :5], v, sm_scale=1.0),
        lambda: tritonark.sageattn(None, k, v, sm_scale=1.0),
        lambda: tritonark.fused_moe(x, w1, w2.to("meta"), weights, ids),
        lambda: tritonark.fused_moe(x, w1, w2, weights, ids.float()),
        lambda: tritonark.fused_moe(x, w1, None, weights, ids),
    ):
        with pytest.raises((TypeError, ValueError), match="it must"):
            call()
    with pytest.raises(RuntimeError, match="no backward pass"):
        tritonark.sageattn(q.requires_grad_(), k, v, sm_scale=1.0).sum().backward()


@pytest.mark.cpu_only
def test_experts_of_one_shape_may_differ_in_all_else():
    x, *_, weights, ids = call_of("moe").arguments

    def call_with(group_size, dtype, experts):
        w1, w2 = (Int4Weight.quantize(torch.randn(experts, 128, k).to(dtype) / 8, group_size) for k in (128, 64))
        return lambda: tritonark.fused_moe(x, w1, w2, weights, ids)

    forms = [(128, torch.float32, 4), (32, torch.float32, 4), (128, torch.float16, 4), (128, torch.float32, 2)]
    assert_as_if_alone([call_with(*form) for form in forms])


@pytest.mark.cpu_only
def test_a_graphs_weight_is_checked_whatever_came_before():
    x, weight = call_of("linear").arguments
    words, *rest = (*weight._packed.tensors, *weight._packed.format.numbers)
    for each in (words, words, words.mT.contiguous().mT, words.mT.contiguous().mT):
        assert torch.equal(
            torch.ops.tritonark._linear(x, None, False, [], [], each, *rest), tritonark.w4a16_linear(x, weight)
        )
    with pytest.raises(ValueError, match="replaced by ones of other shapes"):
        torch.ops.tritonark._linear(x, None, False, [], [], words[:, :2].contiguous(), *rest)


@pytest.mark.cpu_only
def test_a_new_field_reaches_the_description_the_pytorch_op_and_the_backend_by_itself():
    class Call(NamedTuple):
        x: Tensor
        config: tuple[tuple[str, int], ...] = ()
        gain: float = 1.0
        shift: OptionalTensor = None

    class Scale(_op.Op):
        record = Call

        def allocate(self, call):
            return [torch.empty_like(call.x)]

        def length_axes(self, call):
            return {"x": [0], "out": [0]}

        def bind(self, plan, kernels, call, settings, results):
            plan.in_torch(lambda c, out: out.copy_(c.x * c.gain + (0 if c.shift is None else c.shift)), call, *results)

    scale, x = register("_scale_for_a_test", Scale()), torch.arange(3.0)
    compiled = torch.compile(lambda *fields: scale(Call(*fields)), fullgraph=True, backend="eager")
    for gain, shift in ((1.0, None), (2.0, None), (2.0, torch.ones(1))):
        expected = x * gain + (shift is not None)
        assert_same([scale(Call(x, (), gain, shift))[0], compiled(x, (), gain, shift)[0]], [expected] * 2)


def test_every_field_of_an_attention_call_is_a_tensor_a_length_or_in_the_description():
    op = Attention()
    call = AttentionCall(*AttentionCall._fields)
    assert sorted(op.tensors_of(call) + op._lengths_of(call) + op._options_of(call)) == sorted(call)


@pytest.mark.cpu_only
@pytest.mark.parametrize("op", SHAPES)
def test_a_cpu_plan_is_one_native_call_on_reused_scratch_that_may_hold_anything(op):
    call, stages, scratch = call_of(op), set(), set()
    with each_run(lambda sized, memories: (stages.add(len(sized._stages)), scratch.add(memories[-1].data_ptr()))):
        results = [(fill_kept_scratch(byte), call())[1] for byte in (0x00, 0xFF, 0x7F)]
    assert stages == {1} and len(scratch) == 1
    assert_same(results[1:], results[:2])


@pytest.mark.cpu_only
def test_scratch_from_inference_mode_serves_later_calls():
    def calls():
        q, k, v = oracle.random_qkv(20, 64)
        with torch.inference_mode():
            first = tritonark.sageattn(q, k.mT, v)
        return first, tritonark.sageattn(q, k.mT, v)

    with ThreadPoolExecutor(1) as pool:  # a thread that has no scratch yet
        assert torch.equal(*pool.submit(calls).result())


@pytest.mark.cpu_only
def test_python_runs_while_a_cpu_plan_does():
    """Another thread sees the output half written. With the GIL held, it could see only none or all of it."""
    x, weight = torch.randn(4096, 2048), Truth.random(2048, 2048).weight()
    call, out = LinearCall(x, None, False, (), weight._packed), torch.full((4096, 2048), torch.nan)
    sized, corners, seen = LINEAR.sized(call, devices.kernels(), {}, [out]), out.numpy()[::4095, ::2047], set()
    addresses = [0, *(0 if each is None else each.data_ptr() for each in LINEAR.tensors_of(call))]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sized.run, call, addresses, [out])
        while not running.done():
            seen.add(sum(map(math.isnan, corners.flatten().tolist())))
    assert seen & {1, 2, 3}


@pytest.mark.cpu_only
def test_the_tables_of_plans_are_bounded():
    q, k, v = oracle.random_qkv(1, 9)
    with mock.patch.object(_op, "_MOST_REMEMBERED", 4):
        for scale in range(10):
            tritonark.sageattn(q, k, v, sm_scale=scale)
    assert len(_op._plans) == len(_op._recent) == 4
