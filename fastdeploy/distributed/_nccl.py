"""The collectives that NCCL has and Gloo lacks. Nothing else in the package calls them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle
import paddle.distributed as dist

from fastdeploy._dispatch import Tensor
from fastdeploy.distributed._pieces import cut, join, pad_rows, spans


def reduce_scatter_rows(tensor: Tensor, counts: Sequence[int], rank: int, group: Any) -> Tensor:
    """Sums `tensor` over ranks, and returns the `counts[rank]` rows that belong to this one."""
    longest = max(counts)
    if min(counts) < longest:  # NCCL needs equal parts
        tensor = join([pad_rows(cut(tensor, span), longest) for span in spans(counts)])
    mine = paddle.empty([longest, *tensor.shape[1:]], tensor.dtype)
    dist.stream.reduce_scatter(mine, tensor.contiguous(), group=group)
    return cut(mine, range(counts[rank]))


def all_to_all(
    blocks: Sequence[Tensor], incoming: list[int], rank: int, group: Any
) -> list[Tensor]:
    """Sends rank r the vector `blocks[r]`, and gets one of length `incoming[r]` from it."""
    # A rank's own block need not travel. One element stands in for it, so no buffer is empty.
    own = blocks[rank]
    sent = [*blocks[:rank], paddle.zeros([1], own.dtype), *blocks[rank + 1 :]]
    incoming = [*incoming[:rank], 1, *incoming[rank + 1 :]]
    received = paddle.empty([sum(incoming)], own.dtype)
    outgoing = [block.shape[0] for block in sent]
    dist.stream.alltoall_single(received, join(sent), incoming, outgoing, group=group)
    return [own if r == rank else cut(received, span) for r, span in enumerate(spans(incoming))]
