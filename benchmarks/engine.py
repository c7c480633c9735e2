"""What the engine's features cost or save, on one thread: python -m benchmarks.engine."""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import paddle

from benchmarks.harness import Row, seconds, table_of_rows
from benchmarks.models import SMALL, TEXT
from fastdeploy import LLM, SamplingParams
from fastdeploy._binding import dlpack
from fastdeploy.devices import find_device
from fastdeploy.models import MambaModel, TransformerConfig, mamba_stack_spec

DRAWN = SamplingParams(temperature=0.8, top_k=50, top_p=0.9, seed=0, ignore_eos=True)
GREEDY = replace(DRAWN, temperature=0)
HYBRID = "M-M-M*-" * 3  # about as large as SmolLM2
STORY = {"type": "string", "minLength": 300}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": STORY},
    "required": ["name", "age", "story"],
    "additionalProperties": False,
}


class Pair(NamedTuple):
    """Two ways to work. Each sets itself up, and returns the seconds that count."""

    title: str
    work: Callable[[], float]
    baseline_title: str
    baseline: Callable[[], float]
    goal: str


def new_ids(count: int) -> list[int]:
    """A prompt that no cache holds."""
    return np.random.randint(100, 10_000, count).tolist()


def _second_turn(title: str, llm: LLM, reply: SamplingParams) -> Pair:
    question = {"role": "user", "content": "Thank you. Now say in one sentence who counts ships."}
    one_token = replace(GREEDY, max_tokens=1)
    num_new = 0

    def answer_again() -> float:
        nonlocal num_new
        # The number makes each chat a new one.
        messages = [{"role": "user", "content": f"{new_ids(1)} Summarize: {' '.join([TEXT] * 22)}"}]
        [first] = llm.chat(messages, replace(reply, max_tokens=16))
        messages += [{"role": "assistant", "content": first.outputs.text}, question]
        num_known = len(first.prompt_token_ids) + len(first.outputs.token_ids)
        num_new = len(llm.chat_prompt(messages)) - num_known
        print(f"{num_known} tokens, and {num_new} new ones", flush=True)
        return seconds(lambda: llm.chat(messages, one_token))

    def read_as_many() -> float:
        return seconds(functools.partial(llm.generate, new_ids(num_new), one_token))

    return Pair(title, answer_again, "Reading only the new tokens", read_as_many, "1.5")


def second_turn(llm: LLM) -> Iterator[Pair]:
    yield _second_turn("The first token of a chat's second turn", llm, GREEDY)


def hybrid_turn(llm: LLM) -> Iterator[Pair]:
    """Its weights are random, so it may write one word, whose text gives the same tokens again."""
    config = TransformerConfig(len(HYBRID), 768, 12, mamba_num_groups=1)
    sizes = llm.tokenizer.get_vocab_size(), 2048
    model = MambaModel(config, mamba_stack_spec, *sizes, hybrid_override_pattern=HYBRID)
    hybrid = LLM(model, tokenizer=SMALL)
    del model  # while it is held, each call looks for changes in it
    reply = replace(GREEDY, allowed_token_ids=llm.tokenizer.encode(" ship").ids)
    yield _second_turn("The same, with Mamba layers and random weights", hybrid, reply)


def endings(llm: LLM) -> Iterator[Pair]:
    params = SamplingParams(prompt_logprobs_from=1000, max_tokens=0)

    def score(count: int) -> float:
        context = new_ids(1000)
        prompts = [context + new_ids(8) for _ in range(count)]
        return seconds(lambda: llm.generate(prompts, params))

    title = "Scoring 8 endings of 8 tokens, after a context of 1,000"
    yield Pair(title, lambda: score(8), "One ending", lambda: score(1), "1.5")


def threads(llm: LLM) -> Iterator[Pair]:
    params = replace(DRAWN, max_tokens=32)

    def each_in_a_thread() -> float:
        prompts = [new_ids(16) for _ in range(8)]
        with ThreadPoolExecutor(8) as pool:
            return seconds(lambda: list(pool.map(llm.generate, prompts, [params] * 8)))

    def one_batch() -> float:
        return seconds(functools.partial(llm.generate, [new_ids(16) for _ in range(8)], params))

    yield Pair(
        "Eight threads that call `generate`", each_in_a_thread, "One batch", one_batch, "1.25"
    )


def completions(llm: LLM) -> Iterator[Pair]:
    def write(n: int) -> float:
        return seconds(functools.partial(llm.generate, new_ids(500), replace(DRAWN, n=n)))

    title = "`n = 4`, 16 tokens after a prompt of 500"
    yield Pair(title, lambda: write(4), "`n = 1`", lambda: write(1), "1.4")


def schema(llm: LLM) -> Iterator[Pair]:
    prompt = llm.chat_prompt([{"role": "user", "content": "Describe a sailor in JSON."}])

    def mean_step(**options: Any) -> float:
        params = replace(DRAWN, max_tokens=48, **options)
        [result] = llm.generate(prompt, params)  # so that the timed call is not the first use
        return seconds(lambda: llm.generate(prompt, params)) / len(result.outputs.token_ids)

    title = "A step with a JSON schema"
    yield Pair(title, lambda: mean_step(json_schema=SCHEMA), "Without", mean_step, "1.1")


