"""Finds out whether the `triton` package is fbtriton's, whole and alone, and repairs it.

Every Triton build installs into the same folder. After two of them, it holds whichever copy of each file was written
last, plus the files that only one has. pip notices nothing.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

FIX_COMMAND = "python -m tritonark doctor --fix"
_HASHED_BYTES = 1 << 20  # larger files are compared by size alone


@dataclass(frozen=True)
class TritonInstall:
    version: str | None = None  # fbtriton's, if it is installed
    folder: Path | None = None
    shadow: str | None = None  # another `triton` that Python finds first
    changed: tuple[str, ...] = ()  # fbtriton's files that are missing or are another build's
    foreign: tuple[str, ...] = ()  # code that fbtriton did not install

    @property
    def mixed(self) -> bool:
        return bool(self.changed or self.foreign)

    def obstacle(self) -> str | None:
        """Why the CPU backend cannot be trusted, and what to do. Foreign files alone do not stop it."""
        if self.version is None:
            return "Triton's CPU backend is not installed. On Linux, install the cpu extra, `tritonark[cpu]`."
        if self.shadow:
            return f"the Triton at {self.shadow} hides fbtriton's. Remove it, or take it off Python's path."
        if self.changed:
            files = f"changed files: {len(self.changed)}, such as {self.changed[0]}"
            return f"another Triton build overwrote fbtriton ({files}). Run `{FIX_COMMAND}`."
        return None


def inspect_triton() -> TritonInstall:
    """Compares the folder with fbtriton's own record of its files. Imports no Triton."""
    try:
        distribution = importlib.metadata.distribution("fbtriton")
    except importlib.metadata.PackageNotFoundError:
        return TritonInstall()
    folder = Path(str(distribution.locate_file("triton")))
    spec = importlib.util.find_spec("triton")
    if spec and spec.origin and Path(spec.origin).parent.resolve() != folder.resolve():
        return TritonInstall(distribution.version, folder, shadow=str(Path(spec.origin).parent))

    recorded = _recorded(distribution)
    changed = [
        name
        for name, (digest, size) in recorded.items()
        if digest and not _matches(folder.parent / name, digest, int(size))
    ]
    present = (
        path.relative_to(folder.parent).as_posix() for path in folder.rglob("*") if path.suffix in (".py", ".so")
    )
    foreign = [name for name in present if name not in recorded] if recorded else []
    return TritonInstall(distribution.version, folder, None, tuple(sorted(changed)), tuple(sorted(foreign)))


def _recorded(distribution: importlib.metadata.Distribution) -> dict[str, tuple[str, str]]:
    """Each file's digest and size. `distribution.files` leaves out missing files on newer Pythons."""
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    return {name: (digest, size) for name, digest, size in filter(None, rows) if name.startswith("triton/")}


def fbtriton_identity() -> str:
    """Differs between any two builds. It reads their recorded digests, since hashing the library takes seconds."""
    distribution = importlib.metadata.distribution("fbtriton")
    return " ".join([distribution.version, *sorted(digest for digest, _ in _recorded(distribution).values() if digest)])


def _matches(path: Path, digest: str, size: int) -> bool:
    try:
        if path.stat().st_size != size:
            return False
        if size > _HASHED_BYTES:
            return True
        algorithm, _, expected = digest.partition("=")
        actual = hashlib.new(algorithm, path.read_bytes()).digest()
    except OSError:
        return False
    return base64.urlsafe_b64encode(actual).rstrip(b"=").decode() == expected


def repair(folder: Path, version: str) -> None:
    """Reinstalls fbtriton into an empty folder. If that fails, the old folder is put back.

    Stock Triton's metadata stays, so that torch's requirement still looks met and nothing reinstalls it.
    """
    command = [*_installer(), "--force-reinstall", "--no-deps", f"fbtriton=={version}"]
    aside = Path(tempfile.mkdtemp(prefix=".triton-before-repair-", dir=folder.parent))
    try:
        if folder.exists():
            folder.rename(aside / folder.name)
        subprocess.run(command, check=True, stdout=2)  # standard output is for the report
    except BaseException:
        if (aside / folder.name).exists():
            shutil.rmtree(folder, ignore_errors=True)
            (aside / folder.name).rename(folder)
        aside.rmdir()
        raise
    shutil.rmtree(aside)
    importlib.invalidate_caches()


def _installer() -> list[str]:
    if importlib.util.find_spec("pip") is None:
        if uv := shutil.which("uv"):
            return [uv, "pip", "install", "--python", sys.executable]
        subprocess.run([sys.executable, "-m", "ensurepip"], check=True)
    return [sys.executable, "-m", "pip", "install"]
