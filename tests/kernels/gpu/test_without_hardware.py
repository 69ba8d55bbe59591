"""The GPU kernels, compiled for each GPU and run in the interpreter. `make test` installs the Tritons for that."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.gpu.models import GPUS

pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[3]
KERNELS = {
    name
    for path in (ROOT / "tritonark/kernels/gpu").rglob("*.py")
    for name in re.findall(r"@Kernel\n@triton.jit\ndef (\w+)", path.read_text(encoding="utf-8"))
}
INTELS_OWN = {"gemv", "dense_gemm", "unpack_weights", "_unpack_keys"}  # by default


def run_with(triton, *arguments, **variables):
    """Every Triton build has the same package name, so each has a folder and a process of its own."""
    folder = Path(sys.prefix, "tritons", triton)
    if not folder.is_dir():
        pytest.fail(f"{folder} is missing; `make test` installs it")
    variables |= {"PYTHONPATH": str(folder), "TRITON_BACKENDS_IN_TREE": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    variables |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and ": error:" not in done.stderr, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def compiled(triton, gpu, *calls):
    """Those calls, or else every kernel."""
    chosen = ("--all", "--only", *calls) if calls else ()
    printed = run_with(triton, "tests.kernels.gpu.offline", gpu, "--json", *chosen)
    rows = [json.loads(line) for line in printed.splitlines()]
    unused = (set() if GPUS[gpu].fp8 else {"_find_peaks"}) | (set() if GPUS[gpu].intel else INTELS_OWN)
    assert calls or {row["kernel"] for row in rows} == KERNELS - unused
    packed = {(row["call"], row["kernel"]) for row in rows if row["int4"]}
    assert packed == {(call, "prefill") for call in calls or ("INT4", "S4") if GPUS[gpu].int4_mma}
    assert [row for row in rows if row["shared"] > GPUS[gpu].shared_bytes] == []
    return rows


def assert_sound_for_nvidia(rows):
    for row in rows:
        assert (row["mma"] or not row["dots"]) and not row["overwritten"] and row["native launch"], row


@pytest.mark.parametrize(("triton", "gpu"), [("newest", "sm_89"), ("oldest", "sm_90"), ("newest", "sm_90")])
def test_every_kernel_compiles_for_nvidia_and_waits_for_its_dots(triton, gpu):
    assert_sound_for_nvidia(compiled(triton, gpu))


def test_the_oldest_triton_gives_ampere_its_4_bit_instruction():
    """Ampere has Ada's plans, and more shared memory."""
    assert_sound_for_nvidia(compiled("oldest", "sm_80", "INT4", "S4", "INT4, D=576"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="triton-xpu has no wheel for this machine")
def test_every_kernel_compiles_for_battlemage_with_dpas_and_block_reads():
    for row in compiled("xpu", "bmg"):
        assert row["dots"] == row["on matrix units"] and bool(row["dots"]) == bool(row["dpas"]), row
        if row["kernel"] in ("prefill", "_decode", "gemm", "dense_gemm"):
            assert row["dots"] and row["block reads"] and row["prefetches"] and row["stages"] == 2, row


def test_a_later_process_finds_its_kernels_in_whatever_order_it_meets_them():
    forwards, backwards = (run_with("oldest", "tests.kernels.gpu.hashes", order).split() for order in ("1", "-1"))
    assert len(forwards) >= len(KERNELS - INTELS_OWN) and forwards == backwards


@pytest.mark.parametrize(("name", "vendor"), [("interpreter", "nvidia"), ("interpreter-xpu", "intel")])
def test_the_kernels_are_right_in_the_interpreter(name, vendor):
    """It is slow, so it runs the tests that cover most for their time."""
    options = ["--device", name, "--examples", "4", "-m", f"interpreted({vendor}=True)", "-q", "-p", "no:cacheprovider"]
    printed = run_with("newest", "pytest", *options, TRITON_INTERPRET="1")
    assert int(re.search(r"(\d+) passed", printed)[1]) >= 20
