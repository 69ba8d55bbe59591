"""A fork or Ctrl-C during a first call."""

import pytest

from tests import processes

pytestmark = pytest.mark.cpu_only
COMPILING = "triton/backends/cpu/compiler.py"
CASES = [
    "ctrl_c:" + COMPILING,
    "ctrl_c:triton.language.standard",
    "ctrl_c:tritonark.kernels.cpu._compiler",
    "exception:triton.runtime.autotuner",
    "exception:triton.language.standard",
    "fork:" + COMPILING,
    "fork:triton.language.standard",
    "fork:tritonark.kernels.cpu._compiler",
    "fork:_check_range()",
    "fork_with_threads",
    "fork_during_a_search",
]


def test_the_kernel_runs_afterwards(tmp_path):
    printed = processes.run("-m", "tests.backends.interrupted", *CASES, TRITON_CACHE_DIR=str(tmp_path))
    assert printed.splitlines() == [f"{case} ended with 0" for case in CASES], printed
