"""`importance`, GPTQ and `quantize_model(calibration=...)`."""

import copy
import threading
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from bench.measure import relative_error
from tests.models import tiny
from tests.models.tiny import int4_layers, logits_of
from tritonark import Int4Weight
from tritonark.models import _calibration, _statistics, _widening
from tritonark.weights import _gptq
from tritonark.weights._rounding import Grid


def correlated(rows, inputs):
    return torch.randn(rows, inputs) @ (torch.randn(inputs, inputs) * torch.logspace(0, -2, inputs)[:, None])


def calibrated_layer(weight, *batches, group_size=32, **options):
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return tritonark.quantize_model(torch.nn.Sequential(layer), group_size, calibration=batches, **options)[0].weight


@given(
    inputs=st.integers(1, 200),
    group_size=st.sampled_from([32, 128, -1]),
    symmetric=st.booleans(),
    size=st.sampled_from([1e-25, 1, 1e25]),
)
def test_importance_never_raises_the_weighted_error(inputs, group_size, symmetric, size):
    weight, importance = size * torch.randn(9, inputs) ** 3, torch.rand(inputs) ** 4 * size

    def errors(**options):
        rounded = Int4Weight.quantize(weight, group_size, symmetric=symmetric, **options).dequantize(torch.float64)
        return (rounded - weight).square() @ importance.double()

    assert (errors(importance=importance) <= errors() * (1 + 1e-4)).all()


def test_importance_spends_the_range_on_inputs_that_matter():
    weight, importance = torch.randn(64, 128), torch.ones(128)
    weight[:, 5], importance[5] = 8, 0
    nearest, searched = (Int4Weight.quantize(weight, importance=x).dequantize() - weight for x in (None, importance))
    assert searched.square().sum(0) @ importance < 0.6 * nearest.square().sum(0) @ importance


@pytest.mark.parametrize("bad", [lambda: torch.ones(7), lambda: -torch.ones(8), lambda: torch.full((8,), torch.nan)])
def test_a_bad_importance_is_refused(bad):
    with pytest.raises(ValueError, match="importance h"):
        Int4Weight.quantize(torch.ones(4, 8), importance=bad())


def test_error_feedback_is_gptqs():
    """Against the paper's own step, which inverts what is left of the Hessian."""
    weight, x = torch.randn(1, 6, 150), correlated(600, 150)
    hessian, counts = (x.T @ x)[None], torch.tensor([600.0])
    fitted = _gptq.fit(weight, hessian, counts, Grid(32, False))
    steady, rest = _gptq._steadied(hessian, counts)[0].double(), weight[0].double()
    scales, zeros = (each[0].double().repeat_interleave(32, 1) for each in (fitted.scales, fitted.zeros))
    order = steady.diagonal().argsort(descending=True)
    for turn, column in enumerate(order):
        inverse, scale, zero = steady[order[turn:]][:, order[turn:]].inverse(), scales[:, column], zeros[:, column]
        rounded = ((rest[:, column] / scale + zero).round().clamp(0, 15) - zero) * scale
        rest[:, order[turn:]] -= (rest[:, column] - rounded)[:, None] * inverse[0] / inverse[0, 0]
    torch.testing.assert_close(Int4Weight._of(fitted, False).dequantize(torch.float64), rest)


@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"group_size": -1}], ids=str)
def test_unseen_inputs_gain_and_nothing_is_reordered(options):
    weight, (seen, unseen) = torch.randn(48, 200), correlated(4000, 200).chunk(2)
    fitted = calibrated_layer(weight, *seen.chunk(3), **options)
    nearest = Int4Weight.quantize(weight, **{"group_size": 32, **options})
    ours, plain = (relative_error(unseen @ each.dequantize().T, unseen @ weight.T) for each in (fitted, nearest))
    assert ours < 0.7 * plain and fitted._packed.order is None and fitted._packed.format == nearest._packed.format


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:1],
        lambda x: 0 * x,
        lambda x: x[:1].expand(500, -1),
        lambda x: x * (torch.arange(96) % 3 == 0),
        lambda x: x * 1e30,
        lambda x: x * 1e-30,
        lambda x: x.index_fill(0, torch.tensor([3]), torch.nan),
        lambda x: x.index_fill(0, torch.tensor([3]), torch.inf),
    ],
    ids=["one row", "zeros", "singular", "dead inputs", "huge", "tiny", "NaN", "infinity"],
)
def test_poor_statistics_give_a_sound_weight(spoil):
    weight = torch.randn(32, 96).index_fill(0, torch.tensor([0]), 0)
    assert relative_error(calibrated_layer(weight, spoil(correlated(500, 96))).dequantize(), weight) < 0.2


def test_a_hessian_that_cannot_be_factored_gives_no_feedback():
    feedback, costs = _gptq._feedback(torch.tensor([[[1.0, 3], [3, 4]]]))
    assert torch.equal(feedback[0], torch.eye(2)) and costs.tolist() == [[1, 4]]


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2_moe"])
def test_a_model_calibrates_itself_from_a_fixed_seed(kind, tmp_path):
    def quantized(seed, calibration):
        model = tiny.model_of(kind).train()
        state = torch.manual_seed(seed).get_state()
        assert tritonark.quantize_model(model, 32, calibration=calibration).training
        assert torch.equal(torch.get_rng_state(), state)
        return model.eval()

    first, second, nearest, floats = quantized(1, "self"), quantized(2, "self"), quantized(1, None), tiny.model_of(kind)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert relative_error(logits_of(first), logits_of(floats)) < relative_error(logits_of(nearest), logits_of(floats))
    first.save_pretrained(tmp_path)
    with tiny.edited_settings(tmp_path) as settings:
        assert settings["format_version"] == 1


