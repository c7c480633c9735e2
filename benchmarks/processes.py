"""What the benchmarks of memory share: a process's size, and a launch of CPU ranks under Linux."""

from __future__ import annotations

import gc
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def _memory(field: str) -> int:
    kibibytes = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes[0]) * 1024


def growth(work: Callable[[], T]) -> tuple[T, int, int]:
    """The result, and the bytes of resident memory that the work adds: at its end, and at most."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _memory("VmRSS")
    result = work()
    return result, _memory("VmRSS") - before, _memory("VmHWM") - before


def launch(ranks: int, logs: Path, module: str, *arguments: str) -> None:
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"]
    options = [f"--nproc_per_node={ranks}", f"--log_dir={logs}"]
    run = subprocess.run(
        [*launcher, *options, sys.executable, "-m", module, *arguments],
        env=os.environ | {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
    )
    if run.returncode:
        raise SystemExit(run.stdout + run.stderr)
