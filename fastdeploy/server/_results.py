"""A batch's file of results, which is also the record of what has been done."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import sqlite3
from collections.abc import Iterator

from .._text_files import append_whole
from ._json import Json, encode

ID_PREFIX = "batch_req_"
_LINE_START = b'{"id":"' + ID_PREFIX.encode()


class Names:
    """A set of strings in a temporary file, so that memory does not grow with it."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("")
        self._table.execute("CREATE TABLE names (name BLOB PRIMARY KEY) WITHOUT ROWID")

    def add(self, name: str) -> bool:
        """Returns whether it is new."""
        return bool(self._run("INSERT OR IGNORE INTO names VALUES (?)", name).rowcount)

    def __contains__(self, name: str) -> bool:
        return bool(self._run("SELECT 1 FROM names WHERE name = ?", name).fetchone())

    def close(self) -> None:
        self._table.close()

    def _run(self, statement: str, name: str) -> sqlite3.Cursor:
        try:
            return self._table.execute(statement, [name.encode(errors="surrogatepass")])
        except sqlite3.OperationalError as error:
            raise OSError(f"cannot keep the custom_ids in a temporary file: {error}") from None


class Results:
    """Lines are only ever added, each whole or not at all."""

    def __init__(self, path: str, descriptor: int, done: Names) -> None:
        self._path, self._descriptor, self._done = path, descriptor, done

    @classmethod
    @contextlib.contextmanager
    def open(cls, path: str) -> Iterator[Results]:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise ValueError(f"the results must go to an ordinary file, got {path}")
        with open(path, "a+b") as file, contextlib.closing(Names()) as done:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise OSError(f"another batch is writing to {path}") from None
            results = cls(path, file.fileno(), done)
            file.seek(0)
            for number, line in enumerate(file, 1):
                results._recall(line, number)
            yield results
            os.fsync(file)

    def has(self, result: Json) -> bool:
        """Whether an earlier run wrote one with this custom_id, or failing that with this id."""
        return _name_of(result) in self._done

    def add(self, result: Json) -> None:
        self._append(encode(result) + b"\n")

    def _recall(self, line: bytes, number: int) -> None:
        is_whole = line.endswith(b"\n")
        try:
            if line.strip():
                self._done.add(_name_of(json.loads(line)))
        except (KeyError, TypeError, ValueError, RecursionError):
            # A kill leaves the start of a line, and a loss of power may leave zeros.
            if is_whole or not _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)]):
                raise ValueError(
                    f"line {number} of {self._path} is not the result of a batch, so the file is "
                    "left as it is: name another for the results"
                ) from None
            os.ftruncate(self._descriptor, os.fstat(self._descriptor).st_size - len(line))
        else:
            if not is_whole:
                self._append(b"\n")

    def _append(self, data: bytes) -> None:
        try:
            append_whole(self._descriptor, data)
        except OSError as error:
            raise OSError(
                f"cannot write to {self._path}: {error.strerror}. Its results are whole, and the "
                "same command goes on from them"
            ) from None


def _name_of(result: Json) -> str:
    """A request has a custom_id too, but no response."""
    custom_id, _ = result["custom_id"], result["response"]
    return f"id {result['id']}" if custom_id is None else f"custom_id {custom_id}"
