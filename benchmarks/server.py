"""The server against the library and llama-server, and in a crowd: python -m benchmarks.server.

The servers, the library and the clients all run on the same `--threads` cores. Only the crowd's
clients may use the others.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import llama_cpp
from benchmarks.harness import Row, median_seconds, seconds, table_of_rows
from benchmarks.http_client import Answer, get, started, stream
from benchmarks.models import TEXT, folder_of
from fastdeploy import LLM, SamplingParams
from fastdeploy._binding import dlpack

CLIENTS, PROMPT_TOKENS = 16, 32
CROWD, ENDINGS, ENDING_TOKENS = 500, 8, 8
FILLING_ROUNDS = 4096 // (CLIENTS * PROMPT_TOKENS)
ALL_CORES = sorted(os.sched_getaffinity(0))
GREEDY = {"temperature": 0, "top_k": 1, "ignore_eos": True}


def new_ids(count: int) -> list[int]:
    """A prompt that no cache holds."""
    return np.random.randint(100, 10_000, count).tolist()


def greedy(max_tokens: int) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, **GREEDY)  # type: ignore[arg-type]


def row(work: str, measured: str, goal: str = "") -> Row:
    print(work, measured, sep=": ", flush=True)
    return {"Work": work, "Measured": measured, "Goal": goal}


def check_text(llm: LLM, port: int) -> None:
    answer = asyncio.run(stream(port, prompt=TEXT, max_tokens=8, **GREEDY))
    if answer.text != (expected := llm.generate(TEXT, greedy(8))[0].outputs.text):
        raise AssertionError(f"a server wrote {answer.text!r}, and the library {expected!r}")


def serve_clients(port: int, length: int) -> None:
    async def all_at_once() -> list[Answer]:
        prompts = (new_ids(PROMPT_TOKENS) for _ in range(CLIENTS))
        calls = (stream(port, prompt=ids, max_tokens=length, **GREEDY) for ids in prompts)
        return await asyncio.gather(*calls)

    if {answer.num_tokens for answer in asyncio.run(all_at_once())} != {length}:
        raise AssertionError("a stream has the wrong length")


def quickest_llama(folder: Path, args: argparse.Namespace) -> tuple[str, list[object]]:
    """Tries its settings that matter, and returns the best one's name and command."""
    common = [args.llama / "bin/llama-server", "--threads", args.threads, "--parallel", CLIENTS]
    common += ["--ctx-size", CLIENTS * 256, "--cache-ram", 0, "--samplers", "top_k", "--no-webui"]
    trials = []
    for dtype, flash, cache in itertools.product(
        ["float16", "bfloat16"], ["on", "off"], ["--kv-unified", "--no-kv-unified"]
    ):
        if not (path := args.out / f"135m-{dtype}-with-tokenizer.gguf").exists():
            llama_cpp.write_gguf(folder, path, dtype, with_tokenizer=True)
        name = f"{dtype}, flash {flash}, {cache}"
        command = [*common, "--model", path, "--flash-attn", flash, cache]
        with started(command) as port:
            serve_clients(port, 1)
            trials.append(
                (seconds(functools.partial(serve_clients, port, args.tokens)), name, command)
            )
        print(f"llama-server ({name}): {trials[-1][0]:.2f} s", flush=True)
    return min(trials)[1:]


