"""A program written for the first release still runs, and the files that it wrote then still open."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tritonark
from tests.attention.oracle import relative_error
from tests.released import program
from tritonark import cli

pytestmark = [pytest.mark.cpu_only, pytest.mark.size_rules]
FILES = Path(__file__).with_name("files")
EXPECTED = load_file(FILES / "results.safetensors")
# CPUs differ in how they round P.V, and a short problem may be left unquantized.
ROUNDED = {
    "masked": 0.02,
    "rows first": 0.02,
    "varlen": 0.02,
    "drop-in": 0.02,
    "stand-in": 0.02,
    "s8": 0.005,
    "s4": 0.005,
}


def assert_as_released(results):
    for name, result in results.items():
        assert (result.shape, result.dtype) == (EXPECTED[name].shape, EXPECTED[name].dtype), name
        assert relative_error(result, EXPECTED[name]) <= ROUNDED.get(name, 1e-5), name


def test_the_program_gets_the_same_results():
    assert_as_released(results := program.results())
    assert set(EXPECTED) - set(results) == {"logits"}


def test_saved_weights_load_and_save_the_same():
    layers, saved = program.new_layers().to("meta"), load_file(FILES / "layers.safetensors")
    layers.load_state_dict(saved, assign=True)
    assert_as_released(program.run_layers(layers))
    torch.testing.assert_close(dict(layers.state_dict()), saved, rtol=0, atol=0)


def test_pickled_modules_and_weights_load():
    classes = [torch.nn.ModuleDict, tritonark.nn.Int4Linear, tritonark.nn.Int4Experts, tritonark.Int4Weight, set]
    with torch.serialization.safe_globals(classes):
        pickled = torch.load(FILES / "pickled.pt", weights_only=True)
    assert_as_released({**program.run_layers(pickled["layers"]), "dequantized": pickled["weight"].dequantize()})


def test_a_saved_model_loads():
    model = tritonark.from_pretrained(FILES / "model")
    assert_as_released({"logits": model(torch.arange(16)[None]).logits.detach()})


def test_tuned_entries_are_listed_imported_and_left_alone(tmp_path, monkeypatch, capsys):
    def listed():
        capsys.readouterr()
        assert cli.main(["cache", "list", "--json"]) == 0
        entries = json.loads(capsys.readouterr().out)["entries"]
        assert {entry["status"] for entry in entries} <= {"stale", "foreign"}
        return {entry["shape"]["op"]: (Path(entry["file"]).name, entry["config"]) for entry in entries}

    monkeypatch.setenv("TRITONARK_CACHE_DIR", str(shutil.copytree(FILES / "cache", tmp_path / "kept")))
    assert_as_released(program.run_layers(program.new_layers()))
    kept = listed()
    assert kept.keys() == {"attention", "linear", "moe"} and kept["linear"][1] == {"stream_rows": 0}
    monkeypatch.setenv("TRITONARK_CACHE_DIR", str(tmp_path / "new"))
    assert cli.main(["cache", "import", str(FILES / "tuned.json")]) == 0
    assert listed() == kept


def test_a_file_of_shapes_warms_up_what_was_recorded(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONARK_CACHE_DIR", str(tmp_path))
    warmed = tritonark.autotune.warmup(FILES / "shapes.json", "cpu", budget=0.1, progress=False)
    assert sorted(each.shape["op"] for each in warmed) == ["attention", "linear", "moe"]
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "strict")
    assert_as_released(program.run_layers(program.new_layers()))
