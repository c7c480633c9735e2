"""References for `fastdeploy.ops.gpu.sampling`. They take no `seed=None`."""

from __future__ import annotations

from collections import Counter
from itertools import takewhile
from typing import Any

import numpy as np

from .._results import Sampled, Scored, Verified
from ._clocks import clocks
from ._types import Array


def _of_row(options: dict[str, Any], row: int) -> dict[str, Any]:
    """One row's options: numbers, and one-dimensional lists."""
    picked = {}
    for name, value in options.items():
        if value is not None and np.ndim(value) > 0:
            is_list = name.endswith(("_ids", "_values", "mask"))
            own = (
                value.reshape(-1)
                if is_list and (value.ndim == 1 or len(value) == 1)
                else value[row]
            )
            picked[name] = own if is_list else own.item()
        elif value is not None:
            picked[name] = np.asarray(value).item()
    if "token_ids" in picked:
        ids, prompt, output = map(picked.pop, ("token_ids", "prompt_lens", "output_lens"))
        picked |= {"prompt_ids": ids[:prompt], "output_ids": ids[prompt : prompt + output]}
        if min(prompt, output) < 0 or prompt + output > len(ids):
            picked["temperature"] = -1  # out of range too, so the row gets no token
    return picked


def _edit(
    logits: Array,
    repetition_penalty: float = 1.0,
    frequency_penalty: float = 0.0,
    presence_penalty: float = 0.0,
    prompt_ids: Any = (),
    output_ids: Any = (),
    bias_ids: Any = (),
    bias_values: Any = (),
    bitmask: Array | None = None,
) -> Array:
    """Steps 1 to 3. They round to float32, since that decides which tokens tie."""
    values = logits.astype(np.float32)
    penalties = [repetition_penalty, frequency_penalty, presence_penalty]
    repetition, frequency, presence = np.array(penalties, np.float32)
    if not (repetition > 0 and np.isfinite([repetition, frequency, presence]).all()):
        return np.full_like(values, np.nan)

    def add(token: int, amount: Any) -> None:
        is_banned = -np.inf in (values[token], amount)
        values[token] = -np.inf if is_banned else values[token] + amount

    if bitmask is not None:
        ids, words = np.arange(len(values)), np.pad(bitmask, (0, len(values)))
        values[words[ids // 32] >> ids % 32 & 1 == 0] = -np.inf
    for token, bias in zip(bias_ids, np.broadcast_to(bias_values, len(bias_ids)), strict=True):
        if 0 <= token < len(values):
            add(token, np.float32(bias))
    for token in {*prompt_ids, *output_ids}:
        if 0 <= token < len(values):
            value = values[token]
            values[token] = value / repetition if value > 0 else value * repetition
    for token, count in Counter(output_ids).items():
        if 0 <= token < len(values):
            add(token, -(np.float32(count) * frequency + presence))
    return values


def _kept(
    logits: Array,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    vocab_size: int | None = None,
    **edits: Any,
) -> tuple[Array, Array]:
    """Steps 1 to 7: the kept ids in rank order, and their log weights."""
    values = _edit(logits[:vocab_size], **edits).astype(np.float64)
    temperature, top_p, min_p = np.array([temperature, top_p, min_p], np.float32).tolist()
    is_valid = 0 <= temperature < np.inf and 0 <= top_p <= 1 and 0 <= min_p <= 1
    if not is_valid or np.isnan(values).any() or values.max() == -np.inf:
        return np.zeros(0, np.int64), np.zeros(0)

    ids = np.argsort(-values, kind="stable")
    ids = ids[values[ids] > -np.inf]
    if temperature == 0 or top_p == 0 or values[ids[0]] == np.inf:
        return ids[:1], np.zeros(1)
    if top_k > 0:
        ids = ids[:top_k]
    log_weights = (values[ids] - values[ids[0]]) / temperature
    weights = np.exp(log_weights)
    keep = weights >= min_p
    if top_p < 1:
        keep &= np.cumsum(weights) - weights < top_p * weights.sum()
    return ids[keep], log_weights[keep]


@np.errstate(all="ignore")
def _draw(logits: Array, stream: int, seed: int = 0, position: int = 0, **options: Any) -> int:
    ids, log_weights = _kept(logits, **options)
    if len(ids) == 0 or position < 0:
        return -1
    return int(ids[np.argmax(log_weights - np.log(clocks(ids, seed % 2**64, position, stream)))])


def _stream(options: dict[str, Any], row: int) -> int:
    return row if np.ndim(options.get("seed", 0)) == 0 else 0


@np.errstate(all="ignore")
def sampling_distribution(logits: Array, **options: Any) -> Array:
    """The probability, float64 [B, V], that `sample` gives each token, over all seeds."""
    out = np.zeros(logits.shape)
    for row in range(len(logits)):
        ids, log_weights = _kept(logits[row], **_of_row(options, row))
        out[row, ids] = np.exp(log_weights) / np.exp(log_weights).sum()
    return out


def sample(logits: Array, **options: Any) -> Array:
    rows = range(len(logits))
    ids = [_draw(logits[row], _stream(options, row), **_of_row(options, row)) for row in rows]
    return np.array(ids, np.int64)


@np.errstate(all="ignore")
def _ranked(logits: Array, **options: Any) -> tuple[list[int], Array]:
    """The kept ids in rank order, and their log-probabilities."""
    ids, log_weights = _kept(logits, **options)
    return ids.tolist(), log_weights - np.log(np.exp(log_weights).sum())


def sample_with_logprobs(
    logits: Array, num_logprobs: int, *, processed: bool = False, **options: Any
) -> Sampled:
    ids = sample(logits, **options)
    logprob, rank = np.full(len(ids), np.nan), np.zeros(len(ids), np.int64)
    top_ids = np.full((len(ids), num_logprobs), -1, np.int64)
    top_logprobs = np.full(top_ids.shape, -np.inf)
    for row, values in enumerate(logits[:, : options.get("vocab_size")]):
        own = _of_row(options, row) if processed else {}
        own.pop("seed", None)
        if own.pop("position", 0) < 0 or (not processed and np.inf in values):
            continue
        order, logprobs = _ranked(values, **own)
        if ids[row] in order:
            place = order.index(ids[row])
            logprob[row], rank[row] = logprobs[place], place + 1
        count = min(num_logprobs, len(order))
        top_ids[row, :count], top_logprobs[row, :count] = order[:count], logprobs[:count]
    return Sampled(ids, logprob, rank, top_ids, top_logprobs)


def token_logprobs(
    logits: Array, ids: Array, *, temperature: Any = 1.0, vocab_size: int | None = None
) -> Scored:
    logprob, rank = np.zeros(ids.shape), np.zeros(ids.shape, np.int64)
    for row, values in enumerate(logits[:, :vocab_size].astype(np.float64)):
        kept, logprobs = _ranked(values, **_of_row({"temperature": temperature}, row))
        order = np.argsort(-values, kind="stable").tolist()
        for index in np.ndindex(ids.shape[1:]):
            at = row, *index
            if not 0 <= ids[at] < len(values):
                continue
            if not kept or np.inf in values:
                logprob[at] = np.nan
                continue
            place = order.index(ids[at])
            logprob[at], rank[at] = logprobs[place] if place < len(kept) else -np.inf, place + 1
    return Scored(logprob, rank)


def banned_next_ids(
    token_ids: Array,
    lens: Any,
    *,
    no_repeat_ngram_size: Any = 0,
    bad_sequences: Array | None = None,
) -> Array:
    rows, width = token_ids.shape
    listed = np.zeros((0, 0)) if bad_sequences is None else bad_sequences
    has_ngrams = isinstance(no_repeat_ngram_size, np.ndarray) or no_repeat_ngram_size != 0
    out = np.full((rows, listed.shape[-2] + width * has_ngrams), -1, np.int64)
    for row in range(rows):
        length, size = _of_row({"lens": lens, "size": no_repeat_ngram_size}, row).values()
        history = token_ids[row, :length].tolist()
        own = (listed[row] if listed.ndim == 3 else listed).tolist()
        banned = [list(takewhile(lambda token: token >= 0, sequence)) for sequence in own]
        banned += [history[start : start + size] for start in range(length - size + 1)]
        for column, ids in enumerate(banned):
            if ids and [*history, ids[-1]][-len(ids) :] == ids:
                out[row, column] = max(ids[-1], -1)
    return out


def verify_drafts(
    logits: Array, draft_ids: Array, seq_lens_output: Array, **options: Any
) -> Verified:
    lengths = seq_lens_output.reshape(-1).tolist()
    ids = np.full((len(lengths), draft_ids.shape[1] + 1), -1, np.int64)
    mask = np.asarray(options.get("bitmask"))
    follows_logits = mask.ndim == 2 and len(lengths) != len(mask) == len(logits)
    if mask.ndim == 3 or follows_logits:
        del options["bitmask"]
    for sequence, length in enumerate(lengths):
        own, start = _of_row(options, sequence), sum(lengths[:sequence])
        for step, row in enumerate(logits[start:][:length]):
            if mask.ndim == 3 or follows_logits:
                own["bitmask"] = mask[start + step] if follows_logits else mask[sequence, step]
            token = ids[sequence, step] = _draw(row, _stream(options, sequence), **own)
            if token < 0 or step == length - 1 or token != draft_ids[sequence, step]:
                break
            own["position"] = own.get("position", 0) + 1
            own["output_ids"] = [*own.get("output_ids", ()), token]
    return Verified(ids, (ids >= 0).sum(axis=1, dtype=np.int32))
