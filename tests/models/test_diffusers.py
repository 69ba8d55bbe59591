"""4-bit models in diffusers: saving, loading, offloading, LoRA and joined projections."""

import copy
import functools
import json

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests.models import tiny
from tests.models.test_quantizing import run_python
from tests.models.tiny import held_bytes, int4_layers, transformers

diffusers, peft = pytest.importorskip("diffusers"), pytest.importorskip("peft")
pytestmark = pytest.mark.cpu_only

WEIGHTS = "diffusion_pytorch_model.safetensors"
LORA = {"r": 4, "target_modules": ["to_q", "to_k", "to_v", "to_out.0", "proj_mlp"], "init_lora_weights": False}


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 64, "attention_head_dim": 2}
    return diffusers.UNet2DConditionModel(8, **blocks, **sizes).eval()


def flux():
    torch.manual_seed(0)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 64, "axes_dims_rope": (4, 4, 8)}
    return diffusers.FluxTransformer2DModel(1, 16, 16, 1, 1, pooled_projection_dim=64, **sizes).eval()


def wan():
    """It keeps some layers in float32, and joins projections by a method of its own."""
    torch.manual_seed(0)
    return diffusers.WanTransformer3DModel((1, 2, 2), 2, 12, 4, 4, 64, 32, 64, 1, rope_max_seq_len=32).eval()


def output_of(model):
    torch.manual_seed(1)
    text, step = torch.randn(1, 5, 64, dtype=model.dtype), torch.tensor([0.5])
    if isinstance(model, diffusers.FluxTransformer2DModel):
        image = torch.randn(1, 9, 16, dtype=model.dtype)
        return model(image, text, text[:, 0], step, torch.rand(9, 3), torch.zeros(5, 3)).sample
    frames = [2] * isinstance(model, diffusers.WanTransformer3DModel)
    return model(torch.randn(1, 4, *frames, 8, 8, dtype=model.dtype), step, text).sample


def pipeline_around(model):
    if isinstance(model, diffusers.FluxTransformer2DModel):
        return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, model)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(vocab_size=tiny.VOCABULARY, **sizes)).eval()
    vae = diffusers.AutoencoderKL(block_out_channels=[32]).eval()
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    return diffusers.StableDiffusionPipeline(vae, encoder, None, model, scheduler, None, None, None, False)


