"""Checks prompts and their options against a model."""

from __future__ import annotations

import functools
import itertools
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._checks import check_int
from .._lazy import LazyProperty
from ._bad_words import BadWords
from ._defaults import Defaults
from ._grammar import Grammars
from ._vocabulary import Vocabulary as Vocabulary
from .params import OPTIONS, SamplingParams, is_unset

if TYPE_CHECKING:
    from ..checkpoints import Checkpoint
    from ..network import Model, ModelSpec

Prompt: TypeAlias = str | Sequence[int]
Conversation: TypeAlias = Sequence[Mapping[str, Any]]

# Tokenizing takes a second and 130 MB for each million characters, so a text that could never fit
# is refused by its length. Prose has about 4 characters a token.
_MOST_CHARS_A_TOKEN, _CHARS_ALWAYS_READ, _MOST_CHARS = 32, 2**17, 2**22


# As in OpenAI's completions. A text that has no end of its own would fill the context.
_TOKENS_AFTER_RAW_TEXT = 16
_LISTS_KEPT = 16


class ChatIds(list[int]):
    """A conversation's ids. A reply has an end of its own, so by default it has no limit."""

    def __add__(self, more: Any) -> ChatIds:  # type: ignore[override]
        return ChatIds([*self, *more])


def _without_tensors(value: Any) -> Any:
    """An array of NumPy, Paddle or PyTorch as a list, and the items of `list(array)` as numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [item.tolist() if getattr(item, "ndim", None) == 0 else item for item in value]
    return value


class PromptReader:
    """It needs no weights, so bad prompts can be refused before any are loaded.

    An error calls the prompt by the `name` that is given with it.
    """

    def __init__(
        self, model: Model | ModelSpec, checkpoint: Checkpoint | None, use_generation_config: bool
    ) -> None:
        self.max_model_len, self.vocab_size = model.max_sequence_length, model.vocab_size
        self.checkpoint = checkpoint
        self.tokenizer: Any = checkpoint and checkpoint.tokenizer
        ends = checkpoint.eos_token_ids() if checkpoint else ()
        self.eos_token_ids = tuple(token for token in ends if token < self.vocab_size)
        all_ends = checkpoint.all_end_ids() if checkpoint else ()
        self._all_end_ids = [token for token in all_ends if token < self.vocab_size]
        self._chat_template = checkpoint.chat_template() if checkpoint else None
        self.uses_generation_config = use_generation_config
        self.defaults = Defaults({}, self.vocab_size, "")
        if checkpoint and use_generation_config:
            self.defaults = Defaults(
                checkpoint.generation_config(), self.vocab_size, checkpoint.name
            )
        self.vocabulary = Vocabulary(self.tokenizer, self.vocab_size)
        self.grammars = Grammars(self.vocabulary)
        chars = _MOST_CHARS_A_TOKEN * self.max_model_len
        self.max_prompt_chars = min(max(chars, _CHARS_ALWAYS_READ), _MOST_CHARS)

    def encode(self, prompt: Any, name: str, only_scores: bool = False) -> list[int]:
        if isinstance(prompt, str):
            ids = self._tokenize(prompt, name, adds_special=True) if prompt else []
            return self._checked(ids, prompt, name, only_scores)
        if isinstance(prompt, Mapping):
            raise TypeError(
                f"{name} must be text or a list of ids, got the keys {reprlib.repr(list(prompt))}. "
                "Of a tokenizer's result pass input_ids, and pass messages to chat()"
            )
        ids = _without_tensors(prompt)
        if not isinstance(ids, list | tuple | range):
            raise TypeError(f"{name} must be text or a list of ids, got {reprlib.repr(prompt)}")
        return self._checked(ids, ids, name, only_scores)

    def encode_chat(
        self,
        messages: Conversation,
        name: str,
        template: str | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        if self._chat_template is None:
            raise ValueError(f"{name} is a conversation, but the model was given no tokenizer")
        self._need_tokenizer(f"{name} is a conversation")
        guard = self.checkpoint.control_tokens  # type: ignore[union-attr]
        try:
            marked = self._chat_template.render(messages, template, kwargs, guard.mark)
        except (TypeError, ValueError) as error:
            raise type(error)(guard.unmark(f"{name}: {error}")) from None
        # The template writes the start token itself.
        ids = self._tokenize(text := guard.unmark(marked), name, adds_special=False)
        if guard.has_forged(ids, marked):
            ids = guard.encode(marked, name)
        return ChatIds(self._checked(ids, text, name, False))

    def complete(
        self,
        params: SamplingParams,
        prompt: object,
        length: int,
        name: str,
        raw_limit: int = _TOKENS_AFTER_RAW_TEXT,
    ) -> SamplingParams:
        """Checks a prompt's options, and fills in those that are unset."""
        ends_itself = isinstance(prompt, ChatIds) or params.is_constrained
        params = self.defaults.fill(params, length, None if ends_itself else raw_limit, name)
        for option in (each for each in OPTIONS if OPTIONS[each].kind in ("ids", "biases")):
            highest = max(getattr(params, option) or [0])
            check_int(f"{name}: an id in {option}", highest, 0, self.vocab_size - 1)
        if params.stop:
            self._need_tokenizer(f"{name} has stop strings")
        self.bad_words(params, name)
        self.grammars.of(params, name)
        return params

    def stop_ids(self, params: SamplingParams, prompt: object) -> frozenset[int]:
        """Raw text ends where it would in transformers. The rest end at any end token."""
        ends: Iterable[int] = self._all_end_ids
        if params.is_constrained:  # where it may end or go on, the model needs a way to choose
            ends = ends or params.stop_token_ids or self.vocabulary.special
        elif params.ignore_eos:
            ends = ()
        elif not isinstance(prompt, ChatIds):
            ends = self.eos_token_ids
        return frozenset([*params.stop_token_ids, *ends])

    def bad_words(self, params: SamplingParams, name: str) -> BadWords | None:
        if not params.bad_words or params.choices:  # its grammar leaves out those that hold one
            return None
        self._need_tokenizer(f"{name} has bad words")
        return self._bad_words(params.bad_words)

    def bad_sequences(self, params: SamplingParams, name: str) -> NDArray[np.int64] | None:
        """Runs of ids that are never completed, as rows that -1 pads."""
        rows = self.defaults.bad_sequences if is_unset(params.bad_words) else []
        if words := self.bad_words(params, name):
            rows = words.sequences
        columns = list(itertools.zip_longest(*filter(None, rows), fillvalue=-1))
        return np.array(columns, np.int64).T if columns else None

    def special_stops(self, params: SamplingParams) -> dict[int, str]:
        """The special tokens that a stop string holds."""
        special, stops = self.vocabulary.special if params.stop else {}, "\0".join(params.stop)
        return {number: content for number, content in special.items() if content in stops}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_bad_words"}

    @LazyProperty
    def _bad_words(self) -> Callable[[Any], BadWords]:
        """Many prompts share one list, and it is prepared once."""
        return functools.lru_cache(_LISTS_KEPT)(functools.partial(BadWords, self.vocabulary))

    def _checked(
        self, ids: Sequence[int], given: object, name: str, only_scores: bool
    ) -> list[int]:
        if not ids:
            raise ValueError(f"{name} is empty")
        if len(ids) + (not only_scores) > self.max_model_len:
            why = "cannot hold them" if only_scores else "must also hold a new one"
            raise ValueError(
                f"{name} ({reprlib.repr(given)}) has {len(ids)} tokens, but the model's context "
                f"of {self.max_model_len} {why}"
            )
        if not all(type(token) is int and 0 <= token < self.vocab_size for token in ids):
            for token in ids:
                check_int(f"an id in {name}", token, 0, self.vocab_size - 1)
        return list(map(int, ids))

    def _tokenize(self, text: str, name: str, adds_special: bool) -> list[int]:
        self._need_tokenizer(f"{name} is text")
        if len(text) > self.max_prompt_chars:
            raise ValueError(
                f"{name} has {len(text):,} characters, but the most for a context of "
                f"{self.max_model_len} tokens is {self.max_prompt_chars:,}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} is not valid Unicode at character {error.start}") from None
        # `encode` would hold the interpreter's lock, and so stall another thread's steps.
        return self.tokenizer.encode_batch([text], add_special_tokens=adds_special)[0].ids

    def _need_tokenizer(self, why: str) -> None:
        if self.tokenizer is None:
            raise ValueError(f"{why}, but the checkpoint has no tokenizer.json")
