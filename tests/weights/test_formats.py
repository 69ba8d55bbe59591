"""Checkpoint tensors, packed by other libraries: auto-round's AWQ and GPTQ writers, and compressed-tensors."""

from functools import partial

import pytest
import torch
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

from tests.linear.oracle import Truth, words
from tritonark import Int4Weight

GPTQ_LAYERS = {1: qlinear_torch_zp.QuantLinear, 2: qlinear_torch.QuantLinear}
group_sizes = pytest.mark.parametrize("group_size", [32, 64, 128, -1])
symmetries = pytest.mark.parametrize("symmetric", [False, True])


def layer_on_the_grid(outputs, inputs, group_size, symmetric=False, least_zero=0):
    """A float layer that a packer rounds back to known integers."""
    truth = Truth.random(outputs, inputs, group_size=group_size)
    zeros = torch.full_like(truth.zeros, 8) if symmetric else truth.zeros.clamp(min=least_zero)
    truth = truth._replace(zeros=zeros, scales=truth.scales.abs())
    layer = torch.nn.Linear(inputs, outputs, bias=False)
    layer.weight.data = truth.matrix().float()
    return truth, layer


def as_awq(truth, layer, group_size):
    packed = WQLinear_GEMM.from_linear(layer, 4, group_size, scales=truth.scales.T, zeros=truth.zeros.T, device="cpu")
    return packed.qweight, packed.qzeros, packed.scales


def as_gptq(truth, layer, group_size, version):
    packed = GPTQ_LAYERS[version](4, group_size, layer.in_features, layer.out_features, bias=False)
    packed.device = "cpu"
    packed.pack(layer, truth.scales, truth.zeros.clone(), device="cpu")
    return packed


def gptq_tensors(packed):
    return packed.qweight, packed.qzeros, packed.scales


def as_compressed_tensors(truth, layer, group_size, symmetric):
    strategy = {"strategy": "channel"} if group_size == -1 else {"strategy": "group", "group_size": group_size}
    scheme = QuantizationScheme(targets=[], weights=QuantizationArgs(num_bits=4, symmetric=symmetric, **strategy))
    state = {"weight": layer.weight.data, "weight_scale": truth.scales.float()}
    state["weight_zero_point"] = (truth.zeros - 8).to(torch.int8)
    packed = PackedQuantizationCompressor.compress(state, scheme)
    return packed, PackedQuantizationCompressor.decompress(packed, scheme)["weight"]


def assert_exact(weight, truth):
    assert torch.equal(weight.dequantize(torch.float64), truth.matrix())