def image_of(pipeline):
    text = pipeline.text_encoder(tiny.tokens(1, 5))[0]
    options = {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
    return pipeline(prompt_embeds=text, generator=torch.Generator().manual_seed(0), **options).images


@pytest.mark.parametrize(
    ("make", "part", "options"),
    [(unet, "", {}), (unet, "mid_block", {}), (flux, "", {"act_dtype": "int8"}), (flux, "transformer_blocks", {})],
)
@pytest.mark.parametrize("max_shard_size", ["10GB", "30KB"])
def test_a_saved_model_loads_bit_for_bit(make, part, options, max_shard_size, tmp_path):
    model = make()
    tritonark.quantize_model(model.get_submodule(part), 32, **options)
    model.save_pretrained(tmp_path / "first", max_shard_size=max_shard_size)
    loaded, info = type(model).from_pretrained(tmp_path / "first", output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert relative_error(output_of(loaded), output_of(model)) < 1e-6  # PyTorch's sums depend on alignment
    copy.deepcopy(loaded).save_pretrained(tmp_path / "second")
    again = diffusers.AutoModel.from_pretrained(str(tmp_path / "second"))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_folder_without_a_label_loads_too(tmp_path):
    """That is what the first release saved."""
    model = tritonark.quantize_model(unet(), 32)
    model.save_config(tmp_path)
    tiny.safetensors.save_file(model.state_dict(), tmp_path / WEIGHTS)
    assert relative_error(output_of(type(model).from_pretrained(tmp_path)), output_of(model)) < 1e-6


def test_a_program_gets_an_error_until_it_imports_tritonark(tmp_path):
    model, language = unet(), tiny.model_of("mixtral")
    tritonark.quantize_model(model.mid_block), tritonark.quantize_model(language.model.layers[0].mlp)
    model.save_pretrained(tmp_path / "unet"), language.save_pretrained(tmp_path / "language")
    code = """
import sys, diffusers, transformers
def attempt():
    for kind, name in ((diffusers.UNet2DConditionModel, "unet"), (transformers.MixtralForCausalLM, "language")):
        try:
            print("Int4" in str(kind.from_pretrained(f"{sys.argv[1]}/{name}")))
        except (ValueError, RuntimeError):
            print("refused")
attempt()
import tritonark
attempt()
"""
    assert run_python(code, tmp_path).stdout.split() == ["refused", "refused", "True", "True"]


@pytest.mark.parametrize(
    "key", ["conv_in.weight", "time_embedding.linear_1.bias", "time_embedding.linear_1.weight.zeros"]
)
def test_a_missing_tensor_is_an_error(key, tmp_path):
    tritonark.quantize_model(unet()).save_pretrained(tmp_path)
    tensors = {name: x.clone() for name, x in tiny.safetensors.load_file(tmp_path / WEIGHTS).items() if name != key}
    tiny.safetensors.save_file(tensors, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=f"lacks {key}"):
        diffusers.UNet2DConditionModel.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("make", "dtype", "saving"),
    [(unet, None, {"safe_serialization": False}), (flux, None, {"max_shard_size": "30KB"}), (wan, torch.bfloat16, {})],
)
def test_rounding_while_loading_equals_rounding_afterwards(make, dtype, saving, tmp_path):
    from tritonark.integrations.diffusers import TritonarkConfig

    make().save_pretrained(tmp_path, **saving)
    load, options = type(make()).from_pretrained, {"group_size": 32, "symmetric": True, "skip": ["to_k"]}
    expected = tritonark.quantize_model(load(tmp_path, dtype=dtype), **options)
    for config in (TritonarkConfig(**options), {"quant_method": "tritonark", **options}):
        loaded = load(tmp_path, dtype=dtype, quantization_config=config)
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)
    loaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(output_of(load(tmp_path / "saved", dtype=dtype)), output_of(expected))
    label = json.loads((tmp_path / "saved" / "config.json").read_text())["quantization_config"]
    assert label == {"quant_method": "tritonark", "format_version": 1}
    with pytest.raises(TypeError, match="groupsize"):
        load(tmp_path, quantization_config={"quant_method": "tritonark", "groupsize": 32})


def test_a_whole_pipeline(tmp_path):
    (pipeline := pipeline_around(unet())).save_pretrained(tmp_path / "float")
    floats, parts = image_of(pipeline), ["unet", "text_encoder", "vae"]
    for part in parts:
        tritonark.quantize_model(getattr(pipeline, part), 32)
    pipeline.save_pretrained(tmp_path / "saved")
    absent = ("tokenizer", "safety_checker", "feature_extractor")
    config = diffusers.PipelineQuantizationConfig("tritonark", {"group_size": 32}, parts)
    load = functools.partial(diffusers.DiffusionPipeline.from_pretrained, **dict.fromkeys(absent))
    for loaded in (load(tmp_path / "saved"), load(tmp_path / "float", quantization_config=config)):
        assert all(int4_layers(getattr(loaded, part)) for part in parts)
        assert relative_error(image_of(loaded), image_of(pipeline)) < 1e-5
    assert 1e-3 < relative_error(image_of(pipeline), floats) < 0.2


