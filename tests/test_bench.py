"""The benchmark runs, refuses wrong results and writes its report. No test here judges a time."""

import argparse
import json
import re
import timeit
from xml.etree import ElementTree

import pytest
import torch

import tritonark
from bench import (
    attention,
    drop_in,
    gpu,
    gpu_attention,
    gpu_limits,
    gpu_linear,
    linear,
    runner,
    s4_s8,
    scaling,
    small_calls,
)
from bench.results import Entrant, Growth, Report, Row, rows_of

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def brief_probes(monkeypatch):
    monkeypatch.setattr("bench.limits._REPEATS", 100)


def options_of(**given):
    return argparse.Namespace(
        **{"device": "cpu", "dtype": torch.bfloat16, "seconds": 0, "eager": True, "symmetric": False, **given}
    )


def rows_in(results):
    return [result for result in results if isinstance(result, Row)]


def test_a_row_meets_its_fastest_rival_and_its_tighter_limit():
    times, rates = {"ours": 2.0, "slow": 8.0, "fast": 3.0, "rough": 1.0}, {"read": 10, "int8": 100, "float32": 50}
    entrants = [
        Entrant("ours", ["slow", "fast", "absent"], {"read": 5, "int8": 50, "float32": 50}, others=["rough"]),
        Entrant("ours", ["slow"], {"read": 10, "int8": 50}),
        Entrant("ours", ["slow"], {"fp8": 1}),
        Entrant("ours", ["absent"], {}),
    ]
    rows = rows_of("case", entrants, times, dict.fromkeys(times, 0.0), rates)
    assert [(row.rival, row.speedup, row.limit, row.share) for row in rows] == [
        ("fast", 1.5, "dots", 0.75),
        ("slow", 4.0, "read", 0.5),
        ("slow", 4.0, "", None),
    ]


def test_the_report_keeps_other_suites_and_no_other_machines(tmp_path, capsys):
    row = Row("a case", "W4A8", 0.002, 0.006, {"peer": 0.0022}, {"peer": 0.01}, ["peer"], "read", 0.9, True)
    suites = {
        "one": lambda _: iter(["A peer is missing.", row]),
        "two": lambda _: iter([Growth("b", "c", 10, 9, 8, 7)]),
    }
    parser = runner.common_parser("", "cpu", list(suites))
    for name in suites:
        runner.run(suites, parser.parse_args(["--suite", name, "--out", str(tmp_path)]))
    assert Report.load(tmp_path / "results.json").sections["one"].rows == [row]
    text = (tmp_path / "README.md").read_text(encoding="utf-8")
    for line in (
        "A peer is missing.",
        "| 2 ms | 1.10x | 0.006 | 90% of read | 2.2 ms |",
        "| 9.0x | 8.0x |",
    ):
        assert line in text
    for chart in ("one.svg", "overview.svg"):
        assert "1.10x" in "".join(ElementTree.parse(tmp_path / chart).getroot().itertext())

    saved = (tmp_path / "results.json").read_text()
    (older := tmp_path / "1.json").write_text(
        saved.replace('"version": 2', '"version": 1').replace('"headline": true', '"target": 1.25')
    )
    assert older.read_text() != saved and Report.load(older) == Report.load(tmp_path / "results.json")

    with pytest.raises(SystemExit, match="another set-up"):
        runner.run(suites, parser.parse_args(["--symmetric", "--out", str(tmp_path)]))
    (tmp_path / "results.json").write_text(other := json.dumps(["someone else's"]))
    with pytest.raises(SystemExit, match="is not tritonark-benchmark"):
        runner.run(suites, parser.parse_args(["--out", str(tmp_path)]))
    assert (tmp_path / "results.json").read_text() == other


def test_attention_refuses_to_time_a_wrong_result(monkeypatch):
    case, ours = attention.Case(torch.float32, 64, queries=40, keys=40), ["INT8", "INT4", "unquantized", "S4"]
    rows = list(attention.case_rows(case, ours, 0))
    rivals = [["SDPA", attention.HALVED]] * 2 + [["SDPA"], ["S8"]]
    assert [(row.variant, row.rivals) for row in rows] == list(zip(ours, rivals, strict=True))
    assert all(row.share > 0 for row in rows)
    monkeypatch.setattr("tritonark.sage_s4", lambda q, k, v, *scales, **options: v)
    with pytest.raises(SystemExit, match="S4 is off by"):
        attention.case_rows(case, ours, 0)


