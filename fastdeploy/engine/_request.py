"""A prompt, and its completions on their way through the engine. Nothing here touches a tensor."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._lazy import LazyProperty
from ._blocks import Lease
from ._grammar import Grammar
from ._outputs import CompletionOutput, FinishReason, RequestOutput, StreamOutput, TokenLogprobs
from ._transcript import Transcript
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
    def stop_ids(self) -> frozenset[int]:
        end_ids = () if self.params.ignore_eos else self.reader.eos_token_ids
        # Nothing can follow the end token of a grammar.
        forced = self.grammar.end_ids if self.grammar else ()
        return frozenset([*self.params.stop_token_ids, *end_ids, *forced])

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
        return bool(self.grammar or self.params.allowed_token_ids)

    @LazyProperty
    def wants_scores(self) -> bool:
        return (self.params.logprobs, self.params.prompt_logprobs) != (None, None)

    @LazyProperty
    def allowed_mask(self) -> NDArray[np.int32]:
        allowed = np.zeros(-(-self.reader.vocab_size // 32) * 32, bool)
        allowed[list(self.params.allowed_token_ids or ())] = True
        return np.packbits(allowed, bitorder="little").view(np.int32)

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
        if token < 0:
            return self.finish("error", _NO_TOKEN)
        is_stop_id = token in self.request.stop_ids
        is_complete = self.grammar is not None and self.grammar.add(token)
        if self.grammar and self.grammar.error:
            return self.finish("error", f"its constraint failed: {self.grammar.error}")
        may_stop = self.num_new >= self.params.min_tokens
        self.tokens.append(token)
        self.request.num_written += 1
        if logprobs is not None:
            self.logprobs.append(logprobs)

        is_full = self.num_new == self.request.max_tokens
        shown = None if is_stop_id and not self.params.include_stop_str_in_output else token
        stops = is_stop_id or is_complete
        if self._transcript.add(shown, stops or is_full, may_stop) or stops:
            self.finish("stop")
        elif is_full:
            self.finish("length")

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
