"""`tritonark doctor`: a report on the installation and each device, which a user can paste into a bug report."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import math
import platform
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import tritonark
from tritonark.autotune import _cache, _files, _policy
from tritonark.backends import _install, _toolchain, _usable_gpu
from tritonark.backends._gpus import Gpu, gpu_names
from tritonark.cli import _common, _s4_s8
from tritonark.cli import _parity as parity
from tritonark.kernels._interface import kernels_on

_FORMAT = "tritonark-doctor-report"
_ONLY_CACHED = "Until then, only kernels that are in the cache can run."
_Say = Callable[[str, object], None]


def add_to(commands: _common.Commands) -> None:
    summary = (
        "check the installation, and every op on every device. It names each problem with its fix, and then exits "
        "with 1. The first run compiles kernels, which takes a minute or two"
    )
    parser = _common.add_command(commands, "doctor", summary, _run)
    parser.add_argument(
        "--fix", action="store_true", help="reinstall fbtriton if another Triton build is mixed into it"
    )
    parser.add_argument("--no-parity", action="store_true", help="run no op")
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="also time pre-packed S4, S8 and PyTorch's attention on each device, and write everything to a JSON file",
    )


def _run(arguments: argparse.Namespace) -> int:
    def say(label: str, text: object) -> None:
        """At once, so that a crash in a driver leaves the report up to that point."""
        tqdm.write(f"{label:<10} {text}", sys.stderr if arguments.json else sys.stdout)
        sys.stdout.flush()

    if arguments.report:
        _claim(arguments.report, arguments.no_parity)
    install = _install.inspect_triton()
    if arguments.fix and install.mixed and install.folder and install.version:
        say("fix", f"reinstalling fbtriton {install.version}: another Triton build is mixed into it")
        _install.repair(install.folder, install.version)
        install = _install.inspect_triton()

    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "platform": platform.platform()}
    builds = _triton_builds()
    say("tritonark", "{} on Python {python}, torch {torch}, {platform}".format(tritonark.__version__, **versions))
    say("fbtriton", install.version or "not installed")
    say("tritons", ", ".join(f"{name} {version}" for name, version in builds.items()) or "none")
    say("cache", _cache.folder())
    devices = [_describe(name, say) for name in ("cpu", *gpu_names())]
    problems = list(_install_problems(install, builds, devices))
    try:
        _policy.current()
    except ValueError as error:
        problems.append(str(error))
    report: dict[str, Any] = {
        "tritonark": tritonark.__version__,
        **versions,
        "tritons": builds,
        "cache": str(_cache.folder()),
    }
    report |= {"devices": devices, "problems": problems}

    def save() -> None:
        """After each stage, for the same reason. Only a finished report has "ok"."""
        if arguments.report:
            _files.write_atomically(arguments.report, json.dumps({"format": _FORMAT, **report}, indent=2) + "\n")

    usable = [device for device in devices if not (device["reason"] or problems)]
    for device in usable:
        save()
        device["parity"] = [] if arguments.no_parity else _parity(device["device"], say)
        device["int4"] = kernels_on(torch.device(device["device"])).int4_form()
        say(device["device"], f"INT4 Q.K: {device['int4']}")
        if arguments.report:
            save()
            device["timings"] = _timings(device["device"], say)
        problems += _failures(device)
    report["ok"] = not problems
    save()

    if arguments.json:
        _common.print_json(report)
    else:
        print("\n".join(f"problem    {problem}" for problem in problems) or "No problems found.")
    if arguments.report:
        say("report", f"written to {arguments.report}")
    return int(bool(problems))


def _claim(path: Path, no_parity: bool) -> None:
    """Fails now, and not after minutes of checks, if the report cannot go there. It replaces only an earlier report."""
    if no_parity:
        raise ValueError("--report checks and times the ops, so it cannot go with --no-parity")
    if _files.has_content(path):
        earlier = None
        with contextlib.suppress(ValueError):
            earlier = _files.read_json(path)
        if not isinstance(earlier, dict) or earlier.get("format") != _FORMAT:
            raise ValueError(f"{path} exists and is not an earlier report; choose another name")
    else:
        _files.write_atomically(path, "")


def _failures(device: dict[str, Any]) -> Iterator[str]:
    failed = [check["op"] for check in device["parity"] if not check["ok"]]
    timed = device.get("timings", {}).get("calls", [])
    failed += [f"{row['call']} at full size" for row in timed if row["note"] and row["call"] != "SDPA"]
    if failed:
        yield (
            f"{device['device']} failed {'; '.join(failed)}. Do not rely on those. If `tritonark cache clear` does "
            "not help, please report it with this output."
        )


def _triton_builds() -> dict[str, str]:
    """Every distribution that claims the package `triton`."""
    names = importlib.metadata.packages_distributions().get("triton", [])
    return {name: importlib.metadata.version(name) for name in sorted(set(names))}


def _describe(name: str, say: _Say) -> dict[str, Any]:
    backend = tritonark.backend_for(name)
    facts: dict[str, Any] = {"device": name, "backend": backend.name, "reason": backend.reason, "parity": []}
    details = [backend.name]
    if name == "cpu":
        facts.update(isa=backend.isa, threads=torch.get_num_threads())
        details += [backend.isa or "fallback", f"{facts['threads']} threads"]
    if backend.reason is None and (space := kernels_on(torch.device(name)).space):
        facts.update(model=space.machine().device, triton=space.machine().triton)
        details += [facts["model"].removesuffix(f" {backend.isa}"), facts["triton"]]
    if name.startswith("xpu"):
        facts["driver"] = getattr(torch.xpu.get_device_properties(name), "driver_version", None)
        details.append(f"driver {facts['driver']}")
        if (gpu := _gpu_of(name)) and not gpu.matrix_units:
            details.append("no matrix units: Triton uses them only from Xe2 on, so expect PyTorch's attention to win")
        facts["matrix_units"] = bool(gpu and gpu.matrix_units)
    say(name, ", ".join(details))
    return facts


def _gpu_of(name: str) -> Gpu | None:
    gpu = _usable_gpu(torch.device(name))
    return gpu if isinstance(gpu, Gpu) else None


def _install_problems(
    install: _install.TritonInstall, builds: dict[str, str], devices: list[dict[str, Any]]
) -> Iterator[str]:
    cpu, *gpus = devices
    if gpus and install.version is None:  # the cpu extra is rightly left out
        for gpu in gpus:
            if gpu["reason"]:
                mixed = f" Several builds share its folder: first uninstall {' and '.join(builds)}." * (len(builds) > 1)
                yield f"{gpu['device']}: {gpu['reason']}{mixed * ('Triton' in gpu['reason'])}"
            elif obstacle := _toolchain.gpu_obstacle(torch.device(gpu["device"]).type):
                yield f"{gpu['device']}: {obstacle} {_ONLY_CACHED}"
    elif cpu["reason"]:
        yield cpu["reason"]
    elif obstacle := _toolchain.obstacle():
        yield f"{obstacle} {_ONLY_CACHED}"
    elif install.foreign:
        yield (
            f"another Triton build left files among fbtriton's ({len(install.foreign)}, such as {install.foreign[0]}), "
            f"which can break Triton. Run `{_install.FIX_COMMAND}`."
        )


def _parity(name: str, say: _Say) -> list[dict[str, Any]]:
    device, results = torch.device(name), []
    checks = (*parity.CHECKS, *[parity.FP8] * kernels_on(device).fp8)
    with _policy.overridden(_policy.Policy("off")):
        for check in tqdm(checks, name, leave=False, disable=None, unit="op"):
            try:
                error = check.error(device)
                ok, note = error <= check.budget, f"error {error:.1e}, budget {check.budget:.1e}"
            except Exception as failure:  # whatever a compiler or a driver raises belongs in the report
                error, ok, note = math.nan, False, _common.failure_words(failure)
            say(name, f"{'ok' if ok else 'FAILED':<7}{check.name:<33}{note}")
            shown = error if math.isfinite(error) else None
            results.append({"op": check.name, "ok": ok, "error": shown, "budget": check.budget, "note": note})
    return results


def _timings(name: str, say: _Say) -> dict[str, Any]:
    gpu = _gpu_of(name)
    try:
        with _policy.overridden(_policy.Policy("off")):
            timed = _s4_s8.timings(torch.device(name), bool(gpu and gpu.int4_mma))
    except Exception as failure:  # such as a GPU with no room for the inputs
        timed = {"calls": [{"call": "timing", "ms": None, "note": _common.failure_words(failure)}]}
    for row in timed["calls"]:
        result = row["note"] or f"{row['ms']:.2f} ms at {_common.words(timed['shape'])} in {timed['dtype']}"
        say(name, f"{'FAILED' if row['note'] else 'time':<7}{row['call']:<33}{result}")
    return timed
