"""Checks that dense and sharded embeddings share. All run before anything is written or sent."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
import paddle

from .._binding import Tensor
from ..ops.gpu.for_layers import embedding_checked_ids


class Options(NamedTuple):
    padding_idx: int | None  # not negative
    max_norm: float | None
    norm_type: float


@paddle.jit.not_to_static
def read_options(
    rows: int, padding_idx: int | None, max_norm: float | None, norm_type: float
) -> Options:
    if padding_idx is not None:
        padding_idx = read_integer("embedding: padding_idx", padding_idx)
        if not -rows <= padding_idx < rows:
            raise ValueError(
                f"embedding: padding_idx must be {-rows} to {rows - 1}, got {padding_idx}"
            )
        padding_idx %= rows
    if max_norm is not None and (max_norm := _read_number("max_norm", max_norm)) < 0:
        raise ValueError(f"embedding: max_norm must be 0 or more, got {max_norm}")
    return Options(padding_idx, max_norm, _read_number("norm_type", norm_type))


def read_integer(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an int, got {type(value).__name__}")
    return int(value)


@paddle.jit.not_to_static
def check_ids(ids: Tensor, table: Tensor, rows: int) -> Tensor:
    """Returns the ids to look up. On a GPU this waits for them."""
    if not paddle.in_dynamic_mode():  # the program being traced checks them when it runs
        return embedding_checked_ids(ids, rows)
    if not isinstance(ids, paddle.Tensor):
        raise TypeError(f"embedding: ids must be a Paddle tensor, got {type(ids).__name__}")
    if ids.dtype not in (paddle.int32, paddle.int64):
        raise TypeError(f"embedding: ids must have dtype int32 or int64, got {ids.dtype}")
    if ids.ndim > 7:
        raise ValueError(f"embedding: ids must have at most 7 dimensions, got {ids.ndim}")
    if str(ids.place) != str(table.place):
        raise ValueError(f"embedding: ids must be on {table.place} with weight, got {ids.place}")
    values = ids.numpy()
    if values.size and not 0 <= values.min() <= values.max() < rows:
        index = np.argwhere((values < 0) | (values >= rows))[0].tolist()
        raise ValueError(
            f"embedding: ids must be 0 to {rows - 1}, got {values[tuple(index)]} at {index}"
        )
    return ids


def _read_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"embedding: {name} must be a number, got {type(value).__name__}")
    if math.isnan(value):
        raise ValueError(f"embedding: {name} must be a number, got nan")
    return float(value)
