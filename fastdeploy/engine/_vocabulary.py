"""The bytes that each token writes, for finding the tokens that would spell something."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._lazy import LazyProperty

Mask: TypeAlias = NDArray[np.int32]  # a bit for each id, as `sample` takes it

# A byte-level vocabulary shows these bytes as themselves, and the others from U+0100 on.
_SHOWN = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {256 + n: byte for n, byte in enumerate(sorted({*range(256)} - {*_SHOWN}))}
_NEVER = b"\xff"  # in UTF-8
_KEY = 8  # bytes


def mask_of(ids: Iterable[int], vocab_size: int) -> Mask:
    chosen = np.zeros(-(-vocab_size // 32) * 32, bool)
    chosen[np.fromiter(ids, np.int64)] = True
    return np.packbits(chosen, bitorder="little").view(np.int32)


class Vocabulary:
    """Of the ids that the model can draw. Each table is made at its first use."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer, self.size = tokenizer, size

    @LazyProperty
    def special(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder().items()
        return {n: token.content for n, token in added if token.special and n < self.size}

    @LazyProperty
    def pieces(self) -> list[bytes]:
        """By id. A special token writes nothing."""
        # Each is decoded after a word, since a decoder may drop the space that starts a text.
        before = next(([t] for t in range(self.size) if self.tokenizer.decode([t]).isalpha()), [])
        start = len(self.tokenizer.decode(before))
        texts = self.tokenizer.decode_batch([[*before, token] for token in range(self.size)])
        return [self._bytes(token, text[start:]) for token, text in enumerate(texts)]

    def starting_with(self, start: bytes) -> list[int]:
        first, end = (
            bisect.bisect_left(self._in_order, each, key=self.pieces.__getitem__)
            for each in (start, start + _NEVER)
        )
        return self._in_order[first:end]

    def holding(self, part: bytes) -> list[int]:
        keys, owners = self._index
        low, high = (int.from_bytes(part[:_KEY].ljust(_KEY, pad), "big") for pad in (b"\0", _NEVER))
        first, end = keys.searchsorted(np.array([low, high + 1], np.uint64))
        return [token for token in set(owners[first:end].tolist()) if part in self.pieces[token]]

    def _bytes(self, token: int, text: str) -> bytes:
        """A part of a character decodes to U+FFFD, so its bytes come from the token's name."""
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        if byte := re.fullmatch("<0x(..)>", name := self.tokenizer.id_to_token(token)):
            return bytes.fromhex(byte[1])
        raw = name.translate(_BYTE_OF)
        return raw.encode("latin-1") if max(raw) <= "\xff" else text.encode()

    @LazyProperty
    def _in_order(self) -> list[int]:
        return sorted(range(self.size), key=self.pieces.__getitem__)

    @LazyProperty
    def _index(self) -> tuple[NDArray[np.uint64], NDArray[np.int32]]:
        """The few bytes from each place in each token, in order, and the token of that place."""
        owners = np.repeat(np.arange(self.size, dtype=np.int32), list(map(len, self.pieces)))
        joined = b"".join(self.pieces) + bytes(_KEY)
        keys = np.ndarray(len(owners), ">u8", joined, strides=1).astype(np.uint64)
        order = keys.argsort()
        return keys[order], owners[order]
