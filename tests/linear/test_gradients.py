"""Gradients reach a linear layer's input and bias."""

import pytest
import torch

from tests.attention.oracle import relative_error
from tests.attention.test_tracing import fresh_compiler  # noqa: F401
from tests.linear.oracle import OPS, Truth
from tritonark.linear import _backward
from tritonark.nn import Int4Linear
from tritonark.weights import _k_tiles, _layouts

pytestmark = pytest.mark.hardware

ROUNDING = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def gradients(function, x, bias, grad):
    x, bias = x.detach().requires_grad_(), bias.detach().requires_grad_()
    return torch.autograd.grad(function(x, bias), (x, bias), grad)


def check(function, weight, dtype=torch.float32, rows=(2, 5)):
    outputs, inputs = weight.shape
    x, bias, grad = (torch.randn(shape, dtype=dtype) for shape in ((*rows, inputs), (outputs,), (*rows, outputs)))
    values = weight.dequantize(torch.float64)
    expected = gradients(lambda x, bias: x @ values.T + bias, x.double(), bias.double(), grad.double())
    for ours, exact in zip(gradients(function, x, bias, grad), expected, strict=True):
        assert (ours.dtype, ours.shape) == (dtype, exact.shape)
        assert relative_error(ours, exact) <= ROUNDING[dtype] if exact.any() else not ours.any()


@pytest.mark.parametrize("group_size", [32, 256, -1])
@pytest.mark.parametrize("grouping", ["regular", "act-order", "uneven"])
def test_every_grouping_in_several_tiles(group_size, grouping, monkeypatch):
    monkeypatch.setattr(_backward, "_CPU_TILE", 1)
    monkeypatch.setattr(_backward, "_GPU_TILE", 1)
    weight = Truth.random(100, 300, group_size=group_size, grouping=grouping).weight()
    check(lambda x, bias: OPS[None](x, weight, bias), weight)
    for_gpus = weight._around(_layouts.arranged(weight._packed, _k_tiles.LAYOUT), weight._shape, weight.group_size)
    check(lambda x, bias: OPS[None](x, for_gpus, bias), weight)


@pytest.mark.parametrize(("act_dtype", "dtype"), [(None, torch.bfloat16), ("int8", torch.float32)], ids=str)
@pytest.mark.parametrize("rows", [(), (0,), (2, 5)], ids=str)
def test_dtypes_and_shapes(act_dtype, dtype, rows):
    weight = Truth.random(100, 300).weight()
    check(lambda x, bias: OPS[act_dtype](x, weight, bias), weight, dtype, rows)


def test_compiled():
    weight = Truth.random(100, 300, grouping="act-order").weight()
    check(torch.compile(lambda x, bias: OPS[None](x, weight, bias), fullgraph=True, backend="aot_eager"), weight)


def test_only_the_packed_weight_is_saved():
    layer, saved = Int4Linear(Truth.random(100, 300).weight()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = layer(torch.randn(5, 300, requires_grad=True))
    assert out.requires_grad
    assert {x.data_ptr() for x in saved} == {x.data_ptr() for x in layer.buffers()}


@pytest.mark.parametrize("bias_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_acts_as_on_a_float_layer(device, bias_dtype):
    layer = Int4Linear(Truth.random(100, 300).weight(), torch.randn(100, dtype=bias_dtype))
    x = torch.randn(5, 300, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        out = layer(x)
    assert out.dtype == torch.bfloat16 and torch.equal(out, layer.bfloat16()(x.bfloat16()))
    out.sum().backward()
    assert x.grad.dtype == torch.float32
    assert relative_error(x.grad[0], layer.weight.dequantize().sum(0)) < ROUNDING[torch.bfloat16]
