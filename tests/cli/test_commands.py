"""`warmup` and `doctor`, and what a later process sees."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tritonark
from tests import devices
from tests.autotune.calls import SHAPES, call_of
from tritonark import autotune, cli
from tritonark.autotune import _cache, _tune
from tritonark.cli import _model_shapes, _parity, _s4_s8

pytestmark = pytest.mark.hardware
ROOT = Path(__file__).parents[2]
LINEAR = ["warmup", "linear", "--in-features", "256", "--out-features", "96", "--dtype", "fp16", "--tokens"]


def run(capsys, *arguments, status=0):
    assert (
        cli.main([*map(str, arguments), "--json", *["--device", devices.NAME] * (arguments[0] == "warmup")]) == status
    )
    return json.loads(capsys.readouterr().out)


def statuses(report):
    return [result["status"] for result in report["results"]]


def test_warm_up_skips_what_is_done_unless_forced(searches, capsys):
    assert statuses(run(capsys, *LINEAR, 20, 32, 64)) == ["tuned", "cached", "tuned"]
    assert statuses(run(capsys, *LINEAR, 20, 128)) == ["cached", "tuned"]
    assert statuses(run(capsys, *LINEAR, 20, 32, "--force")) == ["tuned", "cached"]
    assert len(searches) == 4 and len(_cache.our_files()) == 3


def test_the_table_and_the_bar(searches, capsys):
    assert cli.main([*LINEAR, "20", "--device", devices.NAME]) == 0
    printed = capsys.readouterr()
    header, _, row, summary = printed.out.splitlines()
    assert header.split()[:3] == ["Shape", "Status", "Config"] and summary.startswith("1 tuned on ")
    assert row.startswith("linear tokens=20 in_features=256 out_features=96 dtype=float16  tuned") and "2.00x" in row
    assert "100%" in printed.err


@pytest.mark.parametrize(("trouble", "status"), [(KeyboardInterrupt, 130), (RuntimeError("no config works"), 1)])
def test_finished_work_outlasts_trouble(trouble, status, searches, capsys, monkeypatch):
    search = _tune.search

    def troubled(trial, *rest):
        if len(trial.call.x) == 64:
            raise trouble
        return search(trial, *rest)

    monkeypatch.setattr(_tune, "search", troubled)
    report = run(capsys, *LINEAR, 20, 64, 128, status=status)
    assert statuses(report) == (["tuned"] if status == 130 else ["tuned", "failed", "tuned"])
    if status == 1:
        with pytest.raises(RuntimeError, match=r'1 of 2 shapes could not .*"tokens": 64.*no config works'):
            autotune.warmup(SHAPES["linear"] | {"tokens": [64, 20]}, devices.NAME)
    monkeypatch.setattr(_tune, "search", search)
    assert statuses(run(capsys, *LINEAR, 20, 64)) == ["cached", "tuned"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*LINEAR, "0"], "tokens is '0'; it must be a whole number from 1"),
        ([*LINEAR, "1", "--device", "gpu"], "device is 'gpu'; it must be a name such as"),
        ([*LINEAR, "1", "--device", "cuda:99"], "torch finds no cuda:99 device"),
        ([*LINEAR, "1", "--budget", "0"], "budget is 0.0"),
        ([*LINEAR, "1", "--threads", "0"], "--threads is 0"),
        (["warmup", "model", "./missing/folder"], "is not a folder with a config.json"),
        (["cache", "export", os.devnull], "is not an earlier export"),
        (["warmup", "file", "missing.json"], "No such file or directory: 'missing.json'"),
    ],
)
def test_a_mistake_is_one_line(arguments, message, capsys):
    assert cli.main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("tritonark: ") and message in line


@pytest.mark.parametrize("command", ["warmup", "warmup attention", "warmup model", "cache import", "doctor"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*command.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: tritonark {command} ")


SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
ONE_KV_HEAD = {"num_key_value_heads": 1}
MODELS = {
    "Mixtral": ("CausalLM", SIZES | {"num_local_experts": 4, "sliding_window": 8} | ONE_KV_HEAD),
    "GptOss": (
        "CausalLM",
        SIZES | {"num_hidden_layers": 2, "num_local_experts": 4, "sliding_window": 12} | ONE_KV_HEAD,
    ),
    "Gemma2": ("CausalLM", SIZES | {"num_hidden_layers": 2, "head_dim": 64, "sliding_window": 12} | ONE_KV_HEAD),
    "Bert": ("MaskedLM", SIZES),
    "T5": ("Seq2SeqLM", {"d_model": 128, "d_kv": 32, "d_ff": 64, "num_layers": 1, "decoder_start_token_id": 0}),
}


@pytest.mark.parametrize(
    ("name", "batch"), [("Mixtral", 1), ("Mixtral", 2), ("GptOss", 1), ("Gemma2", 2), ("Bert", 2), ("T5", 1)]
)
def test_a_models_config_gives_every_shape_that_it_calls(name, batch, tmp_path, searches, capsys, monkeypatch):
    transformers, (head, sizes) = pytest.importorskip("transformers", "5.27"), MODELS[name]
    __import__("tritonark.integrations.transformers")
    config, auto = getattr(transformers, f"{name}Config")(**sizes, vocab_size=96), f"AutoModelFor{head}"
    model = getattr(transformers, auto).from_config(config, attn_implementation="tritonark", dtype=torch.float16)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    limits = "--max-tokens", 40, "--batch", batch, *["--head-dtype", "int8"] * (name == "Gemma2")
    run(capsys, "warmup", "model", tmp_path, *limits, "--group-size", 64, "--act-dtype", "s8", "--no-optimize")

    tritonark.quantize_model(model.eval(), 64, act_dtype="int8", head_dtype="int8" if name == "Gemma2" else None)
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "strict")
    for rows, length in ((batch, 3), (batch, 25), (1, 20)):
        ids, mask = torch.randint(3, 96, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
        mask[1:, 0] = 0
        if model.can_generate():
            assert model.generate(ids, attention_mask=mask, min_new_tokens=12, max_new_tokens=12).shape[1] > 12
        else:
            assert model(ids, mask).logits.isfinite().all()


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ({"quant_method": "gptq", "group_size": 32, "desc_act": True}, (32, "float16", True)),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"group_size": 64}}}},
            (64, "bfloat16", False),
        ),
        ({"quant_method": "compressed-tensors", "config_groups": {"W4A16": ["Linear"]}}, (128, "bfloat16", False)),
    ],
)
def test_a_checkpoints_config_tells_its_groups_and_scales(scheme, expected, tmp_path):
    pytest.importorskip("transformers", "5.27")
    config = {"model_type": "llama", "dtype": "bfloat16", "quantization_config": scheme, **SIZES}
    (tmp_path / "config.json").write_text(json.dumps(config))
    entries = list(
        _model_shapes.entries(_model_shapes.read_model(str(tmp_path), {"qk_dtype": "none", "dtype": "fp32"}))
    )
    assert {(entry["group_size"], entry["scale_dtype"], entry["act_order"]) for entry in entries} == {expected}
    assert {(entry["in_features"], entry["out_features"]) for entry in entries} == {(128, 128), (128, 64), (64, 128)}


@pytest.mark.parametrize(
    ("scheme", "words"),
    [
        ({"quant_method": "compressed-tensors", "config_groups": [{"weights": {"num_bits": 4}}]}, "config_groups"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, "has 3-bit weights"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "fp8"}, "fp8"),
    ],
)
def test_warm_up_names_a_scheme_that_cannot_be_loaded(scheme, words, tmp_path, capsys):
    pytest.importorskip("transformers", "5.27")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": scheme, **SIZES}))
    assert cli.main(["warmup", "model", str(tmp_path), "--device", devices.NAME]) != 0
    assert words in (message := capsys.readouterr().err) and "give --group-size" in message


PROGRAM = """
import sys, torch, tritonark
from tests.autotune.calls import SHAPES, call_of
torch.set_default_device(sys.argv[1])
if sys.argv[2] == "tune":
    with tritonark.autotune.tuning(budget=1), tritonark.autotune.record("shapes.json"):
        results = [call_of(op)() for op in SHAPES]
