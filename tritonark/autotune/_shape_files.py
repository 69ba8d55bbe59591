"""Lists of shapes: recorded from a run, or typed by a person."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from tritonark.autotune import _files, _policy
from tritonark.autotune._fields import plain, read_fields, unknown
from tritonark.autotune._ops import OPS, written
from tritonark.kernels._space import Shape

FORMAT = _files.Format("tritonark-shapes", 1, "shapes")


def read_shape(entry: Mapping[str, Any], device: torch.device) -> list[Shape]:
    """One shape, or several if fields hold lists."""
    if not isinstance(entry, Mapping):
        raise ValueError('it must be an object, such as {"op": "attention", "heads": 8, "seq": 1024, "head_dim": 64}')
    names = [value for name, value in entry.items() if plain(name) == "op"]
    if len(names) != 1:
        raise ValueError(f'it must have one "op", out of {", ".join(OPS)}')
    if (op := OPS.get(plain(names[0]))) is None:
        raise unknown("op", names[0], OPS)
    given = {name: value for name, value in entry.items() if plain(name) != "op"}
    return [op.complete(fields, device) for fields in read_fields(given, op.fields)]


def read_shapes(entries: Iterable[Any], device: torch.device, origin: str) -> list[Shape]:
    shapes = []
    for number, entry in enumerate(entries, 1):
        try:
            shapes += read_shape(entry, device)
        except ValueError as error:
            raise ValueError(f"{origin}, entry {number}: {error}. The entry is {entry!r:.300}") from None
    return list(dict.fromkeys(shapes))


def _document(path: Path) -> Any:
    """A person may leave out the header, and the list around a single shape."""
    document = _files.read_json(path)
    if isinstance(document, dict) and not {"format", "version", FORMAT.items} & document.keys():
        document = [document]
    document = {FORMAT.items: document} if isinstance(document, list) else document
    return {"format": FORMAT.name, "version": FORMAT.version, **document} if isinstance(document, dict) else document


def entries_in(path: Path) -> list[Any]:
    return FORMAT.unwrap(_document(path), path)


def _add_to_file(path: Path, shapes: list[Shape]) -> None:
    """Raises rather than overwrite another kind of file. Under torchrun, every rank comes here at once."""
    from filelock import FileLock

    _files.has_content(path)  # so that no lock is made beside a device
    if not path.parent.is_dir():
        raise FileNotFoundError(f"path is in {path.parent}, which is not a folder")
    with FileLock(path.with_name(f".{path.name}.lock")):
        exists = _files.has_content(path)
        document = _document(path) if exists else {}
        kept = FORMAT.unwrap(document, path) if exists else []
        if not all(isinstance(entry, dict) and "op" in map(plain, entry) for entry in kept):
            raise ValueError(f"{path} exists, and is not a list of shapes; record to another path")
        new = [entry for entry in map(written, shapes) if entry not in kept]
        if new or not exists:
            notes = {key: value for key, value in document.items() if key != FORMAT.items}
            _files.write_atomically(path, FORMAT.text([*kept, *new], notes))


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Adds to the file at `path` the shapes that any thread calls within this context, for `warmup`.

    Of shapes that share a config, the largest is kept. The file is written at the end, even after an exception. Calls
    with a `config` are left out, and so are replays of a captured graph.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path is a {type(path).__name__}; it must be a str or a Path")
    file = Path(path).absolute()
    largest: dict[Shape, Shape] = {}

    def note(shape: Shape) -> None:
        bucket = shape.bucket()
        largest[bucket] = max(largest.get(bucket, shape), shape, key=_sizes)

    _add_to_file(file, [])  # a bad path fails now, not after the run
    try:
        with _policy.recording(note):
            yield
    finally:
        _add_to_file(file, list(largest.values()))


def _sizes(shape: Shape) -> list[int]:
    return [value for value in shape if type(value) is int]
