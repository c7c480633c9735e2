"""The collectives that NCCL has and Gloo lacks. Nothing else in the package calls them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from fastdeploy._dispatch import Tensor


def pad_rows(tensor: Tensor, rows: int) -> Tensor:
    """`tensor`, with zero rows added up to `rows`: most collectives need equal parts."""
    if tensor.shape[0] == rows:
        return tensor
    zeros = paddle.zeros([rows - tensor.shape[0], *tensor.shape[1:]], tensor.dtype)
    return zeros if 0 in tensor.shape else paddle.concat([tensor, zeros])


def reduce_scatter_rows(tensor: Tensor, counts: Sequence[int], rank: int, group: Any) -> Tensor:
    """Sums `tensor` over ranks, and returns the `counts[rank]` rows that belong to this one."""
    longest = max(counts)
    if min(counts) < longest:
        tensor = paddle.concat([pad_rows(part, longest) for part in tensor.split(list(counts))])
    mine = paddle.empty([longest, tensor.shape[1]], tensor.dtype)
    dist.stream.reduce_scatter(mine, tensor.contiguous(), group=group)
    return mine[: counts[rank]]


def exchange_blocks(
    tensor: Tensor, send_sizes: list[int], shapes: list[list[int]], group: Any
) -> list[Tensor]:
    """Sends rank r the next `send_sizes[r]` elements, and gets a block of `shapes[r]` from it."""
    sizes = [math.prod(shape) for shape in shapes]
    received = paddle.empty([sum(sizes)], tensor.dtype)
    sent = tensor.contiguous().reshape([sum(send_sizes)])
    dist.stream.alltoall_single(received, sent, sizes, send_sizes, group=group)
    return [
        block.reshape(shape) if 0 not in shape else paddle.empty(shape, tensor.dtype)
        for block, shape in zip(received.split(sizes), shapes, strict=True)
    ]