def test_linear_names_missing_peers_and_refuses_to_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(linear, "COLD_BYTES", 0)
    monkeypatch.setattr(linear, "MIXTURES", [(4, 2, 128, 128)])
    monkeypatch.setattr(linear, "PEERS_HERE", {"torch bf16": linear.PEERS["torch bf16"]})
    note, *rows = linear.linear_rows([(256, 64)], [1], options_of())
    assert "not installed: ARK fp32" in note
    assert [row.variant for row in rows + rows_in(linear.moe_rows(options_of()))] == ["W4A16", "W4A8"] * 3
    monkeypatch.setattr("tritonark.w4a16_linear", tritonark.w4a8_linear)
    with pytest.raises(SystemExit, match="W4A16 is off by"):
        list(linear.linear_rows([(256, 64)], [1], options_of()))


def test_small_calls_meet_pytorchs_and_refuse_to_time_a_wrong_result(monkeypatch):
    monkeypatch.setattr(small_calls, "DECODE_STEPS", 40)
    rows = rows_in(small_calls.tiny_rows(options_of()))
    assert [row.rival for row in rows] == ["nn.Linear"] * 2 + ["SDPA"] * 2
    monkeypatch.setattr("tritonark.sageattn", lambda q, k, v: q)
    with pytest.raises(SystemExit, match="INT8 is off by"):
        list(small_calls.tiny_rows(options_of()))


def test_the_drop_in_meets_sdpa_under_each_mask_and_refuses_to_time_a_wrong_result(monkeypatch):
    cases = [drop_in.Case("a model", 2, 4, 70, 70, 64, mask, 2) for mask in ("", "causal", "padding", "band", "bias")]
    assert [row.rival for row in rows_in(drop_in.model_rows(cases, options_of(dtype=torch.float32)))] == ["SDPA"] * 5
    monkeypatch.setattr("tritonark.scaled_dot_product_attention", lambda query, **_: query)
    with pytest.raises(SystemExit, match="drop-in is off by"):
        list(drop_in.model_rows(cases, options_of()))


def test_the_gpu_suites_run_on_another_device_and_refuse_to_time_a_wrong_result(monkeypatch):
    for name, value in {"SHAPES": [(256, 64)], "ROWS": [1], "MIXTURE": (4, 2, 128, 128), "TOKENS": [3]}.items():
        monkeypatch.setattr(gpu_linear, name, value)
    monkeypatch.setattr(gpu_limits, "READ_BYTES", 1024)
    monkeypatch.setattr(gpu_limits, "SIDE", 32)
    monkeypatch.setattr("bench.gpu_timing._timed", lambda run, _: timeit.timeit(run, number=1))
    cases = [gpu_attention.Case(40, 40, 4, 2, causal=True, dim=64), gpu_attention.Case(1, 40, 4, 2, dim=64)]
    rows = rows_in(gpu_attention.attention_rows(cases, options_of()))
    rows += rows_in(gpu_linear.linear_rows(options_of())) + rows_in(gpu_linear.moe_rows(options_of()))
    assert [row.variant for row in rows] == ["INT8", "INT4", "S4", "INT8", *["W4A16", "W4A8"] * 2]
    assert all(row.share > 0 for row in rows)
    monkeypatch.setattr(gpu_attention, "EAGER", cases[1:])
    assert [row.variant for row in rows_in(gpu.eager_rows(options_of(eager=False)))] == ["INT8", "W4A16", "W4A8"]
    monkeypatch.setattr("tritonark.sage_s4", lambda q, k, v, *scales, **options: v.repeat(1, 2, 1, 1))
    with pytest.raises(SystemExit, match="S4 is off by"):
        list(gpu_attention.attention_rows(cases, options_of()))


def test_s4_against_s8(monkeypatch, capsys):
    flags = "--device cpu --batch 2 --heads 3 --seq 100 --head-dim 64 --block-size 32 --warmup 0 --iterations 2"
    s4_s8.main(flags.split())
    printed = capsys.readouterr().out
    assert re.search(r"B=2 H=3 S=100 D=64 block=32.*\nS8: [\d.]+ ms\nS4: [\d.]+ ms\nSpeed-up: [\d.]+x", printed)
    assert "Difference: max 0, mean 0" in printed
    monkeypatch.setattr("tritonark.sage_s4", lambda q, k, v, *scales, **options: v)
    with pytest.raises(SystemExit, match="S4 is wrong"):
        s4_s8.main(flags.split())


def test_peak_memory_is_what_is_held_at_once():
    def call():
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in (300, 500, 200):
            torch.empty(size, dtype=torch.uint8)
        return kept

    assert scaling.peak_bytes(call, "cpu") == 1500


def test_memory_grows_no_faster_than_the_tensors(monkeypatch):
    for name, value in {"LENGTH": 128, "ROWS": 64, "WIDTH": 1024}.items():
        monkeypatch.setattr(scaling, name, value)
    growths = list(scaling.scaling_rows(options_of()))
    assert [each.work for each in growths] == [100, 10, 100, 10, 10, 10, 10, 10, 10]
    assert all(each.memory <= 1.1 * scaling.FACTOR for each in growths)
