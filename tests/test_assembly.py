"""The machine code of every x86 level, which any x86 host can compile and read without running it."""

import dataclasses
import platform
import re
from unittest import mock

import pytest
import torch

import tritonark
from tests import oracle
from tritonark import _dispatch, _isa

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only an x86 Triton generates x86 code")

AVX512 = r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)"
BFLOAT16_AND_AMX = r"vdpbf16ps|vcvtne\w*bf16|%tmm"
# What the INT8 kernel must use, what the INT4 kernel must use, and what no kernel may use.
INSTRUCTIONS = {
    "portable": (["mulps"], ["mulps"], r"^\s+(v|pshufb|pmaddubsw|pblend|pmov[sz]x|pmulld|roundps|s[ah][lr]x)"),
    "avx2": ([r"vpmaddwd.*%ymm", "vfmadd"], [r"vpmaddubsw.*%ymm"], f"vpdp|{AVX512}|{BFLOAT16_AND_AMX}"),
    "avx_vnni": ([r"\{vex\}\s+vpdpbusd.*%ymm"],) * 2 + (rf"^\s+vpdp|{AVX512}|{BFLOAT16_AND_AMX}",),
    "avx512bw": ([r"vpmaddwd.*%zmm"], [r"vpmaddubsw.*%zmm"], f"vpdp|vpermb|{BFLOAT16_AND_AMX}"),
    "avx512_vnni": ([r"vpdpbusd.*%zmm"],) * 2 + (f"vpermb|{BFLOAT16_AND_AMX}",),
    "avx512_bf16": ([r"vpdpbusd.*%zmm", r"vdpbf16ps.*%zmm"],) * 2 + ("vpermb|%tmm",),
    "amx": (["ldtilecfg", "tdpbusd", "tdpbf16ps", "tilerelease"],) * 2 + ("vpermb|fp16ps",),
}


def compiled_kernels(level, qk_dtype, queries):
    """What a call would launch, by name."""
    from tritonark.kernels.cpu import _launch
    from tritonark.kernels.cpu._backend import CpuKernels

    kernels, isa = {}, dataclasses.replace(_isa.LEVELS[level])  # a copy, for which nothing is loaded yet

    def record(kernel, _types):
        kernels[kernel.name] = kernel.asm
        return lambda *_: None

    with (
        mock.patch.object(_launch, "_runnable", record),
        mock.patch.object(_dispatch, "_kernels_of", lambda _: CpuKernels(isa)),
    ):
        dtype = torch.bfloat16 if qk_dtype == "int4" else torch.float32
        mask = torch.ones(32, dtype=dtype) if qk_dtype == "int4" else None
        tritonark.sageattn(*oracle.random_qkv(queries, 32, dtype=dtype), qk_dtype=qk_dtype, attn_mask=mask)
    return kernels


@pytest.mark.parametrize("name", list(_isa.LEVELS))
@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_a_level_uses_its_own_instructions_and_no_later_ones(name, qk_dtype):
    int8, int4, forbidden = INSTRUCTIONS[name]
    kernels = compiled_kernels(name, qk_dtype, 32) | compiled_kernels(name, qk_dtype, 1)
    assert set(kernels) == {"_smoothing", "_quantize", "_prefill", "_decode"}
    for pattern in int8 if qk_dtype == "int8" else int4:
        assert re.search(pattern, kernels["_prefill"]["asm"]), pattern
    for kernel, code in kernels.items():
        assert not re.findall(forbidden, code["asm"], re.MULTILINE), kernel
        assert not re.findall(r"call\w*\s+(tritonark_|__)\w+", code["asm"]), f"{kernel} calls a helper function"


def test_no_tile_instruction_is_dropped_on_the_way_to_machine_code():
    code = compiled_kernels("amx", "int8", 32)["_prefill"]
    for instruction in ("tileloadd", "tilestored", "tilezero", "tdpbusd", "tdpbf16ps"):
        calls = re.findall(rf"call .*@tritonark_{instruction}_", code["llir"])
        assert len(re.findall(rf"^\s+{instruction}\s", code["asm"], re.MULTILINE)) >= len(calls) >= 4
