"""One prompt on its way through the engine. Nothing here touches a tensor."""

from __future__ import annotations

from dataclasses import dataclass, field

from ._outputs import (
    CompletionOutput,
    FinishReason,
    RequestOutput,
    StreamOutput,
    TokenLogprobs,
)
from ._params import SamplingParams
from ._text import Detokenizer


@dataclass(eq=False, slots=True)
class Request:
    index: int
    prompt: str | list[int]
    prompt_ids: list[int]
    params: SamplingParams
    seed: int
    max_tokens: int  # cut to what the context has room for
    stop_ids: frozenset[int]
    detokenizer: Detokenizer

    slot: int = -1
    num_cached: int = 0  # the tokens that the model has seen
    output_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    text: str = ""
    finish_reason: FinishReason | None = None
    _streamed_chars: int = 0
    _streamed_tokens: int = 0

    @property
    def unread_prompt(self) -> int:
        return max(len(self.prompt_ids) - self.num_cached, 0)

    @property
    def tokens_until_it_may_stop(self) -> int:
        return max(self.params.min_tokens - len(self.output_ids), 0)

    @property
    def work_left(self) -> int:
        """The most tokens that it has yet to read and write."""
        if self.finish_reason:
            return 0
        return self.unread_prompt + self.max_tokens - len(self.output_ids)

    def add(self, token: int, logprobs: TokenLogprobs | None) -> None:
        if token < 0:
            raise RuntimeError(
                f"prompt {self.index}: no token can be drawn, since its logits hold a NaN "
                "or its options ban every token"
            )
        may_stop = not self.tokens_until_it_may_stop
        self.output_ids.append(token)
        if logprobs is not None:
            self.logprobs.append(logprobs)
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.output_ids) == self.max_tokens:
            self.finish_reason = "length"

        old_chars = len(self.text)
        shown = None if token in self.stop_ids else token
        self.text += self.detokenizer.add(shown, is_last=self.finish_reason is not None)
        if may_stop and self.params.stop:
            found = (self.text.find(s, max(old_chars - len(s) + 1, 0)) for s in self.params.stop)
            if starts := [start for start in found if start >= 0]:
                self.text, self.finish_reason = self.text[: min(starts)], "stop"

    def take_news(self) -> StreamOutput:
        """What has been added since the last call."""
        result, end = None, len(self.text)
        if self.finish_reason:
            logprobs = None if self.params.logprobs is None else self.logprobs
            completion = CompletionOutput(self.text, self.output_ids, self.finish_reason, logprobs)
            result = RequestOutput(self.prompt, self.prompt_ids, completion)
        elif self.params.stop:
            # A stop string may yet claim this much.
            end = max(end - max(map(len, self.params.stop)) + 1, 0)
        text, tokens = (
            self.text[self._streamed_chars : end],
            self.output_ids[self._streamed_tokens :],
        )
        self._streamed_chars, self._streamed_tokens = end, len(self.output_ids)
        return StreamOutput(self.index, text, tokens, result)
