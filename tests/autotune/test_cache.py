"""The files: their format, damage, races, and the `cache` command."""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.autotune.calls import SHAPES, call_of, configs_used, entry_for
from tritonark import autotune, cli
from tritonark.autotune import _cache, _files, _policy
from tritonark.kernels._space import Machine

pytestmark = pytest.mark.cpu_only
CONFIG = {"block_n": 32}

# As the first release wrote it. Every later one must read this, and find it under this name.
VERSION_1_NAME = "tuned-e41c65bd410f92c969654f1a65403d5e.json"
VERSION_1 = """{"format": "tritonark-tuning", "version": 1, "entries": [
  {"shape": {"op": "linear", "tokens": 32, "in_features": 256, "out_features": 96, "group_size": 128,
             "dtype": "float16", "scale_dtype": "float16"},
   "machine": {"backend": "triton-cpu", "device": "znver3 avx2", "threads": 2, "triton": "fbtriton 3.8.0rc3",
               "source": "0123456789abcdef"},
   "config": {"block_n": 32}, "measured": {"date": "2026-12-25", "microseconds": 20.5, "default_microseconds": 41.0}}
]}"""


def run(capsys, *arguments):
    status = cli.main(["cache", *map(str, arguments), "--json"])
    printed = capsys.readouterr()
    return json.loads(printed.out) if status == 0 else printed.err


def statuses(capsys):
    return sorted(entry["status"] for entry in run(capsys, "list")["entries"])


def test_version_1_stays_readable(cache, capsys):
    cache.mkdir()
    (cache / VERSION_1_NAME).write_text(VERSION_1)
    machine = Machine("triton-cpu", "znver3 avx2", 2, "fbtriton 3.8.0rc3", "0123456789abcdef")
    assert _cache.load(entry_for("linear", {}).shape, machine).config == CONFIG
    assert cli.main(["cache", "list"]) == 0
    assert "block_n=32  20.5 us  2.00x" in capsys.readouterr().out


DAMAGE = {
    "empty": lambda text: b"",
    "truncated": lambda text: text[:90],
    "not UTF-8": lambda text: text.replace(b"linear", b"\xff\xfe"),
    "a list": lambda text: b"[]",
    "deep": lambda text: b"[" * 100_000,
    "a later version": lambda text: text.replace(b'"version": 1', b'"version": 2'),
    "text for a number": lambda text: text.replace(b'"block_n": 32', b'"block_n": "32"'),
    "no machine": lambda text: text.replace(b'"machine"', b'"engine"'),
    "another shape": lambda text: text.replace(b'"tokens": 32', b'"tokens": 64'),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_warned_miss_that_costs_nothing_else(damage, searches, capsys):
    for op in ("linear", "moe"):
        _cache.store(entry_for(op, CONFIG))
    path = _cache.path_of(*entry_for("linear", {})[:2])
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with configs_used() as used, pytest.warns(RuntimeWarning, match=f"ignoring a tuning cache entry: .*{path.name}"):
        call_of("linear")()
        call_of("moe")()
    assert used == [{}, CONFIG] and statuses(capsys) == ["current", "unreadable"]
    with pytest.warns(RuntimeWarning):
        autotune.warmup(SHAPES["linear"])
    assert statuses(capsys) == ["current", "current"]


@pytest.mark.parametrize("obstacle", ["read-only", "a file"])
def test_a_folder_that_cannot_be_written_warns_and_the_result_lasts_the_process(
    obstacle, cache, searches, monkeypatch, capsys
):
    if obstacle == "a file":
        cache.write_text("mine")
    else:
        _cache.store(entry_for("moe", CONFIG))
        monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError(30, "Read-only file system")))
    with autotune.tuning(), pytest.warns(RuntimeWarning, match="cannot save to .*Point TRITONARK_CACHE_DIR"):
        call_of("linear")()
    with configs_used() as used:
        call_of("linear")()
    assert used == [searches[0].winner] and len(searches) == 1
    assert cache.read_text() == "mine" if obstacle == "a file" else len(list(cache.iterdir())) == 1
    assert cli.main(["warmup", "linear", "--tokens", "64", "--in-features", "64", "--out-features", "64"]) == 1
    assert "cannot save to" in capsys.readouterr().err


