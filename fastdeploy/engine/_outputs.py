"""What generation returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "abort", "error"]
OUT_OF_MEMORY = "tokens do not fit in memory"


@dataclass(frozen=True)
class TokenLogprobs:
    """One token under the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int  # from 1
    top: dict[int, float]  # the likeliest ids, best first


@dataclass(frozen=True)
class CompletionOutput:
    text: str  # by default without special tokens, and without the stop string or stop token
    token_ids: list[int]  # the new tokens, with the one that stopped them
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs] | None  # one for each token, if asked for
    error: str | None  # the cause, if `finish_reason` is "error"


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | list[int]  # as it was given; for a chat, the ids
    prompt_token_ids: list[int]
    outputs: CompletionOutput  # the first of `completions`
    completions: list[CompletionOutput]
    prompt_logprobs: list[TokenLogprobs | None] | None  # None for each token that is not scored
    # Two runs of a request are equal, however much of it the cache held.
    num_cached_tokens: int = field(compare=False)


@dataclass(frozen=True)
class StreamOutput:
    """What one step added to one completion."""

    index: int  # of the prompt in its call; from `Engine.step`, the same as `request_id`
    text: str  # may be empty: what could begin a stop string, or half a character, comes later
    token_ids: list[int]
    result: RequestOutput | None  # the whole of it, once every completion has finished
    request_id: int = field(compare=False)
    completion: int  # which of the `n`
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`, if asked for
    finish_reason: FinishReason | None = None  # in the completion's last item


@dataclass(frozen=True)
class EngineStats:
    """An engine's load at one moment."""

    running: int  # requests of which a completion has a place in the steps
    waiting: int  # the other unfinished requests
    used_blocks: int  # those that running requests hold; the rest are free or can be freed
    total_blocks: int
    steps: int  # how often the model has run


class RequestError(RuntimeError):
    """The prompt at `index` could not be continued, because of `cause`."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"prompts[{self.index}]: {self.cause}"


class RequestMemoryError(RequestError, MemoryError):
    """Its cause is that the request does not fit in memory."""


def error_of(index: int, cause: str) -> RequestError:
    return (RequestMemoryError if cause.endswith(OUT_OF_MEMORY) else RequestError)(index, cause)
