"""Turns a sequence's new tokens into text as they come.

`tokenizers.decoders.DecodeStream` would not do: it holds back all text for as long as that ends in
U+FFFD, and never gives up what it holds when the sequence ends.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

_PART_OF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# That character itself, as plain, byte-level and byte-fallback vocabularies spell it.
_SPELLED_OUT = (
    _PART_OF_A_CHARACTER,
    _PART_OF_A_CHARACTER.encode().decode("latin-1"),
    "<0xEF><0xBF><0xBD>",
)
_LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class Detokenizer:
    """A token's text depends on its neighbours: it may hold a part of a character, or a space that
    is dropped at the start of a text. So each is decoded after the few before it."""

    def __init__(self, tokenizer: Any, prompt_ids: Sequence[int], skips_special: bool) -> None:
        self._tokenizer, self._skips_special = tokenizer, skips_special
        # One of these windows starts at a whole character.
        sizes = range(_LONGEST_CHARACTER, 2 * _LONGEST_CHARACTER)
        windows = (list(prompt_ids[-size:]) for size in sizes)
        self._ids = min(windows, key=lambda ids: self._decode(ids).count(_PART_OF_A_CHARACTER))
        self._num_read, self._read_text = len(self._ids), self._decode(self._ids)

    def add(self, token: int | None, is_last: bool) -> str:
        """The text that the token completes. The last also brings what remains incomplete."""
        # A token that is left out of the text would only pile up. A lone space may be dropped too.
        if token is not None and self._decode([token, token]):
            self._ids.append(token)
        text = self._decode(self._ids)
        if not is_last and self._ends_in_a_part(text):
            is_recent = len(self._ids) - self._num_read < _LONGEST_CHARACTER
            settled = text.rstrip(_PART_OF_A_CHARACTER) if is_recent else text[:-1]
            new = "" if self._read_text.startswith(settled) else self._read(settled)
            self._shorten_a_run()
            return new
        new = self._read(text)
        # What has written nothing could not stand as the next token's neighbour.
        if new:
            del self._ids[: self._num_read]
            self._read_text = self._decode(self._ids)
        self._num_read = len(self._ids)
        return new

    def _shorten_a_run(self) -> None:
        """Of tokens that each end in a part. Its start stays, since to some decoders one bad byte
        spoils all the bytes after it."""
        middle = slice(self._num_read + _LONGEST_CHARACTER, -_LONGEST_CHARACTER)
        if self._ids[middle]:
            del self._ids[middle]
            self._read_text = self._decode(self._ids)[:-1]

    def _read(self, text: str) -> str:
        known, self._read_text = self._read_text, text
        if text.startswith(known):
            return text[len(known) :]
        return text[len(os.path.commonprefix([text, known])) :]  # noqa: RUF071

    def _ends_in_a_part(self, text: str) -> bool:
        if not text.endswith(_PART_OF_A_CHARACTER):
            return False
        last = (self._tokenizer.id_to_token(token) for token in self._ids[-_LONGEST_CHARACTER:])
        return not "".join(filter(None, last)).endswith(_SPELLED_OUT)

    def _decode(self, ids: list[int]) -> str:
        return "" if self._tokenizer is None else self._tokenizer.decode(ids, self._skips_special)
