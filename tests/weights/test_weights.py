"""Quantizing, repacking, moving and sharding weights."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.linear import oracle
from tests.linear.oracle import Truth
from tritonark import Int4Weight


@st.composite
def truths(draw, shape=None):
    torch.manual_seed(draw(st.integers(0, 2**31)))
    shape = shape or (*draw(st.sampled_from([(), (1,), (3,)])), draw(st.integers(1, 70)), draw(st.integers(1, 600)))
    options = {"group_size": draw(oracle.group_sizes), "grouping": draw(oracle.groupings), "dtype": draw(oracle.dtypes)}
    return Truth.random(*shape, **options)


@given(truth=truths())
def test_repacking_and_copying_keep_every_value(truth):
    weight = truth.weight()
    twin = Int4Weight.__new__(Int4Weight)
    twin.__setstate__(weight.__getstate__())
    for each in (weight, twin, copy.deepcopy(weight), weight.to("cpu")):
        assert each.shape == truth.values.shape
        assert torch.equal(each.dequantize(torch.float64), truth.matrix().to(each.device))
    assert twin._packed.format == weight._packed.format  # so W4A8 rounds alike


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 300)),
    group_size=oracle.group_sizes,
    symmetric=st.booleans(),
    dtype=oracle.dtypes,
    size=st.sampled_from([1e-7, 1.0, 1e4]),
    offset=st.sampled_from([0, 3, -3]),
)
def test_quantizing_moves_a_value_by_half_a_step_at_most(shape, group_size, symmetric, dtype, size, offset):
    original = ((torch.randn(shape).clamp(-3, 3) + offset) * size).to(dtype)
    restored = Int4Weight.quantize(original, group_size, symmetric=symmetric).dequantize(torch.float64)
    length, info = shape[2] if group_size == -1 else group_size, torch.finfo(dtype)
    for group, rounded in zip(original.double().split(length, 2), restored.split(length, 2), strict=True):
        high, low = group.amax(2, keepdim=True).clamp(min=0), group.amin(2, keepdim=True).clamp(max=0)
        step = (2 * torch.maximum(high, -low) if symmetric else high - low) / 15
        assert ((rounded - group).abs() <= (step * (1 + info.eps + 1e-5) + info.smallest_normal * info.eps) / 2).all()


def test_zeros_stay_zeros_and_symmetric_zero_points_are_8():
    original = torch.randn(8, 256).index_fill(1, torch.arange(130), 0)
    for symmetric in (False, True):
        weight = Int4Weight.quantize(torch.nn.Parameter(original), symmetric=symmetric)
        assert not weight.dequantize()[:, :130].any()
        assert (weight.__getstate__()["zeros"] == 8).all() == symmetric


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(4096, 512), (576, 576), (1000, 1000), (2, 192, 1536)])
@pytest.mark.parametrize("grouping", ["regular", "act-order"])
def test_a_weight_takes_at_most_four_and_a_half_bits(shape, grouping):
    truth = Truth.random(*shape, grouping=grouping)
    assert 4 < 8 * truth.weight().nbytes / truth.values.numel() <= 4.5


def test_a_weight_shares_no_memory_with_its_source():
    truth = Truth.random(32, 32, group_size=-1)
    tensors = oracle.words(truth.values).T.contiguous(), oracle.words(truth.zeros.T), truth.scales.T.clone()
    weight = Int4Weight.from_gptq(*tensors, version=2)
    for x in tensors:
        x.zero_()
    assert torch.equal(weight.dequantize(torch.float64), truth.matrix())


@given(
    truth=truths((12, 24, 456)),
    axis=st.sampled_from(["expert", "out", "in"]),
    world_size=st.sampled_from([1, 2, 3, 6]),
    parts=st.sampled_from([1, 2]),
)
def test_shards_hold_the_same_values(truth, axis, world_size, parts):
    weight, dim = truth.weight(), ["expert", "out", "in"].index(axis)
    for rank in range(world_size):
        expected = torch.cat([part.chunk(world_size, dim)[rank] for part in truth.matrix().chunk(parts, dim)], dim)
        assert torch.equal(weight.shard(axis, rank, world_size, parts=parts).dequantize(torch.float64), expected)


@pytest.mark.parametrize(("group_size", "inputs"), [(128, 1024), (-1, 1000)])
def test_shards_along_whole_groups_need_no_reordering(group_size, inputs):
    shard = Truth.random(32, inputs, group_size=group_size).weight().shard("in", 1, 4)
    assert shard._packed.order is None and shard.group_size == group_size


def test_a_tensor_parallel_mixture_sums_to_the_whole():
    w1, w2 = (truth.weight() for truth in oracle.random_experts(4, 128, 192, grouping="act-order"))
    x, routing = torch.randn(7, 128), oracle.random_routing(7, 4, 2)
    pieces = [tritonark.fused_moe(x, w1.shard("out", r, 2, parts=2), w2.shard("in", r, 2), *routing) for r in range(2)]
    torch.testing.assert_close(sum(pieces), tritonark.fused_moe(x, w1, w2, *routing), rtol=1e-4, atol=1e-4)


def test_the_meta_device_gives_shapes():
    weight = Int4Weight.quantize(torch.empty(40, 100, device="meta"))
    assert weight.device.type == "meta" and Truth.random(8, 8).weight().to("meta").device.type == "meta"
    out = tritonark.w4a8_linear(torch.empty(3, 100, device="meta"), weight)
    assert out.is_meta and out.shape == (3, 40)
    with pytest.raises(ValueError, match="on the meta device"):
        weight.shard("in", 0, 2)


@pytest.mark.parametrize("grouping", ["regular", "act-order"])
@pytest.mark.parametrize(("group_size", "block"), [(32, 32), (64, 64), (128, 128), (256, 128), (-1, 128)])
def test_activations_get_a_scale_for_each_group_or_128_inputs(grouping, group_size, block):
    """The oracle takes the block size from the weight."""
    assert Truth.random(8, 1000, group_size=group_size, grouping=grouping).weight()._packed.format.block == block
