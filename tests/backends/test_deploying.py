"""docs/deploying.md, followed in a process that can write nowhere and finds no compiler."""

import errno
import json
import os
import re
import shlex
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import triton
from triton.backends.compiler import GPUTarget

from tests import processes
from tritonark import backends
from tritonark.backends import _kernel_cache, _libraries, _toolchain
from tritonark.kernels.gpu import _runners

pytestmark = pytest.mark.cpu_only
RECIPE = (processes.ROOT / "docs/deploying.md").read_text(encoding="utf-8")
SHAPES = [{"op": "linear", "tokens": 1, "in_features": 128, "out_features": 32}]

# Each case runs in a fork that has yet to import Triton. Root passes permission bits by a capability, which it drops.
SERVER = """
import ctypes, json, os, sys, warnings
if os.getuid() == 0:
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
import torch, tritonark

def outcome(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = call()
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
    return [result, *(str(warning.message) for warning in caught)]

x, weight = torch.randn(1, 128), tritonark.Int4Weight.quantize(torch.randn(32, 128))
warmed = lambda: torch.allclose(tritonark.w4a16_linear(x, weight), x @ weight.dequantize().T, atol=1e-4)
other = lambda: tritonark.pack_int4(torch.tensor([1, -1], dtype=torch.int8)).item() == 0xF1
for name, variables in json.loads(sys.argv[1]).items():
    if not os.fork():
        os.environ.update(variables)
        torch.set_num_threads(2)  # in the parent, it would start a pool that the child waits for as it exits
        results = {"warmed": outcome(warmed), "other": outcome(other), "backend": tritonark.backend_for("cpu").name}
        print(json.dumps({name: results}))
        sys.exit()
    if status := os.wait()[1]:
        print(json.dumps({name: f"status {status}"}), flush=True)
"""


def set_modes(root, folders, files):
    for path in [root, *root.rglob("*")]:
        path.chmod(folders if path.is_dir() else files)


def recipe(step, root):
    """The variables that a block of the page exports, and its last command."""
    block = re.findall(r"```sh\n(.*?)```", RECIPE, re.DOTALL)[step]
    *exports, command = [shlex.split(line, comments=True) for line in block.splitlines()]
    pairs = [word.split("=") for line in exports for word in line[1:]]
    return {name: f"{root}{value}" if value.startswith("/") else value for name, value in pairs}, command


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """What each case's process reported."""
    builder, image, temporary = (tmp_path_factory.mktemp(name) for name in ("builder", "image", "temporary"))
    (building, command), (serving, _) = recipe(0, builder), recipe(1, image)
    (builder / "shapes.json").write_text(json.dumps(SHAPES))
    command = [builder / word if word == "shapes.json" else word for word in command]
    processes.run("-m", *command, "--device", "cpu", "--budget", 0.1, **building)
    for name in ("TRITON_CACHE_DIR", "TRITONARK_CACHE_DIR"):
        shutil.copytree(building[name], serving[name])
    shutil.rmtree(builder)
    for library in shutil.copytree(serving["TRITON_CACHE_DIR"], image / "cut").rglob("*.so"):
        os.truncate(library, library.stat().st_size // 2)
    (image / "home").mkdir()
    set_modes(image, 0o555, 0o444)
    (private := tmp_path_factory.mktemp("private")).chmod(0)

    off, compiler = {"TRITONARK_AUTOTUNE": "off"}, {"PATH": os.environ["PATH"], "CC": _toolchain.compiler()}
    cases = {
        "recipe": {},
        "not strict": off,
        "no kernels": {"TRITON_CACHE_DIR": str(image / "home")},
        "no kernels, not strict": {"TRITON_CACHE_DIR": str(image / "home"), **off},
        "no tuning": {"TRITONARK_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": str(private)},
        "cut": {"TRITON_CACHE_DIR": str(image / "cut")},
        "cut, with a compiler": {"TRITON_CACHE_DIR": str(image / "cut"), **compiler},
    }
    bare = {"HOME": str(image / "home"), "PATH": str(image / "home"), "CC": "", "TMPDIR": str(temporary)}
    printed = processes.run("-c", SERVER, json.dumps(cases), **bare, **serving)
    results = {name: result for line in printed.splitlines() for name, result in json.loads(line).items()}
    yield results | {"left behind": list(temporary.iterdir())}
    set_modes(image, 0o755, 0o644)
    private.chmod(0o755)


@pytest.mark.parametrize("case", ["recipe", "not strict"])
def test_copied_read_only_caches_need_no_home_and_no_compiler(served, case):
    assert served[case]["warmed"] == [True] and served[case]["backend"] == "triton-cpu"


@pytest.mark.parametrize(("case", "call"), [("recipe", "other"), ("no kernels", "warmed"), ("cut", "warmed")])
def test_strict_refuses_the_fallback_and_names_the_variable(served, case, call):
    [error] = served[case][call]
    assert re.fullmatch("NotTunedError: .*forbids the slow PyTorch fallback.*apt install.*TRITON_CACHE_DIR.*", error)


@pytest.mark.parametrize(("case", "call"), [("not strict", "other"), ("no kernels, not strict", "warmed")])
def test_otherwise_a_missing_kernel_falls_back_and_says_so(served, case, call):
    is_right, warning = served[case][call]
    assert is_right is True and "slow PyTorch fallback" in warning and "TRITON_CACHE_DIR" in warning


def test_a_home_that_cannot_be_read_names_the_tuning_caches_variable(served):
    error, warning = served["no tuning"]["warmed"]
    assert error.startswith("NotTunedError") and "TRITONARK_CACHE_DIR" in error and "TRITONARK_CACHE_DIR" in warning


def test_what_a_read_only_cache_lacks_is_compiled_aside_with_one_warning(served):
    result = served["cut, with a compiler"]
    is_right, warning = result["warmed"]
    assert is_right is True and re.search(r"\(Permission denied\).*Point TRITON_CACHE_DIR", warning)
    assert result["other"] == [True] and result["backend"] == "triton-cpu" and not served["left behind"]


@pytest.fixture
def kernel_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "first"))
    monkeypatch.setattr(_kernel_cache, "_spares", {})
    with triton.knobs.cache.scope():
        _kernel_cache.serve_triton()
        yield tmp_path / "first"


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:30], lambda data: data[:-1], lambda data: data[:999].ljust(len(data), b"\0")],
    ids=["empty", "part of a header", "a byte short", "zeros after a crash"],
)
def test_a_damaged_library_is_built_again_in_its_place(damage, kernel_cache, tmp_path):
    (source := tmp_path / "answer.c").write_text("int answer(void) { return 42; }")
    with mock.patch("ctypes.CDLL"):
        _libraries.library_from(source)
    [path] = kernel_cache.rglob("*.so")
    path.write_bytes(damage(path.read_bytes()))
    assert not _libraries.is_built(source)
    assert _libraries.library_from(source).answer() == 42 and _kernel_cache.is_whole(str(path))


