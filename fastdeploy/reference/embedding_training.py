"""References for `fastdeploy.ops.gpu.embedding_training`."""

import numpy as np

from ._types import Array


def embedding_gather_backward(
    ids: Array, out_grad: Array, rows: int, vocab_start: int = 0, padding_idx: int | None = None
) -> Array:
    # The order and the precision of the sums are part of the op's contract.
    sums = np.zeros((rows, out_grad.shape[-1]), np.float32)
    for index in np.ndindex(ids.shape):
        token = int(ids[index])
        if vocab_start <= token < vocab_start + rows and token != padding_idx:
            sums[token - vocab_start] += out_grad[index].astype(np.float32)
    return sums.astype(out_grad.dtype)


def embedding_norms(
    ids: Array, weight: Array, norm_type: float = 2.0, vocab_start: int = 0
) -> Array:
    norms = np.zeros(ids.shape, np.float32)
    for index in np.ndindex(ids.shape):
        row = int(ids[index]) - vocab_start
        if 0 <= row < len(weight):
            norms[index] = _norm(weight[row], norm_type)
    return norms


def embedding_renorm(
    ids: Array,
    weight: Array,
    max_norm: float,
    norm_type: float = 2.0,
    vocab_start: int = 0,
    norms: Array | None = None,
) -> None:
    for token, position in zip(*np.unique(ids, return_index=True), strict=True):
        row = int(token) - vocab_start
        if 0 <= row < len(weight):
            norm = _norm(weight[row], norm_type) if norms is None else float(norms.flat[position])
            if norm > max_norm:
                with np.errstate(invalid="ignore"):
                    weight[row] = weight[row].astype(np.float64) * (max_norm / (norm + 1e-7))


def _norm(row: Array, p: float) -> float:
    sizes = np.abs(row.astype(np.float64))
    if p == 0:
        return float(np.count_nonzero(sizes))
    if np.isinf(p):
        return float(sizes.max(initial=0) if p > 0 else sizes.min(initial=np.inf))
    with np.errstate(divide="ignore"):
        return float(np.sum(sizes**p) ** (1 / p))
