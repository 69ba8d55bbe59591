"""The `tritonark` command."""

from __future__ import annotations

import argparse
import platform
import subprocess
import sys
from collections.abc import Sequence

import torch

import tritonark
from tritonark import _install

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tritonark", description="Low-bit inference kernels in Triton.")
    parser.add_argument("--version", action="version", version=f"tritonark {tritonark.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check that the native CPU kernels can run; exits with 1 if not"
    doctor = commands.add_parser("doctor", help=summary, description=summary)
    doctor.add_argument(
        "--fix", action="store_true", help="reinstall fbtriton if another Triton build is mixed into it"
    )
    arguments = parser.parse_args(argv)
    try:
        return _doctor(arguments.fix)
    except (ValueError, OSError, subprocess.CalledProcessError) as error:
        print(f"tritonark: {error}", file=sys.stderr)
        return 1


def _doctor(fix: bool) -> int:
    install = _install.inspect_triton()
    if fix and install.mixed and install.folder and install.version:
        print(f"Reinstalling fbtriton {install.version}: another Triton build is mixed into it.", flush=True)
        _install.repair(install.folder, install.version)
        install = _install.inspect_triton()

    backend = tritonark.backend_for("cpu")
    problem = backend.reason
    if problem is None and install.foreign:
        problem = (
            f"another Triton build left files among fbtriton's ({len(install.foreign)}, such as {install.foreign[0]}), "
            f"which can break Triton. Run `{_install.FIX_COMMAND}`."
        )
    print(f"tritonark  {tritonark.__version__} on Python {platform.python_version()}, torch {torch.__version__}")
    print(f"fbtriton   {install.version or 'not installed'}")
    print(f"cpu        {backend.name}, {backend.isa or 'fallback'}, {torch.get_num_threads()} threads")
    print(f"problem    {problem}" if problem else "No problems found.")
    return 1 if problem else 0
