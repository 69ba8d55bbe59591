"""Other quantizers' checkpoints load, and give the logits of their dequantized weights."""

import copy
import json
import shutil

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests.models import shrinking, sweep, tiny
from tests.models.conftest import RECIPES
from tests.models.tiny import edited_json, edited_settings, edited_tensors, transformers

pytestmark = pytest.mark.cpu_only

DOWN = "model.layers.0.mlp.down_proj"


def assert_loads(folder, expected, **options):
    model = tritonark.from_pretrained(folder, dtype=torch.float32, **options)
    assert relative_error(tiny.logits_of(model), expected) < 1e-5
    return model


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_format_whole_sharded_and_saved_again(checkpoint, recipe, tmp_path):
    folder, expected = checkpoint(recipe)
    model = assert_loads(folder, expected)
    kinds = [type(layer).__name__ for layer in tiny.int4_layers(model).values()]
    assert kinds.count("Int4Experts") == (2 if "moe" in recipe or recipe == "mixtral" else 0)
    assert kinds.count("Int4Linear") >= 8
    assert not model.training
    tiny.shard(folder)
    assert torch.equal(tiny.logits_of(tritonark.from_pretrained(folder, dtype=torch.float32)), tiny.logits_of(model))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(tiny.logits_of(tritonark.from_pretrained(tmp_path / "saved")), tiny.logits_of(model))


@pytest.mark.parametrize("recipe", ["gptq", "auto_round:auto_gptq"])
def test_overrides_of_single_layers(checkpoint, recipe):
    layers = tritonark.from_pretrained(checkpoint(recipe)[0]).model.layers
    assert type(layers[0].mlp.up_proj) is torch.nn.Linear
    assert [layer.mlp.down_proj.weight.group_size for layer in layers] == [32, 64]


def test_mixtrals_own_names(checkpoint):
    folder, expected = checkpoint("mixtral")
    with edited_tensors(folder) as tensors:
        for key in [key for key in tensors if ".experts." in key]:
            name = key.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
            tensors[name] = tensors.pop(key)
    assert "model.layers.0.block_sparse_moe.experts.2.w3.qweight" in tensors
    assert_loads(folder, expected)


def test_granites_own_names_with_stacked_experts(checkpoint):
    folder, expected = checkpoint("granitemoe")
    with edited_tensors(folder) as tensors:
        for block in (f"model.layers.{index}.block_sparse_moe" for index in range(2)):
            for name, parts in (("input_linear", ("gate", "up")), ("output_linear", ("down",))):
                for field in ("qweight", "qzeros", "scales"):
                    experts = [[tensors.pop(f"{block}.experts.{e}.{p}_proj.{field}") for p in parts] for e in range(3)]
                    tensors[f"{block}.{name}.{field}"] = torch.stack([torch.cat(each, 1) for each in experts])
    assert_loads(folder, expected)


@pytest.mark.parametrize(("label", "word"), [("gptq_v2", -0x77777778), ("gptq", -0x77777778), ("gptq_v2", 0x77777777)])
def test_symmetric_gptq_is_read_by_what_it_stores(checkpoint, label, word):
    folder, expected = checkpoint("gptq")
    with edited_tensors(folder) as tensors, edited_settings(folder) as settings:
        tensors.update({key: torch.full_like(x, word) for key, x in tensors.items() if key.endswith("qzeros")})
        settings["checkpoint_format"] = label
    assert_loads(folder, expected)


@pytest.mark.parametrize("place", ["config.json", "quantize_config.json"])
@pytest.mark.parametrize("version", [1, 2])
def test_asymmetric_gptq_is_read_by_its_label(checkpoint, version, place):
    folder, expected = checkpoint("auto_round:gptqmodel")
    with edited_tensors(folder) as tensors, edited_settings(folder) as settings:
        tensors.update({key: x - 0x11111111 * (version == 1) for key, x in tensors.items() if key.endswith("qzeros")})
        settings.clear()
        settings.update(quant_method="gptq", bits=4, group_size=32, sym=False)
        label = {"checkpoint_format": "gptq_v2" if version == 2 else "gptq"}
        settings.update(label) if place == "config.json" else (folder / place).write_text(json.dumps(label))
    assert_loads(folder, expected)


