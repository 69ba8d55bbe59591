"""Compiles a kernel for one instruction-set level with the passes of Triton's CPU backend.

The stock backend always targets the host, keys its cache on the architecture alone and cannot name an instruction.
`triton.compile` also hashes Triton's whole library in every process, and each signature needs a C++ launcher. So this
runs the passes itself, on a subclass that Triton never hears of. The process's other kernels compile as before.
"""

from __future__ import annotations

import ctypes
import functools
import platform
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import triton
from triton._C.libtriton import cpu, get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget
from triton.backends.cpu.compiler import CPUBackend
from triton.compiler import ASTSource

from tritonark.backends._cpu import host_features, host_name
from tritonark.backends._install import fbtriton_identity
from tritonark.backends._isa import LEVELS, Isa
from tritonark.backends._libraries import cached_library
from tritonark.kernels._plan import leaves
from tritonark.kernels.cpu._instructions import DEFINITIONS, ORDERED

_ENTRY = "tritonark_entry"
_LLVM_TYPES = {"i64": "i64", "fp32": "float"}  # all others are pointers
_IS_X86 = platform.machine() == "x86_64"


@functools.cache
def _toolchain() -> str:
    """What a kernel's own hash cannot see. On x86 the code depends on the level, and not on the host."""
    return f"{fbtriton_identity()} " + ("x86_64" if _IS_X86 else f"{host_name()}-{sorted(host_features())}")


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
    features += ",+fast-dpwssd" * isa.vnni  # or LLVM splits most of them into a multiply and an add
    # Without a frame pointer LLVM cannot align the stack, and spilled vectors straddle cache lines.
    attributes = (
        f'"target-cpu"="x86-64" "target-features"="{features}" "tune-cpu"="generic" "frame-pointer"="all" '
        f'"prefer-vector-width"="{32 * isa.lanes}"'
    )
    return re.sub(r"^(define .*?)((?: !dbg !\d+)? \{)$", rf"\1 {attributes}\2", llvm_ir, flags=re.MULTILINE)


class _LevelBackend(CPUBackend):
    def __init__(self, target: GPUTarget) -> None:
        super().__init__(target)
        self.isa = LEVELS[target.arch]
        if _IS_X86:
            self.cpu_features = lowering_features(self.isa)


def _with_entry(llvm_ir: str, name: str, types: Sequence[str]) -> str:
    """Adds the function that _runner.c calls. It takes the kernel's arguments from one block of 64-bit words."""
    kinds = [_LLVM_TYPES.get(each, "ptr") for each in types]
    loads = [
        f"%at{i} = getelementptr i64, ptr %block, i64 {i}\n%argument{i} = load {kind}, ptr %at{i}"
        for i, kind in enumerate(kinds)
    ]
    arguments = ", ".join(f"{kind} %argument{i}" for i, kind in enumerate(kinds))
    call = f"call void @{name}({arguments}, i32 %program, i32 0, i32 0, i32 %programs, i32 1, i32 1)"
    # Without a stated alignment, LLVM writes a directive that older assemblers lack.
    signature = f"define void @{_ENTRY}(ptr %block, i32 %program, i32 %programs) align 16 {{"
    entry = [signature, *loads, call, "ret void", "}\n"]
    return "\n".join([llvm_ir.replace(f"define void @{name}(", f"define internal void @{name}("), *entry])


def _backend_for(isa: Isa) -> tuple[_LevelBackend, Any]:
    """With its options. Naming a vector library switches on the pass that lowers extern calls, as instructions are."""
    backend = _LevelBackend(GPUTarget("cpu", isa.name, 0))
    return backend, backend.parse_options({"vec_lib": "libsleef", "enable_fast_math": True})


def traced(source: ASTSource, isa: Isa) -> ir.module:
    """Triton's IR, with every call inlined."""
    (backend, options), context = _backend_for(isa), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    module = source.make_ir(
        backend.target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
    )
    return backend.make_ttir(module, {}, options)


def lowered(module: ir.module, source: ASTSource, isa: Isa) -> dict[str, Any]:
    """The "llir", the "asm", and the shared library, "so", of what `traced` gave."""
    backend, options = _backend_for(isa)
    metadata = dict(vars(options))
    for lower in (backend.make_ttcir, backend.make_tttcir):
        module = lower(module, metadata, options)
    llvm_ir = backend.make_llir(_declare_ordered(module), metadata, options)
    types = [each for each in leaves(tuple(source.signature.values())) if each != "constexpr"]
    whole = _with_entry(define_instructions(llvm_ir), metadata["name"], types)
    assembly = backend.make_asm(confine(whole, isa), metadata, options)
    return {"llir": llvm_ir, "asm": assembly, "so": backend.make_so(assembly, metadata, options)}


def compile_kernel(source: ASTSource, isa: Isa) -> dict[str, Any]:
    """Any level compiles on any x86 host."""
    return lowered(traced(source, isa), source, isa)


@functools.cache
def _math_library() -> ctypes.CDLL:
    """A cached kernel seeks this in the environment that compiled it, which may be gone, unless it is loaded."""
    return ctypes.CDLL(str(Path(triton.__file__).parent / "_C" / "libsleef.so"))


def cache_key(source: ASTSource, isa: Isa) -> str:
    return f"{_toolchain()} {isa.name} {source.hash()} {sorted(get_cache_invalidating_env_vars().items())}"


def entry_of(source: ASTSource, isa: Isa) -> int:
    """The address of the compiled kernel's entry, which stays loaded. It is kept in Triton's cache."""
    _math_library()
    library = cached_library(cache_key(source, isa), lambda: compile_kernel(source, isa)["so"])
    return ctypes.cast(getattr(library, _ENTRY), ctypes.c_void_p).value or 0
