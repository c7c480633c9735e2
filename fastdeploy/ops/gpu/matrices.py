"""The matrix product of a step of inference."""

from __future__ import annotations

from ..._binding import Tensor, call

_OUTPUTS_OF_WEIGHT = -1  # kOfWeight in csrc/ops/linear/linear.cc


def linear(x: Tensor, weight: Tensor, *, transposed: bool = False) -> Tensor:
    """`x @ weight`, summed in float32. A row's bits do not depend on the other rows.

    It is made for the few rows of a decode step, and has no gradient. A GPU of compute capability
    8.0 or later uses its tensor cores if both tensors are float16 or both bfloat16, K is a multiple
    of 8, and each output's weights are contiguous and aligned to 16 bytes, as in a plain [N, K].

    Args:
        x: [T, K], in float32 or the dtype of `weight`.
        weight: [K, N], as in `paddle.nn.Linear`, in float32, float16 or bfloat16.
        transposed: `weight` is [N, K], as in `torch.nn.Linear` or an embedding table.

    Returns:
        [T, N] in the dtype of `x`.

    Example:
        >>> import numpy as np
        >>> weight = np.float16([[1, 0], [0, 1], [1, 1]])
        >>> linear(np.float32([[2, 3]]), weight, transposed=True).tolist()
        [[2.0, 3.0, 5.0]]
    """
    return call("linear", x, weight, _OUTPUTS_OF_WEIGHT, transposed)[0]
