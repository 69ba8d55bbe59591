"""A checkpoint that cannot be served is an error that names the cause."""

import re

import pytest
import torch

import tritonark
from tests.models import tiny
from tests.models.tiny import edited_json, edited_settings, edited_tensors

pytestmark = pytest.mark.cpu_only

DOWN, EXPERTS = "model.layers.0.mlp.down_proj", "model.layers.1.block_sparse_moe.experts"


def assert_refused(folder, words, error=ValueError, **options):
    with pytest.raises(error, match=re.escape(words)):
        tritonark.from_pretrained(folder, **options)


def group(**changes):
    return {"config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 4}, **changes}}}


@pytest.mark.parametrize(
    ("recipe", "change", "words"),
    [
        ("awq", {"version": "GEMV"}, "format 'gemv'"),
        ("awq", {"backend": "llm-awq"}, "format 'llm-awq'"),
        ("awq", {"w_bit": 8}, "bits as both 4 and 8"),
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ("awq", {"quant_method": "gptq", "version": None}, "cannot be loaded: scales has shape"),
        ("awq", {"quant_method": "compressed-tensors", "version": None, **group()}, "ends in weight_packed"),
        ("gptq", {"bits": 3}, "3-bit weights"),
        ("gptq", {"bits": "four"}, "bits='four'"),
        ("gptq", {"checkpoint_format": "marlin"}, "format 'marlin'"),
        ("gptq", {"dynamic": {"+:.*up_proj": {"bits": 3}}}, "dynamic['+:.*up_proj'] has 3-bit"),
        ("gptq", {"dynamic": {"+:(": {}}}, "not a regular expression"),
        ("auto_round:auto_awq", {"extra_config": {DOWN: {"bits": 2}}}, f"'{DOWN}'] has 2-bit"),
        ("auto_round:auto_awq", {"data_type": "mx_fp"}, "data_type='mx_fp'"),
        ("auto_round:auto_awq", {"act_bits": 4}, "act_bits=4"),
        ("auto_round:auto_awq", {"packing_format": "auto_round:mlx"}, "format 'auto_round:mlx'"),
        ("compressed-tensors", {"format": "nvfp4-pack-quantized"}, "format 'nvfp4-pack-quantized'"),
        ("compressed-tensors", {"transform_config": {"config_groups": {}}}, "sets transform_config"),
        ("compressed-tensors", group(input_activations={"num_bits": 8}), "sets input_activations"),
        ("compressed-tensors", group(weights={"num_bits": 4, "type": "float"}), "data_type='float'"),
        ("compressed-tensors", group(weights={"group_size": 32, "actorder": "group"}), "weight_g_idx"),
    ],
)
def test_settings(checkpoint, recipe, change, words):
    folder, _ = checkpoint(recipe)
    with edited_settings(folder) as settings:
        settings.update(change)
    assert_refused(folder, words)


@pytest.mark.parametrize(
    ("recipe", "prefix", "words"),
    [
        *[("awq", f"{DOWN}.{field}", f"lacks {DOWN}.{field}") for field in ("qweight", "qzeros", "scales")],
        ("awq", DOWN, f"lacks {DOWN}.weight"),
        ("awq", "model.norm", "lacks model.norm.weight"),
        ("gptq", "model.embed_tokens", "lacks model.embed_tokens.weight"),
        ("gpt2", "transformer.h.1.mlp.c_fc.bias", "lacks transformer.h.1.mlp.c_fc.bias"),
        ("mixtral", f"{EXPERTS}.2.up_proj", "no quantized up_proj of expert 2"),
        ("mixtral", EXPERTS, "lacks model.layers.1.mlp.experts.down_proj"),
    ],
)
def test_missing_tensors(checkpoint, recipe, prefix, words):
    folder, _ = checkpoint(recipe)
    with edited_tensors(folder) as tensors:
        for key in [key for key in tensors if key.startswith(prefix)]:
            del tensors[key]
    assert_refused(folder, words)


def test_act_order_without_its_indices(checkpoint):
    folder, _ = checkpoint("gptq")
    with edited_tensors(folder) as tensors, edited_settings(folder) as settings:
        del tensors[f"{DOWN}.g_idx"]
        settings["desc_act"] = True
    assert_refused(folder, f"lacks {DOWN}.g_idx")


@pytest.mark.parametrize(
    ("recipe", "key", "make", "words"),
    [
        ("gptq", f"{DOWN}.qweight", lambda x: x.repeat(3, 1), "does not hold [64, 128] values of 4 or 8 bits"),
        ("gptq", f"{DOWN}.scales", lambda x: x / 0, f"{DOWN} cannot be loaded: scales holds NaN"),
        ("gptq", f"{DOWN}.bias", lambda _: torch.ones(3), f"{DOWN}.bias cannot be loaded"),
        ("gptq", f"{DOWN}.lora_A", lambda _: torch.ones(3), f"{DOWN}.lora_A, which is no part"),
        ("awq", "model.layers.0.mlp.act.scales", lambda _: torch.ones(128), "scaled activations"),
        ("awq", "model.norm.qweight", lambda _: torch.ones(3), "it is a LlamaRMSNorm"),
        ("mixtral", f"{EXPERTS}.1.up_proj.g_idx", lambda x: x.flip(0), f"{EXPERTS}.1.up_proj groups its inputs unlike"),
        ("mixtral", f"{EXPERTS}.1.up_proj.bias", lambda _: torch.ones(128), f"{EXPERTS}.1.up_proj.bias is not zero"),
        ("mixtral", f"{EXPERTS}.3.up_proj.qweight", lambda _: torch.ones(3), f"{EXPERTS}.3.up_proj, for which"),
    ],
)
def test_wrong_tensors(checkpoint, recipe, key, make, words):
    folder, _ = checkpoint(recipe)
    with edited_tensors(folder) as tensors:
        tensors[key] = make(tensors.get(key))
    assert_refused(folder, words)


def test_experts_under_another_prefix(checkpoint):
    folder, _ = checkpoint("mixtral")
    with edited_tensors(folder) as tensors:
        for key in list(tensors):
            tensors[key.replace("block_sparse_moe.experts", "moe.experts")] = tensors.pop(key)
    assert_refused(folder, "has model.layers.0.moe.experts.0.down_proj.qweight, but MixtralForCausalLM has no")


def test_experts_with_another_activation(checkpoint):
    assert_refused(checkpoint("mixtral")[0], "use the activation Tanh", hidden_act="tanh")


@pytest.mark.parametrize("kept", [0, 0.001, 0.999])
def test_a_truncated_shard(checkpoint, kept):
    folder, _ = checkpoint("awq")
    tiny.shard(folder)
    file = folder / "model-1.safetensors"
    file.write_bytes(file.read_bytes()[: int(kept * file.stat().st_size)])
    assert_refused(folder, f"{file} is truncated")
    file.unlink()
    assert_refused(folder, f"lacks {file.name}", FileNotFoundError)


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "weights.bin", None])
def test_a_shard_is_a_safetensors_file_in_the_folder(checkpoint, tmp_path, name):
    folder, _ = checkpoint("awq")
    tiny.shard(folder)
    (folder / "model-1.safetensors").rename(tmp_path / "outside.safetensors")
    name = name and name.format(tmp_path)
    with edited_json(folder / "model.safetensors.index.json") as index:
        index["weight_map"] = {key: name if "-1" in file else file for key, file in index["weight_map"].items()}
    assert_refused(folder, f"names {name!r}")


