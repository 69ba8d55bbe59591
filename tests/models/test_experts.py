"""Mixtures whose experts are not plain SiLU ones, against their twins."""

import json
from unittest import mock

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests.linear.oracle import Mxfp4Truth
from tests.models import shrinking, sweep, tiny
from tests.models.tiny import int4_layers, logits_of, transformers
from tritonark.integrations.transformers import TritonarkConfig

pytestmark = pytest.mark.cpu_only
SETTINGS = {
    "gpt_oss": {"swiglu_limit": 0.8},
    "llama4_text": {},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 96},
    "nemotron_h": {},
}


def model_of(kind):
    with mock.patch.dict(shrinking._OWN, {kind: shrinking._OWN.get(kind, {}) | SETTINGS[kind]}):
        return shrinking.model_of(kind)


def has_4_bit_experts(model):
    return any(isinstance(layer, tritonark.nn.Int4Experts) for layer in int4_layers(model).values())


@pytest.mark.parametrize("kind", SETTINGS)
def test_quantized_saved_and_loaded(kind, tmp_path):
    (floats := model_of(kind)).save_pretrained(tmp_path / "floats")
    assert sweep.check_saved(floats, tmp_path / "saved") == sweep.MATCHES
    label = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]
    assert label["format_version"] == (1 if kind == "llama4_text" else 2)
    parts = [f"model.{name}" for name, _ in floats.model.named_children()]
    disk = {"device_map": dict.fromkeys([*parts, "lm_head"], "cpu") | {"model.layers": "disk"}}
    load = transformers.AutoModelForCausalLM.from_pretrained
    for model in (
        load(tmp_path / "floats", quantization_config=TritonarkConfig(32)),
        tritonark.from_pretrained(tmp_path / "saved", **disk, offload_folder=tmp_path / "offloaded"),
    ):
        assert has_4_bit_experts(model) and relative_error(logits_of(model), logits_of(floats)) < 1e-4


@pytest.mark.parametrize("kind", SETTINGS)
def test_calibration_brings_them_closer_to_floats(kind):
    """On the inputs of the float model's experts, since one changed route moves a tiny model's logits at random."""
    floats, batches, calls = model_of(kind), list(torch.randint(3, 96, (4, 8, 64))), []
    name, experts = next((name, x) for name, x in floats.named_modules() if name.endswith(".experts"))
    with experts.register_forward_hook(lambda _, given, out: calls.append((given, out))):
        logits_of(floats)
    [(given, expected)] = calls
    with torch.no_grad():
        nearest, fitted = (
            tritonark.quantize_model(model_of(kind), 32, calibration=each).get_submodule(name)(*given)
            for each in (None, batches)
        )
    assert relative_error(fitted, expected) < 0.9 * relative_error(nearest, expected)


def test_experts_without_a_gate_from_awq(tmp_path):
    assert sweep.check_awq(model_of("nemotron_h"), tmp_path) == sweep.MATCHES


@pytest.fixture
def in_mxfp4(tmp_path):
    """gpt-oss's own form, and its twin."""
    (twin := model_of("gpt_oss")).save_pretrained(tmp_path)
    with tiny.edited_tensors(tmp_path) as tensors:
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            truth = Mxfp4Truth.random(*tensors.pop(key).mT.shape)
            tensors[f"{key}_blocks"], tensors[f"{key}_scales"] = truth.tensors()
            twin.get_parameter(key).copy_(truth.matrix().mT)
    with tiny.edited_json(tmp_path / "config.json") as config:
        config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    return tmp_path, twin


def test_gpt_osss_own_checkpoint(in_mxfp4):
    folder, twin = in_mxfp4
    model = tritonark.from_pretrained(folder)
    assert {layer.w1.coding for layer in int4_layers(model).values()} == {"mxfp4"}
    assert relative_error(logits_of(model), logits_of(twin)) < 1e-4
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=transformers.Mxfp4Config(dequantize=True)
    )
    assert relative_error(logits_of(model), logits_of(theirs.float())) < 1e-4
    tritonark.quantize_model(model, 32, head_dtype="int8").save_pretrained(folder / "again")
    assert torch.equal(logits_of(tritonark.from_pretrained(folder / "again")), logits_of(model))


@pytest.mark.parametrize("ending", ["gate_up_proj_scales", "down_proj_bias"])
def test_a_missing_tensor_of_it_is_named(in_mxfp4, ending):
    with tiny.edited_tensors(in_mxfp4[0]) as tensors:
        del tensors[f"model.layers.1.mlp.experts.{ending}"]
    with pytest.raises(ValueError, match=f"lacks model.layers.1.mlp.experts.{ending}"):
        tritonark.from_pretrained(in_mxfp4[0])
