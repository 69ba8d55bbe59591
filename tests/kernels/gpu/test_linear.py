"""What only the GPU's linear and MoE kernels do."""

import pytest
import torch

import tritonark
from tests.attention.oracle import relative_error
from tests.devices import interpreted, is_intel
from tests.launches import launched
from tests.linear.oracle import OPS, Truth, check_linear, check_moe, random_experts, random_routing, without_ties

pytestmark = pytest.mark.gpu_only
both_modes = pytest.mark.parametrize("act_dtype", OPS)


@pytest.mark.hardware
@both_modes
@pytest.mark.parametrize(
    ("dtype", "scales"), [(torch.float16,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float16)], ids=str
)
@pytest.mark.parametrize("group_size", [32, 128])
def test_every_default_tile_on_a_busy_gpu(act_dtype, dtype, scales, group_size):
    """Races need many programs at once, so each call is repeated."""
    truth = Truth.random(4200, 2048, group_size=group_size, dtype=scales, spread=2.0)
    weight = truth.weight()
    for rows in (1, 17, 50, 100, 1000, 1100):
        first = check_linear(x := torch.randn(rows, 2048).to(dtype), truth, act_dtype)
        assert all(torch.equal(OPS[act_dtype](x, weight), first) for _ in range(10))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_prescaling_stays_within_budget_and_can_be_declined(dtype):
    weight, x = tritonark.Int4Weight.quantize(torch.randn(64, 512).to(dtype)), torch.randn(130, 512).to(dtype)
    exact = x.double() @ weight.dequantize(torch.float64).T
    with launched("gemm") as launches:
        for prescale in (1, 0):
            out = tritonark.w4a16_linear(x, weight, config={"prescale": prescale})
            assert relative_error(out, exact) <= 2 * relative_error(x @ weight.dequantize(dtype).T, exact)
    assert [plan.prescaled for plan, _ in launches] == [True, False]


@pytest.mark.parametrize(
    ("act_dtype", "group_size"),
    [pytest.param("int8", 64, marks=pytest.mark.interpreted(nvidia=True)), ("int8", 128), (None, 128)],
)
@pytest.mark.parametrize("descriptors", [0, 1])
def test_a_tall_tile_is_multiplied_in_strips(act_dtype, group_size, descriptors):
    """The last tile ends in its first strip, or in its second."""
    config = {"block_m": 256, "block_n": 64, "warps": 4, "stages": 2, "registers": 0, "prescale": 0, "unpack_once": 0}
    truth, bias = Truth.random(70, 256, group_size=group_size, spread=2.0), torch.randn(70).half()
    for rows in (257, 130):
        x = (torch.randn(rows, 256) * torch.rand(rows, 1)).half()
        with launched("gemm") as launches:
            check_linear(x, truth, act_dtype, bias, {**config, "descriptors": descriptors, "splits": 1 + descriptors})
        assert [meta.dot_m for meta, _ in launches] == [256 if is_intel() else 128]


@pytest.mark.interpreted(nvidia=True)
def test_experts_rows_are_multiplied_in_strips():
    """Their rows end in no tile, in a first strip, in a second one, and in a second tile."""
    config = {"block_m": 256, "block_n": 64, "warps": 4, "stages": 2, "registers": 0}
    ids = torch.arange(4).repeat_interleave(torch.tensor([0, 5, 130, 257]))[torch.randperm(392), None]
    first, second = random_experts(4, 64, 64, group_size=64, spread=0.3)
    x, biases = without_ties(torch.randn(392, 64).half(), first), (torch.randn(4, 128), torch.randn(4, 64))
    check_moe(x, first, second, torch.rand(392, 1), ids, "int8", config, *biases)


@both_modes
@pytest.mark.parametrize("group_size", [interpreted(32, intel=True), 128])
@pytest.mark.parametrize("splits", [1, 3])
def test_gemv(act_dtype, group_size, splits):
    truth, x = Truth.random(70, 640, group_size=group_size), torch.randn(1, 640).half()
    with launched("gemv") as launches:
        check_linear(x, truth, act_dtype, torch.randn(70).half(), {"gemv": 1, "splits": splits})
    assert len(launches) == 1


@both_modes
@pytest.mark.parametrize("group_size", [interpreted(32, intel=True), 128])
def test_weights_are_unpacked_once_through_bounded_scratch(act_dtype, group_size, monkeypatch):
    monkeypatch.setattr("tritonark.kernels.gpu.linear._steps._UNPACKED_BYTES", 1)
    truth, x = Truth.random(150, 256, group_size=group_size), torch.randn(140, 256).half()
    with launched("dense_gemm") as launches:
        check_linear(x, truth, act_dtype, torch.randn(150).half(), {"unpack_once": 1})
    assert len(launches) > 1


@pytest.mark.hardware
@both_modes
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tokens", [1, 100, 1500])
def test_mixtures_at_every_default_tile(act_dtype, dtype, tokens):
    first, second = random_experts(4, 1024, 1152, dtype=dtype, spread=0.3)
    x = without_ties(torch.randn(tokens, 1024).to(dtype), first)
    check_moe(x, first, second, *random_routing(tokens, 4, 2), act_dtype)


def test_a_remembered_call_does_not_prescale_wider_scales():
    x, truth = 1000 * torch.randn(100, 128).half(), Truth.random(32, 128)
    check_linear(x, truth, None)
    with launched("gemm") as launches:
        check_linear(x, truth._replace(scales=truth.scales.float() * 1e-6), None)
    assert not launches[0][0].prescaled


@pytest.mark.hardware
def test_a_mixture_whose_weights_differ_in_their_scales_dtype():
    first, second = random_experts(1, 128, 128, dtype=torch.bfloat16, spread=0.3)
    first = first._replace(scales=first.scales.float())
    check_moe(torch.randn(200, 128).bfloat16(), first, second, *random_routing(200, 1, 1), None)


def test_a_float16_mixture_may_pass_its_range_on_the_way():
    first, second = random_experts(2, 64, 32, dtype=torch.float32, spread=0.0)
    x, second = torch.randn(9, 64).half() * 5e3, second._replace(scales=second.scales * 1e-5)
    check_moe(x, first, second, *random_routing(9, 2, 2), None)


@pytest.mark.parametrize("count", [2, 200])
def test_six_launches_whatever_the_number_of_experts(count):
    w1, w2 = (truth.weight() for truth in random_experts(count, 32, 32))
    with launched() as launches:
        tritonark.fused_moe(torch.randn(8, 32), w1, w2, *random_routing(8, count, 2))
    assert len(launches) == 6
