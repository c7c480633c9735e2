"""Times `sample` under each launch shape, beside the policy's choice: python -m benchmarks.sweep.

The policy is choose_rows_launch, in csrc/ops/sampling/gpu_launch.cuh.
"""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import gpu_cases as cases
from benchmarks.gpu import parse_arguments
from benchmarks.harness import OURS, Cases, Run, Trial, measure, table
from benchmarks.logits import real_rows
from benchmarks.samplers import TOP_K, TOP_P

SHAPES = [f"{threads},{cluster}" for threads in (128, 256, 512) for cluster in (1, 2, 4, 8)]


def _launched_as(shape: str, run: Run) -> Run:
    def forced(call: int) -> Any:
        with mock.patch.dict(os.environ, FASTDEPLOY_SAMPLE_LAUNCH=shape):
            return run(call)

    return forced


def _trials(device: str, widths: list[int], batches: list[int]) -> Cases:
    for width in widths:
        for batch in batches:
            rows = np.resize(real_rows(width)[::-1], (batch, width))
            for name, options in [("k = 50", TOP_K), ("p = 0.9", TOP_P)]:
                trial = cases.sampling_trial(rows, device, **options)
                run = trial.contenders[OURS]
                forced = {f"{OURS} {shape}": _launched_as(shape, run) for shape in SHAPES}
                yield (
                    f"{name}, V = {width:,}, B = {batch}",
                    [Trial({OURS: run} | forced, trial.is_right)],
                )


def main() -> None:
    args = parse_arguments(__doc__)
    widths = [32_000] if args.rehearse else [32_000, cases.WIDTH, 262_144]
    batches = [1] if args.rehearse else [1, 8, 16, 32, 64, 128, 512]
    times = measure(_trials(args.device, widths, batches), args.timer)
    best = "".join(f"- {case}: {min(row, key=row.__getitem__)}\n" for case, row in times.items())
    report = f"## {args.title}\n\nColumns are threads and cluster size.\n\n{table(times)}"
    (args.out / "sweep.md").write_text(f"{report}\nThe fastest:\n\n{best}", encoding="utf-8")
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
