"""Reads and writes the tuner's JSON files. Each is a header and one list."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

PARTIAL = ".partial"  # ends the name of a file that is being written


class Format(NamedTuple):
    name: str
    version: int
    items: str  # the list's key

    def unwrap(self, document: Any, path: Path) -> list[Any]:
        if not isinstance(document, dict) or document.get("format") != self.name:
            raise ValueError(f'{path} is not a {self.name} file: it lacks "format": "{self.name}"')
        if (version := document.get("version")) != self.version:
            raise ValueError(f"{path} has version {version!r:.20}, and this release reads {self.version}")
        if not isinstance(items := document.get(self.items), list):
            raise ValueError(f'{path} has no list of "{self.items}"')
        return items

    def text(self, items: Iterable[Any], notes: Mapping[str, Any] | None = None) -> str:
        """One item to a line. `notes` are further keys of the header."""
        header = json.dumps({**(notes or {}), "format": self.name, "version": self.version}).removesuffix("}")
        lines = ",\n".join(f"  {json.dumps(item)}" for item in items)
        return f'{header}, "{self.items}": [\n{lines}\n]}}\n'


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(whole := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"{name!r} is given twice in the entry that begins {json.dumps(dict(pairs[:3])):.80}")
    return whole


def read_json(path: Path) -> Any:
    """From bytes, `json` tells UTF-8, UTF-16 and their byte-order marks apart by itself."""
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None


def has_content(path: Path) -> bool:
    """Of a path that is about to be written."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file")
    return path.exists() and path.stat().st_size > 0


def write_atomically(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whatever stops the writer."""
    path = Path(os.path.realpath(path))  # so that a link stays one
    aside = path.with_name(f"{path.name}.{secrets.token_hex(8)}{PARTIAL}")
    try:
        with aside.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, aside)
        aside.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            aside.unlink()
