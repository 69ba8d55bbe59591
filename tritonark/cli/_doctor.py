"""`tritonark doctor`: a report on the installation and each device, which a user can paste into a bug report."""

from __future__ import annotations

import argparse
import importlib.metadata
import math
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm import tqdm

import tritonark
from tritonark.autotune import _cache, _policy
from tritonark.backends import _install
from tritonark.backends._gpus import gpu_names
from tritonark.cli import _common
from tritonark.cli import _parity as parity
from tritonark.kernels._interface import kernels_on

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


def _run(arguments: argparse.Namespace) -> int:
    def say(label: str, text: object) -> None:
        """At once, so that a crash in a driver leaves the report up to that point."""
        tqdm.write(f"{label:<10} {text}", sys.stderr if arguments.json else sys.stdout)
        sys.stdout.flush()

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
    for device in devices:
        device["parity"] = [] if arguments.no_parity or device["reason"] or problems else _parity(device["device"], say)
    for device in devices:
        if failed := [check["op"] for check in device["parity"] if not check["ok"]]:
            problems.append(
                f"{device['device']} failed {'; '.join(failed)}. Do not rely on those. If `tritonark cache clear` does "
                "not help, please report it with this output."
            )

    if arguments.json:
        report = {"tritonark": tritonark.__version__, **versions, "tritons": builds, "cache": str(_cache.folder())}
        _common.print_json({**report, "devices": devices, "problems": problems, "ok": not problems})
    else:
        print("\n".join(f"problem    {problem}" for problem in problems) or "No problems found.")
    return int(bool(problems))


def _triton_builds() -> dict[str, str]:
    """Every distribution that claims the package `triton`."""
    names = importlib.metadata.packages_distributions().get("triton", [])
    return {name: importlib.metadata.version(name) for name in sorted(set(names))}


def _describe(name: str, say: _Say) -> dict[str, Any]:
    backend = tritonark.backend_for(name)
    facts: dict[str, Any] = {"device": name, "backend": backend.name, "reason": backend.reason}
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
    say(name, ", ".join(details))
    return facts


def _install_problems(
    install: _install.TritonInstall, builds: dict[str, str], devices: list[dict[str, Any]]
) -> Iterator[str]:
    cpu, *gpus = devices
    if gpus and install.version is None:  # the cpu extra is rightly left out
        for gpu in gpus:
            if gpu["reason"]:
                mixed = f" Several builds share its folder: first uninstall {' and '.join(builds)}." * (len(builds) > 1)
                yield f"{gpu['device']}: {gpu['reason']}{mixed * ('Triton' in gpu['reason'])}"
    elif cpu["reason"]:
        yield cpu["reason"]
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
                error, ok, note = math.nan, False, f"{type(failure).__name__}: {str(failure).strip():.600}"
            say(name, f"{'ok' if ok else 'FAILED':<7}{check.name:<33}{note}")
            shown = error if math.isfinite(error) else None
            results.append({"op": check.name, "ok": ok, "error": shown, "budget": check.budget, "note": note})
    return results
