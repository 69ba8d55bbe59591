"""`tritonark cache`: lists, clears, exports and imports tuned configs."""

from __future__ import annotations

import argparse
import functools
import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch

from tritonark.autotune import _cache, _files, _policy
from tritonark.autotune._cache import Entry
from tritonark.autotune._ops import written
from tritonark.autotune._shape_files import read_shape
from tritonark.backends import backend_for
from tritonark.backends._gpus import gpu_names
from tritonark.cli import _common
from tritonark.kernels._interface import kernels_on
from tritonark.kernels._space import Space

_Spaces = dict[tuple[str, str], tuple[torch.device, Space]]  # by backend and model


def add_to(commands: _common.Commands) -> None:
    summary = "list, clear, export or import tuned configs. TRITONARK_CACHE_DIR names their folder"
    actions = _common.add_command(commands, "cache", summary, None).add_subparsers(dest="action", required=True)
    add = functools.partial(_common.add_command, actions)

    summary = "show each entry, and whether this machine would use it. One for another Triton or other kernels is stale"
    add("list", summary, _list).add_argument("--shipped", action="store_true", help="show the shipped tables instead")
    clear = add("clear", "remove the entries. Other files in their folder stay, as do compiled kernels", _clear)
    clear.add_argument("--stale", action="store_true", help="remove only stale and invalid ones")
    export = add(
        "export",
        "write all entries to one file. An earlier export there keeps its other entries",
        _export,
        "cache export tuned.json",
    )
    export.add_argument("path", metavar="FILE", type=Path, nargs="?", help="default: standard output")
    summary = "add an exported file's entries. Then warm up the same shapes, to compile them"
    load = add("import", summary, _import, "cache import tuned.json")
    load.add_argument("path", metavar="FILE", type=Path)
    load.add_argument("--replace", action="store_true", help="overwrite entries that the cache already has")


def _local_spaces() -> _Spaces:
    devices = [torch.device(name) for name in ("cpu", *gpu_names()) if backend_for(name).reason is None]
    spaces = [(device, kernels_on(device).space) for device in devices]
    return {space.machine()[:2]: (device, space) for device, space in spaces if space}


def _status(entry: Entry, spaces: _Spaces) -> tuple[str, str]:
    """One word, and the reason for it."""
    if entry.machine[:2] not in spaces:
        return "foreign", "for another device"
    device, space = spaces[entry.machine[:2]]
    here = space.machine()
    if entry.machine.triton != here.triton:
        return "stale", f"for {entry.machine.triton}"
    if entry.machine.source not in (here.source, ""):
        return "stale", "for other kernels"
    try:
        for shape in read_shape(entry.shape, device):
            space.check(shape.op, entry.config)
            if (bucket := written(space.bucket(shape))) != entry.shape:
                raise ValueError(f"no call has its key; its shape must be {json.dumps(bucket)}")
    except ValueError as error:
        return "invalid", str(error)
    return "current", "" if entry.machine.threads == here.threads else f"with {entry.machine.threads} threads"


def _described(path: Path | None, entry: Entry | str, spaces: _Spaces) -> dict[str, Any]:
    if isinstance(entry, str):
        return {"status": "unreadable", "reason": entry, "file": str(path)}
    status, reason = _status(entry if path else entry._replace(machine=entry.machine._replace(source="")), spaces)
    return {"status": status, "reason": reason, "file": path and str(path), **entry.to_json()}


def _listing(shipped: bool = False) -> list[dict[str, Any]]:
    found = [(None, entry) for entry in _cache.tables().values()] if shipped else list(_cache.cached())
    spaces = _local_spaces() if found else {}
    return sorted((_described(path, entry, spaces) for path, entry in found), key=_order)


def _order(item: dict[str, Any]) -> list[str]:
    """Numbers sort by size."""
    values = [item.get("machine", {}).get("device", "~"), *item.get("shape", {}).values()]
    return [f"{value:12}" if isinstance(value, int) else str(value) for value in values]


