"""Embedding lookup."""

from __future__ import annotations

import importlib

from ..._binding import Tensor, call

# It imports Paddle. A relative import would fail once `to_static` has rewritten the caller.
_WITH_GRADIENT = f"{__package__}.lookup_gradient"


def embedding_gather(ids: Tensor, weight: Tensor, vocab_start: int = 0) -> Tensor:
    """Looks up ids in a table, or in one shard of it.

    Args:
        ids: int32 or int64, of up to 7 dimensions.
        weight: [rows, D] in float32, float16 or bfloat16.
        vocab_start: The id of the first row of `weight`.

    Returns:
        `ids.shape + [D]`. An id that `weight` does not hold, a negative one too, gives a zero row,
        so the results of a table's shards sum to the whole. Paddle's autograd differentiates it
        with `embedding_gather_backward`.

    Example:
        >>> import numpy as np
        >>> embedding_gather(np.array([5, 3, 4]), np.float32([[1], [2]]), vocab_start=4).tolist()
        [[2.0], [0.0], [1.0]]
    """
    if not getattr(weight, "stop_gradient", True):
        return importlib.import_module(_WITH_GRADIENT).gather(ids, weight, vocab_start, None)
    return call("embedding_gather", ids, weight, vocab_start)[0]
