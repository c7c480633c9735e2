"""Reads lines of text, however an editor saved them, as they arrive and in bounded memory."""

from __future__ import annotations

import codecs
import contextlib
import io
from collections.abc import Iterator
from typing import Any

from ._terminal import standard_input

# Far more than any context holds, with room for JSON's escapes and a line's other fields.
MOST_LINE_CHARS = 2**24
_CHUNK = 2**16
# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


def name_of(path: str) -> str:
    return "standard input" if path == "-" else path


def read_lines(path: str, passes_faults: bool = False) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after a name that says where it stands. "-" is the input.

    With `passes_faults`, one bad line does not end the reading. A long one comes cut, and bytes
    that are not UTF-8 come as lone surrogates.
    """
    name, number, pending = name_of(path), 1, io.StringIO()
    with contextlib.ExitStack() as stack:
        stream = standard_input().buffer if path == "-" else stack.enter_context(open(path, "rb"))
        for text in _decode(stream, name, passes_faults):
            # Not splitlines(), which also breaks at characters that may be a part of a prompt.
            for index, piece in enumerate(text.split("\n")):
                if index:
                    # Files joined by `cat` have a mark in the middle.
                    line = pending.getvalue().removeprefix("\N{BYTE ORDER MARK}")
                    if line.strip():
                        yield f"line {number} of {name}", line
                    number, pending = number + 1, io.StringIO()
                if pending.tell() <= MOST_LINE_CHARS:
                    pending.write(piece)
                if pending.tell() > MOST_LINE_CHARS and not passes_faults:
                    raise ValueError(
                        f"line {number} of {name} is too long: "
                        f"a line may have {MOST_LINE_CHARS:,} characters at most"
                    )


def _decode(stream: Any, name: str, passes_faults: bool) -> Iterator[str]:
    """Pieces of the text, with every line ending as a line feed, and one after the last line."""
    data = stream.read1(_CHUNK)
    # A pipe may deliver a part of a mark.
    while data and any(mark.startswith(data) for mark in _MARKS) and (more := stream.read1(_CHUNK)):
        data += more
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    lenient = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    characters = codecs.getincrementaldecoder(encoding)(lenient if passes_faults else "strict")
    endings, number = io.IncrementalNewlineDecoder(None, translate=True), 1
    while True:
        try:
            text = endings.decode(characters.decode(data, final=not data), final=not data)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding)
            number += endings.decode(before, final=True).count("\n")
            raise ValueError(
                f"line {number} of {name} is not {encoding}: save it as UTF-8"
            ) from None
        # A zero at the very start shows UTF-16 without a mark.
        if "\0" in (text[: 2 * (number == 1)] if passes_faults else text):
            raise ValueError(f"{name} holds a zero byte, so it is not text: save it as UTF-8")
        if not data:
            yield text + "\n"
            return
        yield text
        number, data = number + text.count("\n"), stream.read1(_CHUNK)