def test_with_nowhere_to_write_the_error_names_both_variables(kernel_cache, monkeypatch):
    kernel_cache.touch()
    monkeypatch.setattr(tempfile, "mkdtemp", mock.Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    with pytest.raises(OSError, match=r"\(TMPDIR\)\. Point TRITON_CACHE_DIR"):
        _kernel_cache.entry_for("key").put(b"code", "name")


@triton.jit
def mark(x):
    triton.language.store(x, 1.0)


def test_a_gpus_kernels_and_runner_are_found_in_a_moved_cache(kernel_cache, tmp_path, monkeypatch):
    def compiled():
        return triton.compile(triton.compiler.ASTSource(mark, {"x": "*fp32"}), GPUTarget("cuda", 80, 32))

    monkeypatch.setattr(triton.runtime.cache, "triton_key", str)  # which takes seconds
    runner, headers = Path(_runners.__file__).with_name("_cuda_runner.c"), "backends/nvidia/include"
    flags = f"-I{Path(triton.__file__).parent / headers}", processes.ROOT / "tests/kernels/gpu/fake_cuda.c"
    cubin, _ = compiled().kernel, _libraries.library_from(runner, *flags)
    moved = kernel_cache.rename(tmp_path / "moved")
    files = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    for name, value in {"TRITON_CACHE_DIR": moved, "PATH": tmp_path, "CC": ""}.items():
        monkeypatch.setenv(name, str(value))
    assert compiled().kernel == cubin and _libraries.library_from(runner, *flags).tritonark_run
    assert {path: path.stat().st_mtime_ns for path in moved.rglob("*")} == files

    [path] = moved.rglob("*.cubin")
    path.write_bytes(cubin[:-9])
    assert len(compiled().kernel) == len(cubin)


def test_a_gpu_needs_a_compiler_only_for_what_is_not_cached(kernel_cache, tmp_path, monkeypatch):
    class Uncached:
        run = property(mock.Mock(side_effect=RuntimeError("Failed to find C compiler")))

    driver = SimpleNamespace(utils=None, get_current_target=lambda: GPUTarget("cuda", 80, 32))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", "")
    assert backends._gpu_obstacle.__wrapped__("cuda") is None
    with pytest.raises(RuntimeError, match=r"needs a C compiler.*TRITON_CACHE_DIR"):
        _runners.TritonRunner(SimpleNamespace(device_type="cuda")).load(Uncached())
    del driver.utils
    assert re.search("needs a C compiler.*TRITON_CACHE_DIR", backends._gpu_obstacle.__wrapped__("cuda"))
