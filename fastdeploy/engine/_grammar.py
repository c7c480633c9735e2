"""Constrained text: llguidance says which tokens may come next, as a mask for `sample`."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._lazy import LazyProperty
from ._interrupts import uninterrupted
from .params import SamplingParams

# With free white space, a small model can write line breaks until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_KEPT = 32


class Grammar:
    """One completion's place in a grammar. llguidance keeps a failure as a state."""

    def __init__(self, matcher: Any, end_ids: Sequence[int]) -> None:
        self._matcher, self.end_ids = matcher, end_ids

    def copy(self) -> Grammar:
        return Grammar(self._matcher.deep_copy(), self.end_ids)

    def mask_after(self, drafts: Sequence[int]) -> NDArray[np.int32]:
        """Drafts go to a copy, so that a rejected one leaves no trace."""
        matcher = self._matcher
        if drafts:
            matcher = matcher.deep_copy()
            matcher.try_consume_tokens(drafts)
        return np.frombuffer(matcher.compute_bitmask(), np.int32)

    def add(self, token: int) -> bool:
        """Returns whether nothing can follow the token."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    @property
    def error(self) -> str:
        return self._matcher.get_error()


class Grammars:
    """Compiles the constraints of one tokenizer, and keeps the latest."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_ids: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_ids = tokenizer, vocab_size, end_ids
        self._compiled = functools.lru_cache(_MOST_KEPT)(self._compile)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammars, (self._tokenizer, self._vocab_size, self._end_ids)

    def of(self, params: SamplingParams, name: str) -> Grammar | None:
        """The constraint at its start, if there is one. It is shared, so advance only a copy."""
        if not params.is_constrained:
            return None
        if self._tokenizer is None:
            raise ValueError(f"{name} has a constraint, but the checkpoint has no tokenizer.json")
        try:
            # llguidance would take a handler's exception for a fault in the constraint.
            return uninterrupted(lambda: self._compiled(_source_of(params)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} has a constraint that cannot be used: {error}") from None

    def _compile(self, source: str) -> Grammar:
        import llguidance

        matcher = llguidance.LLMatcher(self._vocabulary, source, log_level=0)
        # The first mask is the slowest, and every copy would compute it again.
        matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return Grammar(matcher, self._vocabulary.eos_tokens)

    @LazyProperty
    def _vocabulary(self) -> Any:
        import llguidance

        size = max(self._vocab_size, self._tokenizer.get_vocab_size())
        ends = [token for token in self._end_ids if token < size]
        return llguidance.LLTokenizer(self._tokenizer.to_str(), size, ends or None)


def _source_of(params: SamplingParams) -> str:
    from llguidance import LLMatcher

    if params.regex is not None:
        return LLMatcher.grammar_from_regex(params.regex)
    if params.choices is not None:
        literals = (json.dumps(choice, ensure_ascii=False) for choice in params.choices)
        return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(literals)}")
    return LLMatcher.grammar_from_json_schema(params.json_schema, defaults=_JSON_STYLE)
