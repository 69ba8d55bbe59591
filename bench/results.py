"""What a suite yields, and the file that keeps it."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

FORMAT, VERSION = "tritonark-benchmark", 2


@dataclass(frozen=True)
class Row:
    """One of our calls beside its peers. Times are median seconds, and errors are relative."""

    case: str
    variant: str
    seconds: float
    error: float
    peers: dict[str, float]
    peer_errors: dict[str, float]
    rivals: list[str]  # the peers that it is judged against
    limit: str  # the probe that bounds it, or ""
    share: float | None  # the least time that the limit allows, over ours
    headline: bool  # it counts in the overview chart

    @property
    def rival(self) -> str:
        return min(self.rivals, key=self.peers.__getitem__)

    @property
    def speedup(self) -> float:
        return self.peers[self.rival] / self.seconds


@dataclass(frozen=True)
class Growth:
    """The factors by which a call grows with one of its sizes."""

    case: str
    grown: str
    work: float
    seconds: float
    tensors: float  # the bytes of its inputs and output
    memory: float  # the most bytes that it holds at once, output included


Result = Row | Growth | str  # a string is a note
Suite = Callable[[argparse.Namespace], Iterator[Result]]


class Entrant(NamedTuple):
    """One of our calls, before it is timed."""

    name: str
    rivals: Sequence[str]  # those that were not timed are left out
    needs: Mapping[str, float]  # what it cannot avoid: the bytes or operations that each probe of `limits` measures
    headline: bool = False
    others: Sequence[str] = ()  # peers that are shown, but not judged against


def rows_of(
    case: str,
    entrants: Sequence[Entrant],
    times: Mapping[str, float],
    errors: Mapping[str, float],
    rates: Mapping[str, float],
) -> Iterator[Row]:
    for name, rivals, needs, headline, others in entrants:
        if name in times and (timed := [rival for rival in rivals if rival in times]):
            shown = [*timed, *(peer for peer in others if peer in times)]
            limit, floor = least_time(needs, rates)
            peers, peer_errors = ({peer: figures[peer] for peer in shown} for figures in (times, errors))
            share = floor / times[name] if limit else None
            yield Row(case, name, times[name], errors[name], peers, peer_errors, timed, limit, share, headline)


def least_time(needs: Mapping[str, float], rates: Mapping[str, float]) -> tuple[str, float]:
    """Reading can overlap the dots, but dots of two kinds cannot overlap each other."""
    if not needs or not set(needs) <= set(rates):
        return "", 0
    dots = {probe: amount / rates[probe] for probe, amount in needs.items()}
    reading = dots.pop("read", 0)
    return ("read", reading) if reading >= sum(dots.values()) else ("dots", sum(dots.values()))


@dataclass
class Section:
    """One suite's results."""

    date: str
    rows: list[Row] = field(default_factory=list)
    growths: list[Growth] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, result: Result) -> None:
        if isinstance(result, Row):
            self.rows.append(result)
        elif isinstance(result, Growth):
            self.growths.append(result)
        else:
            self.notes.append(result)


@dataclass
class Report:
    machine: str
    sections: dict[str, Section] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        aside = path.with_suffix(".part")
        aside.write_text(json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}) + "\n", encoding="utf-8")
        aside.replace(path)

    @classmethod
    def load(cls, path: Path) -> Report:
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            if saved["format"] != FORMAT or saved["version"] not in (1, VERSION):
                raise ValueError(f"it is {saved['format']} {saved['version']}")
            return cls(saved["machine"], {name: _section(**fields) for name, fields in saved["sections"].items()})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SystemExit(f"{path} is not {FORMAT} version {VERSION} ({error}). Choose another --out.") from None


def _row(target: float | None = None, **fields: Any) -> Row:
    """Version 1 marks a headline by its `target`."""
    return Row(**{"headline": bool(target), **fields})


def _section(date: str, rows: list[dict], growths: list[dict], notes: list[str]) -> Section:
    return Section(date, [_row(**row) for row in rows], [Growth(**growth) for growth in growths], notes)
