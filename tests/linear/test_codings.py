"""8-bit and MXFP4 weights, in every op that takes a weight."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.attention.oracle import relative_error
from tests.linear import oracle
from tests.linear.oracle import Int8Truth, Mxfp4Truth, check_linear, check_moe, random_experts, without_ties
from tests.moe.test_moe import both_modes
from tritonark import Int4Weight
from tritonark.nn import Int4Linear

kinds = pytest.mark.parametrize("kind", [Int8Truth, Mxfp4Truth])


@st.composite
def truths(draw, kind, *experts):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    inputs = 32 * draw(st.integers(1, 20)) if kind is Mxfp4Truth else draw(st.integers(1, 600))
    options = {"group_size": draw(oracle.group_sizes), "grouping": draw(oracle.groupings), "dtype": draw(oracle.dtypes)}
    return kind.random(*experts, draw(st.integers(1, 100)), inputs, **options)


def check_any_linear(kind, act_dtype, data):
    truth, rows = data.draw(truths(kind)), data.draw(st.sampled_from([1, 1, 2, 5, 40]))
    x = torch.randn(rows, truth.values.shape[1]).to(data.draw(oracle.dtypes))
    check_linear(x, truth, act_dtype, config=data.draw(oracle.configs))


@both_modes
@given(data=st.data())
@pytest.mark.levels("portable", "avx2", "avx_vnni", "avx512bw", "amx")
@pytest.mark.interpreted(nvidia=True, intel=True)
def test_mxfp4_with_each_kind_of_lookup(level, act_dtype, data):
    check_any_linear(Mxfp4Truth, act_dtype, data)


@kinds
@both_modes
@given(data=st.data())
def test_any_linear_problem(either_backend, kind, act_dtype, data):
    check_any_linear(kind, act_dtype, data)


@pytest.mark.gpu_only
@both_modes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("rows", "config"), [(1, None), (1, {"gemv": 1}), (20, {"unpack_once": 1}), (200, None)], ids=str
)
def test_mxfp4_in_each_of_a_gpus_kernels(act_dtype, dtype, rows, config):
    check_linear(torch.randn(rows, 256).to(dtype), Mxfp4Truth.random(70, 256), act_dtype, config=config)


@pytest.mark.levels("avx2", "avx512bw")
@pytest.mark.parametrize("config", oracle.PATHS, ids=str)
@pytest.mark.parametrize("code", [7, 15])
def test_the_largest_mxfp4_products_do_not_overflow(level, code, config):
    truth = Mxfp4Truth.random(32, 64)
    check_linear(
        torch.tensor([[1.0], [-1.0]]).expand(2, 64),
        truth._replace(values=0 * truth.values + code),
        "int8",
        config=config,
    )


@kinds
@both_modes
def test_experts(kind, act_dtype):
    first, second = random_experts(3, 96, 64, kind, group_size=32, spread=0.3)
    check_moe(without_ties(torch.randn(20, 96), first), first, second, *oracle.random_routing(20, 3, 2), act_dtype)


@kinds
@given(data=st.data())
def test_values_are_exact_and_stay_so_when_saved_or_sharded(kind, data):
    truth = data.draw(truths(kind, *data.draw(st.sampled_from([(), (2,)]))))
    weight, exact = truth.weight(), truth.matrix()
    restored = Int4Weight.__new__(Int4Weight)
    restored.__setstate__(weight.__getstate__())
    for each in (weight, restored, copy.deepcopy(weight)):
        assert torch.equal(each.dequantize(torch.float64), exact) and each.coding == weight.coding != "int4"
    if exact.shape[-1] % 2 == 0:
        assert torch.equal(weight.shard("in", 1, 2).dequantize(torch.float64), exact.chunk(2, -1)[1])


@both_modes
def test_mxfp4_cut_inside_a_group(act_dtype):
    weight, x = Mxfp4Truth.random(40, 160).weight().shard("in", 1, 4), torch.randn(3, 40)
    assert relative_error(oracle.OPS[act_dtype](x, weight), x @ weight.dequantize().T) < (0.015 if act_dtype else 1e-5)


def test_every_scale_of_mxfp4_is_exact():
    truth = Mxfp4Truth.random(255, 32)._replace(zeros=torch.arange(255)[:, None])
    assert torch.equal(truth.weight().dequantize(torch.float64), truth.matrix())


def test_the_largest_float16_scales_of_8_bits():
    truth = Int8Truth.random(8, 64, group_size=32)
    truth = truth._replace(scales=torch.full_like(truth.scales, 60000))
    check_linear(torch.randn(2, 64), truth, None)


@pytest.mark.parametrize(("kind", "most_bits"), [(Int8Truth, 8.5), (Mxfp4Truth, 5)])
def test_they_stay_packed(kind, most_bits):
    indices = 2 * 1024 * 4
    assert 8 * (kind.random(256, 1024).weight().nbytes - indices) / 256 / 1024 <= most_bits


@kinds
@pytest.mark.parametrize("grouping", ["regular", "act-order"])
def test_gradients_and_compiling(kind, grouping):
    truth, x = kind.random(40, 160, grouping=grouping), torch.randn(3, 160, requires_grad=True)
    layer = Int4Linear(truth.weight())
    layer(x).sum().backward()
    assert relative_error(x.grad, truth.matrix().sum(0).expand(3, -1)) < 1e-5
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))


@pytest.mark.parametrize(("kind", "coding", "words"), [(Int8Truth, 1, 16), (Mxfp4Truth, 2, 8)])
def test_they_are_saved_as_version_2(kind, coding, words):
    truth = kind.random(5, 64, group_size=32)
    state = Int4Linear(truth.weight()).state_dict()
    assert state["weight.format"].tolist() == [2, 64, 32, coding]
    assert torch.equal(state["weight.words"], oracle.words(truth.values, 32 * words // 64))
    (layer := Int4Linear(Int4Weight.quantize(torch.ones(5, 64)))).load_state_dict(state)
    assert torch.equal(layer.weight.dequantize(torch.float64), truth.matrix())
    if kind is Mxfp4Truth:
        with pytest.raises(RuntimeError, match="says MXFP4"):
            layer.load_state_dict(state | {"weight.zeros": state["weight.zeros"] - 1})


@pytest.mark.parametrize("symmetric", [False, True])
def test_rounding_to_8_bits_is_within_half_a_step(symmetric):
    floats = torch.randn(40, 200)
    weight = Int4Weight.quantize(floats, 64, symmetric=symmetric, bits=8)
    assert (weight.dequantize() - floats).abs().max() <= 1.01 * floats.abs().max() / 255


def test_refusals():
    blocks, scales = Mxfp4Truth.random(8, 64).tensors()
    for error, message, call in [
        (TypeError, "blocks has dtype", lambda: Int4Weight.from_mxfp4(blocks.int(), scales)),
        (ValueError, r"blocks has shape \[8, 32\]", lambda: Int4Weight.from_mxfp4(blocks.flatten(1), scales)),
        (ValueError, r"scales has shape .* \[8, 2\]", lambda: Int4Weight.from_mxfp4(blocks, scales[:, :1])),
        (ValueError, "scales holds 255", lambda: Int4Weight.from_mxfp4(blocks, scales | 255)),
        (ValueError, "bits is 3", lambda: tritonark.Int4Weight.quantize(torch.ones(8, 8), bits=3)),
    ]:
        with pytest.raises(error, match=message):
            call()
