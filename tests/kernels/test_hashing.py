"""A kernel's place in the cache on disk follows all the source that it can reach, and nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tritonark

pytestmark = pytest.mark.cpu_only
HASHES = """
from tritonark.kernels.cpu.linear import _gemm as cpu
from tritonark.kernels.gpu.attention import _block_quantize as gpu
print(cpu.gemm._function.cache_key, gpu._convert.function.cache_key, gpu._quantize_blocks.function.cache_key, sep="\\n")
"""


def hashes_in(folder):
    return set(subprocess.check_output([sys.executable, "-c", HASHES], cwd=folder, text=True).splitlines())


def test_an_edit_to_a_lower_layer_changes_every_hash_and_a_move_changes_none(tmp_path):
    package = Path(tritonark.__file__).parent
    copy, before = shutil.copytree(package, tmp_path / "tritonark"), hashes_in(package.parent)
    assert len(before) == 3 and hashes_in(tmp_path) == before
    with (copy / "weights" / "_k_tiles.py").open("a", encoding="utf-8") as file:
        file.write("EDITED = True\n")
    assert not hashes_in(tmp_path) & before
