"""What the kernel benchmarks share: cases, their timing, and the table and plot."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

OURS = "ours"

# Takes the number of the call, so that a sampler draws anew each time.
Run: TypeAlias = Callable[[int], Any]
# Microseconds, by case and then by contender.
Times: TypeAlias = dict[str, dict[str, float]]
Row: TypeAlias = dict[str, str]
Timer: TypeAlias = Callable[[dict[str, Run]], dict[str, float]]


@dataclass
class Trial:
    """Contenders for one input. A case with several trials reports their mean."""

    contenders: dict[str, Run]
    # Says whether a contender's result is right.
    is_right: Callable[[str, Any], bool]
    # A lower bound on the time, such as one read of the input. Its result is not checked.
    floor: Run | None = None


Cases: TypeAlias = Iterator[tuple[str, list[Trial]]]


def wall_times(runs: dict[str, Run], rounds: int = 7, seconds: float = 0.015) -> dict[str, float]:
    """The median over rounds of a call's mean time. Contenders take turns, to share any noise."""
    numbers = itertools.count()

    def mean_time(run: Run) -> float:
        calls, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or calls == 0:
            run(next(numbers))
            calls += 1
        return elapsed / calls * 1e6

    means: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            if len(means[name]) >= 3 and means[name][0] > 2e5:
                continue  # so slow that noise does not matter
            if not means[name] or means[name][0] < 1e4:
                mean_time(run)  # a large cache takes several calls to forget the last contender
            means[name].append(mean_time(run))
    return {name: statistics.median(values) for name, values in means.items()}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median_seconds(*works: Callable[[], object], rounds: int) -> list[float]:
    """The contenders take turns, to share any noise."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def measure(cases: Cases, timer: Timer) -> Times:
    times: Times = {}
    for case, trials in cases:
        results = []
        for trial in trials:
            for name, run in trial.contenders.items():
                if not trial.is_right(name, run(0)):
                    raise AssertionError(f"{case}: {name} gave a wrong result")
            results.append(
                timer(trial.contenders | ({"floor": trial.floor} if trial.floor else {}))
            )
        times[case] = {name: statistics.mean(r[name] for r in results) for name in results[0]}
        print(case, *(f"{name} {t:,.1f}" for name, t in times[case].items()), sep=" | ", flush=True)
    return times


def _contenders(times: Times) -> list[str]:
    names = dict.fromkeys(name for row in times.values() for name in row)
    return sorted(names, key=lambda name: {OURS: 0, "floor": 1}.get(name, 2))


def table(times: Times) -> str:
    """Markdown: our microseconds, and beside each other time its ratio to ours."""
    names = _contenders(times)

    def cell(row: dict[str, float], name: str) -> str:
        if name not in row:
            return ""
        text = f"{row[name]:,.0f}" if row[name] >= 100 else f"{row[name]:.1f}"
        ratio = row[name] / row.get(OURS, row[name])
        if name == OURS or OURS not in row:
            return text
        return f"{text} ({ratio:,.0f}x)" if ratio >= 10 else f"{text} ({ratio:.2f}x)"

    return table_of_rows(
        [{"µs": case} | {n: cell(row, n) for n in names} for case, row in times.items()]
    )


def table_of_rows(rows: list[Row]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---", *["--:"] * (len(names) - 1)]]
    lines += [[row.get(name, "") for name in names] for row in rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(times: Times, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 1.4 + 0.32 * len(times)), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip(_contenders(times), itertools.cycle("o|s^DvP")):
        points = [(row[name], y) for y, row in enumerate(times.values()) if name in row]
        axes.scatter(*zip(*points, strict=True), marker=marker, label=name, zorder=2)
    axes.set_yticks(range(len(times)), list(times))
    axes.set(xscale="log", xlabel="µs a call (less is better)", title=title)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=100)
