"""W4A16 and W4A8 against float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.attention.oracle import relative_error
from tests.linear import oracle
from tests.linear.oracle import OPS, PATHS, Truth, check_linear
from tritonark import Int4Weight

both_modes = pytest.mark.parametrize("act_dtype", OPS)


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    inputs = draw(st.integers(1, 700) | st.sampled_from([128, 512, 576, 1088]))
    outputs, rows, dtype = draw(st.integers(1, 140)), draw(st.integers(1, 70)), draw(oracle.dtypes)
    options = {"group_size": draw(oracle.group_sizes), "grouping": draw(oracle.groupings), "dtype": draw(oracle.dtypes)}
    bias_dtype = draw(st.sampled_from([None, dtype, torch.float32]))
    bias = bias_dtype and torch.randn(outputs).to(bias_dtype)
    return torch.randn(rows, inputs).to(dtype), Truth.random(outputs, inputs, **options), bias


@both_modes
@given(problem=problems(), config=oracle.configs)
@pytest.mark.interpreted(nvidia=True, intel=True)
def test_any_problem_at_every_level(level, act_dtype, problem, config):
    x, truth, bias = problem
    check_linear(x, truth, act_dtype, bias, config)


@both_modes
@given(problem=problems())
def test_any_problem_in_the_fallback(fallback, act_dtype, problem):
    x, truth, bias = problem
    check_linear(x, truth, act_dtype, bias)


@pytest.mark.hardware
@both_modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_tile_shape_with_very_different_scales_in_groups_of_32(level, act_dtype, dtype):
    truth = Truth.random(70, 544, group_size=32, dtype=torch.float32, spread=6.0)
    for rows in [*range(1, 16), 33]:
        for config in PATHS:
            check_linear(torch.randn(rows, 544).to(dtype), truth, act_dtype, config=config)


@pytest.mark.parametrize("config", PATHS)
@pytest.mark.parametrize(("value", "zero"), [(15, 0), (0, 15), (15, 15)])
@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_are_exact_at_their_extremes(level, config, value, zero, sign):
    ones = torch.ones(32, 1024, dtype=torch.int64)
    truth = Truth(value * ones, zero * ones[:, :1], torch.ones(32, 1), 0 * ones[0])
    out = tritonark.w4a8_linear(torch.full((7, 1024), sign * 127.0), truth.weight(), config=config)
    assert (out == sign * 127 * 1024 * (value - zero)).all()


@pytest.mark.hardware
@both_modes
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 1000), (1000, 576), (11008, 40), (64, 11008)])
@pytest.mark.parametrize("rows", [1, 5, 300])
def test_sizes_that_fit_no_tile(act_dtype, inputs, outputs, rows):
    check_linear(torch.randn(rows, inputs), Truth.random(outputs, inputs), act_dtype)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_the_accuracy_budgets(level, dtype, rows, group_size):
    weight, x = Int4Weight.quantize(torch.randn(128, 2048) / 45, group_size), torch.randn(rows, 2048).to(dtype)
    exact = x.double() @ weight.dequantize(torch.float64).T
    budget = 1e-5 if dtype == torch.float32 else 2 * relative_error(x @ weight.dequantize(dtype).T, exact)
    assert relative_error(tritonark.w4a16_linear(x, weight), exact) <= budget
    assert 1e-3 < relative_error(tritonark.w4a8_linear(x, weight), exact) < 0.015


@pytest.mark.parametrize("grouping", ["regular", "act-order"])
def test_an_outlier_channel_coarsens_only_its_own_group(either_backend, grouping):
    truth, x = Truth.random(64, 512, group_size=64, grouping=grouping), torch.randn(4, 512)
    x[:, 5] = 1e4
    truth.scales[:, truth.groups[5]] = 0
    assert relative_error(tritonark.w4a8_linear(x, truth.weight()), x.double() @ truth.matrix().T) < 0.015


@both_modes
@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0, 3), (1, 1, 1)])
def test_any_leading_axes(either_backend, act_dtype, shape):
    check_linear(torch.randn(*shape, 100), Truth.random(50, 100), act_dtype, torch.randn(50))


@both_modes
def test_any_strides_and_no_input_is_changed(act_dtype):
    truth, buffer = Truth.random(50, 100), torch.randn(200, 200)
    kept = buffer.clone()
    negated = torch.randn(3, 100, dtype=torch.complex64).conj().imag
    for x in (buffer.T[:9, :100], buffer[::50, 3:103], buffer[:5, ::2], buffer[0, :100].expand(6, 100), negated):
        check_linear(x, truth, act_dtype, buffer[:50, 7])
    assert torch.equal(buffer, kept)


@both_modes
@pytest.mark.parametrize("config", PATHS)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_nan_spoils_its_row_and_no_other(level, act_dtype, config, poison, dtype):
    weight, x = Truth.random(40, 200, grouping="uneven").weight(), torch.randn(9, 200).to(dtype)
    clean = OPS[act_dtype](x, weight, config=config)
    x[0, 0] = x[4, 199] = poison
    out = OPS[act_dtype](x, weight, config=config)
    assert not out[[0, 4]].isfinite().any()
    assert torch.equal(out[[1, 2, 3, 5, 6, 7, 8]], clean[[1, 2, 3, 5, 6, 7, 8]])


@both_modes
@pytest.mark.parametrize("config", PATHS)
@pytest.mark.parametrize(("size", "scale"), [(3e38, 1e-6), (1e-30, 1e30), (1.0, 1e-30), (0.0, 1.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_extreme_finite_values(level, act_dtype, config, size, scale, dtype):
    truth = Truth.random(32, 256, dtype=torch.float32, spread=0.0)
    x = ((0.5 + torch.rand(6, 256) / 2) * size).to(dtype)
    check_linear(x, truth._replace(scales=truth.scales * scale), act_dtype, config=config)


@both_modes
def test_float16_sums_may_pass_its_range_on_the_way(act_dtype):
    values = torch.tensor([15, 1]).repeat_interleave(256).expand(32, 512)
    truth = Truth(values, torch.full((32, 4), 8), torch.ones(32, 4).half(), torch.arange(512) // 128)
    out = OPS[act_dtype](torch.full((2, 512), 127 * 64.0).half(), truth.weight())
    assert not out.any()


@pytest.mark.cpu_only
@both_modes
def test_equal_calls_give_equal_bits_on_any_number_of_threads(act_dtype):
    weight, x = Truth.random(700, 600).weight(), torch.randn(90, 600)
    threads, first = torch.get_num_threads(), OPS[act_dtype](x, weight)
    try:
        for count in (1, 2, 7):
            torch.set_num_threads(count)
            assert torch.equal(OPS[act_dtype](x, weight), first)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.cpu_only
def test_bfloat16_instructions_can_be_declined(level):
    truth, x = Truth.random(40, 256), torch.randn(20, 256).bfloat16()
    declined = check_linear(x, truth, None, config={"bfloat16": 0})
    assert torch.equal(declined, tritonark.w4a16_linear(x.float(), truth.weight()).bfloat16())


@both_modes
def test_torchs_defaults_and_autocast_change_nothing(either_backend, act_dtype, device):
    weight, x = Truth.random(40, 100, grouping="act-order").weight(), torch.randn(3, 100)
    expected = OPS[act_dtype](x, weight)
    with torch.device("meta"), torch.autocast(device):
        assert torch.equal(OPS[act_dtype](x, weight), expected)


@both_modes
def test_a_huge_activation_against_a_zero_weight(act_dtype):
    truth = Truth(
        torch.eye(1, 32).long() * 15, torch.zeros(1, 1).long(), torch.full((1, 1), 2e3), torch.zeros(32).long()
    )
    assert OPS[act_dtype](torch.eye(32)[1] * 3e38, truth.weight()) == 0
