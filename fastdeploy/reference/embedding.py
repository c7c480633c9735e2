"""References for `fastdeploy.ops.gpu.embedding`."""

import numpy as np

from ._types import Array


def embedding_gather(ids: Array, weight: Array, vocab_start: int = 0) -> Array:
    out = np.zeros((*ids.shape, weight.shape[1]), weight.dtype)
    for index in np.ndindex(ids.shape):
        row = int(ids[index]) - vocab_start
        if 0 <= row < len(weight):
            out[index] = weight[row]
    return out
