"""Reads text with any line ending and any byte order mark, and adds whole lines to a file."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Iterator
from typing import Any

from ._input_limits import WHOLE_FILE, Limit

MARK = "\N{BYTE ORDER MARK}"
_CHUNK = 2**16
# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "compressed by gzip",
    b"PAR1\x15": "a Parquet file",
    b"{\\rtf1": "rich text",
}


def read_text(path: str | os.PathLike[str], limit: Limit = WHOLE_FILE) -> str:
    with open(path, "rb") as stream:
        return read_whole(stream, os.fspath(path), limit)


def read_whole(stream: Any, name: str, limit: Limit = WHOLE_FILE) -> str:
    pieces, size = [], 0
    for piece in decode(stream, name):
        limit.check(name, size := size + len(piece))
        pieces.append(piece)
    return "".join(pieces).removeprefix(MARK)


def decode(stream: Any, name: str, passes_faults: bool = False) -> Iterator[str]:
    """Pieces of the text as they arrive, with every line ending as a line feed.

    With `passes_faults`, bytes that make no character come as lone surrogates.
    """
    data = stream.read1(_CHUNK)
    # A pipe may deliver a part of a mark.
    while data and any(mark.startswith(data) for mark in _MARKS) and (more := stream.read1(_CHUNK)):
        data += more
    for start, kind in _NOT_TEXT.items():
        if data.startswith(start):
            raise ValueError(f"{name} is {kind}: save it as plain text, CSV or JSON")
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
        yield text
        if not data:
            return
        number, data = number + text.count("\n"), stream.read1(_CHUNK)


def append_whole(descriptor: int, data: bytes) -> None:
    """All of it or none, though a disk may fill in mid-line.

    It goes past Python's buffer, which would write the rest as the file closes.
    """
    size = os.fstat(descriptor).st_size
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except BaseException:
        os.ftruncate(descriptor, size)
        os.lseek(descriptor, size, os.SEEK_SET)
        raise
