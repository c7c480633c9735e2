"""Constrained text: llguidance says which tokens may come next, as a mask for `sample`.

It knows nothing of end tokens, which differ from request to request. Those are allowed here,
wherever the text is whole.
"""

from __future__ import annotations

import copy
import functools
import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from .._input_limits import DEMANDED
from .._lazy import LazyProperty
from .._text_files import MARK
from . import _schemas
from ._bad_words import without_bad_words
from ._interrupts import uninterrupted
from ._vocabulary import Mask, Vocabulary, mask_of
from .params import SamplingParams

T = TypeVar("T")

# With free white space, a small model can write line breaks until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance meets these in mid-text. They leave room for all that our own limits let in.
_STEP_LIMITS = {"max_items_in_row": 2**17, "step_max_items": 2**20, "step_lexer_fuel": 2**21}
_STACK = 2**25  # bytes. It takes about 5 KB for each level of references
# That size is the whole process's. By process, since a child would wait for ever for its parent's.
_stack_locks: dict[int, threading.Lock] = {}
_END = "<|end of the constraint|>"
_LONGEST_ERROR = 300
_MOST_KEPT = 32
# Signs have no other spelling than their own token, and a text may need one in order to end.
_CLOSERS = {"json_schema": rb'["\]}]', "regex": rb"[\W_]", "choices": rb"(?!)"}


class Grammar:
    """One completion's place in a grammar. llguidance keeps a failure as a state."""

    def __init__(self, start: Any, grammars: Grammars, kind: str) -> None:
        self._start = self._matcher = start
        self._grammars, self._kind = grammars, kind
        self.is_cornered = False  # the request's other options have left it no token

    def copy(self) -> Grammar:
        copied = Grammar(self._start, self._grammars, self._kind)
        copied._matcher = self._matcher.deep_copy()
        return copied

    def banned_in_mid_text(self, stop_ids: Iterable[int]) -> Mask:
        spelling, closer = self._grammars.lexicon.decode_bytes, _CLOSERS[self._kind]
        return self._mask_of(t for t in stop_ids if not re.fullmatch(closer, spelling([t])))

    def mask_after(
        self, drafts: Sequence[int], usable: Mask, ends: Mask, shunned: Mask, is_early: bool
    ) -> Mask:
        """Drafts go to a copy, so that a rejected one leaves no trace.

        Args:
            usable: The tokens that the request's other options leave.
            ends: Those that end the text once it is whole.
            shunned: Those that are drawn in mid-text only if no other can be.
            is_early: Whether the text must go on if it can.
        """
        matcher = self._matcher
        if drafts:
            matcher = matcher.deep_copy()
            matcher.try_consume_tokens(drafts)
        offered = np.frombuffer(matcher.compute_bitmask(), np.int32)[: len(usable)]
        mask = offered & usable & self._grammars.plain
        if matcher.is_accepting():
            mask = mask & ~ends if is_early else mask | (ends & usable)
            self.is_cornered |= not mask.any()
            return mask
        if not (mask & ~shunned).any() or not _takes_the_only_token(matcher, mask):
            mask = usable & (self._respellings(matcher) if matcher.compute_ff_bytes() else mask)
        return mask & ~shunned if (mask & ~shunned).any() else mask

    def add(self, token: int) -> bool:
        """Returns whether nothing can follow the token."""
        self._matcher.consume_token(token)
        return self._matcher.is_stopped()

    @property
    def is_whole(self) -> bool:
        return self._matcher.is_accepting()

    def fits(self, text: str) -> bool:
        matcher, ids = self._start.deep_copy(), self._grammars.lexicon.greedy_tokenize(text)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    @property
    def error(self) -> str:
        error = self._matcher.get_error()
        return error and f"its constraint failed: {_shortened(error)}"

    def _respellings(self, matcher: Any) -> Mask:
        """Where the text is fixed, llguidance offers only the tokenizer's own spelling of it.

        That is the best for the model, but it may be banned, or be a special token.
        """
        first = matcher.compute_ff_bytes()[:1]
        candidates = self._grammars.vocabulary.starting_with(first)
        return self._mask_of(token for token in candidates if matcher.validate_tokens([token]))

    def _mask_of(self, ids: Iterable[int]) -> Mask:
        return mask_of(ids, self._grammars.vocabulary.size)


