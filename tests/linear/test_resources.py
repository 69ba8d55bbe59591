"""What a linear or MoE call may touch, allocate and compile."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.linear import oracle, test_linear
from tests.linear.oracle import OPS, Truth
from tests.memory import allocations, fenced, fenced_allocations, unreadable
from tests.moe import test_moe

pytestmark = pytest.mark.cpu_only

both_modes = pytest.mark.parametrize("act_dtype", OPS)


def fenced_weight(weight, at_end):
    return weight._mapped(lambda x: fenced(x, at_end))


@both_modes
@given(problem=test_linear.problems(), config=oracle.configs, at_end=st.booleans())
def test_no_linear_access_strays_past_a_tensor(level, act_dtype, problem, config, at_end):
    x, truth, bias = problem
    expected = OPS[act_dtype](x, weight := truth.weight(), bias, config=config)
    arguments = fenced(x, at_end), fenced_weight(weight, at_end), bias if bias is None else fenced(bias, at_end)
    with fenced_allocations(at_end):
        assert torch.equal(OPS[act_dtype](*arguments, config=config), expected)


@both_modes
@given(problem=test_moe.problems(), config=oracle.configs, at_end=st.booleans())
def test_no_moe_access_strays_past_a_tensor(level, act_dtype, problem, config, at_end):
    x, first, second, *routing = problem
    weights, options = (first.weight(), second.weight()), {"act_dtype": act_dtype, "config": config}
    expected = tritonark.fused_moe(x, *weights, *routing, **options)
    arguments = [fenced(x, at_end), *(fenced_weight(w, at_end) for w in weights), *(fenced(r, at_end) for r in routing)]
    with fenced_allocations(at_end):
        assert torch.equal(tritonark.fused_moe(*arguments, **options), expected)


def test_a_scrambled_order_stays_inside_the_row():
    weight = Truth.random(32, 256, grouping="act-order").weight()
    weight._packed.order.random_(-(2**31), 2**31 - 1)
    with fenced_allocations(True):
        assert not tritonark.w4a16_linear(torch.randn(2, 256), weight).any()


@both_modes
@pytest.mark.parametrize("tokens", [1, 100])
def test_unused_experts_are_never_read(act_dtype, tokens):
    w1, w2 = (truth.weight() for truth in oracle.random_experts(3, 512, 256))
    x, weights, ids = torch.randn(tokens, 512), torch.rand(tokens, 1), torch.ones(tokens, 1, dtype=torch.int64)
    expected = tritonark.fused_moe(x, w1, w2, weights, ids, act_dtype=act_dtype)
    w1, w2 = (fenced_weight(weight, at_end=False) for weight in (w1, w2))
    with unreadable(*(weight._packed.words[expert] for weight in (w1, w2) for expert in (0, 2))):
        out = tritonark.fused_moe(x, w1, w2, weights, ids, act_dtype=act_dtype)
    assert torch.equal(out, expected)


@both_modes
def test_no_dequantized_copy_is_made(act_dtype):
    weight, x = tritonark.Int4Weight.quantize(torch.randn(4096, 1024)), torch.randn(20, 1024)
    assert sum(allocations(lambda: OPS[act_dtype](x, weight))) < weight.nbytes / 2


def test_the_fallback_dequantizes_in_pieces(fallback):
    weight, x = tritonark.Int4Weight.quantize(torch.randn(16384, 1024)), torch.randn(2, 1024)
    assert max(allocations(lambda: tritonark.w4a16_linear(x, weight))) <= weight.nbytes


@both_modes
def test_new_sizes_dtypes_and_groups_compile_nothing(act_dtype):
    from tritonark.kernels.cpu import _launch

    def call(rows, dtype, group_size):
        x = torch.randn(rows, 250 - rows).to(dtype)
        w1, w2 = (
            truth.weight() for truth in oracle.random_experts(2, 250 - rows, 8, group_size=group_size, dtype=dtype)
        )
        OPS[act_dtype](x, Truth.random(rows, 250 - rows, group_size=group_size, dtype=dtype).weight())
        tritonark.fused_moe(x, w1, w2, *oracle.random_routing(rows, 2, 1), act_dtype=act_dtype)

    for dtype in oracle.DTYPES:
        call(100, dtype, 128)
    with mock.patch.object(_launch, "entry_of", wraps=_launch.entry_of) as compiles:
        for rows in range(1, 201):
            call(rows, oracle.DTYPES[rows % 3], [32, 64, 128, -1][rows % 4])
    assert compiles.call_count == 0


def test_python_threads_do_not_disturb_each_other():
    weight, inputs = Truth.random(300, 300).weight(), [torch.randn(rows, 300) for rows in (1, 2, 9, 80) * 50]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: tritonark.w4a8_linear(x, weight), inputs))
    assert all(torch.equal(out, tritonark.w4a8_linear(x, weight)) for out, x in zip(results, inputs, strict=True))
