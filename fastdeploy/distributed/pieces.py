"""Cutting and joining tensors. Any piece may be empty, which many of Paddle's own ops refuse."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import paddle

from .._binding import Tensor
from .._binding.paddle_device import empty


def chunk(size: int, parts: int, index: int) -> range:
    """The indices in one of `parts` chunks of ceil(size / parts). Late ones are short or empty."""
    length = -(-size // parts)
    return range(min(index * length, size), min((index + 1) * length, size))


def spans(lengths: Sequence[int]) -> list[range]:
    """Ranges of these lengths, end to end."""
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def is_empty(tensor: Tensor) -> bool:
    return 0 in tensor.shape


def empty_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Of `tensor`'s dtype and on its device, which need not be the current one."""
    return empty(shape, tensor.dtype, tensor.place)


def zeros_like(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return paddle._C_ops.full(list(shape), 0.0, tensor.dtype, tensor.place)


def cut(tensor: Tensor, span: range, dim: int = 0) -> Tensor:
    if is_empty(tensor) or not span:
        return empty_like(tensor, _resized(tensor, dim, len(span)))
    return paddle.slice(tensor, [dim], [span.start], [span.stop])


def join(pieces: Sequence[Tensor], dim: int = 0) -> Tensor:
    if full := [piece for piece in pieces if not is_empty(piece)]:
        return paddle.concat(full, dim)
    length = sum(piece.shape[dim] for piece in pieces)
    return empty_like(pieces[0], _resized(pieces[0], dim, length))


def copy(tensor: Tensor) -> Tensor:
    """A contiguous tensor that shares no memory with `tensor`."""
    return join([tensor])


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    # To Paddle's reshape, a size of 0 can mean "as it was".
    return empty_like(tensor, shape) if 0 in shape else tensor.reshape(shape)


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """`tensor`, with zero rows added up to `rows`."""
    if tensor.shape[0] == rows:
        return tensor
    return join([tensor, zeros_like(tensor, _resized(tensor, 0, rows - tensor.shape[0]))])


def _resized(tensor: Tensor, dim: int, length: int) -> list[int]:
    return [length if axis == dim else size for axis, size in enumerate(tensor.shape)]
