"""Results as Markdown tables."""

from __future__ import annotations

from collections.abc import Sequence

from bench.results import Growth, Report, Row, Section

LEGEND = """\
Times are medians of the whole public call. The speed-up is over the fastest peer not in brackets, and **bold** is a
loss. The error is relative RMS. The share is the time that reading the data, or the bare dot instructions, took
in the same run, over ours."""


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, *rows)]
    return "\n".join([lines[0], f"|{'---|' * len(columns)}", *lines[1:]])


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.9995e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    speedup = f"**{row.speedup:.2f}x**" if row.speedup < 0.995 else f"{row.speedup:.2f}x"
    share = "" if row.share is None else f"{row.share:.0%} of {row.limit}"
    times = {peer: duration(time) if peer in row.rivals else f"({duration(time)})" for peer, time in row.peers.items()}
    ours = [row.case, row.variant, duration(row.seconds), speedup, f"{row.error:.2g}", share]
    return ours + [times.get(peer, "") for peer in peers]


def _rows_table(rows: Sequence[Row]) -> str:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers))
    columns = ["Case", "tritonark", "Time", "Speed-up", "Error", "Share", *peers]
    cells = [_cells(row, peers) for row in rows]
    used = [place for place in range(len(columns)) if any(line[place] for line in cells)]
    return table([columns[place] for place in used], [[line[place] for place in used] for line in cells])


def _growth_table(growths: Sequence[Growth]) -> str:
    rows = [
        [each.case, each.grown, *(f"{x:.1f}x" for x in (each.work, each.seconds, each.tensors, each.memory))]
        for each in growths
    ]
    return table(["Case", "Ten times the", "Work", "Time", "Tensors", "Peak memory"], rows)


def section_text(name: str, section: Section, chart: bool = False) -> str:
    parts = [f"## {name}", f"Measured on {section.date}.", *section.notes]
    if section.rows:
        parts += [_rows_table(section.rows), *[f"![Speed-ups]({name}.svg)"] * chart]
    if section.growths:
        parts.append(_growth_table(section.growths))
    return "\n\n".join(parts)


def report_text(report: Report, charts: bool) -> str:
    sections = [section_text(name, section, charts) for name, section in report.sections.items()]
    return "\n\n".join(["# Benchmark report", f"{report.machine}.", LEGEND, *sections]) + "\n"
