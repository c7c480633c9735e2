"""Writes what the engine streams, as text or as JSON Lines."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from .._text_files import append_whole
from ._launch import Launch
from ._terminal import standard_output, tell, visible

if TYPE_CHECKING:
    from ..engine import CompletionOutput, RequestOutput, StreamOutput, TokenLogprobs
    from ._requests import Request

# JSON lets these stand in a string. But terminals obey the first, many readers break a line at
# the next two, and UTF-8 has no form for half a surrogate pair.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Output:
    def __init__(self, file: TextIO, launch: Launch) -> None:
        self._file = file
        self.is_terminal = file.isatty()
        # The launcher copies a rank's output to its own terminal.
        self._may_be_seen = self.is_terminal or launch.is_split
        self._is_file = False
        with contextlib.suppress(OSError):  # a stream that Python keeps in memory has no number
            self._is_file = stat.S_ISREG(os.fstat(file.fileno()).st_mode)

    def write(self, text: str) -> None:
        self._file.write(visible(text) if self._may_be_seen else text)
        self._file.flush()

    def write_record(self, line: str) -> None:
        """Whole or not at all, where the output is a file."""
        if not self._is_file:
            return self.write(line)
        self._file.flush()
        append_whole(self._file.fileno(), line.encode())


@contextlib.contextmanager
def open_output(path: str | None, launch: Launch, overwrites: bool = False) -> Iterator[Output]:
    """None is text on standard output, and "-" is JSON there."""
    if not launch.is_first:
        path = os.devnull
    if path and path != "-":
        if not overwrites and os.path.isfile(path) and os.path.getsize(path):
            _keep_a_copy(path)
        with open(path, "w", encoding="utf-8", newline="\n") as file:
            yield Output(file, launch)
        return
    # A terminal may lack a character, but JSON is UTF-8 whatever the locale.
    settings = {"encoding": "utf-8"} if path else {"errors": "replace"}
    standard_output().reconfigure(**settings)  # type: ignore[attr-defined]
    yield Output(standard_output(), launch)


def _keep_a_copy(path: str) -> None:
    """Under a numbered name, as `cp --backup` gives. A copy, so that links to the file hold."""
    names = (f"{os.path.realpath(path)}.~{number}~" for number in itertools.count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    try:
        shutil.copy2(path, copy)
    except BaseException:
        Path(copy).unlink(missing_ok=True)  # a part of it would pass for the whole
        raise
    tell(f"note: what {path} held is now in {copy}")


def in_order(news: Iterable[StreamOutput]) -> Iterator[StreamOutput]:
    """The earliest unfinished prompt streams, and the others' text waits for its turn."""
    waiting: dict[int, list[StreamOutput]] = defaultdict(list)
    current = 0
    for item in news:
        waiting[item.index].append(item)
        while current in waiting:
            items = waiting.pop(current)
            yield from items
            current += items[-1].result is not None


def as_text(item: StreamOutput, request: Request, is_first: bool) -> str:
    """A prompt's first completion streams, and its others follow when all have finished."""
    prompt = "" if request.entry.is_chat else str(request.entry.prompt)
    text = ("\n" if item.index else "") + prompt if is_first else ""
    if item.completion == 0:
        text += item.text
    if item.result is None:
        return text
    return "\n\n".join([text, *(prompt + c.text for c in item.result.completions[1:])]) + "\n"


def as_json(result: RequestOutput, request: Request) -> str:
    entry = request.entry
    record = {"messages" if entry.is_chat else "prompt": entry.prompt}
    record |= _completion(result.outputs)
    if why := request.failure(result):
        record["error"] = why
    if len(result.completions) > 1:
        record["completions"] = list(map(_completion, result.completions))
    if result.prompt_logprobs is not None:
        record["prompt_token_ids"] = result.prompt_token_ids
        record["prompt_logprobs"] = _logprobs(result.prompt_logprobs)
    for given_name, value in request.other_fields.items():
        name = given_name
        while name in record or (name != given_name and name in request.other_fields):
            name = f"input_{name}"
        record[name] = value
    line = json.dumps(record, ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n"


def _completion(completion: CompletionOutput) -> dict[str, Any]:
    return {
        "text": completion.text,
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "logprobs": None if completion.logprobs is None else _logprobs(completion.logprobs),
    }


def _logprobs(tokens: Iterable[TokenLogprobs | None]) -> list[dict[str, Any] | None]:
    return [None if token is None else dataclasses.asdict(token) for token in tokens]