@pytest.mark.cpu_only
def test_each_form_of_batches_gives_the_same_weights():
    tokens = tiny.tokens(4, 30)
    forms = [
        tokens,
        [tokens],
        iter([(tokens,)]),
        {"input_ids": tokens},
        [tiny.transformers.BatchEncoding({"input_ids": tokens})],
    ]
    first, *rest = (tritonark.quantize_model(tiny.model_of("llama"), 32, calibration=x).state_dict() for x in forms)
    torch.testing.assert_close(rest, [first] * len(rest), rtol=0, atol=0)


@pytest.mark.cpu_only
def test_each_block_runs_once_a_batch_and_only_its_statistics_are_held():
    model, alive, counts, calls = tiny.model_of("llama", num_hidden_layers=5), weakref.WeakSet(), [], []
    model.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))

    class Counted(_statistics.LinearStatistics):
        def add(self, *arguments):
            alive.add(self)
            counts.append(len(alive))
            super().add(*arguments)

    with mock.patch.object(_calibration, "LinearStatistics", Counted):
        tritonark.quantize_model(model, calibration=tiny.tokens(6).split(2))
    assert max(counts) == 7 and len(counts) == 3 * 5 * 7 and len(calls) == 3


@pytest.mark.cpu_only
def test_unused_layers_and_experts_with_few_tokens_are_rounded_too():
    floats = tiny.model_of("mixtral", num_local_experts=8)
    floats.model.unused = torch.nn.Linear(64, 64)
    with pytest.warns(UserWarning, match="no calibration input reached 1 layers, such as model.unused"):
        model = tritonark.quantize_model(copy.deepcopy(floats), 32, calibration=tiny.tokens(1, 2))
    assert torch.equal(
        model.model.unused.weight.dequantize(), Int4Weight.quantize(floats.model.unused.weight, 32).dequantize()
    )
    for ours, theirs in zip(model.model.layers, floats.model.layers, strict=True):
        assert relative_error(ours.mlp.experts.w2.dequantize(), theirs.mlp.experts.down_proj) < 0.1


@pytest.mark.cpu_only
@pytest.mark.parametrize("where", ["a batch", "the model", "fitting"])
def test_an_error_or_ctrl_c_leaves_the_model_as_it_was(where):
    model, batches, threads = tiny.model_of("llama").train(), [*tiny.tokens(6).split(2)], threading.active_count()
    state, fit = copy.deepcopy(model.state_dict()), mock.Mock(wraps=_gptq.fit)
    if where == "a batch":
        batches[1] = batches[1] + 1000
    elif where == "the model":
        model.model.layers[1].mlp.forward = mock.Mock(side_effect=KeyboardInterrupt)
    else:
        fit.side_effect = [mock.DEFAULT] * 5 + [KeyboardInterrupt]
    with mock.patch.object(_gptq, "fit", fit), pytest.raises((IndexError, KeyboardInterrupt)):
        tritonark.quantize_model(model, calibration=batches, head_dtype="int8")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not int4_layers(model) and threading.active_count() <= threads + 1  # tqdm keeps one
    assert all(x.training and not (x._forward_hooks or x._forward_pre_hooks) for x in model.modules())


@pytest.mark.parametrize(
    ("error", "message", "calibration"),
    [
        (ValueError, "calibration is 'wikitext'", "wikitext"),
        (ValueError, "calibration is empty", []),
        (TypeError, "calibration holds a str.*Tokenize", ["some text"]),
        (TypeError, "calibration is a bool", True),
        (ValueError, "a Sequential is not a causal language model", "self"),
    ],
)
def test_refusals(error, message, calibration):
    with pytest.raises(error, match=message):
        tritonark.quantize_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), calibration=calibration)


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_widened_products_are_the_exact_ones_rounded(dtype, monkeypatch):
    monkeypatch.setattr(_widening, "_VALUES_AT_ONCE", 100)
    x, w, q = (torch.randint(-40, 40, shape).to(dtype) for shape in ((5, 32), (16, 32), (2, 5, 32)))
    experts, ends = w.view(2, 8, 32).mT, torch.tensor([2, 5], dtype=torch.int32)
    products = [
        lambda to: torch.nn.functional.linear(to(q), to(w), None),
        lambda to: torch.nn.functional.linear(to(x), to(w), bias=to(w[:, 0])),
        lambda to: torch.addmm(to(w[:, 0]), to(x), to(w).T),
        lambda to: torch._grouped_mm(to(x), to(experts), offs=ends),
    ]
    for product in products:
        with _widening._Widening(dtype):
            narrow, wide = product(torch.clone), product(torch.Tensor.float)
        torch.testing.assert_close(narrow, wide.to(dtype), rtol=0, atol=0)
        torch.testing.assert_close(wide, product(torch.Tensor.float), rtol=0, atol=0)
