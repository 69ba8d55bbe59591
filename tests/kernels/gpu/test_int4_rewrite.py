"""The renaming of int8 matrix instructions, and the count that guards it."""

import pytest
import torch
from triton.backends.compiler import GPUTarget

import tritonark
from tests import devices
from tests.kernels.gpu.calls import MORE_CALLS
from tests.kernels.gpu.models import GPUS, pretending
from tritonark.kernels.gpu._int4_mma import VENDORS, Int4MmaError, Renaming, expected_instructions, renamed

pytestmark = pytest.mark.cpu_only

A, B = "<8 x i16> %32", "<8 x i32> %51"
OPENCL = "@_Z36intel_sub_group_{0}_{0}_matrix_mad_k{1}Dv8_sDv8_iS0_"
SPIRV = "@_Z45__spirv_SubgroupMatrixMultiplyAccumulateINTELiDv8_sDv8_i"
GENISA = "@llvm.genx.GenISA.sub.group.dpas.{0}.{0}.v8i16.v8i32"
PTX = "\tmma.sync.aligned.m16n8k{}.row.col.{} {{ %r3, %r4, %r5, %r6 }}, {{ %r8, %r9, %r10, %r11 }}, {{ %r32, %r51 }};"


def call(element, function, *arguments):
    return f"  %574 = call spir_func <8 x {element}> {function}({', '.join(arguments)}) #9"


def genisa(element, precision):
    name, flags = GENISA.format("v8i32" if element == "i32" else "v8f32"), [f"i32 {precision}"] * 2
    return call(element, name, f"<8 x {element}> %4", A, B, *flags, "i32 8", "i32 8", "i1 false")


# Each lowering's vendor, its int8 instruction, the 4-bit one, and a float16 one. The first and last are as Triton
# writes them for `prefill`. The other two follow the source of Intel's backend: no release on PyPI writes them.
LOWERINGS = {
    "triton-xpu 3.3": (
        "xpu",
        call("i32", OPENCL.format("i8", 32), A, B, "<8 x i32> zeroinitializer"),
        call("i32", OPENCL.format("i4", 64), A, B, "<8 x i32> zeroinitializer"),
        call("float", "@_Z38intel_sub_group_f16_f16_matrix_mad_k16Dv8_sDv8_iDv8_f", A, B, "<8 x float> %4"),
    ),
    "triton-xpu 3.7.2": (
        "xpu",
        call("i32", f"{SPIRV}S0_i", "i32 32", A, B, "<8 x i32> zeroinitializer", "i32 51"),
        call("i32", f"{SPIRV}S0_i", "i32 64", A, B, "<8 x i32> zeroinitializer", "i32 195"),
        call("float", f"{SPIRV}Dv8_fi", "i32 16", A, B, "<8 x float> %4", "i32 3072"),
    ),
    "long-term-support drivers": ("xpu", genisa("i32", 4), genisa("i32", 5), genisa("float", 12)),
    "PTX": (
        "cuda",
        PTX.format(32, "satfinite.s32.s8.s8.s32"),
        PTX.format(64, "satfinite.s32.s4.s4.s32"),
        PTX.format(16, "f32.f16.f16.f32"),
    ),
}


@pytest.mark.parametrize(("vendor", "int8", "int4", "floats"), LOWERINGS.values(), ids=LOWERINGS)
def test_int8_instructions_are_renamed_and_counted(vendor, int8, int4, floats):
    text, vendor = f"{int8}\n{floats}\n{int8}", VENDORS[vendor]
    assert renamed(text, 2, vendor) == f"{int4}\n{floats}\n{int4}"
    for expected in (1, 3):
        with pytest.raises(Int4MmaError, match=f"wrote 2 known int8 instructions where {expected} were due"):
            renamed(text, expected, vendor)
    with pytest.raises(Int4MmaError, match="wrote 0 known"):
        renamed(floats, 0, vendor)