def write_many(folder, writer):
    os.environ["TRITONARK_CACHE_DIR"] = folder
    for turn in range(25):
        for shape in ({"op": "shared"}, {"op": "own", "writer": writer, "turn": turn}):
            _cache.store(_cache.Entry(shape, Machine("", "", 0, "", ""), {"writer": writer}, {"padding": "x" * 9000}))
            assert _cache.read_cached(_cache.path_of(shape, Machine("", "", 0, "", ""))).shape == shape


def test_eight_writers_at_once_lose_nothing(cache):
    with ProcessPoolExecutor(8, multiprocessing.get_context("fork")) as pool:
        list(pool.map(write_many, [str(cache)] * 8, range(8)))
    assert [type(entry) for _, entry in _cache.cached()] == [_cache.Entry] * 201
    assert len(list(cache.iterdir())) == 201


def test_list_tells_stale_entries_and_clear_removes_only_ours(cache, capsys):
    for change in ({}, {"source": "older"}, {"triton": "older"}, {"device": "another"}):
        _cache.store(entry_for("linear", CONFIG, **change))
    _cache.store(entry_for("moe", {"unheard_of": 1}))
    theirs = [cache / name for name in ("notes.json", "tuned-mine.json", f"tuned-{'0' * 32}.json.bak")]
    for path in (*theirs, cache / f"tuned-{'0' * 32}.json.{'0' * 16}{_files.PARTIAL}"):
        path.write_text(VERSION_1)
    assert statuses(capsys) == ["current", "foreign", "invalid", "stale", "stale"]
    assert run(capsys, "clear", "--stale")["removed"] == 3 and statuses(capsys) == ["current", "foreign"]
    assert run(capsys, "clear")["removed"] == 3 and sorted(cache.iterdir()) == sorted(theirs)


def test_an_export_imports_elsewhere_and_keeps_what_is_there(tmp_path, capsys, monkeypatch):
    for op, change in (("linear", {}), ("moe", {}), ("moe", {"device": "../../another"})):
        _cache.store(entry_for(op, CONFIG, **change))
    assert run(capsys, "export", tmp_path / "all.json")["exported"] == 3
    assert run(capsys, "export") == json.loads((tmp_path / "all.json").read_text())

    monkeypatch.setenv("TRITONARK_CACHE_DIR", str(tmp_path / "other"))
    assert run(capsys, "export", tmp_path / "all.json")["kept"] == 3  # a slip for `import`, which loses nothing
    _cache.store(entry_for("moe", {"block_n": 64}))
    with configs_used() as used:
        for flags, counts in (([], [2, 1, 1]), (["--replace"], [3, 0, 1])):
            report = run(capsys, "import", tmp_path / "all.json", *flags)
            assert [report[name] for name in ("imported", "kept", "unused")] == counts
            call_of("linear")()
            call_of("moe")()
        run(capsys, "clear")
        call_of("moe")()
    assert used == [CONFIG, {"block_n": 64}, CONFIG, CONFIG, {}]


def test_a_bad_import_or_export_changes_nothing(tmp_path, cache, capsys):
    path = tmp_path / "file.json"
    _cache.write_entries(path, [entry_for("linear", CONFIG), entry_for("moe", {"block_n": 7})])
    assert "entry 2: config['block_n'] is 7" in run(capsys, "import", path)
    _cache.write_entries(path, [entry._replace(shape=entry.shape | {"tokens": 20}) for entry in [entry_for("moe", {})]])
    assert "entry 1: no call has its key" in run(capsys, "import", path)
    path.write_text(VERSION_1.replace('"version": 1', '"version": 2'))
    assert "has version 2, and this release reads 1" in run(capsys, "import", path)
    assert "No such file" in run(capsys, "import", tmp_path / "missing.json")
    path.write_text("my notes")
    assert "is not an earlier export" in run(capsys, "export", path)
    assert path.read_text() == "my notes" and not cache.exists()


def test_the_default_folder_follows_the_platform(monkeypatch, tmp_path):
    monkeypatch.setenv(_policy.FOLDER_VARIABLE, "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert _cache.folder() == tmp_path / "tritonark"
