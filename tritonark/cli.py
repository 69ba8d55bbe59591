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
from tritonark._gpus import GPU_TYPES

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tritonark", description="Low-bit inference kernels in Triton.")
    parser.add_argument("--version", action="version", version=f"tritonark {tritonark.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "check that the kernels can run on the GPUs, or else on the CPU; exits with 1 if not"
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
    gpus = {
        f"{kind}:{i}": tritonark.backend_for(f"{kind}:{i}")
        for kind in GPU_TYPES
        for i in range(getattr(torch, kind).device_count())
    }
    if gpus and install.version is None:  # the cpu extra is rightly left out
        problem = next((f"{device}: {gpu.reason}" for device, gpu in gpus.items() if gpu.reason), None)
    print(f"tritonark  {tritonark.__version__} on Python {platform.python_version()}, torch {torch.__version__}")
    print(f"fbtriton   {install.version or 'not installed'}")
    print(f"cpu        {backend.name}, {backend.isa or 'fallback'}, {torch.get_num_threads()} threads")
    for device, gpu in gpus.items():
        print(f"{device:<10} {gpu.name}")
    print(f"problem    {problem}" if problem else "No problems found.")
    return 1 if problem else 0
