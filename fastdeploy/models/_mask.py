"""Attention masks. They take Paddle's own ops and a full score matrix; generation needs none."""

from __future__ import annotations

import paddle

from .._binding import Tensor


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
    later = paddle.arange(past + new) > paddle.arange(past, past + new).unsqueeze(1)
    hidden = mask.expand([batch, mask.shape[1], new, past + new]) | later
    hidden = (hidden & ~hidden.all(axis=-1, keepdim=True)) | later
    return hidden if (hidden & ~later).any().item() else None


def masked_attention(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, hidden: Tensor, scale: float
) -> Tensor:
    """Attends from `q`, [batch * new, heads, D], to caches that already hold the new tokens."""
    batch, _, new, num_keys = hidden.shape
    heads = q.shape[1]

    def for_each_query_head(cache: Tensor) -> Tensor:
        held = paddle.gather(cache[:, :, :num_keys], slots).astype("float32")
        return held.repeat_interleave(heads // cache.shape[1], axis=1)

    queries = q.astype("float32").reshape([batch, new, heads, -1]).transpose([0, 2, 1, 3])
    scores = paddle.matmul(queries, for_each_query_head(key_cache), transpose_y=True) * scale
    scores = paddle.where(hidden, paddle.full_like(scores, float("-inf")), scores)
    mixed = paddle.matmul(paddle.nn.functional.softmax(scores), for_each_query_head(value_cache))
    return mixed.transpose([0, 2, 1, 3]).reshape(q.shape).astype(q.dtype)