def test_pickled_weights(checkpoint):
    folder, _ = checkpoint("awq")
    torch.save(tiny.safetensors.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "pickled weights", FileNotFoundError)


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("quantize_config.json", '{"bits": 4', "quantize_config.json is not valid JSON"),
        ("generation_config.json", "[]", "generation_config.json holds a list"),
        ("quant_config.json", '{"version": "gemv"}', "gives the format 'gemv', but another file"),
    ],
)
def test_broken_side_files(checkpoint, file, text, words):
    folder, _ = checkpoint("awq")
    (folder / file).write_text(text)
    assert_refused(folder, words)


@pytest.mark.parametrize(
    "option",
    [
        {"act_dtype": "fp8"},
        {"dtype": torch.float64},
        {"quantization_config": {"bits": 4}},
        {"ignore_mismatched_sizes": True},
        {"use_safetensors": False},
        {"device_mesh": "mesh"},
        {"experts_implementation": "eager"},
        {"dtpye": "float32"},
    ],
    ids=str,
)
def test_options(checkpoint, option):
    assert_refused(checkpoint("awq")[0], next(iter(option)), (ValueError, TypeError), **option)


def test_what_is_not_a_quantized_checkpoint(tmp_path):
    from tritonark.integrations.transformers import NotQuantizedError

    assert_refused(None, "name_or_dir is a NoneType", TypeError)
    assert_refused(tmp_path / "absent", "is not a folder", FileNotFoundError)
    assert_refused(tmp_path, "has no config.json", FileNotFoundError)
    tiny.model_of("llama").save_pretrained(tmp_path)
    assert_refused(tmp_path, "tritonark.quantize_model", NotQuantizedError)
