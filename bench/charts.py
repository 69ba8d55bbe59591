"""Results as SVG charts of speed-ups."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from bench.results import Report, Row

WINS, LOSES = "#2a78b8", "#d9822b"


def _draw(path: Path, title: str, groups: Mapping[str, Sequence[Row]]) -> None:
    """A bar for each group's median, with a line from its least to its greatest."""
    figure = Figure(figsize=(8, 1.3 + 0.24 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for place, rows in enumerate(groups.values()):
        speedups = [row.speedup for row in rows]
        middle, least, greatest = statistics.median(speedups), min(speedups), max(speedups)
        axes.barh(place, middle, color=WINS if middle >= 1 else LOSES)
        axes.hlines(place, least, greatest, color="black", linewidth=0.8)
        axes.annotate(f"{middle:.2f}x", (greatest, place), (4, -3), textcoords="offset points")
    axes.axvline(1, color="grey", linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(ylim=(len(groups) - 0.4, -0.6), xlabel="Speed-up over the fastest peer")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def _headlines(report: Report) -> dict[str, list[Row]]:
    """The main rows, by suite, size and variant."""
    groups: dict[str, list[Row]] = {}
    for name, section in report.sections.items():
        for row in section.rows:
            if row.headline:
                size = row.case.rpartition(", ")[2] if ", " in row.case else ""
                groups.setdefault(", ".join(filter(None, (name, size, row.variant))), []).append(row)
    return groups


def draw_charts(report: Report, folder: Path) -> None:
    """One for each suite, and `overview.svg` of the main rows."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tritonark", "font.size": 9}):
        for name, section in report.sections.items():
            if section.rows:
                bars = {f"{row.case}: {row.variant} over {row.rival}": [row] for row in section.rows}
                _draw(folder / f"{name}.svg", name, bars)
        if overview := _headlines(report):
            _draw(folder / "overview.svg", report.machine.partition(";")[0], overview)