def _row(item: dict[str, Any]) -> list[object]:
    status = f"{item['status']} ({item['reason']!r:.200})".replace("'", "") if item["reason"] else item["status"]
    if "shape" not in item:
        return [None, None, status, None, None, None]
    device, config = ascii(item["machine"]["device"])[1:-1], _common.words(item["config"]) or "default"
    return [_common.shape_words(item["shape"]), device, status, config, *_common.timing_words(item["measured"])]


def _list(arguments: argparse.Namespace) -> int:
    items = _listing(arguments.shipped)
    if arguments.json:
        _common.print_json({"cache": str(_cache.folder()), "entries": items})
        return 0
    if items:
        _common.print_table(("Shapes up to", "Device", "Status", "Config", "Time", "Over default"), map(_row, items))
        _common.print_stand_in_note(item.get("measured", {}) for item in items)
    counts = ", ".join(f"{count} {status}" for status, count in Counter(item["status"] for item in items).items())
    print(f"{counts or 'No entries'} in {'the shipped tables' if arguments.shipped else _cache.folder()}")
    return 0


def _report(arguments: argparse.Namespace, sentence: str, **counts: int) -> int:
    if arguments.json:
        _common.print_json({"cache": str(_cache.folder()), **counts})
    else:
        print(sentence)
    return 0


def _clear(arguments: argparse.Namespace) -> int:
    paths = _cache.our_files()
    if arguments.stale:
        paths = [Path(item["file"]) for item in _listing() if item["status"] in ("stale", "invalid")]
    for path in paths:
        path.unlink(missing_ok=True)
    _policy.forget_lookups()
    return _report(arguments, f"Removed {len(paths)} from {_cache.folder()}", removed=len(paths))


def _export(arguments: argparse.Namespace) -> int:
    entries = []
    for _, entry in _cache.cached():
        if isinstance(entry, str):
            _cache.warn(f"is leaving out an entry: {entry}")
        else:
            entries.append(entry)
    if (path := arguments.path) is None or str(path) == "-":
        print(_cache.FORMAT.text(entry.to_json() for entry in entries), end="")
        return 0
    try:
        earlier = _cache.read_entries(path) if _files.has_content(path) else []
    except ValueError:
        raise ValueError(f"{path} exists, and is not an earlier export; choose another path") from None
    merged = {_cache.path_of(*entry[:2]): entry for entry in (*earlier, *entries)}
    _cache.write_entries(path, list(merged.values()))
    kept = len(merged) - len(entries)
    sentence = f"Exported {len(entries)} to {path}" + f", beside {kept} that it held" * bool(kept)
    return _report(arguments, sentence, exported=len(entries), kept=kept)


def _import(arguments: argparse.Namespace) -> int:
    entries, spaces = _cache.read_entries(arguments.path), _local_spaces()
    statuses = [_status(entry, spaces) for entry in entries]
    for number, (status, reason) in enumerate(statuses, 1):
        if status == "invalid":
            raise ValueError(f"{arguments.path}, entry {number}: {reason}. Nothing was imported")
    held = {
        path for path, entry in _cache.cached() if isinstance(entry, Entry) and _status(entry, spaces)[0] != "invalid"
    }
    new = [entry for entry in entries if arguments.replace or _cache.path_of(*entry[:2]) not in held]
    for entry in new:
        _cache.store(entry)
    kept, unused = len(entries) - len(new), sum(status != "current" for status, _ in statuses)
    sentence = f"Imported {len(new)} into {_cache.folder()}"
    sentence += f"\nKept the cache's own for {kept}; --replace overwrites them" * bool(kept)
    sentence += f"\nOf no use on this machine: {unused}; `tritonark cache list` says why" * bool(unused)
    return _report(arguments, sentence, imported=len(new), kept=kept, unused=unused)
