"""Single machine instructions that Triton's CPU backend does not emit by itself.

The backend lowers an extern elementwise op to a function call. The compiler adds the LLVM definitions below just
before code generation, and each call is inlined to its one instruction. Operands are vectors of 32-bit words, which
may hold four bytes or two 16-bit values. Every use has a plain-Triton twin for levels that lack the instruction.
"""

import triton
import triton.language as tl
from triton.language import core

DEFINITIONS: dict[str, str] = {}  # symbol -> LLVM function
ORDERED: list[str] = []  # symbols whose calls must be neither merged nor moved


def _define(name: str, result: str, operands: list[str], body: str) -> None:
    parameters = ", ".join(f"{kind} %{letter}" for kind, letter in zip(operands, "abc", strict=False))
    symbol = f"tritonark_{name}"
    DEFINITIONS[symbol] = f"define internal {result} @{symbol}({parameters}) alwaysinline {{\n{body}\n}}"


def _define_on_words(name: str, lanes: int, operation: str, result: str, *operands: str) -> None:
    """Defines `name` on vectors of words, as an LLVM `operation` that sees them as vectors of the given scalars."""

    def vector(scalar: str) -> str:
        bits = {"i8": 8, "i16": 16, "bfloat": 16, "i32": 32, "float": 32}[scalar]
        return f"<{lanes * 32 // bits} x {scalar}>"

    words = vector("i32")
    views = {letter: vector(scalar) for letter, scalar in zip("abc", operands, strict=False)}
    lines = [f"%{letter}.view = bitcast {words} %{letter} to {view}" for letter, view in views.items()]
    if operation.startswith("llvm."):
        arguments = ", ".join(f"{view} %{letter}.view" for letter, view in views.items())
        lines.append(f"%result = call {vector(result)} @{operation}({arguments})")
    else:
        lines.append(f"%result = {operation} {vector(result)} %a.view, %b.view")
    lines += [f"%words = bitcast {vector(result)} %result to {words}", f"ret {words} %words"]
    _define(f"{name}_{lanes}", words, [words] * len(operands), "\n".join(lines))


def _define_effect(name: str, call: str, ordered: bool = True, result: str = "void") -> None:
    """Defines an instruction whose result, if any, is dropped. `call` may use %address and the integer %number."""
    body = f"""
%integer = extractelement <1 x i64> %a, i32 0
%address = inttoptr i64 %integer to ptr
%number = extractelement <1 x i64> %b, i32 0
call {result} @{call}
ret <1 x i64> %a"""
    _define(name, "<1 x i64>", ["<1 x i64>"] * 2, body)
    if ordered:
        ORDERED.append(f"tritonark_{name}")


for _lanes, _maddubs, _madd, _shuffle in (
    (8, "avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.pshuf.b"),
    (16, "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.pshuf.b.512"),
):
    _define_on_words("vpshufb", _lanes, f"llvm.x86.{_shuffle}", "i8", "i8", "i8")  # tables of 16, and indices
    _define_on_words("vpdpbusd", _lanes, f"llvm.x86.avx512.vpdpbusd.{32 * _lanes}", "i32", "i32", "i8", "i8")
    _define_on_words("vpmaddubsw", _lanes, f"llvm.x86.{_maddubs}", "i16", "i8", "i8")
    _define_on_words("vpmaddwd", _lanes, f"llvm.x86.{_madd}", "i32", "i16", "i16")
    _define_on_words("vpaddw", _lanes, "add", "i16", "i16", "i16")
_define_on_words("vdpbf16ps", 16, "llvm.x86.avx512bf16.dpbf16ps.512", "float", "float", "bfloat", "bfloat")
_define_on_words("vcvtne2ps2bf16", 16, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", "bfloat", "float", "float")
_define_on_words("vpermw", 16, "llvm.x86.avx512.permvar.hi.512", "i16", "i16", "i16")  # a table, and its indices
_define_on_words("vpermd", 16, "llvm.x86.avx512.permvar.si.512", "i32", "i32", "i32")
_ZIP = ", ".join(f"i32 {i // 2 + i % 2 * 16}" for i in range(32))  # interleaves a register's two halves
_define(
    "vpermw_zip_16",
    "<16 x i32>",
    ["<16 x i32>"],
    f"""
%shorts = bitcast <16 x i32> %a to <32 x i16>
%zipped = shufflevector <32 x i16> %shorts, <32 x i16> poison, <32 x i32> <{_ZIP}>
%words = bitcast <32 x i16> %zipped to <16 x i32>
ret <16 x i32> %words""",
)

_define_effect("prefetch", "llvm.prefetch.p0(ptr %address, i32 0, i32 2, i32 1)", ordered=False)  # for reading, into L2

# Not an instruction, but the C library's way to let another thread have this core.
_define_effect("yield", "sched_yield()", result="i32")
DEFINITIONS["tritonark_yield"] += "\ndeclare i32 @sched_yield()"

# AMX names its tile registers in the instruction, so each use is a definition: 0-3 sums, 4-5 rows, 6-7 columns.
_define_effect("ldtilecfg", "llvm.x86.ldtilecfg(ptr %address)")
_define_effect("tilerelease", "llvm.x86.tilerelease()")
for _tile in range(8):
    _define_effect(f"tileloadd_{_tile}", f"llvm.x86.tileloadd64(i8 {_tile}, ptr %address, i64 %number)")
for _tile in range(4):
    _define_effect(f"tilestored_{_tile}", f"llvm.x86.tilestored64(i8 {_tile}, ptr %address, i64 %number)")
    _define_effect(f"tilezero_{_tile}", f"llvm.x86.tilezero(i8 {_tile})")
    for _dot in ("tdpbusd", "tdpbsud", "tdpbssd", "tdpbf16ps"):
        _define_effect(f"{_dot}_{_tile}", f"llvm.x86.{_dot}(i8 {_tile}, i8 {4 + _tile // 2}, i8 {6 + _tile % 2})")


@core.builtin
def instruction(name: tl.constexpr, *words: tl.tensor, _semantic: object = None) -> tl.tensor:
    """The instruction `name` on int32 vectors of one register each."""
    symbol = f"tritonark_{name.value}_{words[0].numel.value}"
    overloads = {(tl.int32,) * len(words): (symbol, tl.int32)}
    return core.extern_elementwise("", "", list(words), overloads, is_pure=True, _semantic=_semantic)


@core.builtin
def _impure_call(name: tl.constexpr, address: tl.tensor, number: tl.tensor, _semantic: object = None) -> tl.tensor:
    overloads = {(tl.int64, tl.int64): (f"tritonark_{core._unwrap_if_constexpr(name)}", tl.int64)}
    return core.extern_elementwise("", "", [address, number], overloads, is_pure=False, _semantic=_semantic)


@triton.jit
def effect(NAME: tl.constexpr, pointer: tl.tensor, number: tl.tensor = 0) -> None:
    """Runs an instruction that has no result. Extern calls take only vectors, hence the one-lane operands."""
    zero = tl.zeros([1], tl.int64)
    _impure_call(NAME, zero + pointer.to(tl.int64), zero + number)
