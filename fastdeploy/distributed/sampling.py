"""Sampling from logits whose vocabulary is split over ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle

from .._binding import Tensor
from ..ops.gpu.sampling import all_options, call_sampler
from . import collectives
from .agreement import Agreement, describe
from .pieces import cut

# Up to this top_k, ranks send their first keys in one round. Beyond it they search by counting.
_MOST_KEYS = 256
_PENDING = -2  # as in csrc/ops/sampling/shard.h

# These act only on a rank's own columns. All other options steer the rounds.
_LISTS = "prompt_ids", "output_ids", "token_ids", "bias_ids", "bias_values", "bitmask"


def sample(
    local_logits: Tensor,
    *,
    vocab_start: int,
    vocab_size: int,
    group: collectives.Group = None,
    **options: Any,
) -> Tensor:
    """Returns on every rank the tokens that `fastdeploy.ops.gpu.sample` gives for the whole rows.

    The logits are never gathered. A bad argument on one rank raises on all.

    Args:
        local_logits: A Paddle tensor [B, width]: this rank's columns, of which there may be none.
        vocab_start: The id of the first of them. The ranks' columns must cover the vocabulary once,
            in any order.
        vocab_size: Columns from this id on are padding.
        group: The ranks that hold the vocabulary; by default, all.
        **options: Any of `sample`'s, the same on every rank. Ids and the mask are global, and
            `seed=None` draws from the first rank's generator.

    Returns:
        int64 [B].
    """

    def step(top_keys: Tensor | None = None, messages: Tensor | None = None) -> Tensor:
        """Runs the sampler until it needs the other ranks, and returns what to send them."""
        known = vocab_start, num_keys, top_keys, messages, collectives.size(group)
        return call_sampler("sample_shard", local_logits, options, *known)[0]

    with Agreement("distributed.sample", group) as agreement:
        if not isinstance(local_logits, paddle.Tensor):
            kind = type(local_logits).__name__
            raise TypeError(f"distributed.sample: local_logits must be a Paddle tensor, got {kind}")
        options = all_options("distributed.sample", options | {"vocab_size": vocab_size})
        steering = {name: _plain(options[name]) for name in options if name not in _LISTS}
        num_keys = _keys_needed(steering["top_k"])
        first_reply = step()
        agreement.require_same(rows=len(first_reply), **steering)
        if collectives.size(group) > 1 and len(first_reply):
            agreement.require_same(**_describe_lists(options, steering))
        agreement.share(
            min(vocab_start, vocab_size), min(vocab_start + local_logits.shape[1], vocab_size)
        )
    _check_cover(agreement.shared, vocab_size)
    if len(first_reply) == 0:
        return paddle.to_tensor([], "int64", local_logits.place)

    replies = collectives.all_gather(first_reply, group)
    if options["seed"] is None:
        options["seed"] = replies[0, 0, 0].item()
    keys = replies[:, :, 1:].transpose([1, 0, 2]).flatten(1)
    top_keys = paddle.topk(keys, num_keys)[0]

    messages: list[Tensor] = []
    while True:
        reply = step(top_keys, paddle.concat(messages) if messages else None)
        ids = reply[:, 0].contiguous()
        if _PENDING not in ids.tolist():
            return ids
        messages.append(collectives.all_gather(reply, group).flatten(0, 1))


def _plain(value: Any) -> Any:
    return value.flatten().tolist() if isinstance(value, paddle.Tensor) else value


def _describe_lists(options: dict[str, Any], steering: dict[str, Any]) -> dict[str, str | None]:
    """Ranks with different lists would each apply their own to a part of the vocabulary."""
    lists = {name: options[name] for name in _LISTS}
    if (ids := lists["token_ids"]) is not None:
        # What follows a row's tokens is not read, so it may differ.
        ends = np.add(steering["prompt_lens"] or 0, steering["output_lens"] or 0).reshape(-1, 1)
        used = range(int(np.clip(ends.max(), 0, ids.shape[1])))
        lists["token_ids"] = np.where(np.array(used) < ends, cut(ids, used, 1).numpy(), -1)
    return {name: describe(value) for name, value in lists.items()}


def _keys_needed(top_k: Any) -> int:
    values = top_k if isinstance(top_k, list) else [top_k]
    return int(max((k for k in values if k in range(1, _MOST_KEYS + 1)), default=1))


def _check_cover(spans: list[tuple[int, ...]], vocab_size: int) -> None:
    in_order = sorted((start, end) for start, end in spans if start < end)
    if [*(start for start, _ in in_order), vocab_size] != [0, *(end for _, end in in_order)]:
        held = ", ".join(f"[{start}, {end})" for start, end in spans)
        raise ValueError(
            f"distributed.sample: the ranks must hold each id below {vocab_size} once, "
            f"but hold {held}"
        )
