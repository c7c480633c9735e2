"""Holds nvcc's machine code to the budgets in docs/performance.md: audit_kernels.py LIBRARY.

The library is built for sm_80 and sm_90, as `scripts/check_cuda_build` does it. cuobjdump and
nvdisasm must be on PATH.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import machine_code as sass
from machine_code import Kernel

TARGETS = {"sm_80", "sm_90"}
SAMPLERS, SAMPLE = "::rows_kernel", "rows_kernel<fd::SampleParams"
GATHER, REBUILD = "copy_rows_kernel<fd::Gather", "copy_rows_kernel<fd::Rebuild"
TOP_K = "top_k_kernel"
# The chunked scan of a bfloat16 model with a state of up to 128 numbers, in whole quads.
SCAN_CHUNKS = "scan_chunks_kernel<fd::BFloat16, 1, true>"
# The kernels that launch_early starts.
EARLY = (
    "::norm_kernel",
    "add_norm_kernel",
    "activate_kernel",
    "split_heads_kernel",
    "copy_rows_kernel",
    "for_each_kernel",
    "quantized_mma_kernel",
    "quantized_rows_kernel",
)
LINEAR, ATTENTION = "linear_mma_kernel", "attention_mma_kernel"
# The tiles of up to 16 rows at 4 bits.
QUANTIZED = [f"quantized_mma_kernel<fd::BFloat16, 4, {panels}, 2>" for panels in (1, 2)]
# The one kernel that may spill runs between collectives, which take far longer.
MAY_SPILL = "ShardParams"


class Budget(NamedTuple):
    kernels: str  # a part of their names
    what: str
    measure: Callable[[Kernel], float]
    least: float = 0
    most: float = float("inf")


def _scan(kernel: Kernel, run: str) -> sass.Code:
    """The loop over a bfloat16 row with no edits."""
    functions = kernel.functions()
    (name,) = (name for name in functions if f"{run}Run<fd::BFloat16, false>" in name)
    return sass.loop_around(functions[name], "LDG.E.128")


def _scan_budgets(kernels: str, run: str) -> list[Budget]:
    def instructions(kernel: Kernel) -> float:
        loop = _scan(kernel, run)
        chunks = sum(line.startswith("LDG.E.128") for line in loop)
        return sass.count_instructions(loop) / (8 * chunks)

    def loads(kernel: Kernel) -> float:
        return sass.loads_in_flight(_scan(kernel, run), 16)

    return [
        Budget(kernels, f"16-byte loads in flight in a {run.lower()} scan", loads, 8),
        Budget(kernels, f"instructions a logit in a {run.lower()} scan", instructions, most=4.5),
    ]


def _in_flight(size: int) -> Callable[[Kernel], float]:
    return lambda kernel: max(sass.loads_in_flight(c, size) for c in kernel.functions().values())


def _guarded_in_flight(kernel: Kernel) -> float:
    """For loads that each lie behind a short branch, which does not wait for those before."""
    straight = [line for line in kernel.functions()[""] if not line.startswith((".L", "BRA"))]
    return sass.loads_in_flight(straight, 16)


def _instructions(opcode: str) -> Callable[[Kernel], float]:
    return lambda kernel: sum(line.startswith(opcode) for line in kernel.functions()[""])


def _instructions_a_square(kernel: Kernel) -> float:
    """A turn of the loop takes two squares of 32 x 32 weights. Every branch counts."""
    return sass.count_instructions(sass.loop_around(kernel.functions()[""], "HMMA")) / 2


def _body_kilobytes(kernel: Kernel) -> float:
    return sass.count_instructions(kernel.functions()[""]) * sass.INSTRUCTION_BYTES / 1024


def _kilobytes(kernel: Kernel) -> float:
    instructions = sum(map(sass.count_instructions, kernel.functions().values()))
    return instructions * sass.INSTRUCTION_BYTES / 1024


def _unguarded_accesses(kernel: Kernel) -> float:
    """The compiler may lift a load over the wait, and the read-only cache does not heed it."""
    if kernel.target == "sm_80":
        return 0
    body = kernel.functions()[""]
    before = takewhile(lambda line: not line.startswith("ACQBULK"), body)
    early = sum(
        bool(re.match(r"(LDG|STG|LD|ST|ATOMG?|REDG?|CALL|EXIT)\b", line)) for line in before
    )
    return early + sum(line.startswith("LDG") and ".CONSTANT" in line for line in body)


BUDGETS = [
    Budget("", "bytes of spills", lambda k: k.stack_bytes * (MAY_SPILL not in k.name), most=0),
    Budget(SAMPLERS, "registers", lambda kernel: kernel.registers, most=64),
    # kStaticRowBytes, which decides whether a workspace fits, and 1 KB that sm_90 counts as well.
    Budget(SAMPLERS, "KB of static shared memory", lambda k: k.shared_bytes / 1024, most=35),
    *_scan_budgets(SAMPLERS, "Dense"),
    *_scan_budgets(SAMPLE, "Peeled"),
    Budget(TOP_K, "registers", lambda kernel: kernel.registers, most=64),
    Budget(TOP_K, "KB of code", _kilobytes, most=32),
    Budget(TOP_K, "16-byte loads in flight", _in_flight(16), 8),
    Budget(SAMPLE, "KB of code outside its functions", _body_kilobytes, most=64),
    Budget(GATHER, "registers", lambda kernel: kernel.registers, most=48),
    Budget(GATHER, "16-byte loads in flight", _in_flight(16), 4),
    Budget(REBUILD, "registers", lambda kernel: kernel.registers, most=48),
    Budget(REBUILD, "16-byte loads in flight", _in_flight(16), 4),
    Budget(REBUILD, "index loads in flight", _in_flight(4), 4),
    Budget("penalty_kernel", "16-byte loads in flight", _in_flight(16), 1),
    Budget(SCAN_CHUNKS, "registers", lambda kernel: kernel.registers, most=128),
    Budget(SCAN_CHUNKS, "16-byte loads in flight", _guarded_in_flight, 8),
    Budget(SCAN_CHUNKS, "KB of code", _kilobytes, most=48),
    Budget("scan_carry_kernel", "16-byte loads in flight", _in_flight(16), 4),
    *(Budget(name, "accesses that skip the wait", _unguarded_accesses, most=0) for name in EARLY),
    Budget(LINEAR, "tensor-core instructions", _instructions("HMMA"), 16),
    Budget(LINEAR, "16-byte loads in flight", _in_flight(16), 16),
    *(
        Budget(name, "instructions for 1,024 weights", _instructions_a_square, most=210)
        for name in QUANTIZED
    ),
    Budget("quantized_mma_kernel", "asynchronous copies", _instructions("LDGSTS"), 15),
    # For heads of 64: 16 for the scores, and 32 for the values.
    Budget(ATTENTION, "tensor-core instructions", _instructions("HMMA"), 48),
    Budget(ATTENTION, "matrix loads", _instructions("LDSM"), 16),
    Budget(ATTENTION, "asynchronous copies", _instructions("LDGSTS"), 4),
]


def audit(kernels: list[Kernel]) -> list[str]:
    """Prints the range of each count, and returns the faults."""
    faults = []
    for budget in BUDGETS:
        counts = {k: budget.measure(k) for k in kernels if budget.kernels in k.name}
        if {kernel.target for kernel in counts} != TARGETS:
            faults.append(f"no kernel named {budget.kernels} for each of {sorted(TARGETS)}")
            continue
        low, high = min(counts.values()), max(counts.values())
        print(f"{budget.kernels or 'every kernel'}: {low:.3g} to {high:.3g} {budget.what}")
        faults += [
            f"{kernel.target}: {count:.3g} {budget.what} in {kernel.name}"
            for kernel, count in counts.items()
            if not budget.least <= count <= budget.most
        ]
    return faults


def main(library: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        kernels = sass.read_kernels(library, Path(folder))
        faults = audit(kernels)
    print(*faults, f"{len(kernels)} compiled kernels, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
