"""Small random models, and ways to look at and edit their checkpoints."""

import copy
import json
from contextlib import contextmanager

import pytest
import torch

import tritonark

transformers = pytest.importorskip("transformers", "5.27")
safetensors = pytest.importorskip("safetensors.torch")

VOCABULARY = 96
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
_SETTINGS = {
    "qwen2_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 96},
    **dict.fromkeys(["mixtral", "granitemoe"], _EXPERTS),
    "gpt_oss": {**_EXPERTS, "sliding_window": 24},
    "t5": {"d_ff": 128, "d_kv": 16, "num_decoder_layers": 2, "decoder_start_token_id": 0},
}
_SETTINGS["qwen2_moe"]["shared_expert_intermediate_size"] = 64


def config_of(kind, **settings):
    sizes = {key: value for key, value in _SIZES.items() if (kind, key) != ("falcon", "head_dim")}
    return transformers.AutoConfig.for_model(kind, **{**sizes, **_SETTINGS.get(kind, {}), **settings})


def model_of(kind, auto="AutoModelForCausalLM", **settings):
    """Its biases are not zero, so that losing one shows."""
    torch.manual_seed(0)
    model = getattr(transformers, auto).from_config(config_of(kind, **settings)).eval()
    for name, x in model.named_parameters():
        if name.endswith("bias"):
            x.data.copy_(torch.randn_like(x).half() / 8)
    return model


def tokens(batch=2, length=20):
    ids = torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1), device="cpu")
    return ids.to(torch.get_default_device())


@torch.no_grad()
def logits_of(model):
    extra = {"decoder_input_ids": tokens()} if model.config.is_encoder_decoder else {}
    return model(tokens(), **extra).logits


def int4_layers(model):
    kinds = (tritonark.nn.Int4Linear, tritonark.nn.Int4Experts)
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def dequantized(floats, quantized):
    """Makes `floats` the twin of `quantized`: the same model, holding its values in floats."""
    for name, layer in int4_layers(quantized).items():
        target = floats.get_submodule(name)
        if isinstance(layer, tritonark.nn.Int4Experts):
            first, second = layer.w1.dequantize(), layer.w2.dequantize()
            if not getattr(target, "is_concatenated", True):
                first = torch.stack(first.chunk(2, 1), 2).flatten(1, 2)
            for parameter, x in zip((x for x in target.parameters() if x.ndim == 3), (first, second), strict=True):
                parameter.data = x.mT.contiguous() if getattr(target, "is_transposed", True) else x
        else:
            weight = layer.weight.dequantize()
            target.weight = torch.nn.Parameter(weight if isinstance(target, torch.nn.Linear) else weight.T)
    for name, layer in quantized.named_modules():
        if isinstance(layer, torch.nn.Embedding) and isinstance(layer.weight, tritonark.Int4Weight):
            floats.get_submodule(name).weight = torch.nn.Parameter(layer.weight.dequantize())
    return floats


def with_twin(floats, **options):
    """The model at 4 bits, and its twin."""
    model = tritonark.quantize_model(copy.deepcopy(floats), 32, **options)
    return model, dequantized(floats, model)


def held_bytes(model):
    """Of the 4-bit weights that are in memory."""
    return sum(x.nbytes for layer in int4_layers(model).values() for x in layer.buffers() if not x.is_meta)


@contextmanager
def edited_json(path):
    content = json.loads(path.read_text())
    yield content
    path.write_text(json.dumps(content))


@contextmanager
def edited_tensors(folder):
    tensors = {key: x.clone() for key, x in safetensors.load_file(folder / "model.safetensors").items()}
    yield tensors
    (folder / "model.safetensors").unlink()  # a loaded model may have it mapped
    safetensors.save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors")


@contextmanager
def edited_settings(folder):
    (folder / "quantization_config.json").unlink(missing_ok=True)
    with edited_json(folder / "config.json") as config:
        yield config["quantization_config"]


def shard(folder):
    """Deals the tensors into three files, so that every layer spans several."""
    tensors = safetensors.load_file(folder / "model.safetensors")
    places = {key: f"model-{index % 3}.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(places.values()):
        safetensors.save_file({key: x for key, x in tensors.items() if places[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "model.safetensors").unlink()
