"""The host's side of the GPU path, with torch's and Triton's runtimes mocked. No Intel GPU has run it."""

import contextlib
import re
import threading
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from triton.backends.compiler import GPUTarget

import tritonark
from tests import devices, processes
from tests.attention import oracle
from tests.kernels.gpu.calls import CALLS
from tests.kernels.gpu.models import GPUS, pretending
from tests.launches import bindings
from tests.linear.oracle import OPS, Truth
from tests.weights.test_weights import truths
from tritonark import backends, cli
from tritonark.attention import _crossover
from tritonark.autotune._shape_files import read_shape
from tritonark.autotune._tune import trial_of
from tritonark.backends import _gpus, _toolchain
from tritonark.kernels import _interface
from tritonark.kernels.gpu import _launch
from tritonark.kernels.gpu._backend import GpuKernels
from tritonark.kernels.gpu._launch import shared_to_spread
from tritonark.weights import _k_tiles, _layouts

pytestmark = pytest.mark.cpu_only
B60 = {"name": "Arc Pro B60", "gpu_subslice_count": 20, "local_mem_size": 131072}


@pytest.fixture
def xpu(monkeypatch):
    """Two Intel GPUs, of which the second is current."""

    class State(threading.local):
        current = 1
        properties = SimpleNamespace(**B60, has_subgroup_matrix_multiply_accumulate=False)  # as without ocloc
        target = GPUTarget("xpu", {"has_subgroup_matrix_multiply_accumulate": True, "sub_group_sizes": [16, 32]}, 32)

    state = State()

    @contextlib.contextmanager
    def device(index):
        before, state.current = state.current, index
        yield
        state.current = before

    driver = SimpleNamespace(
        utils=None, get_current_stream="stream of {}".format, get_current_target=lambda: state.target
    )
    monkeypatch.setitem(triton.backends.backends, "intel", SimpleNamespace(driver=lambda: driver))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton, "__version__", "3.7.2")
    caches = (_gpus.describe, backends._gpu_obstacle, _interface._gpu_kernels, _crossover._remembered)
    runtime = {"is_available": lambda: True, "device_count": lambda: 2, "current_device": lambda: state.current}
    with mock.patch.multiple(torch.xpu, **runtime, device=device, get_device_properties=lambda _: state.properties):
        yield state
    for cache in caches:
        cache.cache_clear()


def test_an_intel_gpu_gets_the_gpu_kernels(xpu, capsys):
    assert tritonark.backend_for("xpu") == backends.Backend("triton-xpu")
    kernels = _interface._gpu_kernels(torch.device("xpu:0"))
    assert isinstance(kernels, GpuKernels) and kernels._gpu == GPUS["bmg"] and not kernels.fp8
    cli.main(["doctor", "--no-parity"])
    assert "xpu:1      triton-xpu, Arc Pro B60, 20 Xe cores, triton 3." in capsys.readouterr().out


def test_each_obstacle_is_named(xpu, monkeypatch):
    def reason(device="xpu:0"):
        backends._gpu_obstacle.cache_clear()
        return tritonark.backend_for(device).reason

    assert "torch finds no xpu:2 device" in reason("xpu:2")
    xpu.target.arch["has_subgroup_matrix_multiply_accumulate"] = False
    assert reason() == "Arc Pro B60 has no XMX matrix units, which the kernels need."
    xpu.target = GPUTarget("cuda", 90, 32)
    assert "drive cuda devices. Set TRITON_DEFAULT_BACKEND=intel" in reason()
    del triton.runtime.driver.active.utils
    assert "Level Zero's headers" in reason()
    monkeypatch.setattr(triton, "__version__", "3.7.1")
    assert "triton-xpu is 3.7.1, and the GPU kernels need 3.7.2 or later" in reason()
    monkeypatch.delitem(triton.backends.backends, "intel")
    assert "this Triton has no backend for xpu devices. Reinstall" in reason()
    monkeypatch.setitem(triton.backends.backends, "nvidia", None)
    monkeypatch.setattr(triton, "__version__", "3.5.1")
    assert "is 3.5.1, and the GPU kernels need 3.6 or later" in backends._gpu_obstacle("cuda")


