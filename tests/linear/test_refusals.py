"""Bad arguments are named, with what would work."""

import pytest
import torch

import tritonark
from tritonark import Int4Weight

pytestmark = pytest.mark.cpu_only


def zeros(*shape, dtype=torch.float32, device="cpu"):
    return torch.zeros(shape, dtype=dtype, device=device)


def words(*shape):
    return zeros(*shape, dtype=torch.int32)


WEIGHT, W1, W2 = (Int4Weight.quantize(zeros(*shape)) for shape in [(16, 64), (4, 32, 64), (4, 64, 16)])
GOOD = {
    tritonark.w4a8_linear: {"x": zeros(2, 64), "weight": WEIGHT, "bias": zeros(16)},
    tritonark.fused_moe: {"x": zeros(2, 64), "w1": W1, "w2": W2, "topk_weights": zeros(2, 3), "topk_ids": words(2, 3)},
    tritonark.nn.Int4Linear: {"weight": WEIGHT},
    tritonark.nn.Int4Experts: {"w1": W1, "w2": W2},
    Int4Weight.quantize: {"weight": zeros(4, 64)},
    Int4Weight.from_awq: {"qweight": words(128, 2), "qzeros": words(2, 2), "scales": zeros(2, 16)},
    Int4Weight.from_gptq: {"qweight": words(16, 16), "qzeros": words(2, 2), "scales": zeros(2, 16), "version": 2},
    Int4Weight.from_compressed_tensors: {
        "weight_packed": words(16, 16),
        "weight_scale": zeros(16, 2),
        "weight_shape": torch.tensor([16, 128]),
    },
    WEIGHT.shard: {"axis": "in", "rank": 0, "world_size": 2},
    WEIGHT.to: {"device": "cpu"},
    WEIGHT.dequantize: {},
}
linear, moe, layer, experts, quantize, awq, gptq, compressed, shard, to, dequantize = GOOD


