"""`tritonark quantize`."""

import json
import re
from unittest import mock

import pytest
import tokenizers
import torch

import tritonark
from tests.models import tiny
from tritonark import cli

pytestmark = pytest.mark.cpu_only
TEXT = " ".join(f"w{i * 7 % 90 + 3}" + "\n" * (i % 9 == 0) for i in range(300))


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tiny.transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("floats")
    tiny.model_of("llama").save_pretrained("floats")
    return lambda *arguments: cli.main(["quantize", "floats", *arguments, "--group-size", "32"])


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_saves_what_quantize_model_makes_and_prints_both_measures(command, capsys):
    assert command("new/out", "--head-dtype", "int8") == 0
    before, after = (
        map(float, row) for row in re.findall(r"([\d.]+) MB +perplexity ([\d.]+)", capsys.readouterr().out)
    )
    assert next(after) < 0.5 * next(before) and min(next(before), next(after)) > 1
    expected = tritonark.quantize_model(tiny.model_of("llama"), 32, calibration="self", head_dtype="int8")
    assert torch.equal(tiny.logits_of(tritonark.from_pretrained("new/out")), tiny.logits_of(expected))
    assert tiny.transformers.AutoTokenizer.from_pretrained("new/out")("w5").input_ids == [5]


def test_json(command, capsys):
    assert command("out", "--calibration", "none", "--json") == 0
    result = json.loads(capsys.readouterr().out)
    assert result["after"]["bytes"] < result["before"]["bytes"] and result["after"]["perplexity"] > 1


def test_a_text_file_as_windows_saves_it_gives_the_same_model(command, tmp_path):
    (tmp_path / "plain.txt").write_text(TEXT)
    (tmp_path / "windows.txt").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    for name in ("plain", "windows"):
        assert command(name, "--calibration", f"{name}.txt", "--text", f"{name}.txt") == 0
    assert (tmp_path / "plain/model.safetensors").read_bytes() == (tmp_path / "windows/model.safetensors").read_bytes()


def test_nothing_is_replaced_unasked_or_by_a_run_that_fails(command, tmp_path, capsys):
    assert command("out", "--calibration", "none") == 0
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/utf16.txt").write_text(TEXT, encoding="utf-16")
    files = files_in(tmp_path)
    for arguments, words in [
        (["out"], "pass --overwrite"),
        (["floats", "--overwrite"], "holds the float model"),
        ([".", "--overwrite"], "holds the float model"),
        (["notes", "--overwrite"], "is not a model's folder"),
        (["out", "--overwrite", "--calibration", "notes/utf16.txt"], "is not UTF-8"),
        (["out", "--overwrite", "--calibration", "slef"], "slef"),
    ]:
        assert command(*arguments) == 1 and words in capsys.readouterr().err
    with mock.patch("tritonark.cli._quantize.quantize_model", side_effect=KeyboardInterrupt):
        assert command("out", "--overwrite") == 130
    assert files_in(tmp_path) == files
    assert command("out", "--overwrite", "--calibration", "none", "--symmetric") == 0
    assert files_in(tmp_path).keys() == files.keys() and files_in(tmp_path) != files
