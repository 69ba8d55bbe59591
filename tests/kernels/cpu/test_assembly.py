"""The machine code of every x86 level, which any x86 host can compile and read without running it."""

import dataclasses
import hashlib
import json
import platform
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

import tritonark
from tests.attention import oracle
from tests.launches import new_plans
from tritonark.backends import _isa
from tritonark.kernels import _interface

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only an x86 Triton generates x86 code")

AVX512 = r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)"
BFLOAT16_AND_AMX = r"vdpbf16ps|vcvtne\w*bf16|%tmm"
# What the INT8 kernel must use, what the INT4 kernel must use, and what no kernel may use.
INSTRUCTIONS = {
    "portable": (["mulps"], ["mulps"], r"^\s+(v|pshufb|pmaddubsw|pblend|pmov[sz]x|pmulld|roundps|s[ah][lr]x)"),
    "avx2": ([r"vpmaddwd.*%ymm", "vfmadd"], [r"vpmaddubsw.*%ymm"], f"vpdp|{AVX512}|{BFLOAT16_AND_AMX}"),
    "avx_vnni": ([r"\{vex\}\s+vpdpbusd.*%ymm", "vpdpwssd"],) * 2 + (rf"^\s+vpdp|{AVX512}|{BFLOAT16_AND_AMX}",),
    "avx512bw": ([r"vpmaddwd.*%zmm"], [r"vpmaddubsw.*%zmm"], f"vpdp|vpermb|{BFLOAT16_AND_AMX}"),
    "avx512_vnni": ([r"vpdpbusd.*%zmm", r"vpdpwssd.*%zmm"],) * 2 + (f"vpermb|{BFLOAT16_AND_AMX}",),
    "avx512_bf16": ([r"vpdpbusd.*%zmm", r"vdpbf16ps.*%zmm"],) * 2 + ("vpermb|%tmm",),
    "amx": (["ldtilecfg", "tdpbusd", "tdpbf16ps", "tilerelease"],) * 2 + ("vpermb|fp16ps",),
}


def compiled_kernels(level, call):
    """What a call would launch, by name."""
    from tritonark.kernels.cpu import _launch
    from tritonark.kernels.cpu._backend import CpuKernels

    kernels, isa = {}, dataclasses.replace(_isa.LEVELS[level])  # a copy, for which nothing is loaded yet

    def record(source, isa):
        kernels[source.name] = code_of(source, isa)
        return 0

    with (
        new_plans(),
        mock.patch.object(_launch, "entry_of", record),
        mock.patch.object(_launch._Runner, "start"),
        mock.patch.object(_interface, "_kernels_of", lambda _: CpuKernels(isa)),
    ):
        call()
    return kernels


def code_of(source, isa):
    """The product keeps only the library, so this keeps the text."""
    from triton.runtime.cache import get_cache_manager

    from tritonark.kernels.cpu import _compiler

    cache = get_cache_manager(hashlib.sha256(_compiler.cache_key(source, isa).encode()).hexdigest())
    if not cache.get_file("code.json"):
        code = _compiler.compile_kernel(source, isa)
        cache.put(code.pop("so"), "tritonark.so")
        cache.put(json.dumps(code), "code.json")
    return json.loads(Path(cache.get_file("code.json")).read_bytes())


def attention_kernels(level, qk_dtype, queries):
    dtype = torch.bfloat16 if qk_dtype == "int4" else torch.float32
    mask = torch.ones(32, dtype=dtype) if qk_dtype == "int4" else None
    qkv = oracle.random_qkv(queries, 32, dtype=dtype)
    return compiled_kernels(level, lambda: tritonark.sageattn(*qkv, qk_dtype=qk_dtype, attn_mask=mask))


def moe_kernels(level, act_dtype):
    x = torch.zeros(40, 32).bfloat16()
    weights = [tritonark.Int4Weight.quantize(torch.zeros(1, rows, 32)) for rows in (64, 32)]
    routing = x[:, :1], x[:, :1].long()
    return compiled_kernels(level, lambda: tritonark.fused_moe(x, *weights, *routing, act_dtype=act_dtype))


def assert_confined(kernels, level):
    for kernel, code in kernels.items():
        assert not re.findall(INSTRUCTIONS[level][2], code["asm"], re.MULTILINE), kernel
        helpers = set(re.findall(r"call\w*\s+((?:tritonark_|__)\w+)", code["asm"]))
        assert helpers <= ({"__extendhfsf2", "__truncsfhf2"} if level == "portable" else set()), kernel


@pytest.mark.parametrize("name", list(_isa.LEVELS))
@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_a_level_uses_its_own_instructions_and_no_later_ones(name, qk_dtype):
    int8, int4, _ = INSTRUCTIONS[name]
    kernels = attention_kernels(name, qk_dtype, 32) | attention_kernels(name, qk_dtype, 1)
    assert set(kernels) == {"_smoothing", "_quantize", "_prefill", "_decode"}
    for pattern in int8 if qk_dtype == "int8" else int4:
        assert re.search(pattern, kernels["_prefill"]["asm"]), pattern
    assert_confined(kernels, name)


@pytest.mark.parametrize("name", list(_isa.LEVELS))
@pytest.mark.parametrize("act_dtype", [None, "int8"])
def test_so_do_the_linear_and_moe_kernels(name, act_dtype):
    kernels, isa = moe_kernels(name, act_dtype), _isa.LEVELS[name]
    assert set(kernels) == {"_route", "gemm", "_combine"}
    if act_dtype:
        wanted = ["tdpbssd", "vpdpbusd"] if isa.amx else INSTRUCTIONS[name][1][:1]
    else:
        wanted = ["vdpbf16ps", *["tdpbf16ps"] * isa.amx] if isa.bf16 else ["vfmadd" if isa.features else "mulps"]
    for pattern in [*wanted, "prefetch"]:
        assert re.search(pattern, kernels["gemm"]["asm"]), pattern
    assert_confined(kernels, name)


@pytest.mark.parametrize(("name", "floats"), [("avx512_bf16", "vdpbf16ps|vpdpwssd"), ("amx", "tdpbf16ps|vpdpwssd")])
def test_int8_pv_leaves_only_products_of_bytes(name, floats):
    kernels = compiled_kernels(name, lambda: tritonark.sageattn(*oracle.random_qkv(32, 32), pv_dtype="int8"))
    assert re.search("[vt]p?dpb[us]{2}d", kernels["_prefill"]["asm"]) and not re.search(
        floats, kernels["_prefill"]["asm"]
    )
    assert_confined(kernels, name)


def assert_tile_instructions_kept(code, *products):
    for instruction in ("tileloadd", "tilestored", "tilezero", *products):
        calls = re.findall(rf"call .*@tritonark_{instruction}_", code["llir"])
        assert len(re.findall(rf"^\s+{instruction}\s", code["asm"], re.MULTILINE)) >= len(calls) >= 4


def test_no_tile_instruction_is_dropped_on_the_way_to_machine_code():
    assert_tile_instructions_kept(attention_kernels("amx", "int8", 32)["_prefill"], "tdpbusd", "tdpbf16ps")
    assert_tile_instructions_kept(moe_kernels("amx", "int8")["gemm"], "tdpbssd")


def test_a_wait_gives_its_core_away():
    """Externs are declared free of side effects, so this call could be dropped."""
    assembly = moe_kernels("avx2", None)["gemm"]["asm"]
    assert "sched_yield" in assembly
