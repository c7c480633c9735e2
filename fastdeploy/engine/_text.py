"""Turns a sequence's new tokens into text as they come."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """A token's text depends on its neighbours: it may hold a part of a character, or a space that
    is dropped at the start of a text. So each is decoded after the few before it."""

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        # A character has four bytes at most, so one of these windows starts at a whole one.
        windows = (list(prompt_ids[-size:]) for size in range(4, 8))
        self._ids = min(windows, key=lambda ids: self._decode(ids).count(_PART_OF_A_CHARACTER))
        self._num_read, self._read_text = len(self._ids), self._decode(self._ids)

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that the token completes. The last also brings what remains incomplete."""
        if token is not None:
            self._ids.append(token)
        text = self._decode(self._ids)
        if text.endswith(_PART_OF_A_CHARACTER) and not is_last:
            return ""
        new = text[len(os.path.commonprefix([text, self._read_text])) :]  # noqa: RUF071
        # Special tokens decode to nothing, and could not stand as the next token's neighbours.
        if new:
            del self._ids[: self._num_read]
            self._read_text = self._decode(self._ids)
        self._num_read = len(self._ids)
        return new

    def _decode(self, ids: list[int]) -> str:
        return "" if self._tokenizer is None else self._tokenizer.decode(ids)
