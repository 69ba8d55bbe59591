"""What a SPIR-V kernel becomes on Battlemage, through Intel's `ocloc` and `iga64`: its spills, and its loops' costs.

A DPAS keeps a matrix unit busy for about 16 cycles, while the vector unit issues about one instruction a cycle. So a
loop's *modelled cycles* are the larger of 16 for each DPAS and the number of its other instructions. That is no
timing: it leaves out memory, latency, barriers and the width of instructions.
"""

import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

DPAS_CYCLES = 16
LABEL = re.compile(r"L\d+")
INSTRUCTION = re.compile(r"\s*(?:\(.*?\)\s*)?(?P<opcode>[a-z]\w*)(?P<rest>.*)")
JUMPS = {"jmpi", "goto", "while", "brc", "brd"}


class Loop(NamedTuple):
    dpas: Counter  # by the operands' types
    others: Counter  # by opcode

    @property
    def instructions(self):
        return self.dpas.total() + self.others.total()

    @property
    def cycles(self):
        return max(DPAS_CYCLES * self.dpas.total(), self.others.total())


def has_tools():
    return bool(shutil.which("ocloc") and shutil.which("iga64"))


def disassembled(spirv, name, large_registers):
    """The kernel's assembly, and how many bytes it spills. IGC can crash or take minutes."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*command):
            return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True, timeout=300).stdout

        Path(folder, "kernel.spv").write_bytes(spirv)
        flags = ["-options", "-cl-intel-256-GRF-per-thread"] * large_registers
        run("ocloc", "compile", "-spirv_input", "-file", "kernel.spv", "-device", "bmg-g21", "-o", "kernel.bin", *flags)
        with Path(folder, "kernel.bin").open("rb") as file:
            section = ELFFile(file).get_section_by_name
            Path(folder, "code").write_bytes(section(f".text.{name}").data())
            spills = re.findall(rb"spill_size:\s+(\d+)", section(".ze_info").data())
        return run("iga64", "-d", "-p", "xe2", "code"), max(map(int, spills), default=0)


def inner_loops(assembly):
    """Each loop that holds no other, in order. A loop is a jump back to a label."""
    code, places, loops, last_end = [], {}, [], 0
    for line in assembly.splitlines():
        if label := LABEL.match(line):
            places[label[0]] = len(code)
        elif instruction := INSTRUCTION.match(line):
            code.append(instruction)
            starts = [places[label] for label in LABEL.findall(line) if label in places]
            if instruction["opcode"] in JUMPS and starts and max(starts) >= last_end:
                loops.append(counted(code[max(starts) :]))
                last_end = len(code)
    return loops


def counted(code):
    """A DPAS names the types of its result, its sums, and then its two operands."""
    dpas = [":".join(re.findall(r":(\w+)", each["rest"])[2:4]) for each in code if each["opcode"] == "dpas"]
    return Loop(Counter(dpas), Counter(each["opcode"] for each in code if each["opcode"] != "dpas"))
