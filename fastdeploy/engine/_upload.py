"""Python lists as tensors on Paddle's current device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from .._binding import Tensor
from .._binding.paddle_device import wrap


def upload(array: NDArray[Any]) -> Tensor:
    # Not paddle.to_tensor: in Paddle 3.3.1 each call of that leaks about 100 bytes.
    place = paddle.framework._current_expected_place()
    return wrap(array) if isinstance(place, paddle.CPUPlace) else wrap(array)._copy_to(place, True)


def vector(values: Sequence[float], dtype: str) -> Tensor:
    return upload(np.array(values, dtype))


def padded(rows: Sequence[Sequence[float]], dtype: str = "int64") -> NDArray[Any]:
    """Rows of any lengths. The padding is -1, which is no token."""
    table = np.full((len(rows), max(*map(len, rows), 1)), -1, dtype)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table
