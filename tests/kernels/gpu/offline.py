"""Compiles the GPU kernels with no GPU, and prints each one's resources as a Markdown table, or as JSON lines.

Run it through `make xpu-report`, or with another Triton first on the path. Spills on Battlemage need Intel's `ocloc`.
"""

import argparse
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

from bench.measure import print_row
from tests.kernels.gpu.calls import CALLS, CANDIDATES, MORE_CALLS
from tests.kernels.gpu.hazards import overwritten_operands
from tests.kernels.gpu.models import GPUS, pretending
from tritonark.kernels.gpu._runners import has_known_parameters

INTEL_CALLS = {
    "dpas": "matrix_mad",
    "block reads": "2d_block_read|2DBlockRead|2DBlockLoad",
    "prefetches": "2d_block_prefetch|2DBlockPrefetch",
}


def spilled_bytes(binary, options):
    if not shutil.which("ocloc"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(binary)
        large = ["-options", "-cl-intel-256-GRF-per-thread"] if "grf_mode" in options else []
        command = ["ocloc", "compile", "-spirv_input", "-file", "kernel.spv", "-device", "bmg-g21", "-o", "kernel.bin"]
        subprocess.run([*command, *large], cwd=folder, check=True, capture_output=True, timeout=300)
        return max(map(int, re.findall(rb"spill_size:\s+(\d+)", Path(folder, "kernel.bin").read_bytes())), default=0)


def for_intel(source, options, spills):
    from tests.kernels.gpu import old_xpu

    kernel = triton.compile(source, target=old_xpu.TARGET, options=old_xpu.translated(options))
    dots = re.findall(r"tt\.dot .*-> tensor<.*?, (#\w+)>", kernel.asm["ttgir"])
    on_matrix_units = sum(bool(re.search(rf"(?m)^{layout} = #\w+\.dpas", kernel.asm["ttgir"])) for layout in dots)
    counts = {
        name: len(re.findall(f"call .*(?:{pattern})", kernel.asm["llir"])) for name, pattern in INTEL_CALLS.items()
    }
    facts = {"shared": kernel.metadata.shared, "dots": len(dots), "on matrix units": on_matrix_units, **counts}
    return {**facts, "spilled": spilled_bytes(kernel.asm["spv"], options) if spills else None}


def for_nvidia(source, options, gpu, arguments):
    kernel = triton.compile(source, target=GPUTarget("cuda", gpu.capability, 32), options=options)
    return {
        "shared": kernel.metadata.shared,
        "dots": kernel.asm["ttir"].count("tt.dot "),
        "mma": len(re.findall(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"])),
        "overwritten": overwritten_operands(kernel.asm["cubin"]) if "wgmma" in kernel.asm["ptx"] else 0,
        "native launch": has_known_parameters(kernel, arguments),
    }


def compiled(gpu, calls, spills):
    """Facts about each kernel variant, the first time that a call launches it."""
    seen, rows = set(), []

    def compile_variant(variant, _programs, arguments, _memories):
        source, options = variant.source(arguments), variant.options.for_compiler(gpu)
        if (key := (source.hash(), variant.options)) not in seen:
            seen.add(key)
            facts = for_intel(source, options, spills) if gpu.intel else for_nvidia(source, options, gpu, arguments)
            rows.append(
                {
                    "kernel": variant.function.__name__,
                    "warps": variant.options.warps,
                    "stages": variant.options.stages,
                    **facts,
                }
            )

    for name, call in calls.items():
        if gpu.fp8 or name != "FP8":
            with pretending(gpu, compile_variant):
                call()
        while rows:
            yield {"call": name, **rows.pop(0)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpu", choices=GPUS)
    parser.add_argument("--all", action="store_true", help="add the rarer variants")
    parser.add_argument("--candidates", action="store_true", help="compile what the tuner tries instead")
    parser.add_argument("--json", action="store_true", help="and skip the spills")
    options = parser.parse_args()
    if GPUS[options.gpu].intel:
        from tests.kernels.gpu import old_xpu

        old_xpu.install()
    calls = CANDIDATES if options.candidates else CALLS | MORE_CALLS if options.all else CALLS
    for count, row in enumerate(compiled(GPUS[options.gpu], calls, not options.json)):
        if options.json:
            print(json.dumps(row))
            continue
        if not count:
            print_row(*row, header=True)
        print_row(*("no ocloc" if cell is None else cell for cell in row.values()))


if __name__ == "__main__":
    main()
