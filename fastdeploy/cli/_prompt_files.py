"""Reads prompts from a file, however an editor saved it."""

from __future__ import annotations

import codecs
import json
import re
import sys
from pathlib import Path
from typing import Any

# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompts(path: str) -> dict[str, Any]:
    """The prompts, each under a name that says where it stands. "-" is standard input."""
    name = "standard input" if path == "-" else path
    text = _decode(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes(), name)
    prompts = {}
    # Not splitlines(), which also breaks at characters that may be a part of a prompt.
    for number, marked_line in enumerate(re.split(r"\r\n|\n|\r", text), 1):
        # Files joined by `cat` have a mark in the middle.
        line, where = marked_line.removeprefix("\N{BYTE ORDER MARK}"), f"line {number} of {name}"
        if line.strip():
            prompts[where] = _parse(line, where) if path.lower().endswith(".jsonl") else line
    if not prompts:
        raise ValueError(f"{name} holds no prompt")
    return prompts


def _decode(data: bytes, name: str) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} of {name} is not {encoding}: save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} holds a zero byte, so it is not text: save it as UTF-8")
    return text


def _parse(line: str, where: str) -> Any:
    try:
        entry = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{where} is not valid JSON: {error}") from None
    prompt = entry.get("prompt") if isinstance(entry, dict) else entry
    if isinstance(prompt, str) or (
        isinstance(prompt, list) and all(type(i) is int for i in prompt)
    ):
        return prompt
    raise ValueError(f'{where} must be text, a list of ids, or an object with one as "prompt"')
