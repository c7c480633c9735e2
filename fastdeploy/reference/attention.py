"""The reference for `fastdeploy.ops.gpu.attention`. Its result is float64."""

import numpy as np

from ._sequences import packed_tokens
from ._types import Array


def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    key_cache: Array,
    value_cache: Array,
    cu_seqlens: Array,
    slots: Array,
    past_lens: Array,
    *,
    scale: float | None = None,
    block_tables: Array | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Array:
    scale = q.shape[2] ** -0.5 if scale is None else scale
    out = np.zeros(q.shape)
    for row, slot, position in packed_tokens(cu_seqlens, slots, past_lens):
        pages, rows = np.divmod(np.arange(position + 1)[-(window or 0) :], key_cache.shape[2])
        pages = pages + slot if block_tables is None else block_tables[slot, pages]
        key_cache[pages[-1], :, rows[-1]], value_cache[pages[-1], :, rows[-1]] = k[row], v[row]
        keys, values = (
            cache[pages, :, rows]
            .swapaxes(0, 1)
            .astype(np.float64)
            .repeat(q.shape[1] // k.shape[1], 0)
            for cache in (key_cache, value_cache)
        )
        scores = scale * np.einsum("hd,hld->hl", q[row].astype(np.float64), keys)
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
        out[row] = np.einsum("hl,hld->hd", weights / weights.sum(axis=1, keepdims=True), values)
    return out
