"""Continue prompts with a GPT-2, Llama, Mamba2 or NemotronH checkpoint."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from ._prompt_files import read_prompts

if TYPE_CHECKING:
    from ..engine import StreamOutput

# Options that are left out keep the defaults of SamplingParams and LLM.
_SAMPLING: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "default": 64, "help": "the most new tokens (default 64)"},
    "min_tokens": {"type": int, "help": "do not stop within this many"},
    "temperature": {"type": float, "help": "0 is greedy (default 1)"},
    "top_k": {"type": int},
    "top_p": {"type": float},
    "min_p": {"type": float},
    "seed": {"type": int},
    "repetition_penalty": {"type": float},
    "frequency_penalty": {"type": float},
    "presence_penalty": {"type": float},
    "stop": {"action": "append", "help": "end before this text; may be repeated"},
    "ignore_eos": {"action": "store_true", "help": "go on past the model's end tokens"},
    "logprobs": {"type": int, "help": "with --output: this many likeliest ids for each token"},
}
_ENGINE: dict[str, dict[str, Any]] = {
    "max_num_seqs": {"type": int, "help": "prompts that run at once (default 8)"},
    "num_draft_tokens": {"type": int, "help": "speculate on this many tokens a step"},
    "dtype": {"choices": ["auto", "float32", "float16", "bfloat16"]},
}


def run(argv: Sequence[str]) -> None:
    arguments = _parse(argv)
    prompts = {f"prompt {number}": text for number, text in enumerate(arguments.prompts, 1)}
    if arguments.prompts_file:
        prompts |= read_prompts(arguments.prompts_file)

    # Paddle takes seconds to import, which --help and a mistyped path should not wait for.
    from ..engine import LLM, SamplingParams
    from ..engine.prompts import PromptReader
    from ..models.checkpoint import Checkpoint

    # Importing Paddle lowers the root logger to INFO, which would print each request to the hub.
    logging.getLogger().setLevel(logging.WARNING)
    params = SamplingParams(**_given(arguments, _SAMPLING))
    reader = PromptReader.of(Checkpoint(arguments.model))
    num_read = sum(len(reader.encode(prompt, name)) for name, prompt in prompts.items())
    llm = LLM(arguments.model, **_given(arguments, _ENGINE))

    listed, bar = list(prompts.values()), _Progress()
    news = _in_order(llm.stream(listed, params, on_progress=bar.update))
    start, num_new, is_first = time.perf_counter(), 0, True
    with _open_output(arguments.output) as output, contextlib.closing(bar):
        for item in news:
            if output.isatty():
                bar.close()  # the text itself now shows the progress
            if arguments.output:
                output.write(_as_json(item))
            else:
                output.write(_as_text(item, listed, is_first))
            output.flush()
            num_new, is_first = num_new + len(item.token_ids), item.result is not None
    seconds = time.perf_counter() - start
    print(
        f"{num_new} new tokens after {num_read} of prompt in {seconds:.2f} s: "
        f"{num_new / seconds:.1f} tokens/s",
        file=sys.stderr,
    )


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m fastdeploy generate", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a folder, or a name on the hub")
    parser.add_argument("prompts", metavar="PROMPT", nargs="*", help="raw text")
    parser.add_argument(
        "--prompts-file", metavar="FILE", help="a prompt a line, or .jsonl; - is standard input"
    )
    parser.add_argument("--output", metavar="FILE", help="write JSON Lines; - is standard output")
    for name, settings in (_SAMPLING | _ENGINE).items():
        parser.add_argument("--" + name.replace("_", "-"), **settings)
    arguments = parser.parse_intermixed_args(argv)

    source, target = arguments.prompts_file, arguments.output
    if not arguments.prompts and not source:
        parser.error("give a PROMPT or --prompts-file")
    if arguments.logprobs is not None and not target:
        parser.error("--logprobs needs --output")
    if target and target != "-":
        if not os.path.isdir(os.path.dirname(target) or ".") or os.path.isdir(target):
            parser.error(f"--output must name a file in a folder that exists, got {target}")
        if (
            source
            and all(map(os.path.isfile, [source, target]))
            and os.path.samefile(source, target)
        ):
            parser.error(f"--output would overwrite the prompts in {source}")
    return arguments


def _given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name)) is not None}


def _in_order(news: Iterable[StreamOutput]) -> Iterator[StreamOutput]:
    """The earliest unfinished prompt streams, and the others' text waits for its turn."""
    waiting: dict[int, list[StreamOutput]] = defaultdict(list)
    current = 0
    for item in news:
        waiting[item.index].append(item)
        while current in waiting:
            items = waiting.pop(current)
            yield from items
            current += items[-1].result is not None


def _as_text(item: StreamOutput, prompts: Sequence[object], is_first: bool) -> str:
    gap = "\n" if item.index else ""
    return f"{gap}{prompts[item.index]}" * is_first + item.text + "\n" * (item.result is not None)


def _as_json(item: StreamOutput) -> str:
    if item.result is None:
        return ""
    record = {"prompt": item.result.prompt} | dataclasses.asdict(item.result.outputs)
    del record["error"]
    line = json.dumps(record, ensure_ascii=False)
    # JSON lets these stand in a string, but many readers break a line at them.
    return line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}) + "\n"


def _open_output(path: str | None) -> contextlib.AbstractContextManager[TextIO]:
    if path and path != "-":
        return open(path, "w", encoding="utf-8", newline="\n")
    # A terminal may lack a character, but JSON is UTF-8 whatever the locale.
    settings = {"encoding": "utf-8"} if path else {"errors": "replace"}
    sys.stdout.reconfigure(**settings)  # type: ignore[union-attr]
    return contextlib.nullcontext(sys.stdout)


class _Progress:
    """A bar on standard error, once the work has taken a while."""

    def __init__(self) -> None:
        from tqdm import tqdm

        interval = 0.1 if sys.stderr.isatty() else 30  # a log needs few lines
        self._bar = tqdm(unit=" tokens", delay=max(interval, 1), mininterval=interval, leave=False)
        self.close: Callable[[], None] = self._bar.close

    def update(self, done: int, total: int) -> None:
        self._bar.total = total
        self._bar.update(done - self._bar.n)
