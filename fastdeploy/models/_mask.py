"""Attention masks. They take Paddle's own ops and a full score matrix; generation needs none."""

from __future__ import annotations

import numpy as np
import paddle

from .._binding import Tensor
from ..devices.paddle import device_of
from ..network import SelfAttention, Step


def hidden_keys(mask: Tensor | None, batch: int, heads: int, new: int, past: int) -> Tensor | None:
    """The mask joined with causality, [batch, 1 or heads, new, keys]; None if it adds nothing."""
    if mask is None:
        return None
    if not isinstance(mask, paddle.Tensor) or mask.dtype != paddle.bool:
        got = getattr(mask, "dtype", type(mask).__name__)
        raise TypeError(
            f"attention_mask must be a bool Paddle tensor (True hides a key), got {got}"
        )
    if mask.all().item() or not mask.any().item():
        return None
    full = [batch, heads, new, past + new]
    if mask.ndim != 4 or any(n not in (1, m) for n, m in zip(mask.shape, full, strict=True)):
        raise ValueError(
            f"attention_mask must broadcast to [batch, heads, queries, keys] = {full}, "
            f"got {list(mask.shape)}"
        )
    later = device_of(mask).upload(~np.tri(new, past + new, past, bool))
    hidden = _joined(mask.expand([batch, mask.shape[1], new, past + new]), later)
    return hidden if (hidden & ~later).any().item() else None


def _joined(mask: Tensor, unseen: Tensor) -> Tensor:
    """A query that would have no key left ignores the mask."""
    hidden = mask | unseen
    return (hidden & ~hidden.all(axis=-1, keepdim=True)) | unseen


def masked_attention(hidden: Tensor, part: SelfAttention, q: Tensor, step: Step) -> Tensor:
    """Attends from `q`, [batch * new, heads, D], to caches that already hold the new tokens."""
    if hidden.shape[1] > 1:
        hidden = hidden[:, part.own_heads.start : part.own_heads.stop]
    (key_cache, value_cache), slots, scale = step.cache_of(part), step.slots, part.scale
    batch, _, new, num_keys = hidden.shape
    heads = q.shape[1]
    if part.window:
        past = num_keys - new
        unseen = ~np.tri(new, num_keys, past, bool) | np.tri(
            new, num_keys, past - part.window, bool
        )
        hidden = _joined(hidden, step.device.upload(unseen))

    def for_each_query_head(cache: Tensor) -> Tensor:
        held = paddle.gather(cache[:, :, :num_keys], slots).astype("float32")
        return held.repeat_interleave(heads // cache.shape[1], axis=1)

    queries = q.astype("float32").reshape([batch, new, heads, -1]).transpose([0, 2, 1, 3])
    scores = paddle.matmul(queries, for_each_query_head(key_cache), transpose_y=True) * scale
    if part.softcap:
        scores = (scores / part.softcap).tanh() * part.softcap
    scores = paddle.where(hidden, paddle.full_like(scores, float("-inf")), scores)
    mixed = paddle.matmul(paddle.nn.functional.softmax(scores), for_each_query_head(value_cache))
    return mixed.transpose([0, 2, 1, 3]).reshape(q.shape).astype(q.dtype)