@group_sizes
@symmetries
def test_awq(group_size, symmetric):
    truth, layer = layer_on_the_grid(72, 384, group_size, symmetric)
    weight = Int4Weight.from_awq(*(tensors := as_awq(truth, layer, group_size)))
    assert_exact(weight, truth)
    assert weight.group_size == group_size
    assert torch.equal(weight.dequantize(torch.float16).T, dequantize_gemm(*tensors, 4, 384 // len(tensors[2])))


@group_sizes
@symmetries
@pytest.mark.parametrize("inputs", [384, 576])
@pytest.mark.parametrize("version", [1, 2])
def test_gptq(group_size, symmetric, inputs, version):
    truth, layer = layer_on_the_grid(96, inputs, group_size, symmetric, least_zero=2 - version)
    tensors = gptq_tensors(as_gptq(truth, layer, group_size, version))
    for g_idx in (None, truth.groups.int()):
        weight = Int4Weight.from_gptq(*tensors, g_idx, version=version)
        assert_exact(weight, truth)
        assert weight.group_size == group_size and weight._packed.order is None


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("group_size", [32, 128])
def test_gptq_with_act_order_matches_the_writers_own_layer(version, group_size):
    truth, layer = layer_on_the_grid(64, 576, group_size, least_zero=1)
    packed = as_gptq(truth, layer, group_size, version)
    packed.g_idx = truth.groups[torch.randperm(576)].int()
    weight = Int4Weight.from_gptq(*gptq_tensors(packed), packed.g_idx, version=version)
    assert_exact(weight, truth._replace(groups=packed.g_idx.long()))
    assert torch.equal(weight.dequantize(torch.float16).T.float(), packed(torch.eye(576)))


def test_symmetric_version_2_labelled_1_is_detected():
    truth, layer = layer_on_the_grid(32, 256, 128, symmetric=True)
    with pytest.raises(ValueError, match="mislabelled, so pass version=2"):
        Int4Weight.from_gptq(*gptq_tensors(as_gptq(truth, layer, 128, 2)), version=1)
    with pytest.warns(UserWarning, match="how symmetric GPTQ version 1 stores 8") as caught:
        Int4Weight.from_gptq(*gptq_tensors(as_gptq(truth, layer, 128, 1)), version=2)
    assert caught[0].filename == __file__


def test_a_zero_point_of_0_in_version_1_borrows_from_its_neighbour_and_warns():
    truth = Truth.random(8, 32)._replace(zeros=torch.tensor([[8], [0], [8], [8], [8], [8], [8], [8]]))
    with pytest.warns(UserWarning, match="1 of the zero points .* cannot store unambiguously"):
        qzeros = torch.tensor([[0x777776F7]], dtype=torch.int32)
        assert_exact(Int4Weight.from_gptq(words(truth.values).T, qzeros, truth.scales.T, version=1), truth)


@group_sizes
@symmetries
@pytest.mark.parametrize("outputs", [64, 37])
def test_compressed_tensors(group_size, symmetric, outputs):
    truth, layer = layer_on_the_grid(outputs, 381 if group_size == -1 else 384, group_size, symmetric)
    packed, decompressed = as_compressed_tensors(truth, layer, group_size, symmetric)
    assert ("weight_zero_point" in packed) != symmetric
    weight = Int4Weight.from_compressed_tensors(**packed)
    assert_exact(weight, truth)
    assert torch.equal(weight.dequantize(), decompressed)


def test_each_format_takes_an_axis_of_experts():
    pairs = [layer_on_the_grid(32, 128, 64, least_zero=1) for _ in range(3)]
    truth = Truth(*map(torch.stack, zip(*[truth for truth, _ in pairs], strict=True)))

    def stacked(pack):
        return map(torch.stack, zip(*[pack(*pair) for pair in pairs], strict=True))

    assert_exact(Int4Weight.from_awq(*stacked(lambda *pair: as_awq(*pair, 64))), truth)
    groups = torch.stack([row[torch.randperm(128)] for row in truth.groups])
    gptq = Int4Weight.from_gptq(*stacked(lambda *pair: gptq_tensors(as_gptq(*pair, 64, 1))), groups, version=1)
    assert_exact(gptq, truth._replace(groups=groups))
    names = ["weight_packed", "weight_scale", "weight_shape", "weight_zero_point"]
    tensors = stacked(lambda *pair: map(as_compressed_tensors(*pair, 64, False)[0].get, names))
    assert_exact(Int4Weight.from_compressed_tensors(*tensors), truth)


def test_outputs_and_inputs_that_do_not_fill_a_word():
    truth = Truth.random(13, 70, group_size=32)

    def awq_words(rows):
        return words(torch.nn.functional.pad(rows.T, (0, 3)).unflatten(1, (2, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]])[
            ..., 0
        ]

    assert_exact(Int4Weight.from_awq(awq_words(truth.values), awq_words(truth.zeros), truth.scales.T), truth)
    tensors = words(truth.values).T, words(truth.zeros.T), truth.scales.T
    assert_exact(Int4Weight.from_gptq(*tensors, truth.groups, version=2), truth)


@pytest.mark.parametrize(("inputs", "group_size"), [(576, 192), (896, 224), (384, 96), (64, 16)])
def test_an_unusual_group_size_is_never_guessed(inputs, group_size):
    truth, layer = layer_on_the_grid(32, inputs, group_size)
    for read in (
        partial(Int4Weight.from_awq, *as_awq(truth, layer, group_size)),
        partial(Int4Weight.from_gptq, *gptq_tensors(as_gptq(truth, layer, group_size, 2)), version=2),
        partial(Int4Weight.from_compressed_tensors, **as_compressed_tensors(truth, layer, group_size, False)[0]),
    ):
        with pytest.raises(ValueError, match="pass group_size"):
            read()
        assert_exact(read(group_size=group_size), truth)


def test_a_short_last_group_that_could_be_groups_of_96_warns():
    truth, layer = layer_on_the_grid(32, 192, 128)
    tensors = gptq_tensors(as_gptq(truth, layer, 128, 2))
    with pytest.warns(UserWarning, match="groups of 96 fit too") as caught:
        assert_exact(Int4Weight.from_gptq(*tensors, version=2), truth)
    assert caught[0].filename == __file__
