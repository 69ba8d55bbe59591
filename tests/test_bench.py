"""The accuracy promises on a real model, and the programs that show them."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import pytest
import torch

import tritonark
from bench import accuracy, attention, demo, gpu_attention, gpu_linear, limits, linear, models


@pytest.fixture(scope="module")
def model_and_tokens():
    try:
        model, tokenize = models.load_language_model()
    except OSError as error:
        pytest.skip(f"{models.LANGUAGE_MODEL} could not be downloaded: {error}")
    return model, tokenize(models.SAMPLE_TEXT.read_text(encoding="utf-8"))


def test_cosine_and_perplexity(model_and_tokens):
    layers = models.layers_of(*model_and_tokens)
    assert [layer.q.shape for layer in layers] == [(1, 9, 1024, 64)] * 30
    for qk_dtype, least_cosine, most_change in [("int8", 0.9997, 0.002), ("int4", 0.995, 0.02)]:
        assert statistics.mean(accuracy.cosines(layers, qk_dtype)) >= least_cosine
        assert 0 < abs(accuracy.perplexity_change(*model_and_tokens, qk_dtype)) <= most_change


def test_rounding_activations_costs_little_perplexity(model_and_tokens):
    model, tokens = model_and_tokens
    a16, a8 = (accuracy.perplexity(accuracy.with_int4_linears(model, 64, mode), tokens) for mode in (None, "int8"))
    assert 0 < abs(a8 / a16 - 1) <= 0.015


def test_the_demo_says_when_it_is_offline(tmp_path):
    quick = "from bench import demo, models; models.TOKENS = 64; demo.SECONDS = 0; demo.main()"
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    root = Path(demo.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", quick], env=environment, cwd=root, text=True)
    assert "Backend triton-cpu, instruction set" in printed
    assert "GENERATED tensors" in printed
    assert re.findall(r"sageattn (\w+) +[\d.]+ ms +[\d.]+x +0\.9", printed) == ["int8", "int4"]


def test_the_benchmark_refuses_to_time_a_wrong_result(monkeypatch):
    case = attention.Case(torch.float32, 64, queries=40, keys=40)
    assert set(attention.calls_of(case, prepacked=True)) == set(attention.BUDGETS)
    monkeypatch.setattr("tritonark.sage_s4", lambda q, k, v, *scales, **options: v)
    with pytest.raises(SystemExit, match="s4 is off by"):
        attention.calls_of(case, prepacked=True)


def test_the_linear_benchmark_runs_and_refuses_to_time_a_wrong_result(monkeypatch, capsys):
    monkeypatch.setattr(limits, "COLD_BYTES", 0)
    monkeypatch.setattr(linear, "MIXTURES", [(4, 2, 128, 128)])
    monkeypatch.setattr(linear, "PEERS_HERE", {"torch bf16": linear.PEERS["torch bf16"]})
    options = argparse.Namespace(seconds=0, dtype="float32", symmetric=False)
    linear.print_linear([(256, 64)], [1], options)
    linear.print_moe(options)
    assert len(re.findall(r"[\d.]+x torch bf16", capsys.readouterr().out)) == 6
    monkeypatch.setattr("tritonark.w4a16_linear", tritonark.w4a8_linear)
    with pytest.raises(SystemExit, match="W4A16 is off by"):
        linear.print_linear([(256, 64)], [1], options)


def test_the_gpu_benchmark_runs_on_another_device_and_refuses_to_time_a_wrong_result(monkeypatch, capsys):
    for name, value in {"SHAPE": (256, 64), "ROWS": [1], "MIXTURE": (4, 2, 128, 128), "TOKENS": [3]}.items():
        monkeypatch.setattr(gpu_linear, name, value)
    monkeypatch.setattr("bench.gpu_timing._timed", lambda run, _: timeit.timeit(run, number=1))
    options = argparse.Namespace(device="cpu", dtype=torch.bfloat16, seconds=0, eager=True)
    cases = [gpu_attention.Case(40, 40, 4, 2, causal=True, dim=64)]
    gpu_attention.print_attention(cases, options)
    gpu_linear.print_linear(options)
    gpu_linear.print_moe(options)
    assert len(re.findall(r"[\d.]+x \|", capsys.readouterr().out)) == 3 + 2 + 2
    monkeypatch.setattr("tritonark.sage_s4", lambda q, k, v, *scales, **options: v.repeat(1, 2, 1, 1))
    with pytest.raises(SystemExit, match="S4 is off by"):
        gpu_attention.print_attention(cases, options)
