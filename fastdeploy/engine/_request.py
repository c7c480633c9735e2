"""A prompt, and its completions on their way through the engine. Nothing here touches a tensor."""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._lazy import LazyProperty
from ._bad_words import BadWords
from ._blocks import Lease
from ._grammar import Grammar
from ._outputs import CompletionOutput, FinishReason, RequestOutput, StreamOutput, TokenLogprobs
from ._transcript import Transcript
from ._vocabulary import Mask, mask_of
from .params import PENALTIES, PER_ROW, SamplingParams
from .prompts import PromptReader

# Far from any small number, so that one request's later completions are not another seed's first.
_SEED_STRIDE = 0x1E3779B97F4A7C15
_NO_TOKEN = "no token can be drawn, since its logits hold a NaN or its options ban every token"


@dataclass(eq=False)
class Request:
    """What the completions of one prompt share."""

    id: int
    index: int
    prompt: str | list[int]
    prompt_ids: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int  # cut to what there is room for
    reader: PromptReader
    grammar: Grammar | None
    stop_ids: frozenset[int]
    bad_words: BadWords | None
    bad_sequences: NDArray[np.int64] | None
    banned_first: list[int]  # as the first new token
    news: deque[StreamOutput]  # where its results go
    owner: Hashable  # requests of one owner wait their turn together

    sequences: list[Sequence] = field(default_factory=list)  # once the engine has taken it in
    num_finished: int = 0
    num_cached_tokens: int | None = None  # known once it has started
    num_read: int = 0  # of the prompt
    num_written: int = 0  # in all completions, with the room that a finished one left
    error: str | None = None  # of any completion
    prompt_logprobs: list[TokenLogprobs | None] = field(init=False)

    def __post_init__(self) -> None:
        first_scored = max(self.params.prompt_logprobs_from or 0, 1)
        self.prompt_logprobs = [None] * min(first_scored, len(self.prompt_ids))

    @LazyProperty
    def per_row(self) -> dict[type, tuple[Any, ...]]:
        """The values of the options that go straight to `sample`."""
        return {kind: tuple(getattr(self.params, n) for n in PER_ROW[kind]) for kind in PER_ROW}

    @LazyProperty
    def needs_history(self) -> bool:
        return any(getattr(self.params, name) != off for name, off in PENALTIES.items())

    @LazyProperty
    def needs_bias(self) -> bool:
        params = self.params
        bans = params.min_tokens or params.no_repeat_ngram_size or self.bad_sequences is not None
        return bool(params.logit_bias or params.suppress_tokens or self.banned_first or bans)

    @LazyProperty
    def needs_mask(self) -> bool:
        return bool(self.grammar or self.bad_words or self.params.allowed_token_ids)

    @LazyProperty
    def wants_scores(self) -> bool:
        return (self.params.logprobs, self.params.prompt_logprobs) != (None, None)

    @LazyProperty
    def allowed_mask(self) -> Mask:
        size, allowed = self.reader.vocab_size, self.params.allowed_token_ids
        banned = (token for token, bias in self.params.logit_bias.items() if bias == -math.inf)
        return (
            mask_of(allowed, size) & ~mask_of(banned, size) if allowed else ~mask_of(banned, size)
        )

    @LazyProperty
    def stop_masks(self) -> tuple[Mask, Mask]:
        """The ids that end its constrained text, and those of them that are kept out of it."""
        assert self.grammar
        ends = mask_of(self.stop_ids, self.reader.vocab_size)
        return ends, self.grammar.banned_in_mid_text(self.stop_ids)

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_logprobs` still needs."""
        if self.params.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs) - 1, len(self.prompt_ids) - 1)

    @property
    def work(self) -> int:
        """The most tokens that it can read and write."""
        return len(self.prompt_ids) + self.params.n * self.max_tokens

    @property
    def work_done(self) -> int:
        return self.num_read + self.num_written

    @property
    def is_finished(self) -> bool:
        return self.num_finished == self.params.n

    def unfinished(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.finish_reason]

    def result(self) -> RequestOutput:
        completions = [sequence.result() for sequence in self.sequences]
        scores = None if self.params.prompt_logprobs is None else self.prompt_logprobs
        cached = self.num_cached_tokens or 0
        return RequestOutput(
            self.prompt, self.prompt_ids, completions[0], completions, scores, cached
        )


class Sequence:
    """One completion. Its tokens are all that it needs to be set aside and resumed."""

    def __init__(self, request: Request, number: int) -> None:
        self.request, self.number, self.params = request, number, request.params
        self.seed = (request.seed + number * _SEED_STRIDE) % 2**63 if number else request.seed
        self.tokens = array("q", request.prompt_ids)  # the prompt, and then the output
        self.prompt_len = len(self.tokens)
        self.logprobs: list[TokenLogprobs] = []
        self.finish_reason: FinishReason | None = None
        self.error: str | None = None
        self.lease = Lease()
        self._num_streamed = self.prompt_len

    # These are made at their first use, so that a long queue costs little.
    @LazyProperty
    def grammar(self) -> Grammar | None:
        return self.request.grammar and self.request.grammar.copy()

    @LazyProperty
    def _transcript(self) -> Transcript:
        reader = self.request.reader
        special_stops = reader.special_stops(self.params)
        return Transcript(reader.tokenizer, self.request.prompt_ids, self.params, special_stops)

    @property
    def num_new(self) -> int:
        return len(self.tokens) - self.prompt_len

    @property
    def num_unread(self) -> int:
        return len(self.tokens) - self.lease.num_computed

    @property
    def is_decoding(self) -> bool:
        return len(self.tokens) - 1 == self.lease.num_computed >= self.prompt_len

    def add(self, token: int, logprobs: TokenLogprobs | None) -> None:
        grammar = self.grammar
        is_whole = grammar is None or grammar.is_whole
        if token < 0:
            if grammar and grammar.is_cornered and is_whole:
                return self.finish("stop")
            return self.finish("error", (grammar and grammar.error) or _NO_TOKEN)
        is_stop_id = is_whole and token in self.request.stop_ids
        is_complete = grammar is not None and not is_stop_id and grammar.add(token)
        if grammar and grammar.error:
            return self.finish("error", grammar.error)
        self.tokens.append(token)
        self.request.num_written += 1
        if logprobs is not None:
            self.logprobs.append(logprobs)

        is_full = self.num_new == self.request.max_tokens
        shown = None if is_stop_id and not self.params.include_stop_str_in_output else token
        stops = is_stop_id or is_complete
        if self._transcript.add(shown, stops or is_full, self._may_end) or stops:
            self.finish("stop")
        elif is_full:
            self.finish("length")

    def _may_end(self, text: str) -> bool:
        """Whether a stop string counts, if it would leave this text."""
        return self.num_new > self.params.min_tokens and (
            not self.grammar or self.grammar.fits(text)
        )

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        self.finish_reason, self.error = reason, error
        self.request.num_finished += 1
        self.request.num_written += self.request.max_tokens - self.num_new
        self.request.error = self.request.error or error

    def send_news(self) -> None:
        """Sends what has been added since the last call."""
        request = self.request
        text = self._transcript.take_new(is_last=self.finish_reason is not None)
        tokens = self.tokens[self._num_streamed :].tolist()
        scores = self.logprobs[self._num_streamed - self.prompt_len :]
        self._num_streamed = len(self.tokens)
        request.news.append(
            StreamOutput(
                index=request.index,
                text=text,
                token_ids=tokens,
                result=request.result() if request.is_finished else None,
                request_id=request.id,
                completion=self.number,
                logprobs=None if self.params.logprobs is None else scores,
                finish_reason=self.finish_reason,
            )
        )

    def result(self) -> CompletionOutput:
        assert self.finish_reason is not None
        text, tokens = self._transcript.whole(), self.tokens[self.prompt_len :].tolist()
        logprobs = None if self.params.logprobs is None else self.logprobs
        return CompletionOutput(text, tokens, self.finish_reason, logprobs, self.error)
