"""Checks and times the CPU kernels beside their peers and floors: python -m benchmarks.cpu."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

import paddle
import torch

from benchmarks import cpu_cases as cases
from benchmarks import transformers_cases
from benchmarks.harness import Times, measure, plot, table, wall_times
from benchmarks.logits import GPT2_LOGITS
from fastdeploy._binding import dlpack

# Name: the cases, the instruction set if not the best, and the threads.
SECTIONS = {
    "sampling": ([cases.sampling], None, 1),
    "worst": ([cases.worst_cases], None, 1),
    "step": ([cases.decode_step], None, 1),
    "buffers": ([cases.their_buffers], None, 1),
    "logprobs": ([cases.logprobs], None, 1),
    "transformers": ([transformers_cases.in_generate], None, 1),
    "delta-rule": ([transformers_cases.delta_rule], None, 1),
    "gathers": ([cases.gathers], None, 1),
    "tiny": ([cases.tiny], None, 1),
    "scaling": ([cases.scaling], None, 1),
    "avx2": ([cases.sampling, cases.decode_step, cases.worst_cases], "avx2", 1),
    "portable": ([cases.penalties], "portable", 1),
    "one-thread": ([cases.between_matmuls], None, 1),
    "two-threads": ([cases.sampling, cases.between_matmuls, cases.gathers], None, 2),
}
GOALS = {
    "sampling": "at B = 1, 1.6x the floor for k = 50, and 3.5x for p = 0.9",
    "worst": "400 µs for any row, and ahead of every peer",
    "logprobs": "5x as fast as PyTorch",
    "gathers": "1.15x the time of NumPy",
    "tiny": "4x the floor",
}
WITHOUT_SAMPLING_PEERS = {"avx2", "two-threads"}
PLOTTED = ["sampling", "worst", "gathers"]


def run_section(name: str, inputs: cases.Inputs, best_isa: str) -> Times:
    makers, isa, threads = SECTIONS[name]
    dlpack.set_active_isa(isa or best_isa)
    for set_threads in [
        dlpack.set_num_threads,
        torch.set_num_threads,
        paddle.base.core.set_num_threads,
    ]:
        set_threads(threads)
    inputs = dataclasses.replace(inputs, has_peers=name not in WITHOUT_SAMPLING_PEERS)
    return measure((case for make in makers for case in make(inputs)), wall_times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument(
        "--out", type=Path, default=Path("build/benchmarks"), help="for cpu.md and cpu.png"
    )
    parser.add_argument("--llama", type=Path, help="a folder that scripts/build_llama made")
    parser.add_argument("--logits", type=Path, default=GPT2_LOGITS, help="float32 rows, as .npy")
    args = parser.parse_args()
    paddle.set_device("cpu")
    args.out.mkdir(parents=True, exist_ok=True)

    inputs, isa = cases.Inputs(args.logits, args.llama), dlpack.active_isa()
    names = [name for name in args.only if SECTIONS[name][1] in [None, *dlpack.supported_isas()]]
    results = {name: run_section(name, inputs, isa) for name in names}
    titles = {name: f"{name}, whose goal is {goal}" for name, goal in GOALS.items()}
    report = "\n".join(
        f"## {titles.get(name, name)}\n\n{table(times)}" for name, times in results.items()
    )
    (args.out / "cpu.md").write_text(report, encoding="utf-8")
    if shown := {case: row for name in PLOTTED for case, row in results.get(name, {}).items()}:
        plot(shown, f"One CPU thread, {isa}", args.out / "cpu.png")
    print(f"\n{report}\nWritten to {args.out}")


if __name__ == "__main__":
    main()