else:
    tritonark.autotune._tune.search = None
    results = [call_of(op)() for op in SHAPES]
    for op in SHAPES:  # other lengths in the same buckets
        call_of(op, 77 if op == "attention" else 31)()
torch.save(results, sys.argv[2])
"""


def test_after_warm_up_a_strict_process_neither_searches_nor_compiles(tmp_path):
    def python(*arguments, **variables):
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), **variables}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    python("-c", PROGRAM, devices.NAME, "tune")
    entries, kernels = {path: path.read_bytes() for path in _cache.our_files()}, tmp_path / "triton"
    printed = python(str(ROOT / "examples/warmup.py"), "shapes.json", devices.NAME, TRITON_CACHE_DIR=str(kernels))
    assert printed.count("cached") == len(entries) == 3
    compiled = set(kernels.rglob("*"))
    python("-c", PROGRAM, devices.NAME, "strict", TRITON_CACHE_DIR=str(kernels), TRITONARK_AUTOTUNE="strict")
    assert compiled and set(kernels.rglob("*")) == compiled
    assert {path: path.read_bytes() for path in _cache.our_files()} == entries
    assert all(map(torch.equal, *(torch.load(tmp_path / name, weights_only=True) for name in ("tune", "strict"))))


def test_the_doctor_checks_every_op(capsys, monkeypatch):
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "strict")
    report = run(capsys, "doctor")
    [device] = [device for device in report["devices"] if device["device"] in (devices.NAME, f"{devices.NAME}:0")]
    assert report["ok"] and device["triton"] and device["model"] and all(check["ok"] for check in device["parity"])
    checked = {name for check in device["parity"] for name in check["op"].split(", ")}
    others = {"Int4Weight", "autotune", "backend_for", "nn", "from_pretrained", "quantize_model", "optimize"}
    assert checked >= set(tritonark.__all__) - others


@pytest.mark.parametrize("fault", [lambda out: out * 1.1, lambda out: out * torch.nan, lambda out: 1 / 0])
def test_the_doctor_fails_on_a_wrong_op_and_goes_on(fault, capsys, monkeypatch):
    moe = tritonark.fused_moe
    monkeypatch.setattr(tritonark, "fused_moe", lambda *arguments, **options: fault(moe(*arguments, **options)))
    monkeypatch.setattr(_parity, "CHECKS", _parity.CHECKS[::-1][:3])
    assert cli.main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert (
        "FAILED fused_moe " in printed
        and "ok     w4a8_linear" in printed
        and "failed fused_moe, int8; fused" in printed
    )
    assert call_of("linear")().isfinite().all()


@pytest.fixture
def report_file(tmp_path, monkeypatch):
    monkeypatch.setattr(_parity, "CHECKS", _parity.CHECKS[:1])
    for shape in ("CPU_SHAPE", "INTELS_SHAPE"):
        monkeypatch.setattr(_s4_s8, shape, (1, 2, 200, 64))
    return tmp_path / "my report.json"


def test_the_doctors_report_holds_checks_and_timings_and_replaces_an_earlier_one(report_file, capsys):
    for _ in range(2):
        printed = run(capsys, "doctor", "--report", report_file)
        assert json.loads(report_file.read_bytes()) == {"format": "tritonark-doctor-report", **printed}
    device = printed["devices"][-1]
    times = {row["call"]: row["ms"] for row in device["timings"]["calls"]}
    assert printed["ok"] and device["parity"] and device["int4"] and min(times["S4"], times["S8"], times["SDPA"]) > 0


def test_the_doctors_report_gives_no_time_for_a_wrong_result(report_file, capsys, monkeypatch):
    monkeypatch.setattr(tritonark, "sage_s4", lambda q, k, v, *scales, **options: v)
    report = run(capsys, "doctor", "--report", report_file, status=1)
    times = {row["call"]: row["ms"] for row in report["devices"][-1]["timings"]["calls"]}
    assert times["S4"] is None and times["S8"] and "failed S4 at full size" in report["problems"][-1]


@pytest.mark.parametrize("content", [b"my notes", b"{}", b"[1]", b"\xff\x00"])
def test_the_doctors_report_never_replaces_another_file(content, report_file, capsys):
    report_file.write_bytes(content)
    assert cli.main(["doctor", "--report", str(report_file)]) != 0
    assert "is not an earlier report" in capsys.readouterr().err and report_file.read_bytes() == content


@pytest.mark.cpu_only
def test_the_doctor_names_a_missing_compiler_and_its_fix(tmp_path):
    command = [sys.executable, "-m", "tritonark", "doctor"]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == 1 and "none was found. Install one (`apt install g++`" in done.stdout
