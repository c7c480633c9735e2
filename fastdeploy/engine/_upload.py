"""Python lists as tensors on Paddle's current device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import paddle

from fastdeploy._dispatch import Tensor


def vector(values: Sequence[float], dtype: str) -> Tensor:
    return paddle.to_tensor(np.array(values, dtype))


def padded(rows: Sequence[Sequence[float]], dtype: str = "int64", spare: int = 0) -> Tensor:
    """Rows of any lengths, and `spare` more columns. The padding is -1, which is no token."""
    table = np.full((len(rows), max(max(map(len, rows)) + spare, 1)), -1, dtype)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return paddle.to_tensor(table)
