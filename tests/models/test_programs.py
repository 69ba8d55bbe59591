"""The example and the model benchmark, on small random models."""

import argparse
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.models import tiny

pytestmark = pytest.mark.cpu_only

EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"


@pytest.fixture
def float_folder(checkpoint):
    """It has a tokenizer."""
    folder, _ = checkpoint("awq")
    (folder / "quantization_config.json").unlink(missing_ok=True)
    tiny.model_of("llama", eos_token_id=None).save_pretrained(folder)
    return folder


def test_the_example_quantizes_saves_and_loads(float_folder, tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["generate.py", "w5 w6 w7", "--tokens", "6", *map(str, arguments)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return capsys.readouterr()

    first = run("--model", float_folder, "--head", "--save", tmp_path / "saved")
    assert len(first.out.split()) == 6
    assert re.search(r"triton-cpu: read 3 tokens at \d+ tokens/s; decoded 5 at [\d.]+ tokens/s", first.err)
    assert run("--model", tmp_path / "saved", "--head").out == first.out
    with pytest.raises(SystemExit, match=r"error: .*absent.* is not a folder"):
        run("--model", tmp_path / "absent")


def test_the_lora_example_follows_its_twin(float_folder, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("w5 w6 w7 w8 " * 5, encoding="utf-8-sig")
    arguments = [text, "--model", float_folder, "--steps", 4, "--tokens", 20, "--twin", "--save", tmp_path / "adapter"]
    monkeypatch.setattr(sys, "argv", ["train_lora.py", *map(str, arguments)])
    with torch.enable_grad():
        runpy.run_path(str(EXAMPLE.with_name("train_lora.py")), run_name="__main__")
    _, ours, twins = zip(*(map(float, line.split()) for line in capsys.readouterr().out.splitlines()[1:]), strict=True)
    assert ours == pytest.approx(twins, abs=1e-3) and ours[-1] < ours[0] - 0.1
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


def test_the_benchmark_names_a_missing_peer_and_refuses_to_time_a_wrong_model(float_folder, tmp_path, monkeypatch):
    from bench import generation, llama_cpp

    monkeypatch.setattr("tritonark.models._self_text.LENGTH", 8)
    monkeypatch.setattr("bench.models.TOKENS", 64)
    monkeypatch.setattr(llama_cpp, "_PROGRAMS", ("llama-absent",))
    options = argparse.Namespace(prompt=32, tokens=2, rounds=1, gguf_dir=tmp_path)
    note, *rows = generation.model_rows(str(float_folder), options)
    assert "groups of 64" in note
    assert "llama.cpp Q4_0 is missing: llama-absent not on PATH" in note
    assert [(row.limit, row.headline) for row in rows] == [("dots", True)] * 2 + [("read", True)] * 2

    forward = tiny.tritonark.nn.Int4Linear.forward
    monkeypatch.setattr("tritonark.nn.Int4Linear.forward", lambda layer, x: 8 * forward(layer, x))
    with pytest.raises(SystemExit, match="W4A"):
        list(generation.model_rows(str(float_folder), options))
