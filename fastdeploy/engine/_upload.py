"""Python lists as tensors on Paddle's current device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._binding import Tensor


def upload(array: NDArray[Any]) -> Tensor:
    # Not paddle.to_tensor: in Paddle 3.3.1 each call of that leaks about 100 bytes.
    tensor = paddle.empty(array.shape, array.dtype.name)
    tensor.set_value(array)
    return tensor


def vector(values: Sequence[float], dtype: str) -> Tensor:
    return upload(np.array(values, dtype))


def padded(rows: Sequence[Sequence[float]], dtype: str = "int64", spare: int = 0) -> Tensor:
    """Rows of any lengths, and `spare` more columns. The padding is -1, which is no token."""
    table = np.full((len(rows), max(max(map(len, rows)) + spare, 1)), -1, dtype)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return upload(table)
