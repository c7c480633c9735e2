"""A batch's sampling options, as the arguments of `sample`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._binding import Tensor
from ..ops.gpu import sample, sample_with_logprobs
from ._outputs import TokenLogprobs
from ._request import Request
from ._upload import padded, upload, vector

_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
_PER_ROW = {"top_k": "int64"} | dict.fromkeys(
    ["temperature", "top_p", "min_p", *_PENALTIES], "float32"
)


def is_penalised(request: Request) -> bool:
    return any(getattr(request.params, name) != off for name, off in _PENALTIES.items())


def sampling_options(requests: Sequence[Request], vocab_size: int) -> dict[str, Any]:
    """All but the position and the history, which change with each step."""
    # Always a tensor: from a Python seed, a row's stream would depend on its place in the batch.
    options = {"seed": vector([request.seed for request in requests], "int64")}
    for name, dtype in _PER_ROW.items():
        values = [getattr(request.params, name) for request in requests]
        options[name] = values[0] if len(set(values)) == 1 else vector(values, dtype)

    biases = [_biases(request) for request in requests]
    if any(biases):
        options["bias_ids"] = padded([list(bias) for bias in biases])
        options["bias_values"] = padded([list(bias.values()) for bias in biases], "float32")
    if any(request.params.allowed_token_ids for request in requests):
        options["bitmask"] = _bitmask(requests, vocab_size)
    return options


def _biases(request: Request) -> dict[int, float]:
    banned = request.stop_ids if request.tokens_until_it_may_stop else ()
    return {**request.params.logit_bias, **dict.fromkeys(banned, -math.inf)}


def _bitmask(requests: Sequence[Request], vocab_size: int) -> Tensor:
    allowed = np.ones((len(requests), 32 * math.ceil(vocab_size / 32)), bool)
    for row, request in zip(allowed, requests, strict=True):
        if ids := request.params.allowed_token_ids:
            row[:] = False
            row[list(ids)] = True
    return upload(np.packbits(allowed, axis=1, bitorder="little").view(np.int32))


def draw(
    logits: Tensor, requests: Sequence[Request], options: dict[str, Any]
) -> tuple[Tensor, list[TokenLogprobs | None]]:
    """A token for each row, and its log-probabilities where they were asked for."""
    wanted = [request.params.logprobs for request in requests]
    most = max((count for count in wanted if count is not None), default=None)
    if most is None:
        return sample(logits, **options), [None] * len(requests)
    ids, *details = sample_with_logprobs(logits, most, **options)
    rows = zip(wanted, *(tensor.numpy().tolist() for tensor in details), strict=True)
    return ids, [None if count is None else _logprobs(count, *row) for count, *row in rows]


def _logprobs(
    count: int, logprob: float, rank: int, top_ids: list[int], top_logprobs: list[float]
) -> TokenLogprobs:
    top = zip(top_ids[:count], top_logprobs, strict=False)
    return TokenLogprobs(logprob, rank, {token: value for token, value in top if token >= 0})
