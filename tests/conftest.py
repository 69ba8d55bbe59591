import os

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test workers share cores, so idle threads must not spin

from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import tritonark
from tests.emulator import emulating
from tests.levels import runnable_levels
from tritonark import _dispatch, _isa, backends

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.explicit, Phase.generate],  # shrinking a kernel that fails to compile takes minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(3)


def pytest_sessionstart():
    if reason := tritonark.backend_for("cpu").reason:
        pytest.exit(f"the tests need the native backend, but {reason}", returncode=1)


def pytest_report_header():
    return f"instruction-set levels that run natively here: {', '.join(runnable_levels())}"


@pytest.fixture(autouse=True)
def seeded_with_poisoned_memory(monkeypatch):
    """In deterministic mode torch fills new memory with NaN, so a kernel cannot get by on what it did not write."""
    monkeypatch.setattr("tritonark.kernels.cpu._launch._KEPT_WORDS", 0)  # so scratch memory is always new
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=list(_isa.LEVELS))
def level(request, monkeypatch):
    """Runs the test at each instruction-set level: natively if this CPU has it, else emulated."""
    native = request.param in runnable_levels()
    if not native and "avx2" not in runnable_levels():
        pytest.skip(f"this CPU can neither run nor emulate {request.param}")
    monkeypatch.setenv("TRITONARK_CPU_ISA", request.param)
    with nullcontext() if native else emulating(request.param):
        assert tritonark.backend_for("cpu").isa == request.param
        yield request.param


@pytest.fixture
def fallback(monkeypatch):
    """Asks for the PyTorch fallback."""
    backend = backends.Backend("torch", reason="a test asked for it.")
    monkeypatch.setattr(_dispatch, "_cpu_backend_now", lambda: backend)
    _dispatch._kernels_of.cache_clear()
    with pytest.warns(RuntimeWarning, match="slow PyTorch fallback"):
        _dispatch._kernels_of(backend)


@pytest.fixture(params=["native", "fallback"])
def either_backend(request):
    if request.param == "fallback":
        request.getfixturevalue("fallback")
    return request.param
