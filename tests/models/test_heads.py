"""`head_dtype="int8"`."""

import copy
import gc
import io
import json
import weakref

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests.models import tiny
from tests.models.tiny import logits_of, transformers

pytestmark = pytest.mark.cpu_only


def tied(kind="llama"):
    return tiny.model_of(
        kind, "AutoModelForSeq2SeqLM" if kind == "t5" else "AutoModelForCausalLM", tie_word_embeddings=True
    )


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "t5"])
def test_a_tied_embedding_shares_the_heads_storage(kind, tmp_path):
    model = tied(kind)
    floats = weakref.ref(model.get_input_embeddings().weight)
    twin = tiny.dequantized(tied(kind), tritonark.quantize_model(model, 32, head_dtype="int8"))
    gc.collect()
    assert floats() is None and model.lm_head.weight.coding == "int8"
    assert relative_error(logits_of(model), logits_of(twin)) < 1e-5

    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format_version"] == 2
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    loaded = tritonark.from_pretrained(tmp_path), type(model).from_pretrained(tmp_path)
    for other in (*loaded, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(logits_of(other), logits_of(model))
        assert other.get_input_embeddings().weight._place[0] is other.lm_head
    assert logits_of(model.bfloat16()).dtype == torch.bfloat16


def test_an_untied_embedding_stays_in_floats_and_skip_does_not_matter():
    floats = tiny.model_of("llama", tie_word_embeddings=False)
    model = tritonark.quantize_model(copy.deepcopy(floats), skip=["lm_head", "layers"], head_dtype="int8")
    assert list(tiny.int4_layers(model)) == ["lm_head"] and model.model.embed_tokens.weight.dtype == torch.float32
    assert 0 < relative_error(logits_of(model), logits_of(floats)) < 0.008


def test_it_compiles_offloads_takes_an_adapter_and_is_resized(tmp_path):
    from tests.models.test_adapters import adapted, assert_alike

    model, twin = tiny.with_twin(tied(), head_dtype="int8")
    expected = logits_of(model)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(tiny.tokens()).logits, expected)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(tritonark.from_pretrained(tmp_path, device_map={"": "disk"})), expected)
    assert_alike(adapted(copy.deepcopy(model)), adapted(twin))
    model.resize_token_embeddings(100, mean_resizing=False)
    assert relative_error(logits_of(model)[..., :96], expected) < 1e-5


@pytest.mark.parametrize("token", [-1, 96])
def test_a_token_outside_the_vocabulary_is_refused(token):
    with pytest.raises(IndexError):
        tritonark.quantize_model(tied(), head_dtype="int8")(torch.tensor([[token]]))


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match="head_dtype is 'fp8'"):
        tritonark.quantize_model(tied(), head_dtype="fp8")
    with pytest.raises(ValueError, match="has no float output head"):
        tritonark.quantize_model(tiny.model_of("llama", "AutoModel"), head_dtype="int8")
    tritonark.quantize_model(tied(), head_dtype="int8").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lm_head"):
        transformers.AutoModel.from_pretrained(tmp_path)
