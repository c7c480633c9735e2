"""Checks and times the CUDA kernels beside their peers and floors: python -m benchmarks.gpu."""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import statistics
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import gpu_cases as cases
from benchmarks.harness import Run, measure, plot, table, wall_times

CALLS = 21
_FLUSH = "bitwise_not"  # no contender has a kernel of this name


def sum_between_flushes(kernels: list[tuple[str, float]]) -> list[float]:
    """Each call's total from a trace of (name, duration), in which a flush precedes every call."""
    runs = itertools.groupby(kernels, key=lambda kernel: _FLUSH in kernel[0])
    return [sum(duration for _, duration in run) for is_flush, run in runs if not is_flush]


def kernel_times(runs: dict[str, Run]) -> dict[str, float]:
    """The median, over calls on a cold L2, of the sum of a call's kernel times from CUPTI."""
    flush = torch.zeros(64 << 20, dtype=torch.int32, device="cuda")
    for run in runs.values():
        run(0)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for call, run in itertools.product(range(CALLS), runs.values()):
            flush.bitwise_not_()
            run(call)
        torch.cuda.synchronize()
    events = [e for e in trace.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    totals = sum_between_flushes([(e.name, e.time_range.elapsed_us()) for e in events])
    if len(totals) != CALLS * len(runs):
        raise RuntimeError(f"the profiler saw {len(totals)} of {CALLS * len(runs)} calls")
    return {name: statistics.median(totals[i :: len(runs)]) for i, name in enumerate(runs)}


def rehearsal_times(runs: dict[str, Run]) -> dict[str, float]:
    return wall_times(runs, rounds=1, seconds=0)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for the report")
    parser.add_argument("--rehearse", action="store_true", help="run small cases on the CPU")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU")
    args.out.mkdir(parents=True, exist_ok=True)
    args.device, args.timer = ("cpu", rehearsal_times) if args.rehearse else ("cuda", kernel_times)
    args.title = "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    return args


def main() -> None:
    args = parse_arguments(__doc__)
    batches, rows, sequences = ([8], 16, 2) if args.rehearse else ([1, 32, 128], 8192, 128)
    work = itertools.chain(
        cases.sampling(args.device, batches),
        cases.gathers(args.device, rows),
        cases.mamba_decode(args.device, sequences),
    )
    times = measure(work, args.timer)
    (args.out / "gpu.md").write_text(f"## {args.title}\n\n{table(times)}", encoding="utf-8")
    if importlib.util.find_spec("matplotlib"):
        plot(times, args.title, args.out / "gpu.png")
    print(f"Written to {args.out}")


if __name__ == "__main__":
    main()
