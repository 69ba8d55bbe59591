"""Reads NVIDIA's machine code for a race that its assembler lets through, and that gives garbage on Hopper."""

import re
import subprocess
import tempfile

import triton


def loops_of(cubin):
    """The instructions between each backward branch and its target, twice over."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    for label in re.finditer(r"(?m)^(\.L_x_\d+):", listing):
        body, branch, _ = listing[label.end() :].rpartition(f"`({label[1]})")
        if branch and "EXIT" not in body:
            yield 2 * re.findall(r"\*/\s+(?:@\S+ )?([A-Z].*?) ?;", body)


def overwritten_operands(cubin):
    """How many registers a loop writes while a dot that has not been waited for may still be reading them."""
    overwritten = set()
    for loop in loops_of(cubin):
        groups = [set()]  # of operands, oldest first; the last is still open
        for instruction in loop:
            if "GMMA" in instruction:
                for first in map(int, re.findall(r"R(\d+), gdesc", instruction.partition(",")[2])):
                    groups[-1].update(range(first, first + 4))
                groups += [set()] * ("gsb0" in instruction)
            elif pending := re.search(r"DEPBAR.LE gsb0, (\w+)", instruction):
                groups = groups[-1 - int(pending[1], 16) :]
            elif target := re.match(r"\S+ R(\d+),", instruction):
                overwritten |= {int(target[1])} & set().union(*groups)
    return len(overwritten)
