"""The prompts in a file: a text a line, JSON Lines, JSON or CSV."""

from __future__ import annotations

import json
import os
import re
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._input_limits import WHOLE_FILE
from .._text_files import MARK, read_whole
from ._lines import name_of, open_input, read_lines
from ._tables import read_rows, separator_of
from ._terminal import tell

_BY_SUFFIX = {".ndjson": "jsonl", ".txt": "text", ".tsv": "csv"}
_BY_SUFFIX |= {f".{format}": format for format in ("jsonl", "json", "csv")}
_KEYS = "prompt", "messages"  # some data sets have both, and then the first counts
_SPACE = re.compile(rf"[\s{MARK}]*")


@dataclass(frozen=True)
class Entry:
    name: str  # what messages call it
    prompt: Any  # text or ids, or with `is_chat` a conversation
    is_chat: bool = False
    fields: dict[str, Any] = field(default_factory=dict)  # the rest of its line


def read_prompts(path: str, format: str | None = None) -> list[Entry]:
    """Without a format the file's name decides, and failing that it is text."""
    known = format or _BY_SUFFIX.get(os.path.splitext(path)[1].lower())
    entries = [_entry(name, value) for name, value in FORMATS[known or "text"](path)]
    if not entries:
        raise ValueError(f"{name_of(path)} holds no prompt")
    if not format and known in (None, "text"):
        first = entries[0]
        # Excel saves a table as "Unicode text" under the name .txt.
        if entries[1:] and separator_of(first.prompt):
            raise _doubt(first.name, "the header of a table", "csv")
        if not known:
            _question_json(first.prompt, first.name)
    return entries


def _doubt(name: str, looks: str, format: str) -> ValueError:
    return ValueError(
        f"{name} looks like {looks}: give --input-format {format} to read it so, "
        "or --input-format text to continue it as it stands"
    )


def _question_json(line: str, name: str) -> None:
    """A quotation or a list may well be a prompt, but hardly an object with one of our keys."""
    if line.strip() in ("[", "{", "[{"):
        raise _doubt(name, "JSON", "json")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return
    if isinstance(value, dict) and not value.keys().isdisjoint(_KEYS):
        raise _doubt(name, "JSON", "jsonl")
    if isinstance(value, str | list | dict):
        tell(f"note: {name} is taken as raw text. For JSON Lines give --input-format jsonl")


def _json_lines(path: str) -> Iterator[tuple[str, Any]]:
    for name, line in read_lines(path):
        try:
            yield name, json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{_not_json(name, error)}. Each line must be a whole value; for one over several "
                "lines give --input-format json, and for raw text --input-format text"
            ) from None


def _json_values(path: str) -> Iterator[tuple[str, Any]]:
    """A list of prompts, or values one after another, as in JSON Lines."""
    with open_input(path) as stream:
        text = read_whole(stream, name_of(path))
    decoder, start, end, number = json.JSONDecoder(), 0, 0, 1
    while (following := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        start, number = following, number + text.count("\n", start, following)
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            name = f"line {getattr(error, 'lineno', number)} of {name_of(path)}"
            raise ValueError(_not_json(name, error)) from None
        if isinstance(value, list) and not (_is_ids(value) or _is_conversation(value)):
            yield from ((f"item {n} of {name_of(path)}", item) for n, item in enumerate(value, 1))
        else:
            yield f"line {number} of {name_of(path)}", value


def _not_json(name: str, error: Exception) -> str:
    why = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        why = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return f"{name} is not valid JSON: {why}"


FORMATS = {"text": read_lines, "jsonl": _json_lines, "json": _json_values, "csv": read_rows}


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and "role" in first and first.keys().isdisjoint(_KEYS)


def _entry(name: str, value: Any) -> Entry:
    WHOLE_FILE.check_data(name, value)
    fields = value if isinstance(value, dict) else {"prompt": value}
    if _is_conversation(fields.get("prompt")):
        return Entry(name, fields.pop("prompt"), is_chat=True, fields=fields)
    if fields.get("prompt") in (None, "") and fields.get("messages") is not None:
        return Entry(name, fields.pop("messages"), is_chat=True, fields=fields)
    if isinstance(prompt := fields.get("prompt"), str) or _is_ids(prompt):
        return Entry(name, fields.pop("prompt"), fields=fields)
    raise ValueError(
        f'{name} must be text, a list of ids, or an object with one as "prompt" or with '
        f'"messages", got {reprlib.repr(value)}'
    )
