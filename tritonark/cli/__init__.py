"""The `tritonark` command. Each of its subcommands is a file here."""

from __future__ import annotations

import argparse
import subprocess
import sys
import warnings
from collections.abc import Sequence

import tritonark
from tritonark.cli import _cache_command, _doctor, _quantize, _serve, _warmup

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tritonark", description="Low-bit inference kernels in Triton.")
    parser.add_argument("--version", action="version", version=f"tritonark {tritonark.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in (_quantize, _serve, _warmup, _cache_command, _doctor):
        command.add_to(commands)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            status: int = arguments.run(arguments)
    except (ValueError, OSError, ImportError, subprocess.CalledProcessError) as error:
        print(f"tritonark: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tritonark: interrupted", file=sys.stderr)
        return 130
    return status
