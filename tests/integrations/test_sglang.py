"""SGLang's INT4 ops against float64, called directly and through `torch.ops.sgl_kernel`."""

import copy
import enum
from unittest import mock

import pytest
import torch

from tests.linear import oracle
from tests.linear.oracle import Truth
from tests.processes import run
from tritonark.integrations import sglang

pytestmark = pytest.mark.cpu_only

AWQ, GPTQ = 0, 1
INT4_W4A8 = enum.IntEnum("Method", {"INT4_W4A8": 3}).INT4_W4A8  # SGLang passes an enum


@pytest.fixture(params=["functions", "torch.ops"])
def ops(request):
    if request.param == "functions":
        return sglang
    sglang.register()
    return torch.ops.sgl_kernel


def random_truth(*shape, **options):
    """GPTQ version 1 cannot store a zero point of 0."""
    truth = Truth.random(*shape, dtype=torch.bfloat16, **options)
    return truth._replace(zeros=truth.zeros.clamp(min=1))


def checkpoint(truth, method=AWQ):
    if method == GPTQ:
        return oracle.words(truth.values).mT, oracle.words(truth.zeros.mT - 1), truth.scales.mT
    interleaved = (x.mT.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2) for x in truth[:2])
    return *map(oracle.words, interleaved), truth.scales.mT


def converted(ops, truth, method=AWQ):
    """Rewrapped as SGLang does after loading."""
    tensors = ops.convert_weight_packed_scale_zp(*checkpoint(truth, method), method)
    return [torch.nn.Parameter(torch.nn.Parameter(x.detach(), False).data, False) for x in tensors]


def check_product(out, x, truth, bias=0):
    expected, allowed = oracle.product(x, truth, truth.weight(), "int8")
    assert out.dtype == x.dtype
    oracle.assert_tight(out, expected + bias, allowed + oracle.FLOAT32_ERROR * abs(bias))


def experts_call(ops, method=AWQ):
    """The arguments that every revision has, and their result, which has been held to float64."""
    first, second = random_truth(4, 256, 128, group_size=64), random_truth(4, 128, 128, group_size=64)
    x, (weights, ids) = torch.randn(6, 128).bfloat16(), oracle.random_routing(6, 4, 2)
    ids[0, 0] = -1  # a padded token
    expected = oracle.check_moe(x, first, second, weights, ids, "int8")
    (w1, z1, s1), (w2, z2, s2) = converted(ops, first, method), converted(ops, second, method)
    return [x, w1, w2, weights, ids.int(), False, INT4_W4A8, s1, s2, z1, z2, None], expected


@pytest.mark.parametrize("method", [AWQ, GPTQ])
@pytest.mark.parametrize("inputs, group_size", [(256, 128), (192, 64), (160, 32), (512, 256), (288, 96), (160, -1)])
def test_linear_matches_float64(ops, method, inputs, group_size):
    truth = random_truth(96, inputs, group_size=group_size)
    x, bias = torch.randn(2, 3, inputs).bfloat16(), torch.randn(96)
    w, zeros, scales = converted(ops, truth, method)
    assert scales.shape[0] * scales.shape[-1] == 96  # how SGLang's graph compiler finds N
    check_product(ops.int4_scaled_mm_cpu(x, w, zeros, scales, bias), x, truth, bias)


def test_older_and_newer_conversions(ops):
    truth, x = random_truth(64, 128), torch.randn(3, 128).half()
    check_product(ops.int4_scaled_mm_cpu(x, *ops.convert_weight_packed_scale_zp(*checkpoint(truth)), None), x, truth)
    symmetric = truth._replace(zeros=torch.full_like(truth.zeros, 8))
    for method, meaning in ((AWQ, truth), (GPTQ, symmetric)):
        tensors = ops.convert_weight_packed_scale_zp(*checkpoint(truth, method), method, True)
        check_product(ops.int4_scaled_mm_cpu(x, *tensors, None), x, meaning)


def test_converted_tensors_survive_copying_and_slicing_by_expert():
    truth, x = random_truth(3, 64, 256), torch.randn(3, 256).bfloat16()
    tensors = copy.deepcopy(converted(sglang, truth))
    check_product(sglang.int4_scaled_mm_cpu(x, *(each[1] for each in tensors)), x, truth.expert(1))
    strided = [each[2].mT.contiguous().mT for each in tensors]
    check_product(sglang.int4_scaled_mm_cpu(x, *strided), x, truth.expert(2))


def test_kernels_read_the_converted_tensors_themselves():
    w, zeros, scales = converted(sglang, random_truth(64, 256))
    with mock.patch.object(sglang, "w4a8_linear") as op:
        sglang.int4_scaled_mm_cpu(torch.randn(1, 256), w, zeros, scales)
    assert [x.data_ptr() for x in op.call_args.args[1]._packed.tensors[:3]] == [
        x.data_ptr() for x in (w, scales, zeros)
    ]


@pytest.mark.parametrize("method", [AWQ, GPTQ])
def test_experts_under_each_revisions_signature(ops, method):
    call, expected = experts_call(ops, method)
    x = call[0].clone()
    for rest in ([True], [None] * 4 + [True], [None] * 4 + [True, "silu"]):
        assert torch.equal(ops.fused_experts_cpu(*call, *rest), expected)
    assert torch.equal(call[0], x)
    call[5] = True
    assert ops.fused_experts_cpu(*call, True).data_ptr() == call[0].data_ptr()
    assert torch.equal(call[0], expected)


