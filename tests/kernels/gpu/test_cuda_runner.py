"""The native launcher for NVIDIA, against a driver that only records."""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.kernels.gpu.models import GPUS
from tritonark.backends._toolchain import compiler
from tritonark.common._formulas import Formulas
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu import _runners

pytestmark = pytest.mark.cpu_only
STREAM, ADDRESS = 1 << 40, 1 << 45


@pytest.fixture
def driver(tmp_path):
    """The runner for device 1, and the driver's variables."""

    def with_fake_driver(source, *flags):
        sources = source, Path(__file__).with_name("fake_cuda.c")
        subprocess.run([compiler(), "-shared", "-fPIC", "-Wl,-Bsymbolic", *sources, *flags, "-o", target], check=True)
        return load(target)

    target, load = tmp_path / "runner.so", ctypes.CDLL
    streams = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda device: STREAM + device))
    with (
        mock.patch.object(_runners, "library_from", with_fake_driver),
        mock.patch.object(ctypes, "CDLL"),
        mock.patch("triton.runtime.driver", streams),
    ):
        runner = _runners.CudaRunner(GPUS["sm_90"]._replace(number=1))
    runner._driver = library = load(target)
    variables = {name: ctypes.c_int64.in_dll(library, name) for name in ("count", "current", "retained")}
    return SimpleNamespace(runner=runner, seen=(ctypes.c_int64 * 64).in_dll(library, "seen"), **variables)


def run(runner, *warps):
    """One launch for each number of warps, bound for a length of 5 and run for one of 70."""
    formulas = Formulas([5])
    plan, length = Plan(formulas, 2), formulas.given(0)
    x = Buffer(1, torch.float16, (length,), (1,)).narrow(0, 2, length - 2)
    for index, count in enumerate(warps):
        compiled = mock.Mock(metadata=SimpleNamespace(num_warps=count, global_scratch_size=0))
        runner._functions[compiled] = 1000 + index
        loaded = _runners.Loaded(SimpleNamespace(options=SimpleNamespace(early=index > 0)), compiled, 512)
        runner.add(plan, loaded, length * 2, ((x, 3 - length), 0.25))
    runner.bind(plan.steps, plan)(formulas.evaluate([70]))(None, [0, ADDRESS])


@pytest.mark.parametrize("current", [1, 0, -1], ids=["its own device", "another", "none"])
def test_launches_reach_the_tensors_device_whichever_is_current(driver, current):
    driver.current.value = current
    run(driver.runner, 4, 8)
    assert driver.seen[: driver.count.value] == [
        *(1, STREAM + 1, 1000, 140, 128, 512, 0, ADDRESS + 4, -67, 25),
        *(1, STREAM + 1, 1001, 140, 256, 512, 1, ADDRESS + 4, -67, 25),
    ]
    assert (driver.current.value, driver.retained.value) == (current, 0)


def test_a_failed_launch_is_an_error_and_stops_the_rest(driver):
    with pytest.raises(RuntimeError, match="CUDA error 1: too many threads"):
        run(driver.runner, 4, 64, 4)
    assert (driver.count.value, driver.current.value) == (10, -1)