def test_a_declaration_is_renamed_and_not_counted():
    declaration = f"declare spir_func <8 x i32> {OPENCL}(<8 x i16>, <8 x i32>, <8 x i32>) local_unnamed_addr #1\n"
    _, int8, int4, _ = LOWERINGS["triton-xpu 3.3"]
    assert renamed(declaration.format("i8", 32) + int8, 1, VENDORS["xpu"]) == declaration.format("i4", 64) + int4


def test_an_instruction_with_other_flags_is_not_taken_for_a_known_one():
    _, int8, *_ = LOWERINGS["triton-xpu 3.7.2"]
    with pytest.raises(Int4MmaError, match="wrote 1 known int8 instructions where 2 were due"):
        renamed(f"{int8}\n{int8.replace('i32 51)', 'i32 50)')}", 2, VENDORS["xpu"])


def dot(rows, depth, columns, operand="i8", result="i32"):
    a, b = (f"#ttg.dot_op<{{opIdx = {index}, parent = #mma1, kWidth = 4}}>" for index in range(2))
    operands = f"tensor<{rows}x{depth}x{operand}, {a}> * tensor<{depth}x{columns}x{operand}, {b}>"
    return f"%3 = tt.dot %1, %2, %cst : {operands} -> tensor<{rows}x{columns}x{result}, #mma1> loc(#loc)\n"


@pytest.mark.parametrize(
    ("vendor", "warps", "shapes", "expected"),
    [
        ("xpu", [32, 1], [(256, 32, 32)] * 4, 8),
        ("xpu", [32, 1], [(256, 64, 16), (256, 64, 32)], 6),
        ("xpu", [8, 4], [(16, 32, 32)], 1),  # more warps than tiles
        ("cuda", [8, 1], [(128, 32, 64)] * 2, 16),
        ("cuda", [2, 2], [(64, 64, 32)], 8),
    ],
)
def test_the_count_follows_shapes_and_warps(vendor, warps, shapes, expected):
    layouts = f"#mma = #x.dpas<{{warpsPerCTA = [1, 1]}}>\n#mma1 = #x.dpas<{{warpsPerCTA = {warps}}}>\n"
    dots = "".join(dot(*shape) + dot(*shape, "f16", "f32") for shape in shapes)
    assert expected_instructions(layouts + dots, VENDORS[vendor]) == expected
    with pytest.raises(Int4MmaError, match="names no warps"):
        expected_instructions(dots, VENDORS[vendor])


@pytest.mark.filterwarnings("ignore:Unknown Triton type")  # fbtriton, of a launcher that is not used
def test_a_rewrite_that_misses_an_instruction_unpacks_and_warns_once(monkeypatch):
    """The kernel is compiled for Ampere, and its first instruction is left as it was."""
    [(pattern, replacement)] = VENDORS["cuda"].renamings
    matches = []

    def all_but_the_first(match):
        matches.append(match)
        return match.expand(replacement) if len(matches) > 1 else match[0]

    monkeypatch.setitem(VENDORS, "cuda", VENDORS["cuda"]._replace(renamings=(Renaming(pattern, all_but_the_first),)))
    prefills = []

    def launch(variant, _programs, arguments, _memories):
        if variant.options.int4_mma:
            variant.compile(variant.source(arguments), GPUTarget("cuda", 80, 32))
        if variant.function.__name__ == "prefill":
            prefills.append(not variant.meta.nibbles.value)

    with pretending(GPUS["sm_80"], launch, computes=True), pytest.warns(RuntimeWarning) as warned:
        MORE_CALLS["S4, D=64"]()
        tritonark.sageattn(*torch.zeros(3, 1, 1, 256, 128, dtype=torch.float16), qk_dtype="int4")
        form = devices.kernels().int4_form()
    [message] = [str(each.message) for each in warned if each.category is RuntimeWarning]
    assert prefills == [True, True]
    assert all("wrote 15 known int8 instructions where 16 were due" in text for text in (message, form))
