"""Attention over packed sequences, which are described as in `fastdeploy.ops.gpu.mamba`."""

from __future__ import annotations

from ..._binding import Tensor, call


def cached_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    past_lens: Tensor,
    *,
    scale: float | None = None,
    block_tables: Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Appends keys and values to each sequence's cache, then runs causal attention over it.

    Prefill, chunked prefill and decode are the same call, and on one device give the same bits.
    The five float tensors share one dtype, float32, float16 or bfloat16, and may have any strides.
    A GPU of compute capability 8.0 or later uses its tensor cores for 16-bit heads of 64, 96, 128
    and 256.

    A sequence that would outgrow its cache, offsets that decrease or pass T, a slot past S and a
    block that the cache lacks raise ValueError, on a GPU at a later call. So do two sequences in
    one slot, but on a GPU only under FASTDEPLOY_CHECK_INPUTS=1.

    Args:
        q: [T, Hq, D], with D from 1 to 256.
        k: [T, Hkv, D]. Each run of Hq / Hkv query heads shares one key and value head.
        v: Like `k`.
        key_cache: [S, Hkv, L, D], for S slots of L tokens, written in place.
        value_cache: Like `key_cache`.
        cu_seqlens: [B + 1], where each sequence starts. Rows outside every sequence give zeros.
        slots: [B], each sequence's slot. A negative one gives zeros and touches no cache.
        past_lens: [B], the tokens already in each sequence's slot. What lies past them is ignored.
        scale: Multiplies the scores. The default is 1 / sqrt(D).
        block_tables: int32 [S, N], for a paged cache. The caches are then [blocks, Hkv, L, D] with
            L a power of two, and a slot's position p lies in the block at [slot, p // L]. Slots may
            share the blocks that this call does not write.
        window: A query sees only this many keys, its own included. What the earlier ones hold
            cannot reach its result, and a call's time does not grow with them.
        softcap: If positive, each score s becomes `softcap * tanh(s / softcap)`.

    Returns:
        [T, Hq, D] in the dtype of `q`.

    Example:
        Equal keys make each token's result the mean of the values so far.

        >>> import numpy as np
        >>> q, v = np.ones((2, 1, 1), np.float32), np.float32([[[2]], [[4]]])
        >>> keys, values = np.zeros((2, 1, 1, 8, 1), np.float32)
        >>> fresh = np.int32([0, 2]), np.int32([0]), np.int32([0])
        >>> cached_attention(q, q, v, keys, values, *fresh).ravel().tolist()
        [2.0, 3.0]
    """
    tensors = q, k, v, key_cache, value_cache, cu_seqlens, slots, past_lens
    scaling = 1.0 if scale is None else scale, scale is None
    return call("cached_attention", *tensors, *scaling, block_tables, window, softcap)[0]