def _takes_the_only_token(matcher: Any, mask: Mask) -> bool:
    """A tokenizer that changes its text, as by lowering its case, spells something else."""
    if np.count_nonzero(mask) != 1:
        return True
    word = int(mask.nonzero()[0][0])
    return bool(matcher.validate_tokens([32 * word + (int(mask[word]) % 2**32).bit_length() - 1]))


class Grammars:
    """Compiles the constraints of one vocabulary, and keeps the latest."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._compiled = functools.lru_cache(_MOST_KEPT)(self._compile)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammars, (self.vocabulary,)

    def of(self, params: SamplingParams, name: str) -> Grammar | None:
        """The constraint at its start, if there is one. It is shared, so advance only a copy."""
        if not params.is_constrained:
            return None
        if self.vocabulary.tokenizer is None:
            raise ValueError(f"{name} has a constraint, but the checkpoint has no tokenizer.json")
        try:
            return uninterrupted(lambda: self._compiled(*_constraint_of(params)))
        except (RecursionError, TypeError, ValueError) as error:
            why = _shortened(str(error))
            raise ValueError(f"{name} has a constraint that cannot be used: {why}") from None

    @LazyProperty
    def lexicon(self) -> Any:
        """llguidance's form of the tokenizer. It needs an end token, and gets one of its own."""
        import llguidance

        tokenizer = copy.deepcopy(self.vocabulary.tokenizer)
        tokenizer.add_special_tokens([_END])
        size = max(self.vocabulary.size, max(tokenizer.get_vocab().values()) + 1)
        return llguidance.LLTokenizer(tokenizer.to_str(), size, tokenizer.token_to_id(_END))

    @LazyProperty
    def plain(self) -> Mask:
        size = self.vocabulary.size
        return mask_of((t for t in range(size) if not self.lexicon.is_special_token(t)), size)

    def _compile(self, kind: str, constraint: Any) -> Grammar:
        matcher = _on_a_deep_stack(lambda: self._matcher(self._source(kind, constraint)))
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        DEMANDED.check("it", len(matcher.compute_ff_bytes()))
        return Grammar(matcher, self, kind)

    def _matcher(self, source: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False, **_STEP_LIMITS)
        matcher = LLMatcher(self.lexicon, source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and every copy would compute it again
        return matcher

    def _source(self, kind: str, constraint: Any) -> str:
        from llguidance import LLMatcher

        if kind == "json_schema":
            return _json_source(_schemas.prepared(constraint, self._can_start))
        if kind == "regex":
            _schemas.check_regexes([constraint])
            return LLMatcher.grammar_from_regex(constraint)
        for letter in set("".join(constraint)):
            if self.lexicon.decode_str(self.lexicon.greedy_tokenize(letter)) != letter:
                raise ValueError(f"the tokenizer cannot write {letter!r}")
        return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, constraint))}"

    def _can_start(self, schema: _schemas.Schema) -> bool:
        matcher, ids = self._matcher(_json_source(schema)), self.lexicon.greedy_tokenize('{"')
        # Any other fault is reported for the whole schema.
        return matcher.is_error() or matcher.validate_tokens(ids) == len(ids)


def _constraint_of(params: SamplingParams) -> tuple[str, Any]:
    if params.regex is not None:
        return "regex", params.regex
    if params.choices is not None:
        if not (choices := without_bad_words(params.choices, params.bad_words)):
            raise ValueError("every choice holds a bad word")
        return "choices", choices
    schema = params.json_schema
    text = schema if isinstance(schema, str) else json.dumps(schema, default=dict)
    return "json_schema", text.removeprefix(MARK)


def _json_source(schema: _schemas.Schema) -> str:
    from llguidance import LLMatcher

    return LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_JSON_STYLE)


def _on_a_deep_stack(work: Callable[[], T]) -> T:
    """The caller's own may be small, and llguidance would overflow it and end the process."""
    with ThreadPoolExecutor(1) as thread:
        with _stack_locks.setdefault(os.getpid(), threading.Lock()):
            usual = threading.stack_size(_STACK)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return future.result()


def _shortened(error: str) -> str:
    """llguidance may quote the whole constraint, with the cause before it or after it. Where its
    own tables overflow it panics, and adds a backtrace."""
    error = re.sub(r"lexer precomputation failed.*|panic: (?s:.*)", "it is too complex", error)
    error, half = error.removesuffix("\n<non-verbose/>"), _LONGEST_ERROR // 2
    return error if len(error) <= _LONGEST_ERROR else f"{error[:half]} ... {error[-half:]}"
