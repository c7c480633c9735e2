"""Tokens as text and bytes, and their log-probabilities in the two forms that OpenAI has."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from ..engine import TokenLogprobs
from ..engine.prompts import Vocabulary
from ._json import Json

_LEAST = -9999.0  # JSON has no infinity, and OpenAI writes this


class Speller:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.special, self._pieces = vocabulary.special, vocabulary.pieces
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
        data = self.special[token].encode() if token in self.special else self._pieces[token]
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{each:02x}" for each in data), data
