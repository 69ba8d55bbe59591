"""Runs suites, and writes their data, tables and charts."""

from __future__ import annotations

import argparse
import datetime
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from bench import markdown
from bench.gpu_timing import has_graphs, require_gpu
from bench.measure import require_native
from bench.results import Report, Section, Suite

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def common_parser(description: str | None, device: str, suites: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cpu", "cuda", "xpu"), default=device)
    parser.add_argument("--suite", action="append", choices=suites, help="may be repeated; the default is all")
    parser.add_argument("--out", type=Path, help="a folder for results.json, README.md and the charts")
    parser.add_argument("--seconds", type=float, help="least time for each case; 10 on a CPU and 1 on a GPU")
    parser.add_argument("--dtype", choices=DTYPES, help="of our linear layers' inputs, and of attention's on a GPU")
    parser.add_argument("--symmetric", action="store_true", help="make every zero point 8, which some peers exploit")
    parser.add_argument("--eager", action="store_true", help="on a GPU, use no graphs, so that the host's time counts")
    return parser


def _settle(options: argparse.Namespace) -> str:
    """Fills in the defaults that follow from the device. Returns all that makes results comparable."""
    on_cpu = options.device == "cpu"
    machine = require_native() if on_cpu else require_gpu(options.device)
    dtype = options.dtype or ("bfloat16" if on_cpu else "float16")
    options.dtype, options.eager = DTYPES[dtype], options.eager or not has_graphs(options.device)
    options.seconds = (10 if on_cpu else 1) if options.seconds is None else options.seconds
    launches = [] if on_cpu else ["launched from Python" if options.eager else "replayed from graphs"]
    return "; ".join([machine, f"inputs in {dtype} unless named", *launches, *["symmetric"] * options.symmetric])


def _earlier(folder: Path | None, machine: str) -> Report:
    """A folder keeps the suites that are not run again."""
    if folder is None or not (folder / "results.json").exists():
        return Report(machine)
    if (report := Report.load(folder / "results.json")).machine != machine:
        raise SystemExit(f"{folder} holds results from another set-up ({report.machine}). Choose another --out.")
    return report


def write(report: Report, folder: Path) -> None:
    report.save(folder / "results.json")
    if charts := importlib.util.find_spec("matplotlib") is not None:
        from bench.charts import draw_charts

        draw_charts(report, folder)
    (folder / "README.md").write_text(markdown.report_text(report, charts), encoding="utf-8")
    print(f"\nWritten to {folder}" + ("" if charts else ", without charts: matplotlib is not installed"))


def run(suites: Mapping[str, Suite], options: argparse.Namespace) -> Report:
    if unknown := [name for name in options.suite or () if name not in suites]:
        raise SystemExit(f"There is no suite {unknown[0]} for {options.device}. There are: {', '.join(suites)}")
    report = _earlier(options.out, _settle(options))
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    print(f"{report.machine}.\n\n{markdown.LEGEND}")
    for name in options.suite or suites:
        torch.manual_seed(0)
        section = Section(datetime.date.today().isoformat())
        for result in tqdm(suites[name](options), name, unit=" rows", leave=False, disable=None):
            section.add(result)
        report.sections[name] = section
        print(f"\n{markdown.section_text(name, section)}", flush=True)
        if options.out:
            write(report, options.out)
    return report


def main(description: str | None, suites: Mapping[str, Suite], device: str = "cpu") -> None:
    run(suites, common_parser(description, device, list(suites)).parse_args())
