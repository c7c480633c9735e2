"""Checks and times the CUDA kernels beside their peers and floors: python -m benchmarks.gpu."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import gpu_cases as cases
from benchmarks.harness import Times, measure, plot, table
from benchmarks.profiling import kernel_times


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"), help="for the report")
    parser.add_argument("--rehearse", action="store_true", help="run small cases on the CPU")
    parser.add_argument("--resume", action="store_true", help="keep the times that --out has")
    parser.add_argument("--headline", action="store_true", help="only the kernels that matter most")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("PyTorch sees no GPU")
    args.out.mkdir(parents=True, exist_ok=True)
    args.device = "cpu" if args.rehearse else "cuda"
    args.title = "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name()
    return args


def measure_all(
    work: cases.Work, args: argparse.Namespace, name: str, describe: Callable[[Times], str]
) -> tuple[Times, list[str]]:
    """Returns the times, and the cases that failed. NAME.md is up to date after each case."""
    saved = args.out / f"{name}.json"
    times: Times = json.loads(saved.read_bytes()) if args.resume and saved.exists() else {}
    failed = []
    timer = functools.partial(kernel_times, device=args.device)
    for case, make_trials in work.items():
        try:
            times |= {} if case in times else measure(iter([(case, make_trials())]), timer)
        except Exception:  # a card's time is short, and the other cases may still work
            traceback.print_exc()
            failed.append(case)
        report = f"## {args.title}\n\n{describe(times)}" + "".join(
            f"\nFailed: {c}\n" for c in failed
        )
        for path, text in [(saved, json.dumps(times)), (args.out / f"{name}.md", report)]:
            path.with_suffix(".new").write_text(text, encoding="utf-8")
            path.with_suffix(".new").replace(path)
    print(f"{len(times)} cases written to {args.out}, and {len(failed)} failed")
    return times, failed


def main() -> None:
    args = parse_arguments(__doc__)
    sizes = cases.SMALL if args.rehearse else cases.FULL
    work = cases.headline(args.device, sizes)
    work |= {} if args.headline else cases.others(args.device, sizes)
    times, failed = measure_all(work, args, "gpu", table)
    if times and not args.headline and importlib.util.find_spec("matplotlib"):
        plot(times, args.title, args.out / "gpu.png")
    if failed:
        sys.exit(1)


if __name__ == "__main__":
    main()
