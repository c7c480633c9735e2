"""Draws a token from each row of logits, with the options of that row's request."""

from __future__ import annotations

import math
from array import array
from collections import abc
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._binding import Tensor
from .._binding.program import columns
from ..network import Model
from ..ops.gpu import banned_next_ids, sample_with_logprobs, token_logprobs
from ._batch import table
from ._outputs import TokenLogprobs
from ._request import Sequence
from ._staging import Fields
from ._vocabulary import mask_of
from .params import PER_ROW

# The columns of the fields "reals" and "integers". The lengths go only with "token_ids".
_REALS, _INTEGERS = PER_ROW[float], ["seed", "position", *PER_ROW[int]]
_LENGTHS = ["prompt_lens", "output_lens"]
_SMALL_TOP_K = range(1, 129)  # see csrc/ops/sampling/gpu_top_k.cuh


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


def options_of(draws: abc.Sequence[Draw], height: int, vocab_size: int) -> Fields:
    """`sample`'s options, with a row for each draw and then padding up to `height`.

    Each is a tensor, and none a number that a graph would keep.
    """
    reals, integers = array("f"), array("q")
    has_history = has_bias = has_mask = False
    for draw in [*draws, *[draws[0]] * (height - len(draws))]:
        sequence, request = draw.sequence, draw.sequence.request
        lengths = sequence.prompt_len, draw.num_new
        reals.extend(request.per_row[float])
        # A draw takes the position of the token before it.
        integers.extend((sequence.seed, sum(lengths) - 1, *request.per_row[int], *lengths))
        has_history |= request.needs_history
        has_bias |= request.needs_bias
        has_mask |= request.needs_mask
    fields: Fields = {"integers": ("q", (height, len(integers) // height), integers)}
    if has_history:
        fields["token_ids"] = table([draw.history() for draw in draws], "q", height)
    fields["reals"] = "f", (height, len(_REALS)), reals
    if has_bias:
        biases = [
            {**d.sequence.params.logit_bias, **dict.fromkeys(_bans(d), -math.inf)} for d in draws
        ]
        fields["bias_ids"] = table(biases, "i", height)
        fields["bias_values"] = table([bias.values() for bias in biases], "f", height)
    if has_mask:
        mask = _mask(draws, height, vocab_size)
        fields["bitmask"] = "i", mask.shape, mask
    return fields


def common_top_k(draws: abc.Sequence[Draw]) -> int | None:
    """A GPU has a quicker kernel for a small `top_k` that is one number, if nothing edits a row."""
    requests = [draw.sequence.request for draw in draws]
    if any(each.needs_history or each.needs_bias or each.needs_mask for each in requests):
        return None
    first, *others = {int(each.params.top_k) for each in requests}
    return first if first in _SMALL_TOP_K and not others else None


def draw_tokens(
    model: Model,
    logits: Tensor,
    top_k: int | None,
    reals: Tensor,
    integers: Tensor,
    **lists: Tensor,
) -> Tensor:
    """`logits` has this rank's columns, and the rest is `options_of` them. A dead row gives -1."""
    names = _INTEGERS + _LENGTHS * ("token_ids" in lists)
    options = {name: columns(reals, column) for column, name in enumerate(_REALS)}
    options |= {name: columns(integers, column) for column, name in enumerate(names)}
    options["top_k"] = top_k or options["top_k"]
    return model.ranks.sample(logits, model.vocab_size, options | lists)


def score_tokens(
    model: Model, logits: Tensor, tokens: abc.Sequence[int], counts: abc.Sequence[int]
) -> list[TokenLogprobs]:
    """Each row's token, and its `counts[row]` likeliest ids."""
    whole, device = model.ranks.join_columns(logits, model.vocab_size), model.device
    scores = token_logprobs(whole, device.upload(np.array(tokens, np.int64)))
    logprobs, ranks = (device.download(each).tolist() for each in scores)
    tops: list[dict[int, float]] = [{} for _ in tokens]
    if any(counts):
        best = sample_with_logprobs(whole, max(counts), temperature=0, seed=0)
        found = (device.download(each).tolist() for each in (best.top_ids, best.top_logprobs))
        tops = [
            {token: value for token, value in zip(ids[:count], values, strict=False) if token >= 0}
            for count, ids, values in zip(counts, *found, strict=True)
        ]
    return list(map(TokenLogprobs, logprobs, ranks, tops))


def _bans(draw: Draw) -> list[int]:
    request, params = draw.sequence.request, draw.sequence.params
    is_early = draw.num_new < params.min_tokens and not request.grammar  # which bans its own
    banned = sorted(request.stop_ids) if is_early else []
    banned += [*params.suppress_tokens, *(() if draw.num_new else request.banned_first)]
    if request.bad_sequences is not None or params.no_repeat_ngram_size:
        history = np.array(draw.history())
        ids = banned_next_ids(
            history[None],
            len(history),
            no_repeat_ngram_size=min(params.no_repeat_ngram_size, len(history) + 1),
            bad_sequences=request.bad_sequences,
        )
        banned += ids[ids >= 0].tolist()
    return banned


def _mask(draws: abc.Sequence[Draw], height: int, vocab_size: int) -> NDArray[np.int32]:
    words = np.full((height, math.ceil(vocab_size / 32)), -1, np.int32)
    for row, draw in zip(words, draws, strict=False):
        request, grammar = draw.sequence.request, draw.sequence.grammar
        if request.needs_mask:
            row &= request.allowed_mask
        if request.bad_words:
            row &= ~request.bad_words.banned_after(draw.history())
        if grammar:
            if request.needs_bias:  # it looks for another way where its own is banned
                row &= ~mask_of(_bans(draw), vocab_size)
            is_early = draw.num_new < request.params.min_tokens
            row[:] = grammar.mask_after(draw.drafts, row, *request.stop_masks, is_early)
    return words
