"""Reads the CUDA machine code in a library, with NVIDIA's cuobjdump and nvdisasm."""

from __future__ import annotations

import functools
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION_BYTES = 16
_USAGE = re.compile(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+ )?(.*?) ?;")

# A function's instructions and labels, without their predicates.
Code = list[str]


def _run(*command: str | Path, folder: Path | None = None) -> str:
    return subprocess.check_output(command, cwd=folder, text=True)


@dataclass(frozen=True)
class Kernel:
    name: str
    target: str
    registers: int
    stack_bytes: int
    shared_bytes: int
    mangled: str
    cubin: Path

    def functions(self) -> dict[str, Code]:
        """Its own body, named "", and each function that it calls."""
        return _disassemble(self.cubin)[self.mangled]


def read_kernels(library: Path, folder: Path) -> list[Kernel]:
    _run("cuobjdump", "-xelf", "all", library.resolve(), folder=folder)
    kernels = []
    for cubin in sorted(folder.glob("*.cubin")):
        target = re.findall(r"sm_\d+", cubin.name)[-1]
        for mangled, *usage in _USAGE.findall(_run("cuobjdump", "-res-usage", cubin)):
            registers, stack, shared = map(int, usage)
            name = _run("c++filt", mangled).strip()
            kernels.append(Kernel(name, target, registers, stack, shared, mangled, cubin))
    return kernels


@functools.cache
def _disassemble(cubin: Path) -> dict[str, dict[str, Code]]:
    kernels: dict[str, dict[str, Code]] = {}
    for section in re.split(r"^\.text\.", _run("nvdisasm", "-c", cubin), flags=re.MULTILINE)[1:]:
        mangled, *lines = section.splitlines()
        code: Code = []
        functions = kernels[mangled.rstrip(":")] = {"": code}
        for line in lines:
            if line.startswith("$"):
                code = functions[_run("c++filt", line.split("$")[-1].rstrip(":")).strip()] = []
            elif line.startswith(".L"):
                code.append(line)
            elif found := _INSTRUCTION.match(line):
                code.append(found[1])
    return kernels


def count_instructions(code: Code) -> int:
    return sum(not line.startswith(".L") for line in code)


def loads_in_flight(code: Code, size: int) -> int:
    """The most global loads of `size` bytes in a row with no branch and no wait for any of them."""
    most = count = 0
    awaited: set[int] = set()
    for line in code:
        opcode, _, operands = line.partition(" ")
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if opcode.startswith((".L", "BRA", "CALL")) or awaited.intersection(registers):
            count, awaited = 0, set()
        if opcode.startswith("LDG") and _bytes_loaded(opcode) == size:
            awaited.update(range(registers[0], registers[0] + size // 4))
            count += 1
            most = max(most, count)
    return most


def _bytes_loaded(opcode: str) -> int:
    bits = re.search(r"\.[US]?(8|16|64|128)\b", opcode)
    return int(bits[1]) // 8 if bits else 4


def loop_around(code: Code, opcode: str) -> Code:
    """The shortest loop that holds every instruction of this kind."""
    held = [i for i, line in enumerate(code) if line.startswith(opcode)]
    labels = {line.rstrip(":"): i for i, line in enumerate(code) if line.startswith(".L")}
    jumps = [(re.search(r"^BRA .*\((\.L\w+)\)", line), i) for i, line in enumerate(code)]
    spans = [(labels[jump[1]], end) for jump, end in jumps if jump]
    return min((code[a : b + 1] for a, b in spans if a < held[0] and held[-1] < b), key=len)
