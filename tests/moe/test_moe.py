"""The fused mixture of experts against a float64 loop over the experts."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention.oracle import relative_error
from tests.launches import launched
from tests.linear import oracle
from tests.linear.oracle import check_moe, random_experts, random_routing, without_ties

both_modes = pytest.mark.parametrize("act_dtype", [None, "int8"])


@st.composite
def problems(draw):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    experts, sizes = draw(st.integers(1, 5)), st.tuples(st.integers(1, 200), st.integers(1, 150))
    hidden, inner = draw(sizes | sizes | st.sampled_from([(576, 24), (40, 544)]))
    options = {"group_size": draw(oracle.group_sizes), "grouping": draw(oracle.groupings), "dtype": draw(oracle.dtypes)}
    first, second = random_experts(experts, hidden, inner, spread=0.3, **options)
    choices = (draw(st.integers(1, 50)), draw(st.integers(1, 3)))
    ids = torch.randint(-1, experts + 1, choices, dtype=draw(st.sampled_from([torch.int32, torch.int64])))
    x = without_ties(torch.randn(choices[0], hidden).to(draw(oracle.dtypes)), first)
    return x, first, second, torch.randn(choices).to(draw(oracle.dtypes)), ids


@both_modes
@given(problem=problems(), config=oracle.configs)
@pytest.mark.interpreted(nvidia=True, intel=True)
def test_any_problem_at_every_level(level, act_dtype, problem, config):
    check_moe(*problem, act_dtype, config)


@both_modes
@given(problem=problems())
def test_any_problem_in_the_fallback(fallback, act_dtype, problem):
    check_moe(*problem, act_dtype)


@pytest.mark.hardware
@both_modes
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
@pytest.mark.parametrize("used", [[5], [0, 7], [-1, 8, 3], [-(2**40), 2**32 + 1, 9, 2]])
def test_unused_experts_crowded_experts_and_skipped_ids(act_dtype, group_size, used):
    first, second = random_experts(8, 192, 160, group_size=group_size, spread=0.3)
    ids = torch.tensor(used)[torch.randint(len(used), (300, 2))]
    weights = torch.rand(300, 2).masked_fill((ids < 0) | (ids >= 8), torch.nan)
    check_moe(without_ties(torch.randn(300, 192), first), first, second, weights, ids, act_dtype)


@pytest.mark.parametrize(("act_dtype", "budget"), [(None, 1e-5), ("int8", 0.02)])
def test_the_accuracy_budgets(act_dtype, budget):
    w1, w2 = (tritonark.Int4Weight.quantize(torch.randn(4, *shape) / 20) for shape in ((512, 384), (384, 256)))
    x, (weights, ids) = torch.randn(30, 384), random_routing(30, 4, 2)
    gate, up = torch.einsum("th,enh->ten", x.double(), w1.dequantize(torch.float64)).chunk(2, 2)
    downs = torch.einsum("ten,ehn->teh", F.silu(gate) * up, w2.dequantize(torch.float64))
    exact = (downs[torch.arange(30)[:, None], ids] * weights[..., None]).sum(1)
    assert relative_error(tritonark.fused_moe(x, w1, w2, weights, ids, act_dtype=act_dtype), exact) < budget


@pytest.fixture
def experts():
    return [truth.weight() for truth in random_experts(6, 96, 40, group_size=32)]


@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (2, 0)])
@pytest.mark.parametrize("k", [0, 2])
def test_any_leading_axes_and_strides(either_backend, experts, shape, k):
    x, weights, ids = torch.randn(*shape, 192), torch.rand(*shape, 2 * k), torch.randint(6, (*shape, 2 * k))
    out = tritonark.fused_moe(x[..., ::2], *experts, weights[..., ::2], ids[..., ::2])
    x, weights, ids = (each[None, ..., ::2].flatten(0, -2).contiguous() for each in (x, weights, ids))
    assert torch.equal(out, tritonark.fused_moe(x, *experts, weights, ids).view(*shape, 96))
    assert out.any() == bool(k and out.numel())


@both_modes
def test_a_nan_spoils_its_token_and_no_other(either_backend, experts, act_dtype):
    x, routing = torch.randn(20, 96), random_routing(20, 6, 2)
    clean = tritonark.fused_moe(x, *experts, *routing, act_dtype=act_dtype)
    x[0, 95] = torch.nan
    out = tritonark.fused_moe(x, *experts, *routing, act_dtype=act_dtype)
    assert out[0].isnan().all() and torch.equal(out[1:], clean[1:])


def test_gates_far_from_zero():
    first, second = random_experts(2, 64, 32)
    check_moe(torch.randn(9, 64) * 1e3, first, second, *random_routing(9, 2, 2), None)


def test_a_long_input_is_taken_in_pieces(monkeypatch):
    limit = "gpu.linear._steps._FLOATS_AT_ONCE" if devices.is_gpu() else "cpu.linear._steps._WORDS_AT_ONCE"
    monkeypatch.setattr(f"tritonark.kernels.{limit}", 5000)
    check_moe(torch.randn(50, 64), *random_experts(3, 64, 32), *random_routing(50, 3, 2), None)


@pytest.mark.cpu_only
@pytest.mark.parametrize("count", [2, 200])
def test_four_launches_whatever_the_number_of_experts(count):
    w1, w2 = (truth.weight() for truth in random_experts(count, 32, 32))
    with launched() as launches:
        tritonark.fused_moe(torch.randn(300, 32), w1, w2, *random_routing(300, count, 2))
    assert len(launches) == 4
