"""`tritonark serve`: transformers' own server, in a process that knows our models and our attention."""

from __future__ import annotations

import argparse
import importlib

from tritonark.cli import _common


def add_to(commands: _common.Commands) -> None:
    summary = "run `transformers serve` with 4-bit models and tritonark's attention. It takes that command's options"
    parser = commands.add_parser("serve", help=summary, add_help=False, prefix_chars="\0")
    parser.add_argument("options", nargs=argparse.REMAINDER)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    importlib.import_module("tritonark.integrations.transformers")
    from transformers.cli.transformers import app

    app(["serve", *arguments.options], prog_name="tritonark")
    return 0
