"""Checks for the C compiler that launching kernels needs. It also runs as a script, before anything is installed."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig

_PROBE = b"#if !__has_include(<stdlib.h>) || !__has_include(<omp.h>)\n#error\n#endif\n"


class CannotCompileError(RuntimeError):
    """A kernel is not in the cache, and this machine lacks the means to build it."""


def compiler() -> str | None:
    """As Triton picks it."""
    return os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")


def obstacle(gpu: bool = False) -> str | None:
    """What is missing and how to get it, or None."""
    chosen = compiler()
    if not gpu:
        if chosen and _has_openmp(chosen):
            return None
        found = "none was found" if chosen is None else f"{chosen} is not one"
        return (
            f"the CPU kernels need a C compiler with OpenMP, and {found}. "
            "Install one (`apt install g++` or `dnf install gcc`), or point CC at it."
        )
    if not shutil.which(chosen or "icpx"):
        return "Triton needs a C compiler, and none was found. Install one (`apt install g++`), or point CC at it."
    headers = sysconfig.get_paths("posix_prefix")["include"]
    if not os.path.exists(os.path.join(headers, "Python.h")):
        version = sysconfig.get_python_version()
        return (
            f"Triton needs Python's headers, and {headers} has no Python.h. "
            f"Install them (`apt install python{version}-dev` or `dnf install python{version}-devel`)."
        )
    return None


def gpu_obstacle(device_type: str) -> str | None:
    return windows_obstacle(device_type) if os.name == "nt" else obstacle(gpu=True)


def windows_obstacle(device_type: str) -> str | None:
    """The same for an Intel GPU on Windows, looking where its Triton does."""
    if device_type != "xpu":
        return None
    sdk = os.environ.get("LEVEL_ZERO_V1_SDK_PATH", os.environ.get("ZE_PATH", ""))
    folders = [os.path.join(sdk, "include"), *os.environ.get("INCLUDE", "").split(os.pathsep)]
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h"))
    needs = {
        "MSVC (install Visual Studio's C++ build tools, and start from its x64 Native Tools prompt)": any(
            map(shutil.which, filter(None, (os.environ.get("CXX"), "icpx", "cl")))
        ),
        "Python's headers (use a full Python, not the embeddable one)": has_headers,
        "the Level Zero SDK (unpack it, and point LEVEL_ZERO_V1_SDK_PATH at it)": any(
            os.path.exists(os.path.join(folder, "level_zero", "ze_api.h")) for folder in folders
        ),
    }
    missing = [need for need, found in needs.items() if not found]
    return f"Triton needs {'; '.join(missing)}." if missing else None


def _has_openmp(compiler: str) -> bool:
    """In a session of its own, or a terminal's Ctrl-C would end the compiler and pass for a no."""
    command = [compiler, "-x", "c", "-fopenmp", "-E", "-"]
    try:
        return subprocess.run(command, input=_PROBE, capture_output=True, start_new_session=True).returncode == 0
    except OSError:
        return False


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"tritonark needs Python 3.10 or later, and this is {sysconfig.get_python_version()}.")
    sys.exit(obstacle())
