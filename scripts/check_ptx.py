"""Checks that each kernel which streams memory does so in 16-byte global loads.

Its argument is a library built with uncompressed PTX, as `scripts/check_cuda_build` builds it.
"""

import re
import subprocess
import sys
from pathlib import Path

TARGETS = {"sm_80", "sm_90"}
# These read a few integers for each row or token, so there is nothing to widen.
BOOKKEEPING = re.compile(r"\b(for_each|probe|rows)_kernel\b")
WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.[bfsu]32|v2\.[bfsu]64)")


def kernels(library: Path) -> dict[tuple[str, str], str]:
    """The PTX of each kernel, by its target and its mangled name."""
    found = {}
    for module in re.findall(r"\.target sm_[^\0]*", library.read_bytes().decode("latin-1")):
        target = module.split()[1]
        for entry in module.split(".entry ")[1:]:
            found[target, entry.partition("(")[0]] = entry
    return found


def main() -> int:
    found = kernels(Path(sys.argv[1]))
    if {target for target, _ in found} != TARGETS:
        sys.exit(f"{sys.argv[1]} must hold uncompressed PTX for {', '.join(sorted(TARGETS))}")
    names = subprocess.check_output(["c++filt", *(name for _, name in found)], text=True)
    streaming = {
        f"{target} {name}": ptx
        for ((target, _), ptx), name in zip(found.items(), names.splitlines(), strict=True)
        if not BOOKKEEPING.search(name)
    }
    narrow = [name for name, ptx in streaming.items() if not WIDE_LOAD.search(ptx)]
    for name in narrow:
        print(f"no 16-byte global load: {name}")
    print(f"{len(streaming) - len(narrow)} of {len(streaming)} streaming kernels load 16 bytes")
    return bool(narrow)


if __name__ == "__main__":
    sys.exit(main())
