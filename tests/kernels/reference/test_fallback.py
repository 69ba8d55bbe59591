"""Without the native backend, ops still work, in plain PyTorch, and say so once."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.attention import oracle
from tests.attention.strategies import problems
from tests.memory import allocations

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize(("dtype", "mask_dtype"), [(torch.float32, torch.bool), (torch.bfloat16, torch.float32)])
@given(data=st.data(), qk_dtype=st.sampled_from(["int8", "int4", None]))
def test_fallback_is_unquantized_attention(fallback, dtype, mask_dtype, data, qk_dtype):
    qkv, options = data.draw(problems(dtype, mask_dtype))
    oracle.check_sageattn(*qkv, qk_dtype=qk_dtype, **options)


def test_fallback_never_holds_all_the_scores(fallback):
    qkv = oracle.random_qkv(6000, 6000, 8, heads=1)
    assert max(allocations(lambda: tritonark.sageattn(*qkv))) < 6000 * 6000


PROGRAM = """
import json, sys, warnings
{prelude}
import torch, tritonark
imported = sys.modules.get("triton") is not None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    q = torch.ones(1, 1, 20, 8)
    results = [tritonark.sageattn(q, q, q).mean().item(), tritonark.pack_int4(torch.tensor([1, -1])).item()]
print(json.dumps([imported, tritonark.backend_for("cpu").name, results, [str(w.message) for w in caught]]))
"""
HIDE_FBTRITON = """
import importlib.metadata as metadata
find = metadata.distribution
metadata.distribution = lambda name: find(name.replace("fbtriton", "not-installed"))
sys.modules["triton"] = None
"""


@pytest.mark.parametrize(
    ("prelude", "environment", "fix"),
    [
        ("", {}, None),
        (HIDE_FBTRITON, {}, "tritonark[cpu]"),
        ("", {"CC": "no-such-compiler"}, "apt install g++"),
        ("", {"TRITON_INTERPRET": "1"}, "Unset it"),
    ],
    ids=["native", "no extra", "no compiler", "interpreter"],
)
def test_import_needs_no_triton_and_one_warning_names_the_fix(prelude, environment, fix, tmp_path):
    if "CC" in environment:  # cached kernels need no compiler
        environment = {**environment, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", PROGRAM.format(prelude=prelude)]
    imported, backend, results, warned = json.loads(subprocess.check_output(command, env={**os.environ, **environment}))
    assert not imported
    assert results == [pytest.approx(1), 0xF1]
    assert backend == ("torch" if fix else "triton-cpu")
    assert [fix in message for message in warned] == ([True] if fix else [])
