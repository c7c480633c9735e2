"""The prompts in a file: a text a line, or JSON Lines."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from typing import Any

from ._lines import name_of, read_lines
from ._terminal import tell

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".txt": "text"}
_KEYS = "prompt", "messages"  # some data sets have both, and then the first counts


@dataclass(frozen=True)
class Entry:
    name: str  # what messages call it
    prompt: Any  # text or ids, or with `is_chat` a conversation
    is_chat: bool = False
    fields: dict[str, Any] = field(default_factory=dict)  # the rest of its line


def read_prompts(path: str, format: str | None = None) -> list[Entry]:
    """Without a format the file's name decides, and failing that it is text."""
    format = format or _FORMATS.get(os.path.splitext(path)[1].lower())
    entries: list[Entry] = []
    for name, line in read_lines(path):
        if format is None and not entries:
            _question_json(line, name)
        entries.append(_parse(line, name) if format == "jsonl" else Entry(name, line))
    if not entries:
        raise ValueError(f"{name_of(path)} holds no prompt")
    return entries


def _question_json(line: str, name: str) -> None:
    """A quotation or a list may well be a prompt, but hardly an object with one of our keys."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return
    if isinstance(value, dict) and not value.keys().isdisjoint(_KEYS):
        raise ValueError(
            f"{name} looks like JSON: give --input-format jsonl to read it so, "
            "or --input-format text to continue it as it stands"
        )
    if isinstance(value, str | list | dict):
        tell(f"note: {name} is taken as raw text. For JSON Lines give --input-format jsonl")


def _parse(line: str, name: str) -> Entry:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = str(error)
        if isinstance(error, json.JSONDecodeError):
            why = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise ValueError(
            f"{name} is not valid JSON: {why}. Each line must be a whole value; "
            "for raw text give --input-format text"
        ) from None
    fields = value if isinstance(value, dict) else {"prompt": value}
    if fields.get("prompt") is None and "messages" in fields:
        return Entry(name, fields.pop("messages"), is_chat=True, fields=fields)
    prompt = fields.pop("prompt", None)
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and all(type(i) is int for i in prompt)
    ):
        return Entry(name, prompt, fields=fields)
    raise ValueError(
        f'{name} must be text, a list of ids, or an object with one as "prompt" or with "messages"'
    )
