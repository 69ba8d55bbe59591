"""The `sageattention` distribution, installed by pip into a temporary folder, and diffusers on top of it."""

import importlib.util
import shutil

import pytest
import torch
from setuptools import find_namespace_packages

from tests import devices
from tests.attention import oracle
from tests.processes import ROOT, run

pytestmark = pytest.mark.hardware

BACKENDS = [
    "sage",
    "sage_varlen",
    "_sage_qk_int8_pv_fp16_triton",
    "_sage_qk_int8_pv_fp16_cuda",
    "_sage_qk_int8_pv_fp8_cuda",
    "_sage_qk_int8_pv_fp8_cuda_sm90",
]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, target = tmp_path_factory.mktemp("source") / "standin", tmp_path_factory.mktemp("site")
    shutil.copytree(ROOT / "standin", source)  # pip builds in place
    run("-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--target", target, source)
    return target


@pytest.mark.cpu_only
def test_it_exports_the_six_functions_and_imports_no_triton(installed):
    script = "import sys, sageattention; print(*dir(sageattention), 'triton' in sys.modules)"
    *names, imports_triton = run("-W", "ignore", "-c", script, path=[installed]).split()
    suffixes = ["", *(name.partition("sage")[2] for name in BACKENDS[1:])]
    assert {name for name in names if not name.startswith("_")} == {"core", *(f"sageattn{x}" for x in suffixes)}
    assert imports_triton == "False"


IMPORT_FROM_CORE = """
import torch, sageattention
from sageattention.core import SM80_ENABLED, SM89_ENABLED, SM90_ENABLED, get_cuda_arch_versions
from tritonark.integrations import sageattention as ours
for name in ours.__all__:
    assert getattr(sageattention.core, name) is getattr(sageattention, name) is getattr(ours, name), name
assert SM80_ENABLED and SM89_ENABLED and SM90_ENABLED
assert len(get_cuda_arch_versions()) == torch.cuda.device_count()
torch.cuda.device_count, torch.cuda.get_device_capability = lambda: 2, [(8, 9), (12, 0)].__getitem__
print(*get_cuda_arch_versions())
"""


@pytest.mark.cpu_only
def test_core_has_the_same_functions(installed):
    assert run("-W", "ignore", "-c", IMPORT_FROM_CORE, path=[installed]).split() == ["sm89", "sm120"]


@pytest.mark.cpu_only
def test_tritonark_alone_does_not_provide_the_name():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    included = project["tool"]["setuptools"]["packages"]["find"]["include"]
    assert {name.partition(".")[0] for name in find_namespace_packages(ROOT, include=included)} == {"tritonark"}
    assert not list(ROOT.glob("sageattention*")), "an editable install may put the checkout on the path"


def test_a_diffusers_transformer_runs_with_every_backend(installed, tmp_path):
    if importlib.util.find_spec("diffusers") is None:
        pytest.skip("diffusers is not installed")
    from safetensors.torch import load_file

    run("-m", "tests.integrations.diffusers_model", devices.NAME, tmp_path / "results", *BACKENDS, path=[installed])
    results = load_file(tmp_path / "results")
    runs = [(name, "int8", "") for name in BACKENDS] + [("sage", "int4", ""), ("sage_varlen", "int8", " padded")]
    for backend, qk_dtype, padded in runs:
        for i in range(2):
            out, expected = results[f"{backend} {qk_dtype}{padded} {i}"], results[f"exact{padded} {i}"]
            oracle.assert_within_budget(out, expected, qk_dtype)
    for i in range(2):
        assert torch.equal(results[f"compiled {i}"], results[f"eager {i}"])
    assert oracle.relative_error(results["exact 0"], results["exact padded 0"]) > 4 * oracle.BUDGET["int8"]


@pytest.mark.gpu_only
@pytest.mark.hardware
def test_the_manuals_diffusion_program_draws_what_pytorchs_attention_does(installed, tmp_path):
    load_image = pytest.importorskip("diffusers.utils").load_image
    run("-m", "tests.integrations.diffusion_page", devices.NAME, tmp_path, path=[installed], HF_HUB_OFFLINE="1")
    ours, native = (
        torch.tensor(list(load_image(str(tmp_path / name)).tobytes())).double()
        for name in ("lighthouse.png", "native.png")
    )
    assert (ours - native).norm() < 0.05 * (native - native.mean()).norm()
