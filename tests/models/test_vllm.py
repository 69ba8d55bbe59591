"""The plug-in in vLLM's own models, layers and loaders, against `from_pretrained`. `make test` installs vLLM."""

import platform
import shutil
import sys
from pathlib import Path

import pytest
import torch

import tritonark
from tests.models.tiny import safetensors
from tests.processes import run

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(platform.machine() != "x86_64", reason="installed only on x86")]
VLLM = Path(sys.prefix, "vllm")
RECIPES = {"mixtral": "tritonark_w4a8", "qwen2_moe": "tritonark"}
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",  # or its CUDA wheel would not take Triton's CPU backend
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def expected(model, path, given):
    _, _, index, block, *_, name = path.split(".")
    layer = model.model.layers[int(index)]
    if name == "routed_experts":
        return layer.mlp.experts(given["x"][:, :64], given["weights"], given["ids"])
    owner = layer.self_attn if block == "self_attn" else getattr(layer.mlp, "shared_expert", layer.mlp)
    parts = [getattr(owner, part) for part in JOINED.get(name, [name])]
    return torch.cat([part(given["x"][:, : part.in_features]) for part in parts], 1)


def test_vllm_loads_awq_and_gptq_into_our_layers(written, tmp_path):
    assert VLLM.is_dir(), f"{VLLM} is missing; `make test` installs it"
    given = {"x": torch.randn(3, 128), "weights": torch.rand(3, 2), "ids": torch.tensor([[0, 1], [2, 1], [0, 2]]).int()}
    for recipe in RECIPES:
        safetensors.save_file(given, shutil.copytree(written(recipe)[0], tmp_path / recipe) / "inputs")
    arguments = [f"{tmp_path / recipe}={method}" for recipe, method in RECIPES.items()]
    run("-m", "tests.models.vllm_model", *arguments, path=[VLLM], VLLM_CACHE_ROOT=str(tmp_path), **VARIABLES)
    for (recipe, method), layers in zip(RECIPES.items(), (6, 10), strict=True):
        model = tritonark.from_pretrained(
            tmp_path / recipe, dtype="float32", act_dtype="int8" if "a8" in method else None
        )
        results = safetensors.load_file(tmp_path / recipe / "results")
        assert len(results) == layers
        for path, out in results.items():
            torch.testing.assert_close(out, expected(model, path, given), atol=1e-6, rtol=1e-6)
