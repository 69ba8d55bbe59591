"""Offloading frees the 4-bit weights and changes no result. `torch.distributed.checkpoint` restores them."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import tritonark
from tests.models import tiny
from tests.models.tiny import held_bytes, logits_of, transformers

accelerate = pytest.importorskip("accelerate")
pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:torch.distributed is")]

PARTS = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
LAST_ON_DISK = {**dict.fromkeys(PARTS, "cpu"), "model.layers.1": "disk"}
OFFLOADS = {
    "cpu": lambda model, _, **options: accelerate.cpu_offload(model, "cpu", **options),
    "disk": lambda model, folder, **options: accelerate.disk_offload(model, folder, "cpu", **options),
    "map": lambda model, folder, **options: accelerate.dispatch_model(
        model, {"model": "disk", "lm_head": "cpu"}, offload_dir=folder, **options
    ),
}


@pytest.fixture
def model():
    """It has biases and experts."""
    return tritonark.quantize_model(tiny.model_of("qwen2_moe"), 32)


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("how", OFFLOADS)
def test_accelerate_frees_the_weights_until_its_hooks_are_removed(model, how, offload_buffers, tmp_path):
    expected, size = logits_of(model), held_bytes(model)
    tensors = [weakref.ref(x) for layer in tiny.int4_layers(model).values() for x in layer.buffers()]
    OFFLOADS[how](model, tmp_path, offload_buffers=offload_buffers)
    for _ in range(2):
        assert torch.equal(logits_of(model), expected)
    gc.collect()
    assert not held_bytes(model) and not any(tensor() is not None for tensor in tensors)
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(logits_of(model), expected) and held_bytes(model) == size


def test_act_order_and_a_stale_folder(tmp_path):
    from tests.nn.test_modules import Block

    block, x = Block(grouping="act-order"), torch.randn(5, 300)
    expected, values = block(x), block.experts.w2.dequantize()
    accelerate.disk_offload(block, tmp_path, "cpu")
    assert torch.equal(block(x), expected) and torch.equal(block.experts.w2.dequantize(), values)
    other = torch.nn.ModuleDict({"linear": tritonark.nn.Int4Linear(tritonark.Int4Weight.quantize(torch.ones(8, 300)))})
    with pytest.raises(ValueError, match="offload to an empty folder"):
        accelerate.disk_offload(other, tmp_path, "cpu")["linear"](x)


@pytest.mark.parametrize("folder", [None, "offloaded"])
@pytest.mark.parametrize("source", ["saved", "qwen2_moe"])
def test_a_device_map_with_the_disk(model, source, folder, checkpoint, tmp_path):
    model.save_pretrained(path := tmp_path / "saved")
    path = path if source == "saved" else checkpoint(source)[0]
    whole = tritonark.from_pretrained(path)
    loaded = tritonark.from_pretrained(path, device_map=LAST_ON_DISK, offload_folder=folder and tmp_path / folder)
    assert torch.equal(logits_of(loaded), logits_of(whole))
    assert held_bytes(loaded) == held_bytes(loaded.model.layers[0]) == held_bytes(whole) / 2
    with pytest.warns(UserWarning, match="offloaded modules"):
        loaded.save_pretrained(tmp_path / "again")
    assert torch.equal(logits_of(tritonark.from_pretrained(tmp_path / "again")), logits_of(whole))


def test_an_inferred_device_map_counts_the_4_bit_size(tmp_path):
    model = tritonark.quantize_model(tiny.model_of("llama", num_hidden_layers=12), 64)
    model.save_pretrained(tmp_path)
    size = model.get_memory_footprint()
    for share, offloads in ((1.5, False), (0.6, True)):
        loaded = tritonark.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": int(share * size)})
        assert torch.equal(logits_of(loaded), logits_of(model))
        assert (0 < held_bytes(loaded) < 0.6 * held_bytes(model)) == offloads


def test_an_adapter_on_an_offloaded_model(tmp_path):
    from tests.models.test_adapters import adapted, assert_alike

    model, twin = tiny.with_twin(tiny.model_of("llama"))
    model.save_pretrained(tmp_path / "model")
    (twin := adapted(twin)).save_pretrained(tmp_path / "adapter")
    options = {"device_map": LAST_ON_DISK, "offload_folder": tmp_path / "offloaded"}
    loaded = tritonark.from_pretrained(tmp_path / "model", **options)
    loaded.load_adapter(tmp_path / "adapter", disk_offload_folder=tmp_path / "offloaded")
    assert_alike(loaded, twin)
    assert held_bytes(loaded) <= held_bytes(model) / 2


@pytest.mark.parametrize("kind", ["gpt2", "qwen2_moe"])
def test_rounding_while_loading_equals_rounding_afterwards(kind, tmp_path):
    from tritonark.integrations.transformers import TritonarkConfig

    tiny.model_of(kind).save_pretrained(tmp_path)
    options = {"symmetric": True, "act_dtype": "int8"}
    expected = logits_of(tritonark.quantize_model(tiny.model_of(kind), 32, **options))
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert torch.equal(logits_of(load(tmp_path, quantization_config=TritonarkConfig(32, **options))), expected)
    disk = {"device_map": {"": "disk"}, "offload_folder": tmp_path / "offloaded"}
    loaded = load(tmp_path, quantization_config=TritonarkConfig(32, **options), **disk)
    assert torch.equal(logits_of(loaded), expected) and not held_bytes(loaded)


def by_helpers(model, folder):
    dcp.load(state := get_model_state_dict(model), checkpoint_id=folder)
    set_model_state_dict(model, state)


def by_state_dict(model, folder):
    dcp.load(state := model.state_dict(), checkpoint_id=folder)
    model.load_state_dict(state)


def in_place(model, folder):
    dcp.load(model.state_dict(), checkpoint_id=folder)


def in_place_and_kept(model, folder):
    with torch.inference_mode():
        dcp.load(state := model.state_dict(), checkpoint_id=folder)
    return state


@pytest.mark.parametrize("load", [by_helpers, by_state_dict, in_place, in_place_and_kept])
def test_distributed_checkpoints(model, load, tmp_path):
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    floats = tiny.model_of("qwen2_moe")
    for x in floats.parameters():
        x.normal_()
    _state = load(other := tritonark.quantize_model(floats, 32), tmp_path)
    assert torch.equal(logits_of(other), logits_of(model))
    assert torch.equal(logits_of(copy.deepcopy(other)), logits_of(model))
