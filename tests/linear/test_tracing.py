"""The linear and MoE ops under torch.compile, graph capture and autograd."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tritonark
from tests.attention.test_tracing import (
    assert_same,
    check_ops_in,
    fresh_compiler,  # noqa: F401
    through_dual,
    through_grad_of_vmap,
    through_jvp,
)
from tests.linear.oracle import Truth
from tests.nn.test_modules import Block
from tritonark.weights import _layouts

pytestmark = pytest.mark.hardware


@pytest.fixture(params=[(None, "regular"), ("int8", "act-order")])
def block(request):
    act_dtype, grouping = request.param
    return Block(act_dtype, grouping=grouping)


def test_one_full_graph_serves_every_length(block):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(7, 300))
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(2, 300), torch.randn(90, 300)):
            assert_same(compiled(x), block(x))


def test_inductor_with_weights_as_arguments():
    def program(x, weight):
        return tritonark.w4a8_linear(x * 2, weight, config={"block_n": 64}) + 1

    compiled = torch.compile(program, fullgraph=True)
    for outputs in (40, 70):
        x, weight = torch.randn(3, 4, 100), Truth.random(outputs, 100).weight()
        assert_same(compiled(x, weight), program(x, weight))


def test_a_compiled_module_follows_a_loaded_state_dict(block):
    compiled, x = torch.compile(block, fullgraph=True, backend="aot_eager"), torch.randn(3, 300)
    compiled(x)
    block.load_state_dict(Block(group_size=32).state_dict())
    assert_same(compiled(x), block(x))


@pytest.mark.parametrize("capture", [lambda f, x: make_fx(f)(x), lambda f, x: torch.export.export(f, (x,)).module()])
def test_a_captured_graph_replays_on_changed_inputs(block, capture):
    graph = capture(block, x := torch.randn(6, 300))
    assert_same(graph(x.normal_()), block(x))


def test_schemas_and_shape_functions_match_the_kernels(block):
    assert check_ops_in(block, torch.randn(6, 300)) == 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("source", ["x", "bias"])
def test_backward_through_experts_is_refused(block, compiled, source):
    expected = block(x := torch.randn(3, 300))
    (x if source == "x" else block.linear.bias).requires_grad_()
    with torch.no_grad():
        assert not block(x).requires_grad
    out = (torch.compile(block, fullgraph=True, backend="aot_eager") if compiled else block)(x)
    assert_same(out, expected)
    with pytest.raises(RuntimeError, match="for inference and have no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("derivative", [through_grad_of_vmap, through_jvp, through_dual])
def test_no_transform_loses_a_derivative(block, derivative):
    with pytest.raises(RuntimeError, match="for inference"):
        derivative(block.linear, torch.randn(3, 300))


def test_vmap(block):
    x = torch.randn(2, 3, 300)
    assert_same(torch.vmap(block)(x), torch.stack([block(rows) for rows in x]))


def test_a_captured_graph_refuses_what_it_was_not_made_for(block, monkeypatch):
    routing = torch.ones(6, 2), torch.ones(6, 2).long()
    linear, moe = make_fx(block.linear)(torch.ones(6, 300)), make_fx(block.experts)(torch.ones(6, 100), *routing)
    for graph, arguments in [(linear, [torch.ones(1, 40000)]), (moe, [torch.ones(6, 99), *routing])]:
        with pytest.raises(ValueError, match="x has shape"):
            graph(*arguments)
    with pytest.raises(ValueError, match="topk_ids has shape"):
        moe(torch.ones(2, 100), *routing)
    monkeypatch.setattr("tritonark.weights._panels.LAYOUT", 98)
    monkeypatch.setattr("tritonark.weights._k_tiles.LAYOUT", 99)
    _layouts._check.cache_clear()  # another release is another process
    with pytest.raises(ValueError, match="export it again"):
        linear(torch.ones(6, 300))
