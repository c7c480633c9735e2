"""How to continue a prompt."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .._checks import check_int, check_real

_MOST = 2**63 - 1
_MOST_LOGPROBS = 1024
_MOST_COMPLETIONS = 4096
_CONSTRAINTS = "json_schema", "regex", "choices"
# Well inside float32, so that no option rounds to zero or to infinity.
_TINY, _HUGE = 1e-30, 1e30
_FLOAT32_MAX = (2 - 2**-23) * 2**127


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
        max_tokens: The most new tokens. The end of the model's context stops a request too, and
            with None only that does. 0 goes with `prompt_logprobs`, and only scores the prompt.
        min_tokens: Nothing stops a request within this many tokens: end tokens and stop ids are
            banned, and stop strings pass.
        stop: A string or several. The text ends before the first to appear.
        stop_token_ids: Ids that end a request, besides the model's end tokens.
        ignore_eos: Go on past the model's end tokens.
        logprobs: Report each new token's log-probability, and those of this many likeliest ids.
        prompt_logprobs: The same for each token of the prompt but the first.
        n: The number of completions. The first is the one that `n=1` gives.
        json_schema: A schema, as a dict or as JSON text, that the text must follow.
        regex: A regular expression that the whole text must match.
        choices: The text must be one of these.
        bad_words: Words or phrases that are never completed, with or without a space before them.
        no_repeat_ngram_size: If positive, no run of this many tokens occurs twice.
        skip_special_tokens: Leave special tokens out of the text.
        include_stop_str_in_output: Keep the stop string or stop token in the text.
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
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    n: int = 1
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    bad_words: str | Sequence[str] = ()
    no_repeat_ngram_size: int = 0
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        # Copies, so that later changes to the caller's lists cannot undo the checks.
        copies = {
            "logit_bias": dict(self.logit_bias or {}),
            "stop": _strings("stop", self.stop),
            "bad_words": _strings("bad_words", self.bad_words),
            "choices": None if self.choices is None else _strings("choices", self.choices),
            "json_schema": copy.deepcopy(self.json_schema),
            "stop_token_ids": _ids("stop_token_ids", self.stop_token_ids) or (),
            "allowed_token_ids": _ids("allowed_token_ids", self.allowed_token_ids),
        }
        for name, value in copies.items():
            object.__setattr__(self, name, value)
        self._check_sampling()
        self._check_outputs()
        self._check_constraint()

    def _check_sampling(self) -> None:
        check_real("temperature", self.temperature, 0, _FLOAT32_MAX)
        check_int("top_k", self.top_k, -1, _MOST)
        check_real("top_p", self.top_p, 0, 1)
        check_real("min_p", self.min_p, 0, 1)
        check_real("repetition_penalty", self.repetition_penalty, _TINY, _HUGE)
        check_real("frequency_penalty", self.frequency_penalty, -_HUGE, _HUGE)
        check_real("presence_penalty", self.presence_penalty, -_HUGE, _HUGE)
        check_int("no_repeat_ngram_size", self.no_repeat_ngram_size, 0, _MOST)
        if self.seed is not None:
            check_int("seed", self.seed, -_MOST, _MOST)
        for token, bias in self.logit_bias.items():
            check_int("a key of logit_bias", token, 0)
            check_real(f"logit_bias[{token}]", bias, -math.inf, _HUGE)
        if self.allowed_token_ids == ():
            raise ValueError("allowed_token_ids must hold an id, or be None")

    def _check_outputs(self) -> None:
        check_int("n", self.n, 1, _MOST_COMPLETIONS)
        if self.max_tokens is not None:
            check_int("max_tokens", self.max_tokens, int(self.prompt_logprobs is None))
        check_int("min_tokens", self.min_tokens, 0, self.max_tokens)
        for name in "logprobs", "prompt_logprobs":
            if (count := getattr(self, name)) is not None:
                check_int(name, count, 0, _MOST_LOGPROBS)

    def _check_constraint(self) -> None:
        if len(given := [name for name in _CONSTRAINTS if getattr(self, name) is not None]) > 1:
            raise ValueError(f"give one of {', '.join(_CONSTRAINTS)}, got {' and '.join(given)}")
        if not isinstance(self.json_schema, Mapping | str | None):
            raise TypeError(f"json_schema must be a dict or JSON text, got {self.json_schema!r}")
        if not isinstance(self.regex, str | None):
            raise TypeError(f"regex must be a string, got {self.regex!r}")
        if self.choices == ():
            raise ValueError("choices must hold a string, or be None")


def _strings(name: str, given: str | Sequence[str] | None) -> tuple[str, ...]:
    if given and not hasattr(given, "__iter__"):
        raise TypeError(f"{name} must be a string or a list of them, got {given!r}")
    strings = (given,) if isinstance(given, str) else tuple(given or ())
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name} must hold strings that are not empty, got {strings!r}")
    return strings


def _ids(name: str, ids: Sequence[int] | None) -> tuple[int, ...] | None:
    if ids is None:
        return None
    if not hasattr(ids, "__len__"):
        raise TypeError(f"{name} must be a list of ids, got {ids!r}")
    for token in ids:
        check_int(f"an id in {name}", token, 0)
    return tuple(map(int, ids))
