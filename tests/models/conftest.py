import functools
import shutil
from unittest import mock

import pytest
import torch

_OVERRIDES = {"model.layers.0.mlp.up_proj": {"bits": 16}, "model.layers.1.mlp.down_proj": {"group_size": 64}}
_IN_8_BITS = {"model.layers.0.self_attn.v_proj": {"bits": 8}, "model.layers.1.mlp.down_proj": {"bits": 8}}
# What auto-round is asked for: the model, the format and its settings.
RECIPES = {
    "awq": ("llama", "auto_awq", {"sym": False}),
    "gptq": ("llama", "auto_gptq", {"layer_config": _OVERRIDES}),
    "auto_round:auto_gptq": ("qwen2", "auto_round", {"layer_config": _OVERRIDES}),
    "auto_round:auto_awq": ("llama", "auto_round:auto_awq", {"sym": False}),
    "auto_round:gptqmodel": ("llama", "auto_round:gptqmodel", {"sym": False}),
    "compressed-tensors": ("llama", "llm_compressor", {}),
    "gptq, 8 bits": ("llama", "auto_gptq", {"bits": 8}),
    "auto_round, mixed": ("llama", "auto_round:gptqmodel", {"sym": False, "layer_config": _IN_8_BITS}),
    "compressed-tensors, mixed": ("llama", "llm_compressor", {"layer_config": _IN_8_BITS}),
    "gpt2": ("gpt2", "auto_gptq", {}),
    "qwen2_moe": ("qwen2_moe", "auto_awq", {"sym": False}),
    "mixtral": ("mixtral", "auto_gptq", {}),
    "granitemoe": ("granitemoe", "auto_round", {}),
}


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    pytest.importorskip("auto_round")
    import tokenizers

    from bench.checkpoints import auto_rounded
    from tests.models import tiny

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tiny.transformers.PreTrainedTokenizerFast(tokenizer_object=words)

    @functools.cache
    def write(recipe):
        kind, format, settings = RECIPES[recipe]
        model, folder = tiny.model_of(kind, tie_word_embeddings=recipe != "gptq"), tmp_path_factory.mktemp("written")
        with mock.patch("gc.collect"):  # which takes nearly all of auto-round's time on so small a model
            return auto_rounded(model, tokenizer, tiny.tokens(), folder, format, group_size=32, **settings)

    return write


@pytest.fixture
def checkpoint(written, tmp_path):
    """Gives a copy of a recipe's folder, and the logits that it must give."""

    def copy(recipe):
        folder, logits = written(recipe)
        return shutil.copytree(folder, tmp_path / "checkpoint"), logits

    return copy


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield
