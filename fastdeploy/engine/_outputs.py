"""What generation returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprobs:
    """One new token under the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int  # from 1
    top: dict[int, float]  # the likeliest ids, best first


@dataclass(frozen=True)
class CompletionOutput:
    text: str  # without special tokens, and without the stop string or stop token
    token_ids: list[int]  # the new tokens, with the one that stopped them
    finish_reason: FinishReason
    logprobs: list[TokenLogprobs] | None  # one for each token, if asked for


@dataclass(frozen=True)
class RequestOutput:
    prompt: str | list[int]  # as it was given
    prompt_token_ids: list[int]
    outputs: CompletionOutput


@dataclass(frozen=True)
class StreamOutput:
    """What one step added to one prompt's completion."""

    index: int  # of the prompt
    text: str  # may be empty: what could begin a stop string, or half a character, comes later
    token_ids: list[int]
    result: RequestOutput | None  # the whole of it, once it has finished
