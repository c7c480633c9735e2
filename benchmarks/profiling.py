"""Kernel times from PyTorch's profiler, which on a GPU reads CUPTI."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from benchmarks.harness import Run
from fastdeploy.ops.gpu import update_inputs

# Each call lies between two launches of update_inputs, a kernel that no contender has.
MARK = "fd::UpdateParams"


def sum_between_marks(kernels: list[tuple[str, float]]) -> list[float]:
    """Each call's total, from a trace of (name, duration)."""
    marks = [i for i, (name, _) in enumerate(kernels) if MARK in name]
    pairs = zip(marks[::2], marks[1::2], strict=True)
    return [sum(duration for _, duration in kernels[begin + 1 : end]) for begin, end in pairs]


def _marker(device: str) -> Callable[[], None]:
    dtypes = [torch.bool] * 2 + [torch.int32] * 3 + [torch.int64] * 3 + [torch.bool]
    args = [torch.zeros((1, 1), dtype=dtype, device=device) for dtype in dtypes]
    if device == "cuda":
        return lambda: update_inputs(*args)

    def named() -> None:  # the profiler does not see our CPU kernels
        with record_function(MARK):
            update_inputs(*args)

    return named


def kernel_times(runs: dict[str, Run], device: str) -> dict[str, float]:
    """The median, over calls on a cold L2, of the sum of a call's kernel times.

    A rehearsal on the CPU sums PyTorch's own operators, which says nothing of our speed.
    """
    on_gpu, mark = device == "cuda", _marker(device)
    calls, kind = (21, "CUDA") if on_gpu else (2, "CPU")
    # It is only read, so that it leaves no dirty lines for the next call to write back.
    flush = torch.zeros(64 << 20 if on_gpu else 1, dtype=torch.int32, device=device)
    synchronize = getattr(torch, device).synchronize
    for run in runs.values():
        run(0)
    synchronize()
    with profile(activities=[getattr(ProfilerActivity, kind)]) as trace:
        for call, run in itertools.product(range(calls), runs.values()):
            flush.max()
            mark()
            run(call)
            mark()
        synchronize()
    events = [e for e in trace.events() if e.device_type.name == kind and e.cpu_parent is None]
    events.sort(key=lambda event: event.time_range.start)
    # A kernel that starts early only waits until the one before it has ended.
    ends = [0, *(event.time_range.end for event in events)]
    totals = sum_between_marks(
        [
            (e.name, max(e.time_range.end - max(e.time_range.start, before), 0))
            for e, before in zip(events, ends, strict=False)
        ]
    )
    if len(totals) != calls * len(runs):
        raise RuntimeError(f"the profiler saw {len(totals)} of {calls * len(runs)} calls")
    return {name: statistics.median(totals[i :: len(runs)]) for i, name in enumerate(runs)}