def test_an_a_series_card_is_told_that_its_matrix_units_are_unused(xpu, capsys):
    xpu.target.arch["sub_group_sizes"] = [8, 16, 32]
    cli.main(["doctor", "--no-parity"])
    printed = capsys.readouterr().out
    assert "no matrix units: Triton uses them only from Xe2 on" in printed and "no 4-bit matrix instruction" in printed
    assert _crossover.crossover_on(torch.device("xpu:0"), False) is _crossover.NEVER


def test_a_driver_is_chosen_among_two_vendors_unless_the_user_did(xpu, monkeypatch):
    class Undecided:
        def __getattr__(self, _name):
            raise RuntimeError("2 active drivers. There should only be one.")

        def set_active(self, driver):
            self.active = driver

    monkeypatch.setattr(triton.runtime, "driver", Undecided())
    monkeypatch.setenv("TRITON_DEFAULT_BACKEND", "amd")
    assert "2 active drivers" in tritonark.backend_for("xpu").reason
    backends._gpu_obstacle.cache_clear()
    monkeypatch.delenv("TRITON_DEFAULT_BACKEND")
    assert tritonark.backend_for("xpu").name == "triton-xpu"


def test_windows_is_told_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("LEVEL_ZERO_V1_SDK_PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert re.fullmatch("Triton needs MSVC .*; the Level Zero SDK .*", _toolchain.windows_obstacle("xpu"))
    (tmp_path / "cl").touch(0o755)
    (tmp_path / "include/level_zero").mkdir(parents=True)
    (tmp_path / "include/level_zero/ze_api.h").touch()
    assert _toolchain.windows_obstacle("xpu") is None


def test_a_gpu_user_imports_nothing_that_needs_posix():
    script = """
import os, sys, torch, triton, tqdm, filelock
sys.modules.update(dict.fromkeys(["fcntl", "resource", "pwd", "grp", "termios", "posix"]))
for name in ("fork", "register_at_fork", "sched_getaffinity", "getuid", "uname", "sysconf"):
    delattr(os, name)
import tritonark, tritonark.cli, tritonark.kernels.gpu._backend
print(len([getattr(tritonark, name) for name in tritonark.__all__]), "tritonark.kernels.cpu._launch" in sys.modules)
"""
    assert processes.run("-c", script).split() == [str(len(tritonark.__all__)), "False"]


class FakeCompiler:
    """Records the options of each compile, the current device at each compile and launch, and the streams."""

    def __init__(self, xpu, shared=0):
        self.xpu, self.shared, self.options, self.devices, self.streams = xpu, shared, [], set(), set()

    def __call__(self, source, _target, options):
        self.options.append((source.name, options))
        self.devices.add(self.xpu.current)
        return SimpleNamespace(
            metadata=SimpleNamespace(shared=self.shared), function=0, packed_metadata=0, run=self.run
        )

    def run(self, _x, _y, _z, stream, *_):
        self.devices.add(self.xpu.current)
        self.streams.add(stream)


@pytest.fixture
def compiler(xpu, monkeypatch):
    _launch._variant.cache_clear()
    monkeypatch.setattr(triton, "compile", FakeCompiler(xpu))
    monkeypatch.setattr(_launch, "use_int4_mma", lambda *_: None)
    with pretending(GPUS["bmg"]):
        yield triton.compile
    _launch._variant.cache_clear()


def test_launches_take_intels_options_and_the_tensors_device(xpu, compiler):
    for name, call in CALLS.items():
        with pytest.raises(ValueError, match="no FP8 kernel") if name == "FP8" else contextlib.nullcontext():
            call()
    assert compiler.devices == {0} and compiler.streams == {"stream of 0"} and xpu.current == 1
    for name, options in compiler.options:
        assert (
            set(options) <= {"num_warps", "num_stages", "enable_fp_fusion", "grf_mode"} and options["num_warps"] <= 32
        )
        assert options.get("grf_mode") == "256" or name not in ("prefill", "_decode", "gemm")


def test_a_calls_kernels_compile_side_by_side_and_a_failure_is_still_raised(compiler, monkeypatch):
    together, met = threading.Barrier(2, timeout=30), []

    def compile_kernel(*_):
        if threading.current_thread() is threading.main_thread():
            raise OSError("the disk is full")
        met.append(together.wait())

    monkeypatch.setattr(triton, "compile", compile_kernel)
    with pytest.raises(OSError, match="the disk is full"):
        tritonark.sageattn(*oracle.random_qkv(1, 70, dtype=torch.float16))
    assert sorted(met) == [0, 1]


def test_a_config_that_does_not_fit_is_refused(compiler):
    compiler.shared = 200_000
    with pytest.raises(ValueError, match="needs 200000 bytes of shared memory and the GPU has 131072"):
        CALLS["INT8"]()


def recorded(gpu, call):
    launches = []
    with pretending(gpu, lambda variant, _, arguments, __: launches.append((variant, arguments))):
        call()
    return launches


def test_quick_is_another_name_for_fixed_max():
    qkv = oracle.random_qkv(70, 4000, dtype=torch.float16)
    default, quick, fixed_max = (
        [variant for variant, _ in recorded(GPUS["sm_90"], lambda each=each: tritonark.sageattn(*qkv, config=each))]
        for each in ({}, {"quick": 0}, {"fixed_max": 0})
    )
    assert quick == fixed_max != default


def test_int4_defaults_to_the_reference_tile_on_intel():
    variant, _ = recorded(GPUS["bmg"], CALLS["INT4"])[-1]
    meta = variant.meta
    assert (meta.block_m, meta.block_n * meta.steps, meta.width, variant.options.stages) == (256, 64, 64, 2)


@pytest.mark.parametrize("dim", [8, 40, 64, 72, 80])
@pytest.mark.parametrize("cut", [0, 1, 8, 32])
@pytest.mark.parametrize("qk_dtype", ["int8", "int4", None])
def test_operands_meet_the_limits_of_intels_block_reads(dim, cut, qk_dtype):
    """Triton moves a matrix's start down to a multiple of 64 bytes and widens it, which the pitch must allow for."""
    qkv = [x[..., cut:] for x in oracle.random_qkv(70, 70, dim + cut, dtype=torch.float16)]
    _, (_, operands, _, _, out, *_) = recorded(GPUS["bmg"], lambda: tritonark.sageattn(*qkv, qk_dtype=qk_dtype))[-1]
    for rows in (*operands[:3], out):
        size, width = rows.data.itemsize, rows.data.shape[3 if rows.channel_stride == 1 else 2]
        widening = max((rows.data.offset + head * rows.head_stride * size) % 64 for head in range(rows.data.shape[1]))
        assert 64 <= width * size <= rows.pitch * size - widening
        assert rows.pitch * size <= 1 << 24 and rows.pitch == max(rows.data.strides[2:])
        assert rows.data.aligned and rows.data.offset % 16 == rows.pitch * size % 16 == 0


@pytest.mark.parametrize("gpu", ["bmg", "sm_90"])
def test_200_lengths_need_few_variants(gpu):
    weight = Truth.random(64, 256).weight()

    def calls():
        for length in range(1, 201):
            qkv = oracle.random_qkv(length, 203 - length, batch=1 + length % 3, dtype=torch.float16)
            tritonark.sageattn(*qkv, is_causal=length % 2, causal_align="top_left")
            tritonark.w4a16_linear(torch.zeros(7 * length - 6, 256, dtype=torch.float16), weight)

    sources = {(repr(v.meta), v.options, v.source(arguments).hash()) for v, arguments in recorded(GPUS[gpu], calls)}
    assert len(sources) <= 12


def warmed(gpu, **entry):
    """The variants that warm-up compiles if the default wins."""
    with pretending(gpu, pytest.fail), bindings() as bound:
        kernels, cpu = devices.kernels(), torch.device("cpu")
        trial_of(*read_shape(entry, cpu), kernels, kernels.space, cpu).compile({})
    return {getattr(step.function, "variant", None) for call in bound.call_args_list for step in call.args[0].steps}


def test_warming_a_narrow_window_compiles_the_join_that_a_wider_one_needs():
    qkv, band = oracle.random_qkv(64, 2048), {"window_size": (256, None), "causal_align": "top_left"}
    needed = {variant for variant, _ in recorded(GPUS["sm_90"], lambda: tritonark.sageattn(*qkv, **band))}
    assert "_combine_splits" in {variant.function.__name__ for variant in needed}
    assert needed <= warmed(GPUS["sm_90"], op="attention", heads=2, seq=64, kv_seq=2048, head_dim=64, window=256)


@pytest.mark.parametrize("act_dtype", OPS)
@pytest.mark.parametrize(("tokens", "outputs"), [(1024, 5120), (512, 11008), (128, 4096)])
def test_warming_a_linear_layer_compiles_the_tiles_of_every_length_in_its_bucket(tokens, outputs, act_dtype):
    """W4A8 on 5120 outputs has a tile of its own for 676 to 768 rows."""
    x, weight = torch.zeros(tokens, 128).half(), tritonark.Int4Weight.quantize(torch.ones(outputs, 128).half())

    def calls():
        for rows in range(tokens // 2 + 1, tokens + 1, 7):
            OPS[act_dtype](x[:rows], weight)

    entry = {"op": "linear", "tokens": tokens, "k": 128, "n": outputs, "dtype": "float16", "act_dtype": act_dtype}
    assert {variant for variant, _ in recorded(GPUS["sm_90"], calls)} <= warmed(GPUS["sm_90"], **entry)


@pytest.mark.parametrize("outputs", [64, 16896])
def test_a_config_that_names_a_default_tiles_height_gets_its_cap_on_registers(outputs):
    """Whichever of the two the shape would take."""
    x, weight = torch.zeros(256, 128).half(), tritonark.Int4Weight.quantize(torch.ones(outputs, 128).half())
    for block_m, registers in ((128, 168), (256, 0)):
        call = partial(tritonark.w4a8_linear, x, weight, config={"block_m": block_m})
        assert recorded(GPUS["sm_90"], call)[-1][0].options.registers == registers


def test_programs_follow_the_rows_of_packed_sequences_and_not_the_longest():
    x, offsets, programs = torch.zeros(9000, 1, 64), torch.tensor([0, *range(8000, 9001)]), []
    with pretending(GPUS["sm_90"], lambda _, count, *__: programs.append(count)):
        tritonark.sageattn_varlen(x, x, x, offsets, offsets, 10**9, 10**9, qk_dtype="int4", pv_dtype="fp8")
    assert max(programs) <= 16 * 1001


@given(truth=truths())
def test_the_layouts_convert_both_ways(truth):
    panels = truth.weight()._packed
    k_tiles = _layouts.checked(_layouts.arranged(panels, _k_tiles.LAYOUT))
    torch.testing.assert_close(_layouts.arranged(k_tiles, panels.format.layout), panels, rtol=0, atol=0)


@pytest.mark.parametrize("act_dtype", OPS)
def test_a_weight_in_the_gpus_layout_takes_four_and_a_quarter_bits_and_works_anywhere(either_backend, act_dtype):
    weight, x = Truth.random(64, 512).weight(), torch.randn(3, 512)
    moved = weight._around(_layouts.arranged(weight._packed, _k_tiles.LAYOUT), (64, 512), 128)
    assert 8 * moved.nbytes / (64 * 512) == 4.25
    assert torch.equal(OPS[act_dtype](x, moved), OPS[act_dtype](x, weight))
    torch.testing.assert_close(moved.__getstate__(), weight.__getstate__(), rtol=0, atol=0)


@given(st.integers(1, 4000))
def test_spreading_leaves_room_for_a_multiprocessors_share_of_programs_and_no_more(programs):
    gpu = GPUS["sm_90"]
    claimed, share = shared_to_spread(programs, gpu), -(-programs // gpu.processors)
    assert claimed <= 48 << 10
    assert (228 << 10) // (-(-claimed // 128) * 128 + 1024) == max(share, 4)
