"""Compiles a kernel for one instruction-set level with Triton's CPU backend.

The stock backend always targets the host, keys its cache on the architecture alone and cannot name an instruction.
The subclass here fixes those three things. It answers to a target name of its own, so the process's other Triton
kernels, on the CPU or a GPU, compile as they would without it.
"""

from __future__ import annotations

import functools
import hashlib
import platform
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import cpu, ir
from triton.backends import Backend, backends
from triton.backends.compiler import GPUTarget
from triton.backends.cpu.compiler import CPUBackend
from triton.backends.cpu.driver import CPUDriver
from triton.compiler import ASTSource, CompiledKernel

from tritonark.backends._isa import LEVELS, Isa
from tritonark.kernels._space import source_digest
from tritonark.kernels.cpu._instructions import DEFINITIONS, ORDERED

_TARGET = "tritonark"
_IS_X86 = platform.machine() == "x86_64"


@functools.cache
def host_features() -> frozenset[str]:
    """What this CPU and operating system can run. Asks Linux for leave to use AMX, where there is any."""
    features = frozenset(cpu.llvm.get_cpu_features())
    return features - {"amx-tile"} if "amx-tile" in features and not cpu.enable_amx() else features


def host_name() -> str:
    """LLVM's name for this CPU's core, such as "znver4"."""
    return str(cpu.llvm.get_cpu_name())


@functools.cache
def _source_digest() -> str:
    """Covers what Triton's own cache key cannot see: instruction definitions, tuple layouts, level features."""
    levels = repr([(level.lanes, sorted(level.features)) for level in LEVELS.values()])
    return hashlib.sha256((source_digest(Path(__file__).parent) + levels).encode()).hexdigest()


def _declare_ordered(module: ir.module) -> ir.module:
    """Triton declares any extern that it meets as free of side effects, so these must be declared before it does."""
    text = str(module)
    used = [symbol for symbol in ORDERED if f'"{symbol}"' in text]
    if not used:
        return module
    loads_func_dialect = ir.pass_manager(module.context)
    cpu.passes.ttcpuir.add_math_to_libm(loads_func_dialect)
    loads_func_dialect.run(ir.builder(module.context).create_module(), "load dialects")
    operand = "vector<1xi64>"
    declarations = "".join(f"func.func private @{symbol}({operand}, {operand}) -> {operand}\n" for symbol in used)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".mlir") as file:
        file.write(re.sub(r"^module .*\n", lambda line: line[0] + declarations, text, count=1, flags=re.MULTILINE))
        file.flush()
        declared = ir.parse_mlir_module(file.name, module.context)
    declared.context = module.context
    return declared


def define_instructions(llvm_ir: str) -> str:
    return re.sub(r"^declare .*@(tritonark_\w+)\(.*$", lambda m: DEFINITIONS[m[1]], llvm_ir, flags=re.MULTILINE)


def lowering_features(isa: Isa) -> set[str]:
    """What Triton's own passes may count on, such as the width of library math functions."""
    return {"sse", *isa.features}


def confine(llvm_ir: str, isa: Isa) -> str:
    """Limits each function of a module to the features of `isa`."""
    if not _IS_X86:
        return llvm_ir
    features = ",".join(f"+{feature}" for feature in sorted(isa.features))
    # Without a frame pointer LLVM cannot align the stack, and spilled vectors straddle cache lines.
    attributes = (
        f'"target-cpu"="x86-64" "target-features"="{features}" "tune-cpu"="generic" "frame-pointer"="all" '
        f'"prefer-vector-width"="{32 * isa.lanes}"'
    )
    return re.sub(r"^(define .*?)((?: !dbg !\d+)? \{)$", rf"\1 {attributes}\2", llvm_ir, flags=re.MULTILINE)


class _LevelBackend(CPUBackend):
    @staticmethod
    def supports_target(target: GPUTarget) -> bool:
        return bool(target.backend == _TARGET)

    def __init__(self, target: GPUTarget) -> None:
        super().__init__(target)
        self.isa = LEVELS[target.arch]
        if _IS_X86:
            self.cpu_features = lowering_features(self.isa)

    def make_llir(self, src: ir.module, metadata: dict[str, Any], options: Any) -> str:
        return str(super().make_llir(_declare_ordered(src), metadata, options))

    def make_asm(self, src: str, metadata: dict[str, Any], options: Any) -> str:
        return str(super().make_asm(confine(define_instructions(src), self.isa), metadata, options))

    def hash(self) -> str:
        machine = "x86_64" if _IS_X86 else f"{host_name()}-{sorted(host_features())}"
        return f"{machine}-{self.isa.name}-{_source_digest()}"


class _NeverActive(CPUDriver):
    @staticmethod
    def is_active() -> bool:
        return False


backends[_TARGET] = Backend(_LevelBackend, _NeverActive)


def compile_kernel(
    function: triton.JITFunction, types: Mapping[str, Any], constants: Mapping[str, Any], isa: Isa
) -> CompiledKernel:
    """Compiles `function`, or takes it from Triton's cache. Any level compiles on any x86 host."""
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    # Naming a vector library switches on the pass that lowers extern calls, which the instructions are.
    options = {"vec_lib": "libsleef", "enable_fast_math": True}
    source = ASTSource(function, signature, dict(constants))
    return triton.compile(source, target=GPUTarget(_TARGET, isa.name, 0), options=options)
