"""Tokens a second on the CPU, beside llama.cpp and transformers.

python -m benchmarks.generation
"""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from benchmarks import llama_cpp
from benchmarks.harness import OURS, Row, seconds, table_of_rows
from benchmarks.models import MODELS, TEXT, folder_of, weight_bytes
from benchmarks.steps import Steps, our_steps, transformers_steps
from fastdeploy import LLM
from fastdeploy._binding import dlpack

FLOOR, LLAMA = "one read of the weights", "llama.cpp"


class Case(NamedTuple):
    batch: int
    prompt: int
    rounds: int  # of the prefill
    prefill_goal: float | None = None  # ours over llama.cpp's
    decode_goal: float | None = None


class Weights(NamedTuple):
    options: dict[str, Any]  # for LLM
    forms: list[str]  # llama.cpp's equals
    cases: dict[str, Case]


_SIXTEEN_BITS = {
    "1": Case(1, 32, 1, decode_goal=1),
    "4": Case(4, 32, 1, decode_goal=1.3),
    "16": Case(16, 32, 1, decode_goal=1.15),
    "512": Case(1, 512, 3, prefill_goal=1.1),
    "4096": Case(1, 4096, 1, prefill_goal=1.1, decode_goal=0.95),
}
_QUANTIZED = {
    "1": Case(1, 32, 1, decode_goal=1.1),  # or within 1.1x of one read of the weights
    "4": Case(4, 32, 1, decode_goal=1.2),
    "16": Case(16, 32, 1, decode_goal=1.2),
    "512": Case(1, 512, 3, prefill_goal=1.2),
}
WEIGHTS = {
    "16": Weights({}, ["float16", "bfloat16"], _SIXTEEN_BITS),
    # Its prefills should also be level with those of transformers in bfloat16.
    "bfloat16": Weights({"dtype": "bfloat16"}, ["bfloat16"], _SIXTEEN_BITS),
    "wint8": Weights({"quantization": "wint8"}, ["Q8_0"], _QUANTIZED),
    "wint4": Weights({"quantization": "wint4"}, ["Q4_0"], _QUANTIZED),
}


def check_tokens(llm: LLM, peers: dict[str, Steps], prompt: list[int]) -> None:
    def first_tokens(steps: Iterator[list[int]]) -> list[list[int]]:
        return list(itertools.islice(steps, 4))

    expected = first_tokens(our_steps(llm, [prompt], temperature=0))
    for name, steps in peers.items():
        if first_tokens(steps([prompt])) != expected:
            raise AssertionError(f"the greedy tokens differ from those of {name}")


def time_case(
    case: Case, contenders: dict[str, Steps], floor: Callable[[], object], steps: int
) -> Iterator[Row]:
    """The contenders take turns, to share any noise. Each prompt is new, so no cache can help."""
    prefills: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(case.rounds):
        prompts = np.random.randint(1, 250, (case.batch, case.prompt)).tolist()
        running = {name: start(prompts) for name, start in contenders.items()}
        for name, each in running.items():
            next(each)
            prefills[name].append(seconds(each.__next__))
    if case.prefill_goal:
        yield _row(f"Prefill, {case.prompt:,} tokens", case.prompt, prefills, case.prefill_goal)
    if case.decode_goal:
        works = {name: each.__next__ for name, each in running.items()} | {FLOOR: floor}
        decodes: dict[str, list[float]] = {name: [] for name in works}
        for _, (name, work) in itertools.product(range(0, steps, 4), works.items()):
            # The first step of a turn wakes this contender's threads, while the last one's spin.
            decodes[name] += [seconds(work) for _ in range(5)][1:]
        after = f", after {case.prompt:,} tokens" * (case.prompt > 32)
        yield _row(f"Decode, B = {case.batch}{after}", case.batch, decodes, case.decode_goal)


def _row(title: str, tokens: int, times: dict[str, list[float]], goal: float) -> Row:
    rates = {name: tokens / median(values) for name, values in times.items()}
    row = {"Tokens a second": title, OURS: f"{rates.pop(OURS):,.1f}"}
    if forms := {name: rates.pop(name) for name in list(rates) if name.startswith(LLAMA)}:
        best = max(forms, key=forms.__getitem__)
        ratio = tokens / median(times[OURS]) / forms[best]
        row |= {LLAMA: f"{forms[best]:,.1f}", "its best form": best.removeprefix(f"{LLAMA} ")}
        row |= {"ours over it": f"{ratio:.2f}", "goal": str(goal)}
    print(row, flush=True)
    return row | {name: f"{rate:,.1f}" for name, rate in rates.items()}


def load_peers(folder: Path, args: argparse.Namespace) -> dict[str, Steps]:
    peers: dict[str, Steps] = {}
    for form in WEIGHTS[args.weights].forms * bool(args.llama):
        path = llama_cpp.gguf_of(args.llama, folder, form, args.out / args.model)
        steps = llama_cpp.Model(args.llama, path).steps
        for flash in False, True:
            name = f"{LLAMA} {form}{', flash' * flash}"
            peers[name] = functools.partial(steps, threads=args.threads, flash=flash)
    for dtype in args.transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        peers[f"transformers {dtype}"] = functools.partial(transformers_steps, model)
    return peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="135m", help="the others are random")
    parser.add_argument("--weights", choices=WEIGHTS, default="16")
    parser.add_argument("--only", nargs="+", choices=_SIXTEEN_BITS, help="batches and prompts")
    parser.add_argument("--threads", type=int, default=1, help="for every contender")
    parser.add_argument("--steps", type=int, default=24, help="decode steps to time")
    parser.add_argument("--llama", type=Path, help="a folder that scripts/build_llama made")
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--transformers", nargs="*", choices=dtypes, default=dtypes)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build/benchmarks"),
        help="for the table and the peers' files",
    )
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(args.threads)
    dlpack.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)

    folder = folder_of(args.model, args.out)
    options, _, cases = WEIGHTS[args.weights]
    llm, peers = LLM(folder, device="cpu", max_num_seqs=16, **options), load_peers(folder, args)
    if llm.tokenizer and not options:  # a random model's tokens are near ties
        check_tokens(llm, peers, llm.tokenizer.encode(TEXT).ids)
    size = weight_bytes(folder, options.get("quantization"))
    weights = torch.from_numpy(np.ones(size // 4, np.float32))
    contenders: dict[str, Steps] = {OURS: functools.partial(our_steps, llm), **peers}
    rows = [
        row
        for name, case in cases.items()
        if name in (args.only or cases)
        for row in time_case(case, contenders, weights.sum, args.steps)
    ]
    title = f"Medians. Threads: {args.threads}. Kernels: {dlpack.active_isa()}."
    report = f"{title}\n\n{table_of_rows(rows)}"
    name = f"generation-{args.model}-{args.weights}-{args.threads}.md"
    (args.out / name).write_text(report, encoding="utf-8")
    print(report)


if __name__ == "__main__":
    main()
