"""Experts with other activations than SiLU, and with biases."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.linear import oracle
from tests.linear.oracle import check_moe, random_experts, random_routing, without_ties
from tests.moe.test_moe import both_modes

GATES = [
    {"activation": "silu", "limit": 0.7},
    {"activation": "gelu"},
    {"activation": "gelu_tanh"},
    {"activation": "gpt_oss"},
    {"activation": "gpt_oss", "alpha": 0.9, "limit": 1.5},
    {"activation": "relu2"},
]


def problem(gate, tokens=9, experts=3, hidden=70, inner=45, dtype=torch.float32, size=4.0):
    parts = 1 if gate["activation"] == "relu2" else 2
    first, second = random_experts(experts, hidden, inner, parts=parts, group_size=32, spread=0.3)
    x = without_ties((size * torch.randn(tokens, hidden)).to(dtype), first)
    biases = {"bias1": torch.randn(experts, parts * inner).to(dtype), "bias2": torch.randn(hidden, experts).T}
    return (x, first, second, *random_routing(tokens, experts, min(experts, 2))), biases


@both_modes
@pytest.mark.parametrize("gate", GATES, ids=str)
@pytest.mark.interpreted(nvidia=True)
def test_each_activation_with_biases(either_backend, gate, act_dtype):
    arguments, biases = problem(gate)
    check_moe(*arguments, act_dtype, **biases, **gate)


@both_modes
@given(data=st.data(), gate=st.sampled_from(GATES), used=st.sets(st.sampled_from(["bias1", "bias2"])))
@pytest.mark.levels("portable", "avx2", "amx")
def test_any_problem(level, act_dtype, data, gate, used):
    sizes = [data.draw(st.integers(1, most)) for most in (40, 4, 600, 100)]
    arguments, biases = problem(gate, *sizes, dtype=data.draw(oracle.dtypes))
    check_moe(*arguments, act_dtype, data.draw(oracle.configs), **{name: biases[name] for name in used}, **gate)


@pytest.mark.parametrize("gate", GATES, ids=str)
def test_far_gates_stay_finite_and_a_nan_spoils_only_its_token(gate):
    (x, first, second, *routing), _ = problem(gate, size=1e15)
    out = check_moe(x, first, second, *routing, None, **gate)
    x[0, 3] = torch.nan
    spoiled = tritonark.fused_moe(x, first.weight(), second.weight(), *routing, **gate)
    assert spoiled[0].isnan().all() and torch.equal(spoiled[1:], out[1:])


@pytest.mark.parametrize("gate", GATES[-2:], ids=str)
def test_the_module_saves_its_biases_and_compiles(gate):
    (x, first, second, *routing), biases = problem(gate)
    expected = check_moe(x, first, second, *routing, None, **biases, **gate)
    saved = tritonark.nn.Int4Experts(first.weight(), second.weight(), **biases, **gate).state_dict()
    layer = tritonark.nn.Int4Experts(first.weight(), second.weight(), **{k: 0 * x for k, x in biases.items()}, **gate)
    layer.load_state_dict(saved)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, *routing), expected)


def test_the_module_takes_rows_that_lie_expert_by_expert():
    (x, first, second, weights, ids), _ = problem(GATES[1])
    layer, scores = (
        tritonark.nn.Int4Experts(first.weight(), second.weight()),
        torch.zeros(9, 3).scatter(1, ids, weights),
    )
    rows = (scores.T[..., None] * x).flatten(0, 1)
    expected = check_moe(rows, first, second, torch.ones(27, 1), torch.arange(27)[:, None] // 9, None)
    torch.testing.assert_close(layer(rows), expected)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "activation is 'relu'", {"activation": "relu"}),
        (ValueError, "since 'relu2' has no gate", {"activation": "relu2"}),
        (ValueError, "alpha is 1.5, but", {"alpha": 1.5}),
        (ValueError, "limit is -1", {"limit": -1}),
        (ValueError, "limit is 1e-60", {"limit": 1e-60}),
        (TypeError, "limit is a str", {"limit": "7"}),
        (ValueError, r"bias1 has shape \[90\]; .* \[3, 90\]", {"bias1": lambda: torch.zeros(90)}),
        (TypeError, "bias2 has dtype torch.int64", {"bias2": lambda: torch.zeros(3, 70).long()}),
    ],
)
def test_refusals(error, message, options):
    (x, first, second, *routing), _ = problem(GATES[0])
    options = {name: value() if callable(value) else value for name, value in options.items()}
    with pytest.raises(error, match=message):
        tritonark.fused_moe(x, first.weight(), second.weight(), *routing, **options)
    with pytest.raises(error, match=message):
        tritonark.nn.Int4Experts(first.weight(), second.weight(), **options)
