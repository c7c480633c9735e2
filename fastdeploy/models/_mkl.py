"""Paddle's CPU wheel multiplies with an old MKL, which uses AVX2 only on Intel's processors."""

import os
from pathlib import Path

from .._binding import dlpack


def use_avx2_on_amd() -> None:
    """That more than doubles a batch's speed. MKL reads the variable at its first product."""
    if "avx2" in dlpack.supported_isas():
        with Path("/proc/cpuinfo").open("rb") as description:
            if b"AuthenticAMD" in description.read(256):
                os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