@pytest.mark.parametrize(
    ("function", "change", "error", "message"),
    [
        (linear, {"x": zeros(2, 63)}, ValueError, r"x has shape \[2, 63\]; .* must be \[\.\.\., 64\]"),
        (linear, {"x": zeros()}, ValueError, r"x has shape \[\]"),
        (linear, {"x": None}, TypeError, "x is a NoneType"),
        (linear, {"x": zeros(2, 64, dtype=torch.float64)}, TypeError, "x has dtype torch.float64"),
        (linear, {"x": zeros(2, 64).to_sparse()}, TypeError, "x is a sparse or nested tensor"),
        (linear, {"x": zeros(2, 64, device="meta")}, ValueError, "weight is on cpu; it must be on meta"),
        (linear, {"weight": WEIGHT.to("meta")}, ValueError, "weight is on meta; it must be on cpu"),
        (linear, {"weight": zeros(16, 64)}, TypeError, "weight is a Tensor; it must be an Int4Weight"),
        (linear, {"weight": W1}, ValueError, "Experts go through fused_moe"),
        (linear, {"bias": zeros(15)}, ValueError, r"bias has shape \[15\]; it must be \[16\]"),
        (linear, {"bias": zeros(16, dtype=torch.float16)}, TypeError, "bias has dtype torch.float16"),
        (linear, {"bias": zeros(16, device="meta")}, ValueError, "bias is on meta"),
        (linear, {"bias": 1.0}, TypeError, "bias is a float"),
        (linear, {"config": {"block_k": 1}}, ValueError, "config has the key 'block_k'; .* block_m, block_n"),
        (linear, {"config": {"block_n": 48}}, ValueError, "in steps of 32"),
        (linear, {"config": {"block_n": 48}, "x": zeros(0, 64)}, ValueError, "in steps of 32"),
        (linear, {"config": 3}, TypeError, "config is a int"),
        (moe, {"w1": WEIGHT}, ValueError, "w1 has shape .* with an axis of experts"),
        (moe, {"w1": W2, "w2": W1}, ValueError, r"w1 has shape \[4, 64, 16\]; .* must be \[4, 128, 32\]"),
        (moe, {"w2": W2.shard("expert", 0, 2)}, ValueError, r"must be \[2, 32, 64\]"),
        (moe, {"w2": W2.to("meta")}, ValueError, "w2 is on meta"),
        (moe, {"x": zeros(2, 32)}, ValueError, r"x has shape \[2, 32\]"),
        (moe, {"topk_ids": words(3, 3)}, ValueError, r"topk_ids has shape \[3, 3\]; .* must be \[2, k\]"),
        (moe, {"topk_ids": zeros(2, 3)}, TypeError, "topk_ids has dtype torch.float32"),
        (moe, {"topk_weights": zeros(2, 2)}, ValueError, r"topk_weights has shape \[2, 2\]; it must be \[2, 3\]"),
        (moe, {"topk_weights": zeros(2, 3, device="meta")}, ValueError, "topk_weights is on meta"),
        (moe, {"act_dtype": "fp8"}, ValueError, "act_dtype is 'fp8'; it must be None or 'int8'"),
        (moe, {"config": {"block_m": 0}}, ValueError, "must be from 1 to 2048"),
        (layer, {"bias": zeros(1, 16)}, ValueError, "bias has shape"),
        (layer, {"act_dtype": torch.int8}, TypeError, "act_dtype is a dtype; it must be None or 'int8'"),
        (experts, {"w2": W1}, ValueError, "gate rows and then up rows"),
        (quantize, {"weight": zeros(64)}, ValueError, r"weight has shape \[64\]"),
        (quantize, {"weight": zeros(0, 64)}, ValueError, "not empty"),
        (quantize, {"weight": zeros(4, 64) / 0}, ValueError, "weight holds NaN or infinity"),
        (quantize, {"weight": zeros(4, 64) - torch.inf}, ValueError, "weight holds NaN or infinity"),
        (quantize, {"weight": words(4, 64)}, TypeError, "weight has dtype torch.int32"),
        *[(quantize, {"group_size": n}, ValueError, f"group_size is {n}; it must be 32, 64") for n in (0, 16, 96, -2)],
        (quantize, {"group_size": 128.0}, TypeError, "group_size is 128.0"),
        (quantize, {"symmetric": "no"}, TypeError, "symmetric is 'no'"),
        (awq, {"qweight": zeros(128, 2)}, TypeError, "qweight has dtype torch.float32"),
        (awq, {"qweight": words(16, 16)}, ValueError, r"scales has shape \[2, 16\]; .* \[G, 121 to 128\]"),
        (awq, {"qzeros": words(4, 2)}, ValueError, r"qzeros has shape \[4, 2\]; .* must be \[2, 2\]"),
        (awq, {"qzeros": words(3, 2), "scales": zeros(3, 16)}, ValueError, "scales has 3 groups for 128 inputs"),
        (awq, {"qzeros": words(8, 2), "scales": zeros(8, 16)}, ValueError, "scales has 8 groups for 128 inputs"),
        (awq, {"qweight": words(2, 128, 2)}, ValueError, r"must be \[2, G, 9 to 16\]"),
        (awq, {"scales": zeros(2, 16) / 0}, ValueError, "scales holds NaN"),
        (awq, {"scales": zeros(2, 16, device="meta")}, ValueError, "scales is on meta"),
        *[(awq, {"group_size": n}, ValueError, f"group_size is {n}; it must make the 2 groups") for n in (0, -1, 32)],
        (gptq, {"version": 3}, ValueError, "version is 3; it must be 1 or 2"),
        (gptq, {"version": "gptq"}, TypeError, "version is 'gptq'"),
        (gptq, {"qzeros": words(2, 4)}, ValueError, "qzeros has shape"),
        (gptq, {"g_idx": words(100)}, ValueError, r"g_idx has shape \[100\]"),
        (gptq, {"g_idx": words(128) + 2}, ValueError, "g_idx has values from 2 to 2; .* from 0 to 1"),
        (gptq, {"g_idx": words(128) - 1}, ValueError, "g_idx has values from -1 to -1"),
        (compressed, {"weight_shape": torch.tensor([16, 64])}, ValueError, r"must be \[16, 121 to 128\]"),
        (compressed, {"weight_shape": None}, ValueError, "weight_shape is None"),
        (compressed, {"weight_scale": zeros(2, 16)}, ValueError, "weight_scale has shape"),
        (compressed, {"weight_zero_point": words(16, 2)}, ValueError, r"weight_zero_point .* must be \[2, 2\]"),
        (shard, {"axis": "expert"}, ValueError, "axis is 'expert'; it must be 'in' or 'out'"),
        (shard, {"rank": 2}, ValueError, "rank is 2; it must be less than world_size"),
        (shard, {"world_size": 3}, ValueError, "must divide the 64 of axis 'in'"),
        (shard, {"parts": 0}, ValueError, "parts is 0"),
        (to, {"device": torch.float16}, TypeError, "device is a dtype"),
        (dequantize, {"dtype": torch.int8}, TypeError, "dtype is torch.int8"),
    ],
)
def test_refusal(function, change, error, message):
    function(**GOOD[function])  # so a remembered call cannot wave the bad one through
    with pytest.raises(error, match=message):
        function(**GOOD[function] | change)


def test_the_constructor_points_to_the_factories():
    with pytest.raises(TypeError, match=r"Int4Weight\.quantize"):
        Int4Weight(zeros(4, 64))
