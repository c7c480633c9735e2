"""Draws a token from each row of logits, with the options of that row's request."""

from __future__ import annotations

import math
from array import array
from collections import abc
from typing import Any, NamedTuple

import numpy as np

from .. import distributed
from .._binding import Tensor
from ..models.packed import PackedModel
from ..ops.gpu import banned_next_ids, sample, sample_with_logprobs, token_logprobs
from ._outputs import TokenLogprobs
from ._request import Sequence
from ._upload import padded, upload, vector

_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_PER_ROW = {"top_k": "int64"} | dict.fromkeys(
    ["temperature", "top_p", "min_p", *_PENALTIES], "float32"
)


class Draw(NamedTuple):
    """The token that would follow a sequence and some drafts.

    A draft counts as output in every way, so drafting changes no draw.
    """

    sequence: Sequence
    drafts: list[int]

    def history(self) -> array[int]:
        return self.sequence.tokens + array("q", self.drafts)

    @property
    def num_new(self) -> int:
        return self.sequence.num_new + len(self.drafts)


def draw_tokens(model: PackedModel, logits: Tensor, draws: abc.Sequence[Draw]) -> list[int]:
    """`logits` has a row for each draw, and this rank's columns. A dead row gives -1."""
    options = _numbers(draws) | _history(draws) | _biases(draws) | _mask(draws, model.vocab_size)
    if model.ranks.size == 1:
        return sample(logits, **options).tolist()
    start = model.ranks.share_of(model.vocab_size).start
    ids = distributed.sample(logits, vocab_start=start, vocab_size=model.vocab_size, **options)
    return ids.tolist()


def score_tokens(
    model: PackedModel, logits: Tensor, tokens: abc.Sequence[int], counts: abc.Sequence[int]
) -> list[TokenLogprobs]:
    """Each row's token, and its `counts[row]` likeliest ids."""
    whole = model.ranks.join_columns(logits, model.vocab_size)
    logprobs, ranks = (each.tolist() for each in token_logprobs(whole, vector(tokens, "int64")))
    tops: list[dict[int, float]] = [{} for _ in tokens]
    if any(counts):
        best = sample_with_logprobs(whole, max(counts), temperature=0, seed=0)
        rows = zip(counts, best.top_ids.tolist(), best.top_logprobs.tolist(), strict=True)
        tops = [
            {token: value for token, value in zip(ids[:count], values, strict=False) if token >= 0}
            for count, ids, values in rows
        ]
    return list(map(TokenLogprobs, logprobs, ranks, tops))


def _numbers(draws: abc.Sequence[Draw]) -> dict[str, Any]:
    options = {
        # Always a tensor: from a Python seed, a row's stream would depend on its place.
        "seed": vector([draw.sequence.seed for draw in draws], "int64"),
        # A draw takes the position of the token before it.
        "position": vector([d.sequence.prompt_len + d.num_new - 1 for d in draws], "int32"),
    }
    for name, dtype in _PER_ROW.items():
        values = [getattr(draw.sequence.params, name) for draw in draws]
        options[name] = values[0] if len(set(values)) == 1 else vector(values, dtype)
    return options


def _history(draws: abc.Sequence[Draw]) -> dict[str, Tensor]:
    params = [draw.sequence.params for draw in draws]
    if all(getattr(each, name) == off for each in params for name, off in _PENALTIES.items()):
        return {}
    return {
        "token_ids": upload(padded([draw.history() for draw in draws])),
        "prompt_lens": vector([draw.sequence.prompt_len for draw in draws], "int64"),
        "output_lens": vector([draw.num_new for draw in draws], "int64"),
    }


def _biases(draws: abc.Sequence[Draw]) -> dict[str, Tensor]:
    biases = [{**d.sequence.params.logit_bias, **dict.fromkeys(_bans(d), -math.inf)} for d in draws]
    if not any(biases):
        return {}
    return {
        "bias_ids": upload(padded([list(bias) for bias in biases])),
        "bias_values": upload(padded([list(bias.values()) for bias in biases], "float32")),
    }


def _bans(draw: Draw) -> list[int]:
    request, params = draw.sequence.request, draw.sequence.params
    banned = sorted(request.stop_ids) if draw.num_new < params.min_tokens else []
    if request.bad_sequences or params.no_repeat_ngram_size:
        history = np.array(draw.history())
        ids = banned_next_ids(
            history[None],
            len(history),
            no_repeat_ngram_size=min(params.no_repeat_ngram_size, len(history) + 1),
            bad_sequences=padded(request.bad_sequences) if request.bad_sequences else None,
        )
        banned += ids[ids >= 0].tolist()
    return banned


def _mask(draws: abc.Sequence[Draw], vocab_size: int) -> dict[str, Tensor]:
    if not any(draw.sequence.grammar or draw.sequence.params.allowed_token_ids for draw in draws):
        return {}
    words = np.full((len(draws), math.ceil(vocab_size / 32)), -1, np.int32)
    for row, (sequence, drafts) in zip(words, draws, strict=True):
        if sequence.params.allowed_token_ids:
            row &= sequence.request.allowed_mask
        if sequence.grammar:
            row &= sequence.grammar.mask_after(drafts)[: len(row)]
    return {"bitmask": upload(words)}
