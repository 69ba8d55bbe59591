"""The drop-in serves what it can, and otherwise behaves exactly as PyTorch's function."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import tritonark
from tests import devices
from tests.attention import oracle
from tests.launches import launched
from tritonark import scaled_dot_product_attention as drop_in
from tritonark.attention import _crossover
from tritonark.integrations import sageattention

torch_sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def assigned_over_torch(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", drop_in)


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {"scale": 0.1}),
        ({}, {"is_causal": True}),
        ({}, {"attn_mask": torch.arange(70) % 3 > 0}),
        ({"heads": 4, "kv_heads": 2}, {"enable_gqa": True}),
        ({"kv_heads": 1}, {}),
    ],
)
def test_served_calls_are_quantized_and_mean_what_torch_means(shape, options, qk_dtype, device):
    q, k, v = oracle.random_qkv(40, 70, **shape)
    if "attn_mask" in options:
        options = {"attn_mask": options["attn_mask"].to(device).expand(40, 70)}
    with oracle.prefill_launches() as launches:
        out = F.scaled_dot_product_attention(q, k, v, qk_dtype=qk_dtype, **options)
    integers = oracle.operands_of(launches[0]).q.data
    if devices.is_gpu() and integers.dtype == torch.int8:  # without a 4-bit instruction, nibbles are not packed
        assert integers.int().abs().max() == (127 if qk_dtype == "int8" else 8)
    else:
        assert integers.dtype == (torch.int8 if qk_dtype == "int8" else torch.uint8)
    oracle.assert_within_budget(out, torch_sdpa(q, k, v, **options), qk_dtype)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_fewer_axes(batch):
    q, k, v = torch.randn(3, *batch, 40, 64)
    oracle.assert_within_budget(drop_in(q, k, v), torch_sdpa(q, k, v), "int8")


@pytest.mark.parametrize(
    ("shapes", "dtype", "options"),
    [
        ([(1, 2, 40, 512)] * 3, torch.float32, {}),
        ([(1, 2, 40, 64)] * 3, torch.float64, {}),
        ([(1, 2, 40, 64)] * 3, torch.float32, {"dropout_p": 0.5}),
        ([(1, 2, 40, 64)] * 3, torch.float32, {"scale": torch.tensor(0.1)}),
        ([(2, 1, 2, 40, 64)] * 3, torch.float32, {"is_causal": True}),
        ([(3, 2, 40, 64), (1, 2, 40, 64), (1, 2, 40, 64)], torch.float32, {"scale": 0.2}),
    ],
)
def test_the_rest_is_torchs_own_result(shapes, dtype, options):
    qkv = [torch.randn(shape, dtype=dtype) for shape in shapes]
    with torch.random.fork_rng():
        expected = torch_sdpa(*qkv, **options)
    assert torch.equal(F.scaled_dot_product_attention(*qkv, **options), expected)


def test_gradients_are_torchs():
    qkv = [x.requires_grad_() for x in oracle.random_qkv(40, 40)]
    ours, theirs = [torch.autograd.grad(op(*qkv).sum(), qkv) for op in (drop_in, torch_sdpa)]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_what_torch_refuses_is_refused():
    with pytest.raises(RuntimeError, match="must match"):
        drop_in(*oracle.random_qkv(40, 40, heads=4, kv_heads=2))


def test_autocast_sets_the_dtype(device):
    q, k, v = oracle.random_qkv(40, 40)
    with torch.autocast(device, torch.bfloat16):
        out = drop_in(q, k, v.bfloat16())
    assert torch.equal(out, tritonark.sageattn(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_a_torch_module_picks_it_up():
    module, x = torch.nn.MultiheadAttention(128, 2).eval(), torch.randn(40, 1, 128)
    with torch.no_grad(), oracle.prefill_launches() as launches:
        out, expected = [module(x, x, x, need_weights=weights)[0] for weights in (False, True)]
    assert len(launches) == 1
    oracle.assert_within_budget(out, expected, "int8")


@pytest.mark.parametrize(("bias", "align"), [(causal_lower_right, "bottom_right"), (causal_upper_left, "top_left")])
def test_torchs_causal_bias_objects(bias, align):
    qkv = oracle.random_qkv(20, 70)
    expected = oracle.attention(*qkv, is_causal=True, causal_align=align).out
    oracle.assert_within_budget(F.scaled_dot_product_attention(*qkv, bias(20, 70)), expected, "int8")


def test_the_output_is_laid_out_as_torchs():
    qkv = torch.randn(2, 40, 3, 4, 64).permute(2, 0, 3, 1, 4)
    ours, theirs = drop_in(*qkv), torch_sdpa(*qkv)
    assert ours.stride() == theirs.stride()
    oracle.assert_within_budget(ours, theirs, "int8")


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_records_torchs_op():
    traced = torch.jit.trace(lambda q, k, v: drop_in(q, k, v), oracle.random_qkv(20, 30), check_trace=False)
    qkv = oracle.random_qkv(50, 9)
    assert torch.equal(traced(*qkv), torch_sdpa(*qkv))


def is_served(attend, *arguments, **options):
    with launched() as launches:
        attend(*arguments, **options)
    return bool(launches)


@pytest.fixture
def crossover(monkeypatch):
    """The same on every machine."""
    chosen = _crossover.Crossover(scores_per_row=20, scores=4000, decode_scores=500, masks=())
    monkeypatch.setattr(_crossover, "_remembered", lambda *_: chosen)


@pytest.mark.size_rules
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "dim", "served"),
    [
        (4, 40, 40, 64, True),
        (4, 39, 40, 64, False),
        (2, 40, 40, 64, False),
        (4, 40, 40, 16, False),
        (4, 1, 125, 64, True),
        (4, 1, 124, 64, False),
        (4, 5, 300, 64, False),
    ],
)
def test_problems_below_the_crossover_are_torchs_own_result(crossover, heads, queries, keys, dim, served):
    q, (k, v) = torch.randn(1, heads, queries, dim), torch.randn(2, 1, heads, keys, dim)
    assert is_served(drop_in, q, k, v) == served
    assert served or torch.equal(drop_in(q, k, v), torch_sdpa(q, k, v))


@pytest.mark.size_rules
def test_this_device_leaves_a_tiny_problem_to_torch():
    assert not is_served(drop_in, *oracle.random_qkv(8, 8))


@pytest.mark.size_rules
@pytest.mark.parametrize(("shape", "dtype"), [((8,), torch.bool), ((8, 8), torch.float32)])
def test_masks_that_torch_may_refuse_are_served_at_any_size(crossover, shape, dtype):
    qkv = [x.half() for x in oracle.random_qkv(8, 8)]
    assert is_served(drop_in, *qkv, torch.ones(shape, dtype=dtype))


@pytest.mark.size_rules
def test_the_sageattention_stand_in_yields_to_torch_only_when_assigned_over_it(crossover, monkeypatch):
    qkv = oracle.random_qkv(8, 8)
    assert is_served(sageattention.sageattn, *qkv)
    monkeypatch.setattr(F, "scaled_dot_product_attention", sageattention.sageattn)
    assert not is_served(F.scaled_dot_product_attention, *qkv)


@pytest.mark.size_rules
@pytest.mark.hardware
def test_compiled_calls_follow_the_crossover_and_serve_unknown_lengths(crossover):
    torch.compiler.reset()
    compiled = torch.compile(drop_in, backend="eager", fullgraph=True, dynamic=True)
    assert [is_served(compiled, *torch.randn(3, 1, 4, length, 64)) for length in (8, 50, 9)] == [False, True, False]
    torch.compiler.reset()
    q = torch.randn(1, 4, 50, 64)
    torch._dynamo.decorators.mark_unbacked(k := torch.randn(1, 4, 8, 64), 2)
    assert is_served(torch.compile(lambda q, k: drop_in(q, k, k), backend="eager", fullgraph=True), q, k)


@pytest.mark.size_rules
@pytest.mark.hardware
def test_an_exported_graph_takes_lengths_on_both_sides_of_the_crossover(crossover):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return drop_in(x, x, x)

    sizes = {"x": {2: torch.export.Dim("length", min=2, max=999)}}
    graph = torch.export.export(Attend(), (torch.randn(1, 4, 50, 64),), dynamic_shapes=sizes, strict=True).module()
    for x in (torch.randn(1, 4, 8, 64), torch.randn(1, 4, 70, 64)):
        oracle.assert_within_budget(graph(x), torch_sdpa(x, x, x), "int8")


@pytest.mark.size_rules
@pytest.mark.parametrize(
    ("is_causal", "scale", "enable_gqa"),
    [(1, None, None), (np.True_, None, 1), (True, 0.0, False), (True, -0.1, False)],
)
def test_options_mean_the_same_on_both_sides_of_the_crossover(crossover, is_causal, scale, enable_gqa):
    for length in (8, 70):
        qkv = oracle.random_qkv(length, length)
        out = drop_in(*qkv, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
        oracle.assert_within_budget(out, oracle.attention(*qkv, is_causal=True, sm_scale=scale).out, "int8")
