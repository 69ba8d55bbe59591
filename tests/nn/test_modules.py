"""The modules: calling, converting, saving and loading."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch

import tritonark
from tests.linear import oracle
from tests.linear.oracle import OPS, Truth
from tritonark import Int4Weight
from tritonark.nn import Int4Experts, Int4Linear

pytestmark = pytest.mark.hardware


class Block(torch.nn.Module):
    def __init__(self, act_dtype=None, **options):
        super().__init__()
        self.linear = Int4Linear(Truth.random(100, 300, **options).weight(), torch.randn(100), act_dtype=act_dtype)
        weights = [truth.weight() for truth in oracle.random_experts(3, 100, 70, **options)]
        self.experts = Int4Experts(*weights, act_dtype=act_dtype)

    def forward(self, x):
        hidden = self.linear(x)
        return self.experts(hidden, *hidden[:, :3].softmax(1).topk(2))


@pytest.fixture
def x():
    return torch.randn(5, 300)


@pytest.mark.parametrize("act_dtype", OPS)
def test_modules_are_the_ops(x, act_dtype):
    block, (weights, ids) = Block(act_dtype), oracle.random_routing(5, 3, 2)
    hidden = block.linear(x)
    assert torch.equal(hidden, OPS[act_dtype](x, block.linear.weight, block.linear.bias))
    expected = tritonark.fused_moe(hidden, block.experts.w1, block.experts.w2, weights, ids, act_dtype=act_dtype)
    assert torch.equal(block.experts(hidden, weights, ids), expected)
    assert torch.equal(block.experts(hidden, ids, weights), expected)
    assert "in_features=300, out_features=100, bias=True, group_size=128" in repr(block)


@pytest.mark.parametrize("group_size", [32, 256, -1])
@pytest.mark.parametrize("grouping", ["regular", "act-order", "uneven"])
@pytest.mark.parametrize("act_dtype", OPS)
def test_a_state_dict_survives_safetensors(x, tmp_path, group_size, grouping, act_dtype):
    saved, other = Block(act_dtype, group_size=group_size, grouping=grouping), Block(act_dtype, dtype=torch.float32)
    safetensors.torch.save_model(saved, tmp_path / "block.safetensors")
    safetensors.torch.load_model(other, tmp_path / "block.safetensors")
    assert torch.equal(other(x), saved(x))
    torch.testing.assert_close(other.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_version_1_is_read_and_written_as_documented():
    """Every release must pass the reading half of this, unchanged."""
    regular = {
        "weight.format": torch.tensor([1, 34, 32]),
        "weight.words": torch.tensor([[0x76543210, -0x01234568, 0, 0, 0x00000021]], dtype=torch.int32),
        "weight.scales": torch.tensor([[0.5, -2.0]], dtype=torch.float16),
        "weight.zeros": torch.tensor([[4, 15]], dtype=torch.uint8),
    }
    values = torch.tensor([[*range(16), *[0] * 16, 1, 2]])
    layer = Int4Linear(Int4Weight.quantize(torch.zeros(1, 34)))
    for groups in (torch.arange(34) // 32, torch.arange(34) % 2):
        state = (
            regular
            if groups[1] == 0
            else regular | {"weight.format": torch.tensor([1, 34, 0]), "weight.groups": groups.int()}
        )
        layer.load_state_dict(state)
        assert torch.equal(
            layer.weight.dequantize(), torch.where(groups == 0, (values - 4) * 0.5, (values - 15) * -2.0)
        )
        torch.testing.assert_close(dict(layer.state_dict()), state, rtol=0, atol=0, check_device=False)


def test_a_module_on_the_meta_device_loads_by_assignment(x, device):
    saved = Block(grouping="act-order")
    empty = Block().to("meta")
    assert empty.linear.weight.device.type == empty.experts.w2.device.type == empty.linear.bias.device.type == "meta"
    with pytest.raises(RuntimeError, match="assign=True"):
        empty.load_state_dict(saved.state_dict())
    empty.load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(empty(x), saved(x))
    materialized = Block().to("meta").to_empty(device=device)
    materialized.load_state_dict(saved.state_dict())
    assert torch.equal(materialized(x), saved(x))


@pytest.mark.parametrize(
    "convert", [lambda m: m.to(torch.bfloat16), lambda m: m.bfloat16(), lambda m: m.type(torch.bfloat16)]
)
def test_a_cast_converts_the_bias_and_spares_the_weights(x, convert):
    block = Block(grouping="act-order", dtype=torch.float32)
    before = [weight.dequantize() for weight in (block.linear.weight, block.experts.w1)]
    convert(block)
    assert block.linear.bias.dtype == block(x.bfloat16()).dtype == torch.bfloat16
    torch.testing.assert_close(
        [block.linear.weight.dequantize(), block.experts.w1.dequantize()], before, rtol=0, atol=0
    )
    assert block.to("meta", torch.float16).linear.weight.device.type == "meta"


def test_buffers_are_the_weights_memory(x):
    block = Block(grouping="act-order")
    expected = block.share_memory()(x)
    weights = (block.linear.weight, block.experts.w1, block.experts.w2)
    assert sum(buffer.nbytes for buffer in block.buffers()) == sum(weight.nbytes for weight in weights)
    buffers = {name: buffer.clone() for name, buffer in block.named_buffers()} | dict(block.named_parameters())
    assert torch.equal(torch.func.functional_call(copy.deepcopy(block).to("meta"), buffers, (x,)), expected)
    block.linear._weight_words = block.linear._weight_words[..., :1]
    with pytest.raises(ValueError, match="replaced by ones of other shapes"):
        block(x)


def test_torch_save_of_a_whole_module_holds_only_the_versioned_form(x):
    layer, file = Block(grouping="act-order").linear, io.BytesIO()
    torch.save(layer, file)
    assert b"Panels" not in file.getvalue() and b"_weight_words" not in file.getvalue()
    file.seek(0)
    with torch.serialization.safe_globals([Int4Linear, Int4Weight]):
        assert torch.equal(torch.load(file)(x), layer(x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w2.format": torch.tensor([3, 70, 128])}, "w2.format has version 3, .* upgrade tritonark"),
        ({"w2.format": torch.tensor([1, 70, 100])}, "must be .version, inputs, group size"),
        ({"w2.format": torch.tensor([1, 70, 32])}, r"w2.scales has shape \[3, 100, 1\]"),
        ({"w2.format": torch.tensor([1, 69, 128])}, r"w2 has shape \[3, 100, 69\]; this module's is \[3, 100, 70\]"),
        ({"w2.format": torch.tensor([1.0, 70, 128])}, "w2.format has dtype torch.float32"),
        ({"w2.zeros": None}, "incomplete: it lacks w2.zeros"),
        ({"w2.zeros": torch.full((3, 100, 1), 16, dtype=torch.uint8)}, "must lie from 0 to 15"),
        ({"w2.format": torch.tensor([1, 70, 0])}, "incomplete: it lacks w2.groups"),
        ({"w2.groups": torch.zeros(3, 70).int()}, "w2.groups is given, but w2.format has the group size -1"),
        (
            {"w2.format": torch.tensor([1, 70, 0]), "w2.groups": torch.ones(3, 70).int()},
            "groups has values from 1 to 1",
        ),
        ({"w2.words": torch.zeros(3, 100, 8, dtype=torch.int32)}, r"w2.words has shape \[3, 100, 8\]"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_damaged_state_dict_is_refused_and_changes_nothing(x, change, message, strict):
    block = Block()
    state = {
        key: value.to(x.device) for key, value in (Block().experts.state_dict() | change).items() if value is not None
    }
    expected = block(x)
    with pytest.raises(RuntimeError, match=message):
        block.experts.load_state_dict(state, strict=strict)
    assert torch.equal(block(x), expected)


def test_missing_and_unexpected_keys_are_reported():
    layer = Block().linear
    missing, unexpected = layer.load_state_dict({"weight": torch.zeros(100, 300)}, strict=False)
    assert missing == ["weight.format", "weight.words", "weight.scales", "weight.zeros", "bias"]
    assert unexpected == ["weight"]


def test_a_memory_format_is_ignored_and_replaced_buffers_are_freed(x):
    block = Block()
    expected = block(x)
    assert torch.equal(block.to(memory_format=torch.channels_last)(x), expected)
    assert all(buffer is not None for buffer in block.linear._buffers.values())
    old = weakref.ref(block.linear._weight_words)
    block.linear._weight_words = old().clone()
    assert old() is None and torch.equal(block(x), expected)


def test_a_load_hook_can_rename_keys(x):
    saved, layer, calls = Block().linear, Block().linear, []

    def strip(_module, state, *_):
        calls.append(list(state))
        state.update({key.removeprefix("old_"): state.pop(key) for key in calls[-1]})

    layer.register_load_state_dict_pre_hook(strip)
    for _ in range(2):
        layer.load_state_dict({f"old_{key}": value for key, value in saved.state_dict().items()})
    assert torch.equal(layer(x), saved(x)) and len(calls) == 2


def test_a_weight_reads_as_a_float_tensor(x):
    weight = Block(dtype=torch.float32).linear.weight
    values = weight.dequantize()
    reads = [
        lambda w: torch.nn.functional.linear(x, w),
        lambda w: w @ x.T + (x @ w.T).T,
        lambda w: torch.cat([w.data, 2 * w.data])[3:9],
        lambda w: w.view(4, 25, 300).half() - w.data.to(torch.float16).mean(),
        lambda w: torch.tensor([*w.size(), w.ndim, w.numel(), w.requires_grad]),
    ]
    for read in reads:
        assert torch.equal(read(weight), read(values))
    assert not hasattr(weight, "quant_state")


def test_asking_about_a_weight_unpacks_nothing(monkeypatch):
    weight = Block().linear.weight
    values = weight.dequantize(weight.dtype)
    monkeypatch.delattr(Int4Weight, "_integers")
    for name in ("is_cpu", "is_cuda", "is_meta", "layout", "itemsize", "ndim"):
        assert getattr(weight, name) == getattr(values, name)
    assert weight.element_size() == values.element_size()


def test_a_write_rounds_again_or_is_refused(x):
    layer = Block(dtype=torch.float32).linear
    layer.weight.data.clone().zero_()
    before, change = layer.weight.dequantize(), torch.randn(100, 300)
    for refused in (lambda: layer.weight.data[:3].zero_(), lambda: layer.weight.T[0].copy_(x[0, :100])):
        with pytest.raises(TypeError, match="only a copy"):
            refused()
    with pytest.raises(TypeError, match="cannot be trained"):
        layer.weight.requires_grad_()
    with pytest.raises(AttributeError, match="cannot be replaced, or tied"):
        layer.weight = torch.nn.Parameter(change)
    with pytest.raises(ValueError, match=r"cannot take the shape \[300, 100\]"):
        layer.weight.data = change.T
    with pytest.raises(ValueError, match="NaN"):
        layer.weight.data += torch.nan
    with pytest.raises(TypeError, match="belongs to no module"):
        Int4Weight.quantize(change).add_(1)
    assert torch.equal(layer.weight.dequantize(), before)
    with pytest.warns(UserWarning, match="rounded to 4 bits again"):
        layer.weight += change
    assert torch.equal(layer.weight.dequantize(), Int4Weight.quantize(before + change).dequantize())


def test_a_state_dict_is_a_copy_unless_a_loader_fills_it(x):
    layer, other = Block().linear, Block().linear
    expected, state = layer(x), layer.state_dict()
    state["weight.scales"].mul_(2)
    assert torch.equal(layer(x), expected)
    for key, value in other.state_dict().items():
        state[key].copy_(value)
    assert torch.equal(layer(x), other(x))
    words = weakref.ref(state["weight.words"].untyped_storage())
    del state
    assert words() is None


@pytest.mark.parametrize("factor", [2.0**-12, 0.3])
def test_scaling_a_weight_in_place_does_not_round_it_again(factor):
    layer = tritonark.nn.Int4Linear(tritonark.Int4Weight.quantize(torch.randn(40, 128).half() / 50))
    before = layer.weight.dequantize()
    layer.weight.mul_(factor)
    torch.testing.assert_close(layer.weight.dequantize(), before * factor, rtol=1e-6, atol=0)
    layer.weight /= factor
    torch.testing.assert_close(layer.weight.dequantize(), before, rtol=1e-6, atol=0)
    assert layer.weight.dtype == torch.float16
