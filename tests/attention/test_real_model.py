"""The accuracy promises on a real model, and the programs that show them."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from bench import accuracy, demo, models


@pytest.fixture(scope="module")
def model_and_tokens():
    try:
        model, tokenize = models.load_language_model()
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{models.LANGUAGE_MODEL} could not be downloaded: {error}")
    return model, tokenize(models.SAMPLE_TEXT.read_text(encoding="utf-8"))


def test_cosine_and_perplexity(model_and_tokens):
    layers = models.layers_of(*model_and_tokens)
    assert [layer.q.shape for layer in layers] == [(1, 9, 1024, 64)] * 30
    budgets = [("INT8", 0.9997, 0.002), ("INT8 with INT8 P.V", 0.9995, 0.003), ("INT4", 0.995, 0.02)]
    for name, least_cosine, most_change in budgets:
        assert statistics.mean(accuracy.cosines(layers, accuracy.MODES[name])) >= least_cosine
        assert 0 < abs(accuracy.perplexity_change(*model_and_tokens, accuracy.MODES[name])) <= most_change


@pytest.mark.parametrize("kv_dtype, most_change", [("int8", 0.001), (("int8", "int4"), 0.012), ("int4", 0.035)])
def test_a_quantized_cache_costs_little_perplexity_even_with_offset_keys(model_and_tokens, kv_dtype, most_change):
    assert 0 < abs(accuracy.perplexity_change(*model_and_tokens, accuracy.on_pages(kv_dtype, 20))) <= most_change


def test_rounding_activations_costs_little_perplexity(model_and_tokens):
    model, tokens = model_and_tokens
    a16, a8 = (accuracy.perplexity(accuracy.with_int4_linears(model, 64, mode), tokens) for mode in (None, "int8"))
    assert 0 < abs(a8 / a16 - 1) <= 0.015


def test_the_demo_says_when_it_is_offline(tmp_path):
    quick = "from bench import demo, models; models.TOKENS = 320; demo.SECONDS = 0; demo.main()"
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    root = Path(demo.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", quick], env=environment, cwd=root, text=True)
    assert "Backend triton-cpu, instruction set" in printed
    assert "GENERATED tensors" in printed
    assert re.findall(r"sageattn (\w+) +[\d.]+ ms +[\d.]+x +0\.9", printed) == ["int8", "int4"]