def test_act_order_in_linear_layers_and_experts(checkpoint):
    folder, _ = checkpoint("mixtral")
    expected = {}
    with edited_tensors(folder) as tensors, edited_settings(folder) as settings:
        settings["desc_act"] = True
        for stem in [key.removesuffix(".g_idx") for key in tensors if key.endswith(".g_idx")]:
            groups = tensors[f"{stem}.g_idx"]
            if ".experts.0." not in stem:  # one expert keeps the plain order
                torch.manual_seed(sum(stem.rpartition(".")[0].encode()))
                groups.copy_(groups[torch.randperm(len(groups))])
            values = (tensors[f"{stem}.qweight"][:, None] >> torch.arange(0, 32, 4)[:, None] & 15).flatten(0, 1)
            expected[stem] = ((values - 8) * tensors[f"{stem}.scales"].float()[groups]).T
    layer = tritonark.from_pretrained(folder).model.layers[1]
    assert torch.equal(layer.self_attn.o_proj.weight.dequantize(), expected["model.layers.1.self_attn.o_proj"])
    for expert in range(3):
        stem = f"model.layers.1.block_sparse_moe.experts.{expert}"
        gate, up, down = (expected[f"{stem}.{part}_proj"] for part in ("gate", "up", "down"))
        assert torch.equal(layer.mlp.experts.w1.dequantize()[expert], torch.cat([gate, up]))
        assert torch.equal(layer.mlp.experts.w2.dequantize()[expert], down)


def compressed(model, folder, format, weights, targets=("Linear",), **more):
    """Saves `model` with compressed-tensors' own library. Returns the logits of its rounded weights."""
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import ModelCompressor

    groups = {"group_0": {"targets": list(targets), "weights": {"num_bits": 4, "type": "int", **weights}, **more}}
    twin = copy.deepcopy(model)
    library.apply_quantization_config(model, library.QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for name, layer in model.named_modules():
        if hasattr(layer, "weight_scale"):
            layer.weight_scale.uniform_(0.02, 0.04)
            if not weights["symmetric"]:
                layer.weight_zero_point.random_(-2, 3)
            grid = layer.weight_scale, getattr(layer, "weight_zero_point", None), layer.quantization_scheme.weights
            twin.get_submodule(name).weight.copy_(library.fake_quantize(layer.weight, *grid))
    tied = model.config.tie_word_embeddings
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    with edited_tensors(folder) as tensors:
        tensors.pop("lm_head.weight", None) if tied else None
    return tiny.logits_of(twin)


GROUPS_OF_32 = {"strategy": "group", "group_size": 32}


@pytest.mark.parametrize("symmetric", [False, True])
def test_compressed_tensors_with_a_value_to_a_byte(tmp_path, symmetric):
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    weights = {"symmetric": symmetric, **GROUPS_OF_32}
    expected = compressed(tiny.model_of("qwen2"), tmp_path, "int-quantized", weights, input_activations=inputs)
    assert len(tiny.int4_layers(assert_loads(tmp_path, expected))) == 14
    with edited_tensors(tmp_path) as tensors:
        tensors[f"{DOWN}.weight"][0, 0] = 8
    with pytest.raises(ValueError, match=f"{DOWN} cannot be loaded: weight must be .* from -8 to 7"):
        tritonark.from_pretrained(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("format", ["pack-quantized", "int-quantized"])
def test_compressed_tensors_with_a_quantized_embedding(tmp_path, format, tied):
    model, weights = tiny.model_of("llama", tie_word_embeddings=tied), {"symmetric": True, **GROUPS_OF_32}
    model = assert_loads(tmp_path, expected := compressed(model, tmp_path, format, weights, ["Linear", "Embedding"]))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path / "again")
    assert_loads(tmp_path / "again", expected)


@pytest.mark.parametrize("grouping", [GROUPS_OF_32, {"strategy": "channel"}])
def test_asymmetric_compressed_tensors_from_its_own_library(tmp_path, grouping):
    assert_loads(
        tmp_path, compressed(tiny.model_of("llama"), tmp_path, "pack-quantized", {"symmetric": False, **grouping})
    )
    with edited_tensors(tmp_path) as tensors:
        del tensors[f"{DOWN}.weight_zero_point"]
    with pytest.raises(ValueError, match=f"lacks {DOWN}.weight_zero_point"):
        tritonark.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("recipe", "file", "encoding", "settings"),
    [
        ("awq", None, None, {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("awq", None, None, {"quant_method": "awq", "bits": "4", "group_size": 32.0, "format": "gemm", "sym": None}),
        ("awq", "quant_config.json", "utf-8-sig", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("awq", "quantize_config.json", "utf-8", {"wbits": 4, "zero_point": True}),
        ("gptq", "quantize_config.json", "utf-16", {"bits": 4, "group_size": 32, "desc_act": "False"}),
        ("auto_round:auto_awq", "quantization_config.json", "utf-8", {"packing_format": "auto_round:awq"}),
        ("auto_round:gptqmodel", None, None, {"quant_method": "intel/auto-round", "backend": "auto_round"}),
    ],
)
def test_spellings_and_side_files(checkpoint, recipe, file, encoding, settings):
    folder, expected = checkpoint(recipe)
    (folder / "quantization_config.json").unlink(missing_ok=True)
    with edited_json(folder / "config.json") as config:
        config["quantization_config"] = None if file else settings
    if file:
        (folder / file).write_text(json.dumps(settings, indent=2), encoding=encoding, newline="\r\n")
    assert_loads(folder, expected)


def test_zero_biases_that_the_model_lacks_are_dropped_and_others_kept(checkpoint):
    folder, _ = checkpoint("gptq")
    with edited_tensors(folder) as tensors:
        tensors.update({f"{DOWN}.bias": torch.zeros(64), "model.layers.1.mlp.down_proj.bias": torch.ones(64)})
    first, second = (layer.mlp.down_proj.bias for layer in tritonark.from_pretrained(folder).model.layers)
    assert first is None
    assert torch.equal(second, torch.ones(64))


def test_generate_follows_the_generation_config_with_tied_embeddings(checkpoint):
    folder, _ = checkpoint("awq")
    (folder / "generation_config.json").write_text('{"min_new_tokens": 5, "max_new_tokens": 5}', encoding="utf-8-sig")
    model = tritonark.from_pretrained(folder)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    result = model.generate(tiny.tokens(), suppress_tokens=[0, 2])
    assert result.shape == (2, 25)
    assert torch.equal(result[:, 20:], model(result).logits[:, 19:-1].index_fill(2, torch.tensor([0, 2]), -9).argmax(2))


def test_options_are_honoured(checkpoint, tmp_path):
    folder, expected = checkpoint("qwen2_moe")
    (folder / "model.safetensors").rename(folder / "model.small.safetensors")
    options = {"dtype": "bfloat16", "attn_implementation": "tritonark", "device_map": "auto", "rms_norm_eps": 1e-7}
    model, info = tritonark.from_pretrained(
        tmp_path, subfolder=folder.name, variant="small", act_dtype="int8", output_loading_info=True, **options
    )
    assert not any(info.values())
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("tritonark", 1e-7)
    assert {layer.act_dtype for layer in tiny.int4_layers(model).values()} == {"int8"}
    assert tiny.logits_of(model).dtype == model.model.layers[0].self_attn.q_proj.weight.dtype == torch.bfloat16
    assert torch.cosine_similarity(tiny.logits_of(model).float(), expected, 2).median() > 0.99


def test_a_given_config_is_used_and_left_alone(checkpoint):
    folder, expected = checkpoint("awq")
    config = transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=77)
    assert assert_loads(folder, expected, config=config).config.max_position_embeddings == 77
    assert config.quantization_config["quant_method"] == "awq"


def test_key_mapping_reaches_quantized_tensors(checkpoint):
    folder, expected = checkpoint("awq")
    with edited_tensors(folder) as tensors:
        for key in list(tensors):
            tensors[key.replace(".layers.", ".blocks.")] = tensors.pop(key)
    assert_loads(folder, expected, key_mapping={r"\.blocks\.": ".layers."})


def test_a_name_on_the_hub_at_a_revision(checkpoint, tmp_path):
    folder, expected = checkpoint("awq")
    tiny.shard(folder)
    repository = tmp_path / "cache" / "models--someone--tiny"
    shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "four-bit").write_text("a" * 40)
    options = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    assert_loads("someone/tiny", expected, revision="four-bit", **options)
    with pytest.raises(OSError, match="someone/tiny"):
        tritonark.from_pretrained("someone/tiny", revision="other", **options)


def test_the_float_model_is_never_held(tmp_path, monkeypatch):
    from bench.checkpoints import peak_bytes_of_loading

    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # or holes in the heap count too, and those vary by run
    config = tiny.config_of("llama", hidden_size=1024, intermediate_size=2048, num_hidden_layers=24)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    tensors = {}
    for key, x in model.state_dict().items():
        if key.endswith("proj.weight"):
            (outputs, inputs), stem = x.shape, key.removesuffix("weight")
            tensors[f"{stem}qweight"] = torch.ones(inputs, outputs // 8, dtype=torch.int32)
            tensors[f"{stem}qzeros"] = torch.ones(1, outputs // 8, dtype=torch.int32)
            tensors[f"{stem}scales"] = torch.ones(1, outputs, dtype=torch.float16)
        else:
            tensors[key] = torch.ones_like(x, device="cpu")
    tiny.safetensors.save_file(tensors, tmp_path / "model.safetensors")
    config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": -1}
    config.save_pretrained(tmp_path)
    assert 0.2 < peak_bytes_of_loading(tmp_path) / sum(x.nbytes for x in model.parameters()) < 0.5


def test_a_multimodal_model_with_older_names_and_settings_in_its_text_config(checkpoint, tmp_path):
    folder, expected = checkpoint("gptq")
    text = transformers.AutoConfig.from_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**sizes, image_size=32, patch_size=16)
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    with edited_tensors(tmp_path / "llava") as tensors, edited_tensors(folder) as quantized:
        for key in [key for key in tensors if key.startswith("language_model.")]:
            del tensors[key]
        tensors.update({f"language_model.{key}": x for key, x in quantized.items()})
    model = assert_loads(tmp_path / "llava", expected)
    assert "model.language_model.layers.1.mlp.up_proj" in tiny.int4_layers(model)


def test_a_checkpoints_own_code_runs_only_when_trusted(checkpoint, tmp_path, monkeypatch):
    folder, expected = checkpoint("awq")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    with edited_json(folder / "config.json") as config:
        config.update(model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    with pytest.raises(ValueError, match="trust_remote_code"):
        tritonark.from_pretrained(folder, trust_remote_code=False)
    assert type(assert_loads(folder, expected, trust_remote_code=True)).__name__ == "Model"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(encoding, checkpoint):
    folder, expected = checkpoint("awq")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_loads(folder, expected)


@pytest.mark.parametrize("name", ["q_norm.weight", "q_proj.lora_A.weight"])
def test_a_tensor_that_no_layer_takes_is_named(name, checkpoint):
    folder, _ = checkpoint("awq")
    with edited_tensors(folder) as tensors:
        tensors[f"model.layers.0.self_attn.{name}"] = torch.ones(16)
    with pytest.raises(ValueError, match=f"self_attn.{name}"):
        tritonark.from_pretrained(folder)


@pytest.mark.parametrize(
    "kind",
    ["deepseek_v3", "glm4_moe", "mamba", "gpt2", "jamba", "falcon_h1", "gemma3_text", "rwkv", "laguna", "zamba2"],
)
def test_a_sample_of_the_sweep(kind):
    assert sweep.outcomes(kind) == (sweep.MATCHES, sweep.MATCHES)


@pytest.mark.parametrize("source", ["saved", "awq"])
def test_a_vision_language_folder_as_a_causal_model(source, tmp_path):
    floats = transformers.Qwen3_5ForConditionalGeneration(shrinking.config_of("qwen3_5")).eval()
    if source == "awq":
        sweep.check_awq(floats, tmp_path)
    else:
        for name, model in zip(("saved", "twin"), tiny.with_twin(floats), strict=True):
            model.save_pretrained(tmp_path / name)
    twin = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin")
    if source == "awq":
        model = tritonark.from_pretrained(tmp_path / source, architectures=[type(twin).__name__])
    else:
        model, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / source, output_loading_info=True)
        assert not any(info.values())
    assert type(model) is type(twin) and tiny.int4_layers(model)
    assert relative_error(tiny.logits_of(model), tiny.logits_of(twin)) < 1e-4
