"""A model on a GPU, against the same one on the CPU in float32."""

import copy

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests import devices
from tests.models import tiny

pytestmark = [pytest.mark.gpu_only, pytest.mark.hardware]


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_saved_model_loads_onto_a_gpu_and_generates(kind, tmp_path):
    with torch.device("cpu"):
        model, tokens = tiny.model_of(kind), tiny.tokens()
        quantized = tritonark.quantize_model(copy.deepcopy(model), 32)
        quantized.save_pretrained(tmp_path)
        for name, layer in quantized.named_modules():
            if isinstance(layer, tritonark.nn.Int4Linear):
                model.get_submodule(name).weight.copy_(layer.weight.dequantize())
            elif isinstance(layer, tritonark.nn.Int4Experts):
                model.get_submodule(name).gate_up_proj.copy_(layer.w1.dequantize())
                model.get_submodule(name).down_proj.copy_(layer.w2.dequantize())
        expected = model(tokens).logits
        loaded = tritonark.from_pretrained(tmp_path, device_map=devices.NAME, use_kernels=False)
    tokens = tokens.to(devices.NAME)
    assert relative_error(loaded(tokens).logits.cpu(), expected) < 1e-4
    loaded.half().set_attn_implementation("tritonark")
    result = loaded.generate(
        tokens, min_new_tokens=3, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    assert relative_error(result.logits[0].cpu(), expected[:, -1]) < 0.05 and result.logits[-1].isfinite().all()


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_offloaded_layers_run_on_the_gpu(where, tmp_path):
    pytest.importorskip("accelerate")
    with torch.device("cpu"):
        model, twin = tiny.with_twin(tiny.model_of("qwen2_moe"))
        model.save_pretrained(tmp_path)
        expected, tokens = tiny.logits_of(twin), tiny.tokens()
        device_map = dict.fromkeys(
            ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), 0
        )
        options = {"device_map": device_map | {"model.layers.1": where}, "offload_folder": tmp_path / "offloaded"}
        loaded = tritonark.from_pretrained(tmp_path, use_kernels=False, **options)
    assert relative_error(loaded(tokens.to(devices.NAME)).logits.cpu(), expected) < 1e-4
    assert tiny.held_bytes(loaded) == tiny.held_bytes(loaded.model.layers[0]) > 0


def _bytes_on_gpu(model):
    return sum(x.nbytes for layer in tiny.int4_layers(model).values() for x in layer.buffers() if not x.is_cpu)


@pytest.mark.parametrize(
    "options",
    [
        None,
        {"num_blocks_per_group": 1},
        {"num_blocks_per_group": 1, "use_stream": True},
        {"offload_type": "leaf_level", "use_stream": True, "record_stream": True},
        {"offload_type": "leaf_level", "use_stream": True, "low_cpu_mem_usage": True},
        {"num_blocks_per_group": 1, "offload_to_disk_path": True},
    ],
    ids=str,
)
def test_diffusers_offloads_from_the_gpu(options, tmp_path):
    from tests.models.test_diffusers import flux, output_of, pipeline_around

    with torch.device("cpu"):
        model = tritonark.quantize_model(flux(), 32)
    expected = output_of(copy.deepcopy(model).to(devices.NAME))
    with torch.device("cpu"):
        if options is None:
            pipeline_around(model).enable_sequential_cpu_offload(device=devices.NAME)
        else:
            disk = {"offload_to_disk_path": str(tmp_path)} if "offload_to_disk_path" in options else {}
            model.enable_group_offload(torch.device(devices.NAME), **options | disk)
    for _ in range(3):
        assert relative_error(output_of(model), expected) < 1e-6
        assert not _bytes_on_gpu(model)
