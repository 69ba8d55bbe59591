"""Compiles the GPU kernels with no GPU, and prints what each one needs, as a Markdown table or as JSON lines.

Run it through `make xpu-report`, or with another Triton first on the path. For Battlemage the table has a row for each
main loop, if Intel's `ocloc` and `iga64` are on the path: see xe2.py.
"""

import argparse
import json
import re
from pathlib import Path

from triton.backends.compiler import GPUTarget

from bench.measure import print_row
from tests.kernels.gpu import battlemage, xe2
from tests.kernels.gpu.calls import CALLS, CANDIDATES, MORE_CALLS
from tests.kernels.gpu.hazards import overwritten_operands
from tests.kernels.gpu.models import GPUS, pretending
from tritonark.kernels.gpu._runners import has_known_parameters

INTEL_CALLS = {
    "dpas": "matrix_mad|MatrixMultiplyAccumulate",
    "int4": r"i4_i4_matrix_mad|MatrixMultiplyAccumulate\w*\(i32 64",
    "block reads": "2d_block_read|2DBlockRead|2DBlockLoad",
    "prefetches": "2d_block_prefetch|2DBlockPrefetch",
}
LOOP_COLUMNS = ("instructions", "DPAS", "others per DPAS", "modelled cycles")


def variants(gpu, calls):
    """Each call's name with each variant that it launches, and the arguments."""
    for name, call in calls.items():
        launched = {}
        if gpu.fp8 or name != "FP8":
            with pretending(gpu, lambda variant, _, arguments, __, own=launched: own.setdefault(variant, arguments)):
                call()
        yield from ((name, variant, arguments) for variant, arguments in launched.items())


def intel_facts(kernel):
    ttgir, llir = kernel.asm["ttgir"], kernel.asm["llir"]
    dots = re.findall(r"tt\.dot .*-> tensor<.*?, (#\w+)>", ttgir)
    on_matrix_units = sum(bool(re.search(rf"(?m)^{layout} = #\w+\.dpas", ttgir)) for layout in dots)
    counts = {name: len(re.findall(f"call .*(?:{pattern})", llir)) for name, pattern in INTEL_CALLS.items()}
    return {"dots": len(dots), "on matrix units": on_matrix_units, **counts}


def nvidia_facts(kernel, arguments):
    ptx = kernel.asm["ptx"]
    return {
        "dots": kernel.asm["ttir"].count("tt.dot "),
        "mma": len(re.findall(r"mma\.sync|wgmma\.mma_async", ptx)),
        "int4": len(re.findall(r"mma\.sync.*\.s4\.s4", ptx)),
        "overwritten": overwritten_operands(kernel.asm["cubin"]) if "wgmma" in ptx else 0,
        "native launch": has_known_parameters(kernel, arguments),
    }


def loop_cells(loop):
    dpas = " + ".join(f"{count} {kind}" for kind, count in loop.dpas.items())
    ratio = f"{loop.others.total() / loop.dpas.total():.1f}" if dpas else ""
    return dict(zip(LOOP_COLUMNS, (loop.instructions, dpas, ratio, loop.cycles), strict=True))


def machine_code_rows(kernel, variant):
    """One for each loop that holds a DPAS, or else for the longest."""
    if not xe2.has_tools():
        return [dict.fromkeys(("spilled", *LOOP_COLUMNS), "no ocloc")]
    assembly, spilled = xe2.disassembled(kernel.kernel, kernel.name, variant.options.registers > 128)
    loops = xe2.inner_loops(assembly)
    main = [loop for loop in loops if loop.dpas] or sorted(loops, key=lambda loop: loop.instructions)[-1:]
    return [{"spilled": spilled, **row} for row in [*map(loop_cells, main)] or [dict.fromkeys(LOOP_COLUMNS, "")]]


def rows_of(gpu, calls, as_json, dump):
    """A variant that several calls launch has rows under the first, unless it has a dot."""
    seen, target = set(), battlemage.TARGET if gpu.intel else GPUTarget("cuda", gpu.capability, 32)
    for name, variant, arguments in variants(gpu, calls):
        kernel = variant.compile(variant.source(arguments), target)
        if dump:
            dump.joinpath(f"{name}.{kernel.name}.spv").write_bytes(kernel.kernel)
        facts = intel_facts(kernel) if gpu.intel else nvidia_facts(kernel, arguments)
        if kernel.hash in seen and not facts["dots"]:
            continue
        seen.add(kernel.hash)
        options = variant.options
        row = {"call": name, "kernel": kernel.name, "warps": options.warps, "shared": kernel.metadata.shared}
        if as_json or not gpu.intel:
            yield {**row, "stages": options.stages, **facts}
        else:
            yield from ({**row, **more} for more in machine_code_rows(kernel, variant))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("--all", action="store_true", help="add the rarer variants")
    parser.add_argument("--candidates", action="store_true", help="compile what the tuner tries instead")
    parser.add_argument("--only", nargs="+", metavar="CALL", help="compile these calls alone")
    parser.add_argument("--json", action="store_true", help="and skip the machine code")
    parser.add_argument("--dump", type=Path, help="a folder for Battlemage's SPIR-V, as CALL.KERNEL.spv")
    options = parser.parse_args()
    gpu, calls = GPUS[options.gpu], CANDIDATES if options.candidates else CALLS | MORE_CALLS if options.all else CALLS
    if unknown := set(options.only or ()) - set(calls):
        parser.error(f"no call is named {min(unknown)!r}; there are {'; '.join(calls)}")
    if options.dump and not gpu.intel:
        parser.error("--dump is for bmg")
    if gpu.intel:
        battlemage.install()
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
    calls = {name: calls[name] for name in options.only or calls}
    for count, row in enumerate(rows_of(gpu, calls, options.json, options.dump)):
        if options.json:
            print(json.dumps(row))
            continue
        if not count:
            print_row(*row, header=True)
        print_row(*row.values())


if __name__ == "__main__":
    main()
