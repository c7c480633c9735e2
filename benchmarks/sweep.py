"""Times `sample` under each launch shape, beside the policy's choice: python -m benchmarks.sweep.

The policy is launch_rows, in csrc/ops/sampling/gpu_launch.cuh.
"""

from __future__ import annotations

import os
import sys
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import gpu_cases as cases
from benchmarks.gpu import measure_all, parse_arguments
from benchmarks.harness import OURS, Run, Times, Trial, table
from benchmarks.logits import real_rows
from benchmarks.samplers import TOP_K, TOP_P

SHAPES = [f"{threads},{cluster}" for threads in (128, 256, 512) for cluster in (1, 2, 4, 8)]


def _launched_as(shape: str, run: Run) -> Run:
    def forced(call: int) -> Any:
        with mock.patch.dict(os.environ, FASTDEPLOY_SAMPLE_LAUNCH=shape):
            return run(call)

    return forced


def _trials(device: str, width: int, batch: int, options: dict[str, Any]) -> list[Trial]:
    trial = cases.sampling_trial(
        np.resize(real_rows(width)[::-1], (batch, width)), device, **options
    )
    run = trial.contenders[OURS]
    forced = {f"{OURS} {shape}": _launched_as(shape, run) for shape in SHAPES}
    return [Trial({OURS: run} | forced, trial.is_right)]


def _describe(times: Times) -> str:
    best = "".join(f"- {case}: {min(row, key=row.__getitem__)}\n" for case, row in times.items())
    return f"Columns are threads and cluster size.\n\n{table(times)}\nThe fastest:\n\n{best}"


def main() -> None:
    args = parse_arguments(__doc__)
    widths = [cases.WIDTH] if args.headline else [cases.WIDTH, 32_000, 262_144]
    batches = [1, 32, 128] if args.headline else [1, 32, 128, 8, 16, 64, 512]
    work: cases.Work = {
        f"{name}, V = {width:,}, B = {batch}": partial(_trials, args.device, width, batch, options)
        for width in ([32_000] if args.rehearse else widths)
        for batch in ([1] if args.rehearse else batches)
        for name, options in [("k = 50", TOP_K), ("p = 0.9", TOP_P)]
    }
    if measure_all(work, args, "sweep", _describe)[1]:
        sys.exit(1)


if __name__ == "__main__":
    main()
