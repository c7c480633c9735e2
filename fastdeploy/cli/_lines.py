"""Reads lines of text, however an editor saved them, as they arrive and in bounded memory."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import Any

from .._input_limits import LINE
from .._text_files import MARK, decode
from ._terminal import standard_input


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def open_input(path: str) -> contextlib.AbstractContextManager[Any]:
    """Its bytes. "-" is the standard input."""
    return contextlib.nullcontext(standard_input().buffer) if path == "-" else open(path, "rb")


def read_lines(path: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after a name that says where it stands."""
    for number, line in enumerate(all_lines(path), 1):
        if line.strip():
            yield f"line {number} of {name_of(path)}", line


def all_lines(path: str, passes_faults: bool = False) -> Iterator[str]:
    """With `passes_faults`, one bad line does not end the reading, and a long one comes cut."""
    name, number, pending = name_of(path), 1, io.StringIO()
    with open_input(path) as stream:
        for text in itertools.chain(decode(stream, name, passes_faults), "\n"):
            # Not splitlines(), which also breaks at characters that may be a part of a prompt.
            for index, piece in enumerate(text.split("\n")):
                if index:
                    # Files joined by `cat` have a mark in the middle.
                    yield pending.getvalue().removeprefix(MARK)
                    number, pending = number + 1, io.StringIO()
                if pending.tell() <= LINE.most:
                    pending.write(piece)
                if not passes_faults:
                    LINE.check(f"line {number} of {name}", pending.tell())
