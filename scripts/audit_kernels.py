"""Checks nvcc's output: no spills or local arrays, and 16-byte global loads on the token path.

Its arguments are a library with uncompressed PTX and the log of building it under `-Xptxas=-v`,
as `scripts/check_cuda_build` makes them.
"""

import re
import subprocess
import sys
from pathlib import Path

TARGETS = {"sm_80", "sm_90"}
WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.[bfsu]32|v2\.[bfsu]64)")
STACK_FRAME = re.compile(r"entry function '(\w+)' for '(\w+)'.*?(\d+) bytes stack frame", re.DOTALL)

# The kernels of the token path that stream rows of floats, in any dtype.
STREAMING = [
    "copy_rows_kernel<fd::Gather",
    "copy_rows_kernel<fd::Rebuild",
    "penalty_kernel",
    "::rows_kernel",
]
# The one kernel that may spill runs between collectives, which take far longer.
MAY_SPILL = "ShardParams"


def read_ptx(library: Path) -> dict[tuple[str, str], str]:
    """The PTX of each kernel, by its mangled name and its target."""
    found = {}
    for module in re.findall(r"\.target sm_[^\0]*", library.read_bytes().decode("latin-1")):
        target = module.split(maxsplit=2)[1]
        for entry in module.split(".entry ")[1:]:
            found[entry.partition("(")[0], target] = entry
    return found


def main(library: Path, log: Path) -> bool:
    kernels = read_ptx(library)
    stacks = {(name, sm): int(size) for name, sm, size in STACK_FRAME.findall(log.read_text())}
    if {target for _, target in kernels} != TARGETS or stacks.keys() != kernels.keys():
        sys.exit(f"{library} and {log} must describe the same kernels, for {sorted(TARGETS)}")

    names = subprocess.check_output(["c++filt", *(name for name, _ in kernels)], text=True)
    faults = [f"no kernel is named {part}" for part in STREAMING if part not in names]
    for ((mangled, target), ptx), name in zip(kernels.items(), names.splitlines(), strict=True):
        if any(part in name for part in STREAMING) and not WIDE_LOAD.search(ptx):
            faults.append(f"{target}: no 16-byte global load in {name}")
        if (size := stacks[mangled, target]) and MAY_SPILL not in name:
            faults.append(f"{target}: {size} bytes of spills or local arrays in {name}")
    print(*faults, f"{len(kernels)} compiled kernels, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*map(Path, sys.argv[1:])))
