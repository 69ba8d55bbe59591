"""W4A8 on AMX's tiles, whose work the emulator counts."""

import pytest
import torch

from tests.kernels.cpu.emulator import emulating, tile_work
from tests.kernels.cpu.levels import runnable_levels
from tests.linear.oracle import Truth, check_linear

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def emulated_amx(monkeypatch):
    """Even where it could run natively."""
    if "avx2" not in runnable_levels():
        pytest.skip("this CPU cannot emulate amx")
    monkeypatch.setenv("TRITONARK_CPU_ISA", "amx")
    with emulating("amx"):
        yield


@pytest.mark.parametrize(
    ("group_size", "inputs", "depth"), [(32, 1024, 32), (32, 544, 32), (64, 576, 64), (128, 576, 64), (128, 544, 32)]
)
def test_w4a8_multiplies_every_weight_on_tiles_with_no_more_work_than_w4a16(emulated_amx, group_size, inputs, depth):
    x, truth = torch.randn(64, inputs).bfloat16(), Truth.random(96, inputs, group_size=group_size)
    products, loaded, stored = tile_work(lambda: check_linear(x, truth, "int8"))
    float_products, float_loaded, float_stored = tile_work(lambda: check_linear(x, truth, None))
    assert products == 64 * 96 * inputs // (16 * 16 * depth) <= float_products
    assert (2 * loaded, stored) == (float_loaded, float_stored)


@pytest.mark.levels("amx")
def test_every_value_less_every_zero_point_is_exact_in_groups_of_32(level):
    values, zeros = torch.randint(16, (64, 96)), torch.arange(64 * 3).view(64, 3) % 16
    values[:, ::2] = torch.arange(48) % 16
    truth = Truth(values, zeros, torch.ones(64, 3), torch.arange(96) // 32)
    x = 127.0 * torch.cat([torch.eye(96), -torch.ones(1, 96)])
    assert torch.equal(check_linear(x, truth, "int8").double(), x.double() @ truth.matrix().T)
