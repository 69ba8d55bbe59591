import os

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # test workers share cores, so idle threads must not spin

import atexit
import gc
import shutil
import tempfile
from contextlib import nullcontext

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

import tritonark
from tests import devices
from tests.kernels.cpu.emulator import emulating
from tests.kernels.cpu.levels import runnable_levels
from tests.launches import fill_kept_scratch, new_plans
from tritonark import backends
from tritonark.backends import _isa
from tritonark.kernels import _interface

# Each example may compile new kernels on a GPU, and is slow in the interpreter.
EXAMPLES = {"cpu": 40, "cuda": 16, "xpu": 16, "interpreter": 6, "interpreter-xpu": 6}
torch.set_num_threads(3)


def pytest_addoption(parser):
    parser.addoption("--device", choices=EXAMPLES, default="cpu", help="where the ops run; see tests/devices.py")
    parser.addoption("--examples", type=int, help="for each property test")
    parser.addoption("--as-ampere", action="store_true", help="on a later NVIDIA GPU; see tests/devices.py")


def pytest_configure(config):
    devices.NAME = config.getoption("device")
    if config.getoption("as_ampere"):
        devices.act_as_ampere()
    os.environ.update(TRITONARK_AUTOTUNE="off", TRITONARK_CACHE_DIR=tempfile.mkdtemp())  # not the developer's own
    atexit.register(shutil.rmtree, os.environ["TRITONARK_CACHE_DIR"], ignore_errors=True)
    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=config.getoption("examples") or EXAMPLES[devices.NAME],
        phases=[Phase.explicit, Phase.generate],  # shrinking a kernel that fails to compile takes minutes
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_sessionstart():
    if devices.is_interpreted():
        from tests.kernels.gpu import interpreter

        interpreter.install()
    elif reason := tritonark.backend_for(devices.NAME).reason:
        pytest.exit(f"the tests need the native backend, but {reason}", returncode=1)


def pytest_report_header():
    if devices.is_gpu():
        return f"the GPU kernels run on: {devices.NAME}"
    return f"instruction-set levels that run natively here: {', '.join(runnable_levels())}"


def pytest_ignore_collect(collection_path):
    """These import the CPU backend, or libraries that a GPU machine need not have."""
    on_cpus = ("test_assembly.py", "test_real_model.py", "test_formats.py", "test_host.py", "test_install.py")
    on_cpus += ("test_cuda_runner.py", "released")
    return True if devices.is_gpu() and collection_path.name in on_cpus else None


def pytest_generate_tests(metafunc):
    some = metafunc.definition.get_closest_marker("levels")
    choices = {"level": list(some.args if some else _isa.LEVELS), "either_backend": ["native", "fallback"]}
    for name in (name for name in choices if name in metafunc.fixturenames):
        metafunc.parametrize(name, ["native"] if devices.is_gpu() else choices[name], indirect=True)


def is_for_elsewhere(item):
    marks = {mark.name for mark in item.iter_markers()}
    if not devices.is_gpu():
        return "gpu_only" in marks
    return "cpu_only" in marks or "fallback" in item.fixturenames or (devices.is_interpreted() and "hardware" in marks)


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=list(filter(is_for_elsewhere, items)))
    items[:] = [item for item in items if not is_for_elsewhere(item)]


def pytest_collection_finish():
    gc.freeze()  # several libraries collect garbage at every turn, and would walk all that was imported


@pytest.fixture(autouse=True)
def device():
    """Where new tensors go, and so where the ops run."""
    with devices.chosen() as name:
        yield name


@pytest.fixture(autouse=True)
def seeded_with_poisoned_memory():
    """In deterministic mode torch fills new memory with NaN, so a kernel cannot get by on what it did not write.

    Scratch is reused as in any program. It starts as NaN too, and then holds what the test's earlier calls left.
    """
    fill_kept_scratch()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with new_plans():
        yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def small_problems_reach_every_kernel(request, monkeypatch):
    """Tests must be small, and small problems are left unquantized or to PyTorch. `size_rules` tests see that."""
    if not request.node.get_closest_marker("size_rules"):
        monkeypatch.setattr("tritonark.kernels.cpu._config._SCORES_PER_ROW", 0)
        monkeypatch.setattr("tritonark.attention._crossover.Crossover.is_reached", lambda *_: True)


@pytest.fixture
def level(request, monkeypatch):
    """On a CPU, runs the test at each instruction-set level: natively if it has that, else emulated."""
    if devices.is_gpu():
        yield request.param
        return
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
    monkeypatch.setattr(_interface, "backend_for", lambda _: backend)
    _interface._kernels_of.cache_clear()
    with pytest.warns(RuntimeWarning, match="slow PyTorch fallback"):
        _interface._kernels_of(backend)


@pytest.fixture
def either_backend(request):
    if request.param == "fallback":
        request.getfixturevalue("fallback")
    return request.param
