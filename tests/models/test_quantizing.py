"""`quantize_model`: which layers it converts, what they compute, and saving them."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests.models import tiny
from tests.models.tiny import dequantized, transformers
from tritonark.models._layers import layers_to_convert

pytestmark = pytest.mark.cpu_only

KINDS = ["llama", "gpt2", "falcon", "qwen2_moe", "mixtral", "granitemoe", "t5", "bert"]
AUTO = {"t5": "AutoModelForSeq2SeqLM", "bert": "AutoModelForMaskedLM"}


def model_of(kind):
    return tiny.model_of(kind, AUTO.get(kind, "AutoModelForCausalLM"), tie_word_embeddings=True)


def run_python(code, *arguments):
    environment = {**os.environ, "PYTHONPATH": str(Path(tritonark.__file__).parents[1])}
    return subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("skip", [None, ()])
@pytest.mark.parametrize("kind", KINDS)
def test_it_computes_the_dequantized_model_and_loads_again_bit_for_bit(kind, skip, tmp_path):
    model, floats = model_of(kind), model_of(kind)
    assert tritonark.quantize_model(model, 32, skip=skip) is model
    model.tie_weights()
    assert isinstance(model.get_output_embeddings(), tritonark.nn.Int4Linear) == (skip == ())
    logits = tiny.logits_of(model)
    assert 1e-2 < relative_error(logits, tiny.logits_of(floats)) < 0.7
    assert relative_error(logits, tiny.logits_of(dequantized(floats, model))) < 1e-4

    model.save_pretrained(tmp_path, max_shard_size="20KB")
    loaded, info = tritonark.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(tiny.logits_of(loaded), logits)


def test_a_model_that_was_loaded_under_other_names_saves_too(tmp_path):
    tiny.model_of("mixtral").save_pretrained(tmp_path / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float", dtype=torch.bfloat16)
    tritonark.quantize_model(model, symmetric=True, act_dtype="int8").save_pretrained(tmp_path / "int4")
    loaded = tritonark.from_pretrained(tmp_path / "int4", act_dtype="int8")
    assert torch.equal(tiny.logits_of(loaded), tiny.logits_of(model))
    assert torch.equal(tiny.logits_of(copy.deepcopy(loaded)), tiny.logits_of(model))


def test_transformers_alone_refuses_a_saved_folder_until_the_integration_is_imported(tmp_path):
    tritonark.quantize_model(tiny.model_of("mixtral")).save_pretrained(tmp_path)
    code = """
import sys, transformers
try:
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError:
    print("refused")
import tritonark.integrations.transformers
print(type(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.experts).__name__)
"""
    result = run_python(code, tmp_path)
    assert result.stdout.split() == ["refused", "Int4Experts"]
    assert "Unknown quantization type, got tritonark" in result.stderr


def test_the_saved_config_has_a_version_and_a_newer_one_is_refused(tmp_path):
    tritonark.quantize_model(tiny.model_of("llama")).save_pretrained(tmp_path)
    with tiny.edited_settings(tmp_path) as settings:
        assert settings == {"quant_method": "tritonark", "format_version": 1}
        settings["format_version"] = 3
    with pytest.raises(ValueError, match="format_version 3, and this release reads 1 and 2; upgrade"):
        tritonark.from_pretrained(tmp_path)


def test_the_rule_needs_no_weights():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.config_of("qwen2_moe", num_hidden_layers=1))

    def names(skip):
        return {name.removeprefix("model.layers.0.") for name in layers_to_convert(model, skip)}

    attention = {f"self_attn.{part}_proj" for part in "qkvo"}
    mlp = {"mlp.experts", *(f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down"))}
    assert names(None) == attention | mlp
    assert names(()) == attention | mlp | {"lm_head", "mlp.shared_expert_gate"}
    assert names(["lm_head", "layers.*.mlp"]) == attention


def test_the_head_of_a_classifier_is_spared():
    model = tritonark.quantize_model(tiny.model_of("llama", "AutoModelForSequenceClassification"))
    assert type(model.score) is torch.nn.Linear
    assert len(tiny.int4_layers(model)) == 14


def test_a_plain_module_needs_no_transformers_and_importing_needs_no_triton():
    code = """
