"""Keeps what people write from becoming the tokens that open and close a conversation's turns.

Each place in a message where such a token could begin is marked before the template runs. So the
tokens that are whole afterwards are the template's own, and any other is encoded as plain text.
"""

from __future__ import annotations

import copy
import re
import secrets
from typing import Any

from tokenizers import AddedToken

from .._lazy import LazyProperty

# Some checkpoints do not flag their roles' tokens as special, but they have this shape.
_ROLE_SHAPE = re.compile(r"<[|\uff5c].*[|\uff5c]>")
_TELLING_LENGTH = 3  # of a token's start. A template may cut out what follows, or join on more


class ControlTokens:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._tokens = {
            number: token
            for number, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or _ROLE_SHAPE.fullmatch(token.content)
        }
        self._numbers = {token.content: number for number, token in self._tokens.items()}
        # Digits pass through a template's JSON, trimming and changes of case.
        self._nonce = str(secrets.randbelow(10**30) + 10**30)
        self._whole = _any_of(map(re.escape, sorted(self._numbers, key=len, reverse=True)))
        starts = {re.escape(text[:_TELLING_LENGTH]) for text in self._numbers}
        starts |= {
            re.escape(text[:length]) + r"\s*\Z"
            for text in self._numbers
            for length in range(1, _TELLING_LENGTH)
        }
        self._start = re.compile(f"(?={_any_of(starts).pattern}).", re.DOTALL)

    def mark(self, text: str) -> str:
        return self._start.sub(lambda found: f"{self._nonce}{ord(found[0]):07}", text)

    def unmark(self, text: str) -> str:
        return re.sub(self._nonce + r"(\d{7})", lambda found: chr(int(found[1])), text)

    def has_forged(self, ids: list[int], marked: str) -> bool:
        """Whether the ids of the unmarked text have more control tokens than the template wrote."""
        return sum(map(self._tokens.__contains__, ids)) > len(self._whole.findall(marked))

    def encode(self, marked: str, name: str) -> list[int]:
        tokenizer, real_ids = self._with_aliases
        text = self.unmark(self._whole.sub(lambda found: self._alias(found[0]), marked))
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        unknown = getattr(tokenizer.model, "unk_token", None)
        for token in self._tokens.keys() & ids:
            if (content := self._tokens[token].content) != unknown and content in text:
                raise ValueError(
                    f"{name} holds {content}, which this tokenizer cannot spell as text"
                )
        return [real_ids.get(token, token) for token in ids]

    def _alias(self, content: str) -> str:
        return f"{self._nonce}:{self._numbers[content]}:"

    @LazyProperty
    def _with_aliases(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that spells control tokens out, and treats an alias as it did the token."""
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.add_special_tokens(list(self._numbers))
        tokenizer.add_tokens(
            [
                AddedToken(
                    self._alias(t.content),
                    lstrip=t.lstrip,
                    rstrip=t.rstrip,
                    normalized=t.normalized,
                )
                for t in self._tokens.values()
            ]
        )
        tokenizer.encode_special_tokens = True
        aliases = {tokenizer.token_to_id(self._alias(c)): n for c, n in self._numbers.items()}
        return tokenizer, aliases


def _any_of(patterns: Any) -> re.Pattern[str]:
    return re.compile("|".join(patterns) or "(?!)")
