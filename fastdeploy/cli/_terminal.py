"""The standard streams, which may be terminals, pipes, full or closed."""

from __future__ import annotations

import argparse
import io
import os
import sys
from typing import NoReturn, TextIO

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0)]
_VISIBLE = {code: f"\\x{code:02x}" for code in _CONTROLS if chr(code) not in "\t\n"}


def visible(text: str) -> str:
    """Spells out the characters that a terminal would obey. They could rewrite its screen."""
    return text.translate(_VISIBLE)


def tell(message: str) -> None:
    """Messages quote prompts, paths and templates, and a log ends up on a terminal too."""
    print(visible(message), file=sys.stderr)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(visible(message))


class _Closed(io.TextIOBase):
    """Stands for a closed stream, which Python gives as None. Paddle flushes it on exit."""

    def write(self, text: str) -> int:
        return len(text)


def standard_input() -> TextIO:
    if sys.stdin is None:
        raise OSError("standard input is closed")
    return sys.stdin


def standard_output() -> TextIO:
    if isinstance(sys.stdout, _Closed):
        raise OSError("standard output is closed")
    return sys.stdout


def plug_closed_streams() -> None:
    """Otherwise the next file to be opened takes a stream's number, and gets libraries' logs."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout, sys.stderr = sys.stdout or _Closed(), sys.stderr or _Closed()


def flush_output() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        # Python's own last flush must not complain a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise
