"""What the subcommands share: how they are declared, and how they print."""

from __future__ import annotations

import argparse
import json
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tabulate import tabulate

Commands = Any  # what `add_subparsers` returns, whose class is private


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[[argparse.Namespace], int] | None, *examples: str
) -> argparse.ArgumentParser:
    """A command without `run` has commands of its own."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary.split(". ")[0],
        description=textwrap.fill(f"{summary[0].upper()}{summary[1:]}.", 78),
        epilog="examples:\n" + "\n".join(f"  tritonark {example}" for example in examples) if examples else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    if run:
        parser.add_argument("--json", action="store_true", help="print the result as JSON")
        parser.set_defaults(run=run)
    return parser


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(tabulate(list(rows), headers, disable_numparse=True, missingval="-"))


def words(fields: Mapping[str, Any]) -> str:
    """Text from a file cannot reach the terminal as control codes."""
    return " ".join(f"{name}={value}" for name, value in fields.items()).encode("unicode_escape").decode()


def failure_words(failure: Exception) -> str:
    return f"{type(failure).__name__}: {str(failure).strip():.600}"


def shape_words(shape: Mapping[str, Any]) -> str:
    """Without what goes without saying."""
    repeats = {"kv_heads": "heads", "kv_seq": "seq", "value_dim": "head_dim", "scale_dtype": "dtype"}
    usual = {"batch": 1, "group_size": 128, **{name: shape.get(other) for name, other in repeats.items()}}
    fields = {name: value for name, value in shape.items() if name not in usual or value != usual[name]}
    return words(fields).removeprefix("op=")


def timing_words(measured: Mapping[str, Any]) -> tuple[str | None, str | None]:
    """The time, and the speed-up over the default."""
    ours, default = (measured.get(name) for name in ("microseconds", "default_microseconds"))
    if not isinstance(ours, (int, float)) or not 0 < ours < 1e12:
        return None, None
    time = f"{ours:.1f} us" if ours < 1000 else f"{ours / 1000:.2f} ms"
    return time + "*" * ("stand_in" in measured), f"{default / ours:.2f}x" if isinstance(default, float) else None


def print_stand_in_note(measurements: Iterable[Mapping[str, Any]]) -> None:
    if any("stand_in" in measured for measured in measurements):
        print("* timed on a part of the shape's heads, outputs, experts or length")
