"""Tokens as text and bytes, and their log-probabilities in the two forms that OpenAI has."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..engine import TokenLogprobs
from ._json import Json

_LEAST = -9999.0  # JSON has no infinity, and OpenAI writes this
# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_AS_LATIN_1 = {0x100 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
_ONE_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = {number: token.content for number, token in added.items() if token.special}
        # Some decoders drop the space that opens a text, so a token is decoded after another.
        self._before = tokenizer.encode("a", add_special_tokens=False).ids
        self._skipped = len(tokenizer.decode(self._before, False))
        self.spell = functools.cache(self._spell)

    def width(self, token: int) -> int:
        """How many characters begin in it."""
        return sum(byte & 0xC0 != 0x80 for byte in self.spell(token)[1])

    def for_chat(self, tokens: Sequence[int], scores: Sequence[TokenLogprobs]) -> Json:
        content = [
            self._entry(token, score.logprob)
            | {"top_logprobs": [self._entry(*each) for each in score.top.items()]}
            for token, score in zip(tokens, scores, strict=True)
        ]
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], scores: Sequence[TokenLogprobs | None], offsets: Iterable[int]
    ) -> Json:
        return {
            "tokens": [self.spell(token)[0] for token in tokens],
            "token_logprobs": [score and max(score.logprob, _LEAST) for score in scores],
            "top_logprobs": [s and self._top(t, s) for t, s in zip(tokens, scores, strict=True)],
            "text_offset": list(offsets),
        }

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = self.spell(token)
        return {"token": text, "logprob": max(logprob, _LEAST), "bytes": list(data)}

    def _top(self, token: int, score: TokenLogprobs) -> dict[str, float]:
        """The likeliest, and the token itself. Of two with one text, the likelier stands."""
        top: dict[str, float] = {}
        for each, logprob in [*score.top.items(), (token, score.logprob)]:
            top.setdefault(self.spell(each)[0], max(logprob, _LEAST))
        return top

    def _spell(self, token: int) -> tuple[str, bytes]:
        """Its text and its bytes. A part of a character has a text like `bytes:\\xe4`."""
        text = self._tokenizer.decode([*self._before, token], False)[self._skipped :]
        name = self._tokenizer.id_to_token(token)
        if "\ufffd" not in text or "\ufffd" in name:
            return text, text.encode()
        byte = _ONE_BYTE.fullmatch(name)
        data = bytes.fromhex(byte[1]) if byte else name.translate(_AS_LATIN_1).encode("latin-1")
        return "bytes:" + "".join(f"\\x{each:02x}" for each in data), data
