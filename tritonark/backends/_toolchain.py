"""Checks for what Triton needs to build its launchers. It also runs as a script, before anything is installed."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig

_PROBE = b"#if !__has_include(<iostream>) || !__has_include(<omp.h>)\n#error\n#endif\n"


def obstacle(cpp: bool = True) -> str | None:
    """What is missing and how to get it, or None. For GPUs, any compiler will do."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")  # as Triton picks it
    if not cpp and not shutil.which(compiler or "icpx"):
        return "Triton needs a C compiler, and none was found. Install one (`apt install g++`), or point CC at it."
    if cpp and (compiler is None or not _compiles_cpp(compiler)):
        found = "none was found" if compiler is None else f"{compiler} is not one"
        return (
            f"Triton needs a C++ compiler with OpenMP, and {found}. "
            "Install one (`apt install g++` or `dnf install gcc-c++`), or point CC at it."
        )
    headers = sysconfig.get_paths("posix_prefix")["include"]
    if not os.path.exists(os.path.join(headers, "Python.h")):
        version = sysconfig.get_python_version()
        return (
            f"Triton needs Python's headers, and {headers} has no Python.h. "
            f"Install them (`apt install python{version}-dev` or `dnf install python{version}-devel`)."
        )
    return None


def _compiles_cpp(compiler: str) -> bool:
    command = [compiler, "-x", "c++", "-fopenmp", "-E", "-"]
    try:
        return subprocess.run(command, input=_PROBE, capture_output=True, check=False).returncode == 0
    except OSError:
        return False


if __name__ == "__main__":
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"tritonark needs Python 3.10 or later, and this is {sysconfig.get_python_version()}.")
    sys.exit(obstacle())
