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
