"""Other libraries' 4-bit linear layers, in each mode that they offer, built from the same integers."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tritonark import Int4Weight

GROUP = 128
Layer = Callable[[torch.Tensor], torch.Tensor]


class Integers(NamedTuple):
    """A weight matrix, as (values - zeros) * scales."""

    values: torch.Tensor  # uint8 [N, K]
    zeros: torch.Tensor  # uint8 [N, K / GROUP]
    scales: torch.Tensor  # float32 [N, K / GROUP], exact in bfloat16 and float16
    symmetric: bool

    @classmethod
    def random(cls, inputs: int, outputs: int, symmetric: bool) -> Integers:
        groups = (outputs, inputs // GROUP)
        zeros = torch.full(groups, 8) if symmetric else torch.randint(6, 10, groups)
        scales = ((0.5 + torch.rand(groups)) / (5 * inputs**0.5)).bfloat16().float()
        return cls(torch.randint(16, (outputs, inputs), dtype=torch.uint8), zeros.byte(), scales, symmetric)

    def dequantize(self) -> torch.Tensor:
        groups = self.values.unflatten(1, (-1, GROUP)).float()
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)


def our_weight(*experts: Integers, dtype: torch.dtype = torch.bfloat16) -> Int4Weight:
    """Through the compressed-tensors format, with 16-bit scales as checkpoints have them."""

    def words(x: torch.Tensor) -> torch.Tensor:
        return (x[..., ::2] | x[..., 1::2] << 4).clone(memory_format=torch.contiguous_format).view(torch.int32)

    values, zeros, scales = (torch.stack(tensors).squeeze(0) for tensors in list(zip(*experts, strict=True))[:3])
    return Int4Weight.from_compressed_tensors(words(values), scales.to(dtype), values.shape, words(zeros.mT).mT)


class Peer(NamedTuple):
    module: str  # what must be installed
    dtype: torch.dtype  # of the inputs that it is fastest with
    precision: str  # what it may round activations to
    build: Callable[[Integers], Layer]

    @property
    def installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None


def _torch_layer(weight: Integers) -> Layer:
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(weight.values.int(), 1)
    offsets = (8 - weight.zeros.float()) * weight.scales
    scales_and_offsets = torch.stack([weight.scales.T, offsets.T], -1).bfloat16().contiguous()
    return lambda x: torch.ops.aten._weight_int4pack_mm_for_cpu(x, packed, GROUP, scales_and_offsets)


def ark_layer(compute: str, weight: Integers) -> Layer:
    import auto_round_kernel as ark

    outputs, inputs = weight.values.shape
    values, zeros = ((x.T.to(torch.int8) - 8).contiguous() for x in (weight.values, weight.zeros))
    settings = (GROUP, compute, "int4", "fp32", not weight.symmetric)
    packed, no_bias = (
        ark.repack_quantized_weight(values, weight.scales.T.contiguous(), zeros, *settings),
        weight.scales.new_empty(0),
    )
    return lambda x: ark.woqgemm(x, packed, no_bias, outputs, inputs, *settings, out=x.new_empty(len(x), outputs))


def _onnx_layer(accuracy_level: int, weight: Integers) -> Layer:
    import onnx
    import onnxruntime

    def nibbles(x: torch.Tensor) -> torch.Tensor:
        x = torch.nn.functional.pad(x, (0, x.shape[1] % 2))
        return x[:, ::2] | x[:, 1::2] << 4

    outputs, inputs = weight.values.shape
    constants = {"values": nibbles(weight.values).reshape(outputs, -1, GROUP // 2), "scales": weight.scales}
    if not weight.symmetric:
        constants["zeros"] = nibbles(weight.zeros)
    settings = {"K": inputs, "N": outputs, "bits": 4, "block_size": GROUP, "accuracy_level": accuracy_level}
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMulNBits", ["x", *constants], ["y"], domain="com.microsoft", **settings)],
        "linear",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["rows", inputs])],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["rows", outputs])],
        [onnx.numpy_helper.from_array(x.numpy(), name) for name, x in constants.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads may spin during a call, but not after it, where they would slow the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runner = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(runner.run(None, {"x": x.numpy()})[0])


PEERS = {
    "torch bf16": Peer("torch", torch.bfloat16, "bfloat16", _torch_layer),
    "ARK fp32": Peer("auto_round_kernel", torch.float32, "float32", partial(ark_layer, "fp32")),
    "ARK bf16": Peer("auto_round_kernel", torch.float32, "bfloat16", partial(ark_layer, "bf16")),
    "ARK int8": Peer("auto_round_kernel", torch.float32, "int8", partial(ark_layer, "int8")),
    "ORT fp32": Peer("onnxruntime", torch.float32, "float32", partial(_onnx_layer, 1)),
    "ORT int8": Peer("onnxruntime", torch.float32, "int8", partial(_onnx_layer, 4)),
}
