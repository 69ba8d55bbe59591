"""Where tuned configs are kept: the user's cache, one file for each key, and the tables that ship with the package.

No writer merges, so none can lose another's entry. docs/tuning.md specifies the format, which every release must read.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tritonark.autotune import _files, _policy
from tritonark.kernels._space import Machine, Settings

FORMAT = _files.Format("tritonark-tuning", 1, "entries")
_OUR_FILE = re.compile(rf"tuned-[0-9a-f]{{32}}\.json(\.[0-9a-f]{{16}}{re.escape(_files.PARTIAL)})?")
_TABLES = Path(__file__).parent / "tables"

_unsaved: dict[Path, Entry] = {}  # what a folder would not take lasts as long as the process


class Entry(NamedTuple):
    shape: dict[str, Any]  # a bucket, as written
    machine: Machine
    config: Settings
    measured: dict[str, Any]  # for people; nothing depends on it

    @classmethod
    def from_json(cls, item: Any) -> Entry:
        parts = [item.get(name) for name in cls._fields] if isinstance(item, dict) else [None] * len(cls._fields)
        if missing := [name for name, part in zip(cls._fields, parts, strict=True) if not isinstance(part, dict)]:
            raise ValueError(f'it has no "{missing[0]}" object')
        shape, machine, config, measured = (dict(part or {}) for part in parts)
        if not isinstance(shape.get("op"), str):
            raise ValueError('its shape has no "op"')
        if {name: type(value) for name, value in machine.items()} != _MACHINE_TYPES:
            raise ValueError(f"its machine must have {', '.join(Machine._fields)}")
        if any(type(value) is not int for value in config.values()):
            raise ValueError("its config must hold whole numbers")
        return cls(shape, Machine(**machine), config, measured)

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "machine": self.machine._asdict()}


_MACHINE_TYPES = {name: int if name == "threads" else str for name in Machine._fields}


def folder() -> Path:
    if chosen := os.environ.get(_policy.FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "tritonark"


def _digest(shape: dict[str, Any], machine: Machine) -> str:
    return hashlib.sha256(json.dumps([FORMAT.version, shape, machine], sort_keys=True).encode()).hexdigest()[:32]


def path_of(shape: dict[str, Any], machine: Machine) -> Path:
    return folder() / f"tuned-{_digest(shape, machine)}.json"


def read_entries(path: Path) -> list[Entry]:
    entries = []
    for number, item in enumerate(FORMAT.unwrap(_files.read_json(path), path), 1):
        try:
            entries.append(Entry.from_json(item))
        except ValueError as error:
            raise ValueError(f"{path}, entry {number}: {error}") from None
    return entries


def write_entries(path: Path, entries: list[Entry]) -> None:
    _files.write_atomically(path, FORMAT.text(entry.to_json() for entry in entries))


def read_cached(path: Path) -> Entry:
    entries = read_entries(path)
    if len(entries) != 1 or path_of(*entries[0][:2]).name != path.name:
        raise ValueError(f"{path} does not hold the entry that its name stands for")
    return entries[0]


def load(shape: dict[str, Any], machine: Machine) -> Entry | None:
    if (path := path_of(shape, machine)) in _unsaved:
        return _unsaved[path]
    try:
        return read_cached(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except PermissionError:
        warn(f"may not read {folder()}, and is ignoring it. Point {_policy.FOLDER_VARIABLE} at a cache that it may")
        return None
    except (OSError, ValueError) as error:
        warn(f"is ignoring a tuning cache entry: {error}. Warming up its shape replaces it")
        return None


def store(entry: Entry) -> None:
    path = path_of(entry.shape, entry.machine)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_entries(path, [entry])
    _unsaved.pop(path, None)
    _policy.forget_lookups()


def store_or_warn(entry: Entry) -> None:
    try:
        store(entry)
    except OSError as error:
        _unsaved[path_of(entry.shape, entry.machine)] = entry
        _policy.forget_lookups()
        warn(
            f"cannot save to {folder()} ({error.strerror}), so its tuning lasts only as long as this process. {ADVICE}"
        )


ADVICE = f"Point {_policy.FOLDER_VARIABLE} at a folder that can be written"


def has_unsaved() -> bool:
    return any(path.parent == folder() for path in _unsaved)


def our_files() -> list[Path]:
    """With any that an interrupted writer left."""
    if not (os.path.isdir(folder()) and os.access(folder(), os.R_OK | os.X_OK)):
        return []
    return sorted(path for path in folder().iterdir() if _OUR_FILE.fullmatch(path.name) and not path.is_dir())


def cached() -> Iterator[tuple[Path, Entry | str]]:
    """Each entry, or what is wrong with its file."""
    for path in our_files():
        try:
            if path.suffix != _files.PARTIAL:
                yield path, read_cached(path)
        except FileNotFoundError:  # another process cleared it
            continue
        except (OSError, ValueError) as error:
            yield path, str(error)


@functools.cache
def tables() -> dict[str, Entry]:
    entries = (entry for path in sorted(_TABLES.glob("*.json")) for entry in read_entries(path))
    return {_digest(entry.shape, entry.machine._replace(source="")): entry for entry in entries}


def load_shipped(shape: dict[str, Any], machine: Machine) -> Entry | None:
    """Tables are released and tested together with the kernels, so their source is not compared."""
    return tables().get(_digest(shape, machine._replace(source="")))


def warn(message: str) -> None:
    warnings.warn(f"tritonark {message}.", RuntimeWarning, stacklevel=2)
