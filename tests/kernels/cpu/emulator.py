"""Runs the kernels of an instruction-set level that this CPU lacks.

They are compiled as for that level, down to LLVM IR. Then each intrinsic that the CPU may lack becomes a call into
emulator.c, and the rest is lowered for this CPU. That checks the level's layouts and arithmetic, not its machine code.
"""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.launches import new_plans
from tritonark import backends
from tritonark.backends import _isa

_SOURCE = Path(__file__).with_suffix(".c")
_CALL = re.compile(r"call (void|<[^>]*>) @(llvm\.x86\.(?:avx512\w*\.)?(?!avx2)(\w+)[\w.]*)\((.*)\)")


@functools.cache
def _library():
    compiler = os.environ.get("CC") or shutil.which("gcc") or "clang"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([compiler, "-O2", "-shared", "-fPIC", _SOURCE, "-o", f"{folder}/emulator.so"], check=True)
        return ctypes.CDLL(f"{folder}/emulator.so", ctypes.RTLD_GLOBAL)


def tile_work(call):
    """The tile products that an emulated `call` runs, and the bytes that it loads into tiles and stores from them."""
    names = "tile_products", "tile_bytes_loaded", "tile_bytes_stored"
    totals = [ctypes.c_int64.in_dll(_library(), name) for name in names]
    before = [total.value for total in totals]
    call()
    return [total.value - start for total, start in zip(totals, before, strict=True)]


def _wrapper(symbol, result, function, operands):
    """An LLVM function with the intrinsic's signature, which hands everything to `function` through memory."""
    size = 0 if result == "void" else 32 if symbol.endswith(".256") else 64
    parameters = ", ".join(f"{kind} %in{i}" for i, kind in enumerate(operands))
    lines = ["%out = alloca <16 x i32>"]
    for i, kind in enumerate(operands):
        lines += [f"%slot{i} = alloca {kind}", f"store {kind} %in{i}, ptr %slot{i}"]
    slots = "".join(f", ptr %slot{i}" for i in range(len(operands)))
    lines.append(f"call void @emulated_{function}(ptr %out, i32 {size}{slots})")
    lines += ["ret void"] if result == "void" else [f"%result = load {result}, ptr %out", f"ret {result} %result"]
    declaration = f"declare void @emulated_{function}(ptr, i32{', ptr' * len(operands)})"
    return "\n".join(
        [declaration, f"define internal {result} @not.{symbol}({parameters}) noinline align 16 {{", *lines, "}\n"]
    )


def _without_intrinsics(llvm_ir):
    wrappers = {}

    def replace(call):
        result, symbol, function, arguments = call.groups()
        function += "_si" * (".si." in symbol)
        operands = [argument.rpartition(" ")[0] for argument in arguments.split(", ") if argument]
        wrappers[symbol] = _wrapper(symbol, result, function, operands)
        return f"call {result} @not.{symbol}({arguments})"

    return "\n".join([_CALL.sub(replace, llvm_ir), *wrappers.values()])


def _lowered_once(lowered, module, source, isa):
    """Levels often trace a kernel to the same IR, and in emulation that is all that its machine code depends on."""
    from triton.runtime.cache import get_cache_manager

    from tritonark.kernels.cpu import _compiler

    key = f"{_compiler._toolchain()} {source.fn.cache_key} {module}"
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    path = cache.get_file("emulated.so") or cache.put(lowered(module, source, isa)["so"], "emulated.so")
    return {"so": Path(path).read_bytes()}


@contextmanager
def emulating(name):
    from tritonark.backends import _cpu
    from tritonark.kernels.cpu import _compiler

    _library()
    level, host = _isa.LEVELS[name], _isa.usable_levels(_cpu.host_features(), name)[-1]
    confine, features = _compiler.confine, _compiler.lowering_features(host)
    digest = hashlib.sha256(_compiler._toolchain().encode() + Path(__file__).read_bytes()).hexdigest()
    patches = {
        "lowering_features": lambda isa: features,
        "confine": lambda llvm_ir, isa: confine(_without_intrinsics(llvm_ir), host),
        "lowered": functools.partial(_lowered_once, _compiler.lowered),
        "_toolchain": lambda: f"{digest}-{host.name}",
    }
    backends._cpu_backend.cache_clear()
    try:
        with (
            mock.patch.multiple(_compiler, **patches),
            mock.patch.object(_cpu, "host_features", lambda: level.features),
            new_plans(),
        ):
            yield
    finally:
        backends._cpu_backend.cache_clear()