@pytest.mark.parametrize(
    "gate", [{"activation": "gelu"}, {"activation": "gpt_oss", "alpha": 1.5, "limit": 0.5}], ids=["gelu", "gpt-oss"]
)
def test_experts_with_biases_and_other_gates(ops, gate):
    first, second = random_truth(4, 256, 128, group_size=64), random_truth(4, 128, 128, group_size=64)
    x, (weights, ids) = torch.randn(6, 128).bfloat16(), oracle.random_routing(6, 4, 2)
    bias1, bias2 = torch.randn(4, 256), torch.randn(4, 128)
    expected = oracle.check_moe(x, first, second, weights, ids, "int8", None, bias1, bias2, **gate)
    rest = None, None, True, "gelu"
    if "alpha" in gate:
        rows, rest = torch.arange(256).view(2, -1).T.flatten(), (1.5, 0.5, True)
        first, bias1 = Truth(*(each[:, rows] for each in first[:3]), first.groups), bias1[:, rows]
    (w1, z1, s1), (w2, z2, s2) = converted(ops, first), converted(ops, second)
    call = x, w1, w2, weights, ids.int(), False, INT4_W4A8, s1, s2, z1, z2, None
    assert torch.equal(ops.fused_experts_cpu(*call, bias1, bias2, *rest), expected)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_ops_compile_whole(ops, inplace, mode):
    (x, *call), _ = experts_call(ops)
    call[4:6] = inplace, 3
    tensors = converted(ops, random_truth(64, 128))

    def model(x):
        hidden = x * 2
        out = ops.fused_experts_cpu(hidden, *call, None, None, None, None, True)
        return ops.int4_scaled_mm_cpu(out + hidden, *tensors, None)

    torch.compiler.reset()
    with mode():
        assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_the_input_gets_the_gradient_of_the_dequantized_weight(ops):
    x, truth = torch.randn(2, 128, requires_grad=True), random_truth(32, 128)
    ops.int4_scaled_mm_cpu(x, *converted(ops, truth), None).sum().backward()
    torch.testing.assert_close(x.grad, truth.weight().dequantize(torch.float32).sum(0).expand(2, -1))


def test_tensors_that_are_not_one_conversions_are_refused(ops):
    truth, x = random_truth(64, 512), torch.randn(2, 512)
    (w, zeros, scales), other = converted(ops, truth), converted(ops, random_truth(32, 512))
    for error, message, tensors in [
        (TypeError, "w_zeros has dtype torch.int32.*convert_weight_packed_scale_zp", checkpoint(truth)),
        (TypeError, "w_zeros has dtype torch.bfloat16", (w, scales, zeros)),
        (TypeError, "w has dtype torch.uint8", (w.view(torch.uint8), zeros, scales)),
        (ValueError, "w, w_zeros, w_scales have shapes", (w, *other[1:])),
        (ValueError, "have shapes", (w, zeros[:, :3], scales[:, :3])),
        (ValueError, "have shapes", (w, zeros[:, :3], scales)),
        (ValueError, "have shapes", (w[:2], zeros, scales)),
        (ValueError, "have shapes", (w[..., :16], zeros, scales)),
        (ValueError, "have shapes", (w[:, :0], zeros[:0], scales[:0])),
        (ValueError, "without an axis of experts", (w[None], zeros[None], scales[None])),
        (ValueError, "w is on meta", (w.to("meta"), zeros, scales)),
        (ValueError, r"x has shape \[2, 512\]", converted(ops, random_truth(64, 256))),
    ]:
        with pytest.raises(error, match=message):
            ops.int4_scaled_mm_cpu(x, *tensors, None)


def test_checkpoints_that_cannot_be_served_are_refused(ops):
    qweight, qzeros, scales = checkpoint(truth := random_truth(64, 128), GPTQ)
    for message, arguments in [
        ("quant_method_4bit is 2", (qweight, qzeros, scales, 2)),
        ("make 40 outputs", checkpoint(random_truth(40, 128))),
        ("8 groups for 128 inputs", checkpoint(random_truth(64, 128, group_size=16))),
        ("3 groups for 320 inputs", checkpoint(random_truth(64, 320))),
        (r"scales has shape \[64\]", (qweight, qzeros, scales[0], GPTQ)),
        ("pass is_symmetric=True", (*checkpoint(truth._replace(zeros=truth.zeros * 0 + 9), GPTQ), GPTQ)),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.convert_weight_packed_scale_zp(*arguments)


def test_expert_options_that_cannot_be_served_are_refused(ops):
    call, _ = experts_call(ops)
    for error, message, position, value in [
        (ValueError, "moe_comp_method is 0", 6, 0),
        (TypeError, "w2_zero is a NoneType", 10, None),
        (ValueError, "block_size is a list", 11, [128, 128]),
        (ValueError, r"bias1 has shape \[4, 128\]", 12, torch.zeros(4, 128)),
        (ValueError, r"bias2 has shape \[4, 256\]", 13, torch.zeros(4, 256)),
        (ValueError, "alpha is 1.7 and limit is None", 14, 1.7),
        (ValueError, "alpha is None and limit is 7.0", 15, 7.0),
        (ValueError, "activation is 'swish'", 17, "swish"),
    ]:
        arguments = [*call, None, None, None, None, True, None]
        arguments[position] = value
        with pytest.raises(error, match=message):
            ops.fused_experts_cpu(*arguments)


def test_nothing_is_registered_unasked_or_over_another_library():
    script = """
import torch
from tritonark.integrations import sglang

def defined():
    return [name for name in sglang.__all__ if hasattr(torch.ops.sgl_kernel, name)]

print("imported:", defined())
torch.library.define("sgl_kernel::fused_experts_cpu", "(Tensor x) -> Tensor")
try:
    sglang.register()
except RuntimeError as error:
    print(error)
print("refused:", defined())
"""
    output = run("-c", script)
    assert "imported: []" in output
    assert "torch.ops.sgl_kernel already has fused_experts_cpu" in output
    assert "refused: ['fused_experts_cpu']" in output