def python_time(step: Callable[[], object]) -> float:
    """A step's seconds outside its recorded program, whose weights empty the processor's cache."""
    runtime, inside = type(find_device("paddle")).runtime, []

    def run(*arguments: Any) -> Any:
        start = time.perf_counter()
        results = runtime.run(*arguments)
        inside.append(time.perf_counter() - start)
        return results

    timed = SimpleNamespace(run=run, copy=runtime.copy, record=runtime.record)
    with mock.patch.object(type(find_device("paddle")), "runtime", timed):
        return seconds(step) - sum(inside)


def python(llm: LLM) -> Iterator[Pair]:
    def step_time(batch: int, timer: Callable[[Callable[[], object]], float]) -> float:
        engine = llm.engine()
        for _ in range(batch):
            engine.add_request(new_ids(16), replace(DRAWN, max_tokens=64))
        return median([timer(engine.step) for _ in range(48)][2:])

    for batch in 1, 8:
        own, whole = (functools.partial(step_time, batch, each) for each in (python_time, seconds))
        yield Pair(f"A step of {batch} outside the model", own, "The whole step", whole, "0.4 ms")


def start(_: LLM) -> Iterator[Pair]:
    def first_token(framework: str) -> float:
        command = [sys.executable, "-m", "fastdeploy", "chat", SMALL, "Hi", "--temperature=0"]
        with subprocess.Popen(
            [*command, f"--framework={framework}"],
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process:
            taken = seconds(lambda: process.stdout and process.stdout.read(1))
            process.communicate()
        if process.returncode:
            raise AssertionError(f"the command failed with {framework}")
        return taken

    ours, paddles = (functools.partial(first_token, name) for name in ("numpy", "paddle"))
    title = "From the start of `chat` to its first token, on all threads"
    yield Pair(title, ours, "With Paddle", paddles, "1,500 ms")


def queue(llm: LLM) -> Iterator[Pair]:
    def own_time(waiting: int) -> float:
        engine = llm.engine()
        for _ in range(llm.max_num_seqs + waiting):
            engine.add_request(new_ids(16), replace(DRAWN, max_tokens=64))
        engine.step()
        return median(python_time(engine.step) for _ in range(48))

    title = "A step of 8 outside the model, with 1,000 waiting"
    yield Pair(title, lambda: own_time(1000), "With 10", lambda: own_time(10), "1")


def _drafts(title: str, llm: LLM, count: int, prompts: list[Any], params: SamplingParams) -> Pair:
    texts = set[tuple[str, ...]]()

    def write(num_draft_tokens: int) -> float:
        llm.num_draft_tokens = num_draft_tokens
        outputs = (llm.generate(prompt, params)[0].outputs for prompt in prompts)
        taken = seconds(lambda: texts.add(tuple(output.text for output in outputs)))
        llm.num_draft_tokens = 0
        if len(texts) > 1:
            raise AssertionError(f"{title}: the drafts changed the text")
        return taken

    return Pair(title, lambda: write(count), "No drafts", lambda: write(0), "under 1")


def repeats(llm: LLM) -> Iterator[Pair]:
    copying = f"Original: {TEXT}\nAn exact copy: The lighthouse"
    yield _drafts(
        "4 drafts from repeats, copying", llm, 4, [copying], replace(GREEDY, max_tokens=28)
    )
    yield _drafts("4 drafts from repeats, free text", llm, 4, [TEXT], replace(DRAWN, max_tokens=64))


def draft_model(_: LLM) -> Iterator[Pair]:
    llm = LLM("openai-community/gpt2", draft_model="distilbert/distilgpt2")
    prompts = [TEXT, "The capital of France is", "def fibonacci(n):"]
    for count in 1, 3:
        for name, params in {"greedy": GREEDY, "sampled": DRAWN}.items():
            title = f"GPT-2 with {count} from distilgpt2, {name}"
            yield _drafts(title, llm, count, prompts, replace(params, max_tokens=24))


SECTIONS = {
    section.__name__: section
    for section in [
        second_turn,
        hybrid_turn,
        endings,
        threads,
        completions,
        schema,
        python,
        start,
        queue,
        repeats,
        draft_model,
    ]
}


def time_pair(pair: Pair, rounds: int) -> Row:
    """The two take turns, to share any noise."""
    times = [(pair.work(), pair.baseline()) for _ in range(rounds)]
    work, baseline = map(median, zip(*times, strict=True))
    row = {"Work": pair.title, "ms": f"{work * 1e3:,.2f}", "Beside": pair.baseline_title}
    row |= {
        "its ms": f"{baseline * 1e3:,.2f}",
        "Ratio": f"{work / baseline:.2f}",
        "Goal": pair.goal,
    }
    print(row, flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    paddle.set_device("cpu")
    dlpack.set_num_threads(1)
    llm = LLM(SMALL)
    pairs = (pair for name in args.only for pair in SECTIONS[name](llm))
    print(table_of_rows([time_pair(pair, args.rounds) for pair in pairs]))


if __name__ == "__main__":
    main()
