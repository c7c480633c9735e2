"""Bans each token that would complete a bad word, however the tokens before it spell its start."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Iterator, Sequence

from ._vocabulary import Mask, Vocabulary, mask_of

_MOST_KEPT = 256  # masks, of which each has a bit for every token


class BadWords:
    """
    Attributes:
        sequences: The ids of the words that hold a special token, since that writes no bytes.
    """

    def __init__(self, vocabulary: Vocabulary, words: Sequence[str]) -> None:
        self._vocabulary = vocabulary
        special = vocabulary.special.values()
        everything = "\0".join(words)
        held = [content for content in special if content in everything]
        with_special = [word for word in words if any(content in word for content in held)]
        self.sequences = [
            vocabulary.tokenizer.encode(form, add_special_tokens=False).ids
            for word in with_special
            for form in (word, f" {word.lstrip()}")
        ]
        self._words = sorted({word.encode() for word in words})
        self._longest = max(map(len, self._words))
        self._always = mask_of(self._whole_in_a_token(), vocabulary.size)
        self._completions = functools.lru_cache(_MOST_KEPT)(self._complete)

    def banned_after(self, history: Sequence[int]) -> Mask:
        tail = b""
        for token in reversed(history):
            if len(tail := self._vocabulary.pieces[token] + tail) >= self._longest:
                break
        banned = self._always
        for start in range(max(len(tail) - self._longest + 1, 0), len(tail)):
            if self._starting_with(tail[start:]):
                banned = banned | self._completions(tail[start:])
        return banned

    def _whole_in_a_token(self) -> Iterator[int]:
        """A token that is a longer word, as "class" is for "ass", is another word."""
        for word in self._words:
            for token in self._vocabulary.holding(word):
                if _stands_alone(
                    word.decode(), self._vocabulary.pieces[token].decode(errors="replace")
                ):
                    yield token

    def _starting_with(self, start: bytes) -> range:
        return range(*(bisect.bisect_right(self._words, each) for each in (start, start + b"\xff")))

    def _complete(self, start: bytes) -> Mask:
        rests = (self._words[index][len(start) :] for index in self._starting_with(start))
        ids = (token for rest in rests for token in self._vocabulary.starting_with(rest))
        return mask_of(ids, self._vocabulary.size)


@functools.lru_cache(16)
def without_bad_words(texts: tuple[str, ...], words: tuple[str, ...]) -> tuple[str, ...]:
    everything = "\0".join(texts)
    held = [word for word in words if word in everything]
    return tuple(text for text in texts if not any(_stands_alone(word, text) for word in held))


def _stands_alone(word: str, text: str) -> bool:
    text, place = f" {text} ", 0
    while (place := text.find(word, place + 1, -1)) > 0:
        end = place + len(word)
        if not (_is_one_word(text[place - 1 : place + 1]) or _is_one_word(text[end - 1 : end + 1])):
            return True
    return False


def _is_one_word(pair: str) -> bool:
    """Scripts without capitals often put nothing between words, so only the others count."""
    return all(letter.lower() != letter.upper() for letter in pair)
