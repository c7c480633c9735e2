"""What training adds to a lookup: its gradient, and `max_norm`.

`ids`, `weight` and `vocab_start` are as for `embedding_gather`, with at most 2**31 - 1 ids and as
many rows. An id that the table or shard does not hold is skipped.
"""

from __future__ import annotations

from ..._binding import Tensor, call


def embedding_gather_backward(
    ids: Tensor, out_grad: Tensor, rows: int, vocab_start: int = 0, padding_idx: int | None = None
) -> Tensor:
    """The gradient of `embedding_gather` with respect to its `weight`.

    Each row is summed in float32 in the order of `ids`, and rounded once. So the bits are the same
    on every run and device, however the table is split.

    Args:
        ids: int32 or int64, of any shape.
        out_grad: `ids.shape + [D]` in float32, float16 or bfloat16.
        rows: The number of rows in the table or shard.
        vocab_start: The id of its first row.
        padding_idx: An id, 0 or more, whose row gets no gradient.

    Returns:
        [rows, D] in the dtype of `out_grad`.

    Example:
        >>> import numpy as np
        >>> ids, out_grad = np.array([2, 0, 2]), np.float32([[1], [2], [4]])
        >>> embedding_gather_backward(ids, out_grad, 3).tolist()
        [[2.0], [0.0], [5.0]]
    """
    return call("embedding_gather_backward", ids, out_grad, rows, vocab_start, padding_idx)[0]


def embedding_norms(
    ids: Tensor, weight: Tensor, norm_type: float = 2.0, vocab_start: int = 0
) -> Tensor:
    """The p-norm of each id's row.

    Args:
        ids: int32 or int64, of any shape.
        weight: [rows, D] in float32, float16 or bfloat16.
        norm_type: p. 0 counts the elements that are not zero, inf takes the largest magnitude, and
            -inf the smallest.
        vocab_start: The id of the first row of `weight`.

    Returns:
        float32 of `ids.shape`, with 0 for an id that `weight` does not hold.

    Example:
        >>> import numpy as np
        >>> embedding_norms(np.array([1, 0, 7]), np.float32([[3, 4], [0, -2]])).tolist()
        [2.0, 5.0, 0.0]
    """
    return call("embedding_norms", ids, weight, norm_type, vocab_start)[0]


def embedding_renorm(
    ids: Tensor,
    weight: Tensor,
    max_norm: float,
    norm_type: float = 2.0,
    vocab_start: int = 0,
    norms: Tensor | None = None,
) -> None:
    """Scales each looked-up row whose norm is over `max_norm` by `max_norm / (norm + 1e-7)`.

    It works in place and outside autograd, once for each distinct id. A row whose norm is NaN is
    left as it is.

    Args:
        ids: int32 or int64, of any shape.
        weight: [rows, D] in float32, float16 or bfloat16.
        max_norm: 0 or more.
        norm_type: p, as for `embedding_norms`.
        vocab_start: The id of the first row of `weight`.
        norms: float32 [ids.size], to use in place of the rows' own norms where `weight` holds only
            some of the columns. Of a repeated id's norms, the first counts.

    Example:
        >>> import numpy as np
        >>> weight = np.float32([[6, 8], [0, 1], [9, 9]])
        >>> embedding_renorm(np.array([0, 1, 0]), weight, max_norm=5)
        >>> weight.tolist()
        [[3.0, 4.0], [0.0, 1.0], [9.0, 9.0]]
    """
    call("embedding_renorm", ids, weight, max_norm, norm_type, vocab_start, norms)