def test_sequential_offload_with_a_lora(tmp_path, monkeypatch):
    import accelerate

    offload = accelerate.cpu_offload  # which fails for the device cpu:0 that diffusers would give it
    monkeypatch.setattr(accelerate, "cpu_offload", lambda model, _, **options: offload(model, "cpu", **options))
    monkeypatch.setattr("diffusers.pipelines.pipeline_utils.get_device", lambda: "cuda")
    ours, theirs = map(pipeline_around, tiny.with_twin(unet()))
    expected = output_of(ours.unet)
    ours.enable_sequential_cpu_offload()
    assert torch.equal(output_of(ours.unet), expected) and not held_bytes(ours.unet)
    save_lora(theirs, 0, tmp_path)
    ours.load_lora_weights(tmp_path), theirs.load_lora_weights(tmp_path)
    assert relative_error(output_of(ours.unet), output_of(theirs.unet)) < 1e-5 and not held_bytes(ours.unet)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("options", [{"offload_type": "leaf_level"}, {"num_blocks_per_group": 1}], ids=str)
def test_group_offload(options, on_disk, tmp_path):
    model = tritonark.quantize_model(flux(), 32)
    expected, size = output_of(model), held_bytes(model)
    model.enable_group_offload(torch.device("cpu"), offload_to_disk_path=str(tmp_path) if on_disk else None, **options)
    for _ in range(2):
        assert torch.equal(output_of(model), expected)
    assert (sum(file.stat().st_size for file in tmp_path.iterdir()) > size) == on_disk


def test_a_device_map_with_the_disk(tmp_path):
    (model := tritonark.quantize_model(flux(), 32)).save_pretrained(tmp_path)
    device_map = {name: "disk" if "blocks" in name else "cpu" for name, _ in model.named_children()}
    loaded = type(model).from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "offloaded")
    assert torch.equal(output_of(loaded), output_of(model))
    assert held_bytes(loaded) and not held_bytes(loaded.transformer_blocks)


def save_lora(pipeline, seed, folder):
    name = "unet" if "unet" in pipeline.components else "transformer"
    model = copy.deepcopy(pipeline.components[name])
    torch.manual_seed(seed)
    model.add_adapter(peft.LoraConfig(**LORA))
    pipeline.save_lora_weights(folder, **{f"{name}_lora_layers": peft.get_peft_model_state_dict(model)})


@pytest.mark.parametrize("make", [unet, flux])
def test_loras_are_switched_scaled_fused_and_unloaded(make, tmp_path):
    pipelines = list(map(pipeline_around, models := tiny.with_twin(make())))
    seen = [output_of(models[0])]

    def check(method, *arguments, **options):
        for pipeline in pipelines:
            getattr(pipeline, method)(*arguments, **options)
        output = output_of(models[0])
        assert relative_error(output, output_of(models[1])) < 1e-5
        assert relative_error(output, seen[-1]) > 1e-3
        seen.append(output)

    for seed in range(2):
        save_lora(pipelines[1], seed, tmp_path / str(seed))
    for name in "01":
        check("load_lora_weights", tmp_path / name, adapter_name=f"lora{name}")
    check("set_adapters", ["lora0", "lora1"], [0.3, 1.5])
    with pytest.raises(ValueError, match="cannot be joined"):
        models[0].fuse_qkv_projections()
    check("unload_lora_weights")
    assert torch.equal(seen[-1], seen[0])

    check("load_lora_weights", tmp_path / "0")
    with pytest.warns(UserWarning, match="rounded to 4 bits again"):
        pipelines[0].fuse_lora()
    pipelines[0].unload_lora_weights()
    assert relative_error(output_of(models[0]), seen[-1]) < 0.5 * relative_error(seen[0], seen[-1])


@pytest.mark.parametrize("make", [unet, flux, wan])
def test_joined_projections_stay_at_4_bits_and_are_exact(make, tmp_path):
    model = tritonark.quantize_model(make(), 32)
    expected = output_of(model)
    model.fuse_qkv_projections()
    joined = {name: x for name, x in model.named_modules() if name.endswith(("_qkv", "_kv"))}
    assert joined and joined.keys() <= int4_layers(model).keys()
    assert torch.equal(output_of(model), expected)
    model.save_pretrained(tmp_path)
    assert relative_error(output_of(type(model).from_pretrained(tmp_path)), expected) < 1e-6
    model.unfuse_qkv_projections()
    assert torch.equal(output_of(model), expected)
