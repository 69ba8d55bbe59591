"""`tritonark warmup`: tunes and compiles shapes from the command line, a model or a file."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from tritonark.autotune import _cache, _policy
from tritonark.autotune._fields import FLAG, Field
from tritonark.autotune._ops import OPS
from tritonark.autotune._shape_files import entries_in, read_shape, read_shapes
from tritonark.autotune._warmup import Warmed, usable_device, warm_each
from tritonark.cli import _common, _model_shapes, _model_step
from tritonark.common import _checks
from tritonark.kernels._space import Shape

_EXAMPLES = {
    "attention": "--heads 8 --seq 1024 4096 --head-dim 128 --qk-dtype int4 --dtype float32",
    "linear": "--tokens 1 16 512 --in-features 4096 --out-features 4096 11008 --dtype bfloat16",
    "moe": "--tokens 1 256 --experts 32 --top-k 8 --hidden 1024 --intermediate 512 --act-dtype int8",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 --max-tokens 512",
    "file": "shapes.json",
}

_Source = Callable[[argparse.Namespace, torch.device], list[Shape]]


def add_to(commands: _common.Commands) -> None:
    summary = (
        "find the fastest config for some shapes, and compile it. Later processes then need do neither. Shapes that "
        "are done are skipped, and an interrupted run keeps what it finished"
    )
    examples = (f"warmup {name} {example}" for name, example in _EXAMPLES.items())
    sources = _common.add_command(commands, "warmup", summary, None, *examples).add_subparsers(
        dest="source", required=True
    )
    for name, op in OPS.items():
        parser = _add_source(sources, name, f"warm up {op.summary}. Several values give every combination", _typed)
        _add_fields(parser, op.fields)
    parser = _add_source(sources, "model", "warm up the layers of a Hugging Face model. Reads only its config", _model)
    parser.add_argument("model", metavar="NAME_OR_DIR", help="a name on the hub, or a folder with a config.json")
    _add_fields(parser, _model_shapes.FIELDS)
    summary = "warm up the shapes in a JSON file. tritonark.autotune.record writes one, and a person can type one"
    parser = _add_source(sources, "file", summary, _file)
    parser.add_argument(
        "path", metavar="SHAPES.json", type=Path, help='a list such as [{"op": "moe", "tokens": 1, ...}]'
    )


def _add_source(sources: _common.Commands, name: str, summary: str, shapes: _Source) -> argparse.ArgumentParser:
    parser = _common.add_command(
        sources, name, summary, functools.partial(_run, shapes), f"warmup {name} {_EXAMPLES[name]}"
    )
    parser.add_argument("--device", help="such as cpu, xpu or cuda:1 (default: the first GPU, or else the CPU)")
    threads = "for a CPU; use as many as your program will (default: as torch)"
    parser.add_argument("--threads", type=int, metavar="N", help=threads)
    budget = "about how long to search for one shape (default: %(default).0f)"
    parser.add_argument("--budget", type=float, default=_policy.BUDGET, metavar="SECONDS", help=budget)
    parser.add_argument("--force", action="store_true", help="search again for shapes that are done")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    return parser


def _add_fields(parser: argparse.ArgumentParser, fields: Iterable[Field]) -> None:
    """Values stay text, and are read as a file's are."""
    group, names = parser.add_argument_group("shape", argument_default=argparse.SUPPRESS), []
    for field in fields:
        flag = f"--{field.name.replace('_', '-')}"
        if field.kind is FLAG:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, default=argparse.SUPPRESS, help=field.help)
        else:
            metavar = "N" if "number" in field.kind.wanted else field.name.rpartition("_")[2].upper()
            group.add_argument(
                flag, nargs="+", action="extend", metavar=metavar, required=field.required, help=field.help
            )
        names.append(field.name)
    parser.set_defaults(fields=names)


def _given(arguments: argparse.Namespace) -> dict[str, object]:
    return {name: value for name, value in vars(arguments).items() if name in arguments.fields}


def _typed(arguments: argparse.Namespace, device: torch.device) -> list[Shape]:
    return list(dict.fromkeys(read_shape({"op": arguments.source, **_given(arguments)}, device)))


def _model(arguments: argparse.Namespace, device: torch.device) -> list[Shape]:
    model = _model_shapes.read_model(arguments.model, _given(arguments))
    if model.combinations[0].get("optimize", True):
        arguments.lastly = functools.partial(_model_step.warm_step, model, device)
    return read_shapes(_model_shapes.entries(model), device, arguments.model)


def _file(arguments: argparse.Namespace, device: torch.device) -> list[Shape]:
    return read_shapes(entries_in(arguments.path), device, str(arguments.path))


def _require_writable_cache() -> None:
    try:
        _cache.folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=_cache.folder()).close()
    except OSError as error:
        raise OSError(f"cannot save to {_cache.folder()} ({error.strerror}). {_cache.ADVICE}") from None


def _run(source: _Source, arguments: argparse.Namespace) -> int:
    budget, device = _policy.checked_budget(arguments.budget), usable_device(arguments.device)
    if arguments.threads is not None:
        torch.set_num_threads(min(_checks.integer("--threads", arguments.threads, 1), 1 << 12))
    shapes = source(arguments, device)
    _require_writable_cache()
    results: list[Warmed] = []
    with contextlib.suppress(KeyboardInterrupt):
        for result in warm_each(shapes, device, budget, arguments.force, not arguments.quiet):
            results.append(result)
    if arguments.json:
        report = {"device": str(device), "cache": str(_cache.folder()), "unfinished": len(shapes) - len(results)}
        _common.print_json({**report, "results": [dataclasses.asdict(result) for result in results]})
    else:
        _print(results, device)
    if len(results) < len(shapes):
        print(f"Interrupted after {len(results)} of {len(shapes)} shapes. Run it again to go on.", file=sys.stderr)
        return 130
    if "lastly" in arguments and arguments.lastly() and not arguments.json:
        print("Compiled the step that `optimize` runs.")
    from tritonark.backends import _kernel_cache  # imports Triton

    unsaved = _cache.has_unsaved() or _kernel_cache.has_unsaved()
    return int(unsaved or any(result.status == "failed" for result in results))


def _row(result: Warmed) -> list[object]:
    measured, config, tried = result.measured, None, None
    if result.status in ("tuned", "cached"):
        config = _common.words(result.config) or "default"
    if result.status == "tuned":
        counts = {name: len(measured[name]) for name in ("failed", "wrong")} | {"untried": measured["untried"]}
        tried = ", ".join([str(measured["timed"]), *(f"{count} {name}" for name, count in counts.items() if count)])
    return [_common.shape_words(result.shape), result.status, config, *_common.timing_words(measured), tried]


def _print(results: list[Warmed], device: torch.device) -> None:
    _common.print_table(("Shape", "Status", "Config", "Time", "Over default", "Candidates"), map(_row, results))
    _common.print_stand_in_note(result.measured for result in results)
    for result in results:
        if result.status == "failed":
            print(f"{_common.shape_words(result.shape)} failed: {result.measured['error']}")
    counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in results).items())
    where = f"cpu with {torch.get_num_threads()} threads" if device.type == "cpu" else device
    print(f"{counts or 'Nothing to do'} on {where}. The cache is {_cache.folder()}")
