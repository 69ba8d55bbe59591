"""Finding and repairing a mixed Triton, on a small stand-in for an installed fbtriton."""

import base64
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import triton

import tritonark
from tritonark import backends, cli
from tritonark.backends import _install, _toolchain

DOCTOR = ["doctor", "--no-parity"]
FILES = {"__init__.py": "version = 'fb'", "backends/cpu/driver.py": "cpu = 1", "_C/libtriton.so": "x" * (2 << 20)}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture
def triton_folder(tmp_path, monkeypatch):
    """The stand-in's folder. Its installer copies from `tmp_path / "wheel"`."""
    site = tmp_path / "site"
    rows = [
        f"triton/{name},sha256={base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode()[:-1]},{len(text)}"
        for name, text in FILES.items()
    ]
    write(site / "fbtriton-9.dist-info", {"METADATA": "Name: fbtriton\nVersion: 9", "RECORD": "\n".join(rows)})
    write(site / "triton", FILES)
    write(tmp_path / "wheel", FILES)
    copy = "import shutil, sys; assert sys.argv[-1] == 'fbtriton==9'; shutil.copytree(*sys.argv[1:3])"
    command = [sys.executable, "-c", copy, str(tmp_path / "wheel"), str(site / "triton")]
    monkeypatch.setattr(_install, "_installer", lambda: command)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(importlib.util, "find_spec", PathFinder.find_spec)  # the real Triton is imported already
    monkeypatch.setattr(backends, "_cpu_obstacle", backends._cpu_obstacle.__wrapped__)
    monkeypatch.setattr(backends, "_cpu_backend", backends._cpu_backend.__wrapped__)
    return site / "triton"


@pytest.mark.parametrize(
    ("damage", "backend"),
    [
        (lambda folder: write(folder, {"__init__.py": "version = 'nv'"}), "torch"),
        (lambda folder: write(folder, {"_C/libtriton.so": "y" * (3 << 20)}), "torch"),
        (lambda folder: (folder / "backends/cpu/driver.py").unlink(), "torch"),
        (lambda folder: write(folder, {"backends/other/driver.py": ""}), "triton-cpu"),
    ],
    ids=["overwritten", "large file overwritten", "deleted", "left behind"],
)
def test_doctor_names_the_fix_and_the_fix_works(triton_folder, damage, backend, capsys):
    assert cli.main(DOCTOR) == 0
    damage(triton_folder)
    assert tritonark.backend_for("cpu").name == backend
    assert cli.main(DOCTOR) == 1
    assert "`python -m tritonark doctor --fix`" in capsys.readouterr().out
    assert cli.main([*DOCTOR, "--fix"]) == 0
    assert capsys.readouterr().out.endswith("No problems found.\n")
    assert sorted(path.name for path in triton_folder.parent.iterdir()) == ["fbtriton-9.dist-info", "triton"]


def test_a_failed_repair_puts_the_old_folder_back(triton_folder, monkeypatch, capsys):
    write(triton_folder, {"__init__.py": "stock"})
    monkeypatch.setattr(_install, "_installer", lambda: [sys.executable, "-c", "exit(3)"])
    assert cli.main([*DOCTOR, "--fix"]) == 1
    assert "exit status 3" in capsys.readouterr().err
    assert (triton_folder / "__init__.py").read_text() == "stock"
    assert len(list(triton_folder.parent.iterdir())) == 2


def test_a_sound_install_is_left_alone(triton_folder, monkeypatch):
    monkeypatch.setattr(_install, "_installer", None)
    assert cli.main([*DOCTOR, "--fix"]) == 0


def test_another_triton_earlier_on_the_path_is_named(triton_folder, tmp_path, monkeypatch):
    write(tmp_path / "first", {"triton/__init__.py": ""})
    monkeypatch.syspath_prepend(tmp_path / "first")
    assert f"the Triton at {tmp_path}/first/triton hides" in tritonark.backend_for("cpu").reason


def test_missing_headers_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    assert "has no Python.h. Install them (`apt install python3." in _toolchain.obstacle(gpu=True)
    assert _toolchain.obstacle() is None  # the CPU kernels need none


def test_the_toolchain_check_runs_before_anything_is_installed(tmp_path):
    script = [sys.executable, "-I", "-S", _toolchain.__file__]
    assert subprocess.run(script).returncode == 0
    bare = subprocess.run(script, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert bare.returncode == 1
    assert bare.stderr.startswith("the CPU kernels need a C compiler with OpenMP, and none was found.")


def test_the_module_runs_as_a_command():
    printed = subprocess.check_output([sys.executable, "-m", "tritonark", "--version"], text=True)
    assert printed == f"tritonark {importlib.metadata.version('tritonark')}\n"


def test_kernels_that_another_environment_compiled_still_load(tmp_path):
    """Warmed caches get copied into images, and environments get moved."""
    (tmp_path / "gone").symlink_to(Path(triton.__file__).parent / "_C")
    move = f"from triton.backends.cpu import build; build._library_dirs[0] = {str(tmp_path / 'gone')!r}"
    call = "import torch, tritonark; x = torch.ones(1, 1, 1, 8); assert torch.equal(tritonark.sageattn(x, x, x), x)"
    variables = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", f"{move}; {call}"], env=variables, check=True)
    (tmp_path / "gone").unlink()
    assert any(b"gone" in path.read_bytes() for path in (tmp_path / "cache").rglob("*.so"))
    subprocess.run([sys.executable, "-c", call], env=variables, check=True)
