"""A checkpoint's settings for generation, which fill what a request leaves unset."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._checks import check_int
from .params import SamplingParams, is_unset

# From transformers' names to ours.
_OPTIONS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
    **{name: name for name in ("no_repeat_ngram_size", "suppress_tokens")},
    "stop_strings": "stop",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "num_return_sequences": "n",
}
# Those that change the text and that we lack, each with the value at which it does nothing.
_LACKING: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"], 0),
    "encoder_no_repeat_ngram_size": 0,
    **dict.fromkeys(["sequence_bias", "force_words_ids", "constraints", "dola_layers", "top_h"]),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids"]),
    **dict.fromkeys(["exponential_decay_length_penalty", "watermarking_config", "max_time"]),
}
_WAY_OUT = "To go without its settings, give use_generation_config=False"


class Defaults:
    """
    Attributes:
        banned_first: Ids that cannot be the first new token, unless `suppress_tokens` is given.
        bad_sequences: Runs of ids that are never completed, unless `bad_words` is given.
    """

    def __init__(self, settings: Mapping[str, Any], vocab_size: int, source: str) -> None:
        self._source = source
        settings = {name: value for name, value in settings.items() if value not in (None, [])}
        try:
            for name, neutral in _LACKING.items():
                if settings.get(name, neutral) != neutral:
                    raise ValueError(f"{name} = {settings[name]!r} is not supported")
            self._options = {
                ours: settings[name] for name, ours in _OPTIONS.items() if name in settings
            }
            SamplingParams(**self._options)
            self._is_greedy = settings.get("do_sample") is False
            self._lengths = {n: settings[n] for n in ("min_length", "max_length") if n in settings}
            for name, length in self._lengths.items():
                check_int(name, length, 0)
            self.banned_first = list(settings.get("begin_suppress_tokens", ()))
            self.bad_sequences = [list(ids) for ids in settings.get("bad_words_ids", ())]
            for ids in (
                self.banned_first,
                self._options.get("suppress_tokens", ()),
                *self.bad_sequences,
            ):
                for token in ids:
                    check_int("a banned id", token, 0, vocab_size - 1)
        except (TypeError, ValueError) as error:
            raise ValueError(f"the generation config of {source}: {error}. {_WAY_OUT}") from None

    def fill(
        self, params: SamplingParams, prompt_len: int, limit: int | None, name: str
    ) -> SamplingParams:
        """`limit` is the most new tokens where neither the request nor the checkpoint says."""
        options = dict(self._options)
        asks_to_sample = params.seed is not None or not all(
            map(is_unset, [params.top_k, params.top_p, params.min_p])
        )
        if self._is_greedy and not asks_to_sample:
            options["temperature"] = 0.0
        for ours, theirs in ("min_tokens", "min_length"), ("max_tokens", "max_length"):
            if theirs in self._lengths:  # these count the prompt too
                options.setdefault(ours, max(self._lengths[theirs] - prompt_len, 0))
        options = {key: value for key, value in options.items() if is_unset(getattr(params, key))}

        least = options.get("min_tokens", params.min_tokens)
        if is_unset(params.max_tokens):
            if options.get("max_tokens") == 0:
                raise ValueError(
                    f"{name} has {prompt_len} tokens, and the generation config of {self._source} "
                    f"has a max_length of {self._lengths['max_length']}: give max_tokens"
                )
            most = options.get("max_tokens", limit)
            options["max_tokens"] = most and max(most, int(least))
        elif params.max_tokens is not None and least > params.max_tokens:
            options["min_tokens"] = params.max_tokens
        return dataclasses.replace(params, **options) if options else params