def throughput(llm: LLM, port: int, folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    def library() -> None:
        llm.generate([new_ids(PROMPT_TOKENS) for _ in range(CLIENTS)], greedy(args.tokens))

    works: list[Callable[[], None]] = [library, functools.partial(serve_clients, port, args.tokens)]
    with contextlib.ExitStack() as stack:
        if args.llama:
            name, command = quickest_llama(folder, args)
            check_text(llm, theirs := stack.enter_context(started(command)))
            works.append(functools.partial(serve_clients, theirs, args.tokens))
        times = median_seconds(*works, rounds=args.rounds)
    alone, ours, *peers = (CLIENTS * args.tokens / each for each in times)
    work = f"Tokens a second to {CLIENTS} streaming clients"
    yield row(work, f"{ours:.0f}, {ours / alone:.0%} of the library's {alone:.0f}", "90%")
    for rate in peers:
        yield row(
            f"The same from llama-server ({name})", f"{rate:.0f}: ours is {ours / rate:.2f}x", "1x"
        )


def first_token(llm: LLM, port: int, args: argparse.Namespace) -> Iterator[Row]:
    def in_the_library() -> float:
        ids, start = new_ids(8), time.perf_counter()
        news = llm.stream(ids, greedy(4))
        next(news)
        elapsed = time.perf_counter() - start
        list(news)
        return elapsed

    def served() -> float:
        # The bias rules out a first token that is half a character, and so makes no event.
        fields = GREEDY | {"max_tokens": 4, "logit_bias": {"1000": 100}}
        return asyncio.run(stream(port, prompt=new_ids(8), **fields)).first_seconds

    pairs = [(in_the_library(), served()) for _ in range(8 * args.rounds)]
    alone, ours = (1000 * median(column) for column in zip(*pairs, strict=True))
    measured = f"{ours - alone:.1f} ms, on the library's {alone:.1f}"
    yield row("Time that HTTP adds to the first token", measured, "10 ms")


def health_delays(port: int, pipe: Connection) -> None:
    """Asks until it is told to stop. In the clients' process it would time their turns too."""
    delays = []
    while not pipe.poll(0.02):
        start = time.perf_counter()
        if get(port, "/health")[0] != 200:
            raise AssertionError("the server is not healthy")
        delays.append(1000 * (time.perf_counter() - start))
    pipe.send(delays)


def crowd(port: int, args: argparse.Namespace) -> Iterator[Row]:
    statuses, numbers = Counter[int](), iter(range(args.requests))
    sizes: list[float] = []

    async def client() -> None:
        for number in numbers:
            answer = await stream(port, prompt=new_ids(4), max_tokens=2, **GREEDY)
            statuses[answer.status] += 1
            if statuses.total() % max(args.requests // 5, 1) == 0:
                sizes.append(await asyncio.to_thread(resident_megabytes, port))
            if answer.status == 429 and answer.events[0]["error"]["message"]:
                await asyncio.sleep(1)  # its Retry-After
            elif answer.status != 200 or answer.num_tokens != 2:
                raise AssertionError(f"request {number} got {answer}")

    async def run() -> None:
        await asyncio.gather(*(client() for _ in range(CROWD)))

    # The cache is reserved at once, but counts as memory only when it has been written.
    for _ in range(FILLING_ROUNDS):
        serve_clients(port, 1)
    cores, (ours, theirs) = os.sched_getaffinity(0), multiprocessing.Pipe()
    os.sched_setaffinity(0, ALL_CORES)
    multiprocessing.Process(target=health_delays, args=(port, theirs), daemon=True).start()
    theirs.close()  # so that a probe which has failed breaks the pipe
    asyncio.run(run())
    ours.send("stop")
    delays = ours.recv()
    os.sched_setaffinity(0, cores)
    work = f"{CROWD} clients at once, for {args.requests:,} requests"
    yield row(work, f"{statuses[200]:,} answered, {statuses[429]:,} refused with 429", "no other")
    yield row("Its memory after each fifth", ", ".join(f"{s:.0f}" for s in sizes) + " MB", "flat")
    measured = "{:.0f} ms, 99% within {:.0f}, and {:.0f} at most".format(
        *np.percentile(delays, [50, 99, 100])
    )
    yield row("`/health` meanwhile", measured, "100 ms")


def resident_megabytes(port: int) -> float:
    (size,) = re.findall(r"(?m)^process_resident_memory_bytes (.*)", get(port, "/metrics")[1])
    return float(size) / 1e6


def scoring(llm: LLM, args: argparse.Namespace) -> Iterator[Row]:
    params = SamplingParams(max_tokens=0, prompt_logprobs_from=args.context)

    def score(count: int) -> None:
        context = new_ids(args.context)
        results = llm.generate([context + new_ids(ENDING_TOKENS) for _ in range(count)], params)
        if {sum(map(bool, each.prompt_logprobs or ())) for each in results} != {ENDING_TOKENS}:
            raise AssertionError("an ending lacks scores")

    one, several = median_seconds(lambda: score(1), lambda: score(ENDINGS), rounds=args.rounds)
    work = f"Scoring {ENDINGS} endings of a context of {args.context:,}, in the library"
    yield row(work, f"{several:.2f} s, {several / one:.2f}x of one", "1.5x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["throughput", "first-token", "crowd", "scoring"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, default=1, help="and as many cores")
    parser.add_argument("--llama", type=Path, help="a folder that scripts/build_llama made")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64, help="for each streaming client")
    parser.add_argument("--requests", type=int, default=5000, help="from the crowd")
    parser.add_argument("--context", type=int, default=1000, help="before the endings")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    args = parser.parse_args()
    os.sched_setaffinity(0, ALL_CORES[: args.threads])
    os.environ["FASTDEPLOY_NUM_THREADS"] = str(args.threads)
    dlpack.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)

    folder = folder_of("135m", args.out)
    llm = LLM(folder, framework="numpy", max_num_seqs=CLIENTS)
    with started([sys.executable, "-m", "fastdeploy", "serve", folder, "--device=cpu"]) as port:
        check_text(llm, port)
        works = [
            throughput(llm, port, folder, args),
            first_token(llm, port, args),
            crowd(port, args),
            scoring(llm, args),
        ]
        rows = [
            r for part, work in zip(parts, works, strict=True) if part in args.only for r in work
        ]
    title = f"Medians. Cores: {args.threads}. Kernels: {dlpack.active_isa()}."
    report = f"{title}\n\n{table_of_rows(rows)}"
    (args.out / f"server-{args.threads}.md").write_text(report, encoding="utf-8")
    print(report)


if __name__ == "__main__":
    main()