import sys
sys.modules["transformers"] = None
import torch, tritonark
print("triton" in sys.modules)
print(type(tritonark.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8)))[0]).__name__)
tritonark.from_pretrained("folder")
"""
    result = run_python(code)
    assert result.stdout.split() == ["False", "Int4Linear"]
    assert "pip install 'tritonark[transformers]'" in result.stderr


def test_layers_whose_weights_the_parent_reads_are_spared_and_shared_ones_stay_shared():
    shared, encoder = torch.nn.Linear(64, 64), torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, x = torch.nn.Sequential(shared, encoder, shared).eval(), torch.randn(2, 5, 64)
    floats = copy.deepcopy(model)
    assert list(tiny.int4_layers(tritonark.quantize_model(model, 32))) == ["0", "1.linear1", "1.linear2"]
    assert model[0] is model[2]
    assert relative_error(model(x), dequantized(floats, model)(x)) < 1e-5


def test_a_weights_dtype_follows_its_module():
    model = tritonark.quantize_model(torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False, dtype=torch.float16)))
    values = model[0].weight.dequantize()
    assert model[0].weight.dtype == torch.float16
    assert model.float().to("cpu")[0].weight.dtype == copy.deepcopy(model)[0].weight.dtype == torch.float32
    assert torch.equal(model[0].weight.dequantize(), values)


def poison(model):
    model.model.layers[1].mlp.experts.down_proj[2, 0, 0] = torch.nan


def hook(model):
    model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("settings", "spoil", "options", "words"),
    [
        ({}, None, {"group_size": 48}, "group_size is 48"),
        ({}, None, {"act_dtype": "int4"}, "act_dtype is 'int4'"),
        ({}, None, {"symmetric": "yes"}, "symmetric is 'yes'"),
        ({}, None, {"skip": "lm_head"}, "such as ['lm_head']"),
        ({}, None, {"skip": ["head"]}, "skip has 'head', which matches no module"),
        ({}, None, {"skip": ["*"]}, "no float layer to convert"),
        ({}, poison, {}, "model.layers.1.mlp.experts cannot be quantized: weight holds NaN"),
        ({}, hook, {}, "model.layers.1.self_attn.o_proj has hooks"),
        ({}, torch.nn.Module.double, {}, "torch.float64"),
        ({"hidden_act": "tanh"}, None, {}, "use the activation Tanh"),
    ],
)
def test_a_refusal_leaves_the_model_untouched(settings, spoil, options, words):
    model = tiny.model_of("mixtral", **settings)
    if spoil:
        spoil(model)
    modules, config = list(model.modules()), model.config.to_dict()
    with pytest.raises((ValueError, TypeError), match=re.escape(words)):
        tritonark.quantize_model(model, **options)
    assert (list(model.modules()), model.config.to_dict()) == (modules, config)


@pytest.mark.parametrize(
    ("kind", "trait", "words"),
    [("gpt_oss", "has_post_expert_norm", "end in a norm"), ("mixtral", "_is_expert_parallel", "spread over processes")],
)
def test_other_kinds_of_experts_are_refused_until_skipped(kind, trait, words, tmp_path):
    model = tiny.model_of(kind)
    setattr(experts := model.model.layers[0].mlp.experts, trait, True)
    with pytest.raises(ValueError, match=f"{words}.*add 'experts' to skip"):
        tritonark.quantize_model(model)
    tritonark.quantize_model(model, 32, skip=["experts", "lm_head"]).save_pretrained(tmp_path)
    setattr(experts, trait, False)
    assert relative_error(tiny.logits_of(model), tiny.logits_of(dequantized(tiny.model_of(kind), model))) < 1e-4
    assert torch.equal(tiny.logits_of(tritonark.from_pretrained(tmp_path)), tiny.logits_of(model))


def test_a_converted_model_compiles_whole():
    model = tritonark.quantize_model(tiny.model_of("granitemoe"))
    model.set_attn_implementation("tritonark")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert relative_error(compiled(tiny.tokens(), use_cache=False).logits, tiny.logits_of(model)) < 1e-2


@pytest.mark.parametrize(
    ("kind", "part"), [("llama", "model.layers"), ("mixtral", "model"), ("mixtral", "model.layers.0")]
)
def test_a_model_of_which_only_a_part_was_quantized_loads_again(kind, part, tmp_path):
    tiny.model_of(kind).save_pretrained(tmp_path / "float")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
    tritonark.quantize_model(model.get_submodule(part), 32)
    model.save_pretrained(tmp_path / "part")
    assert torch.equal(tiny.logits_of(tritonark.from_pretrained(tmp_path / "part")), tiny.logits_of(model))


def test_a_head_of_several_layers_and_layers_that_are_rescaled_are_spared():
    sizes = {"vocab_size": tiny.VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2}
    rwkv = tritonark.quantize_model(transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes)).eval(), 32)
    assert tiny.logits_of(rwkv).isfinite().all()
    with torch.device("meta"):
        bart = tritonark.quantize_model(transformers.BartForSequenceClassification(transformers.BartConfig()))
    assert not tiny.int4_layers(bart.classification_head)


@pytest.mark.parametrize("part", ["", "model"])
def test_a_config_that_a_float_model_shares_is_left_alone(part, tmp_path):
    config = tiny.config_of("llama")
    floats, model = transformers.LlamaForCausalLM(config).eval(), transformers.LlamaForCausalLM(config)
    tritonark.quantize_model(model.get_submodule(part))
    model.save_pretrained(tmp_path / "int4")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "int4")
    assert tiny.int4_layers(loaded).keys() == tiny.int4_layers(model).keys()
    for each in (floats, transformers.LlamaForCausalLM(loaded.config).eval()):
        each.save_pretrained(tmp_path / "float")
        assert "quantization_config" not in (tmp_path / "float" / "config.json").read_text()
        again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "float")
        torch.testing.assert_close(again.state_dict(), each.state_dict(), rtol=0, atol=0)


def test_a_part_that_was_saved_without_a_label_loads(tmp_path):
    """That is what the first release saved."""
    model = tiny.model_of("mixtral")
    tritonark.quantize_model(model.model.layers[0], 32)
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert torch.equal(tiny.logits_of(tritonark.from_pretrained(tmp_path)), tiny.logits_of(model))


@pytest.mark.parametrize("compiled", [False, True])
def test_torchs_encoder_leaves_its_fast_path(compiled, monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model, twin = tiny.with_twin(torch.nn.TransformerEncoder(layer, 2).eval())
    assert list(tiny.int4_layers(model)) == [f"layers.{index}.linear{n}" for index in range(2) for n in (1, 2)]
    x, padding = torch.randn(2, 9, 64), torch.arange(9) >= torch.tensor([[9], [5]])
    expected = twin(x), twin(x, src_key_padding_mask=padding)[~padding]
    monkeypatch.setattr(tritonark.Int4Weight, "dequantize", pytest.fail)
    model = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    torch.testing.assert_close((model(x), model(x, src_key_padding_mask=padding)[~padding]), expected)


@pytest.mark.parametrize("size", [tiny.VOCABULARY - 8, tiny.VOCABULARY + 8])
@pytest.mark.parametrize("tied", [False, True])
def test_resizing_the_vocabulary_gives_a_float_head(size, tied, tmp_path):
    model = tritonark.quantize_model(tiny.model_of("llama", tie_word_embeddings=tied), 32, skip=())
    tokens, kept = tiny.tokens() % 80, min(size, tiny.VOCABULARY)
    expected = model(tokens).logits
    model.resize_token_embeddings(size)
    model.save_pretrained(tmp_path)
    for each in (model, tritonark.from_pretrained(tmp_path)):
        assert (logits := each(tokens).logits).shape[2] == size
        assert relative_error(logits[..., :kept], expected[..., :kept]) < 1e-5
