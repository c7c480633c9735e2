"""How to continue a prompt."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .._checks import check_int, check_real

_MOST = 2**63 - 1
_MOST_LOGPROBS = 1024
# Well inside float32, so that no option rounds to zero or to infinity.
_TINY, _HUGE = 1e-30, 1e30


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The options of `fastdeploy.ops.gpu.sample`, and when to stop.

    Attributes:
        temperature: 0 is greedy.
        top_k: 0 and -1 keep every token.
        seed: Fixes the text, whatever else is in the batch. With None, each prompt draws its own
            from Paddle's generator.
        logit_bias: Added to the logits of these ids. `-inf` bans one.
        allowed_token_ids: If given, no other id is drawn.
        max_tokens: The most new tokens. The end of the model's context stops a request too.
        min_tokens: Nothing stops a request within this many tokens: end tokens and stop ids are
            banned, and stop strings pass.
        stop: A string or several. The text ends before the first to appear.
        stop_token_ids: Ids that end a request, besides the model's end tokens.
        ignore_eos: Go on past the model's end tokens.
        logprobs: Report each new token's log-probability, and those of this many likeliest ids.
    """

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] | None = None
    max_tokens: int = 16
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None

    def __post_init__(self) -> None:
        # Copies, so that later changes to the caller's lists cannot undo the checks.
        copies = {
            "logit_bias": dict(self.logit_bias or {}),
            "stop": (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()),
            "stop_token_ids": _ids("stop_token_ids", self.stop_token_ids) or (),
            "allowed_token_ids": _ids("allowed_token_ids", self.allowed_token_ids),
        }
        for name, copy in copies.items():
            object.__setattr__(self, name, copy)

        check_real("temperature", self.temperature, 0, _HUGE)
        check_int("top_k", self.top_k, -1, _MOST)
        check_real("top_p", self.top_p, 0, 1)
        check_real("min_p", self.min_p, 0, 1)
        check_real("repetition_penalty", self.repetition_penalty, _TINY, _HUGE)
        check_real("frequency_penalty", self.frequency_penalty, -_HUGE, _HUGE)
        check_real("presence_penalty", self.presence_penalty, -_HUGE, _HUGE)
        check_int("max_tokens", self.max_tokens, 1)
        check_int("min_tokens", self.min_tokens, 0, self.max_tokens)
        if self.seed is not None:
            check_int("seed", self.seed, -_MOST, _MOST)
        if self.logprobs is not None:
            check_int("logprobs", self.logprobs, 0, _MOST_LOGPROBS)
        for token, bias in self.logit_bias.items():
            check_int("a key of logit_bias", token, 0)
            check_real(f"logit_bias[{token}]", bias, -math.inf, _HUGE)
        if self.allowed_token_ids == ():
            raise ValueError("allowed_token_ids must hold an id, or be None")
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            raise ValueError(f"stop must hold strings that are not empty, got {self.stop!r}")


def _ids(name: str, ids: Sequence[int] | None) -> tuple[int, ...] | None:
    if ids is None:
        return None
    if not hasattr(ids, "__len__"):
        raise TypeError(f"{name} must be a list of ids, got {ids!r}")
    for token in ids:
        check_int(f"an id in {name}", token, 0)
    return tuple(map(int, ids))
