"""The collectives that NCCL has and Gloo lacks, and the timeout that Gloo has and NCCL lacks."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import paddle.distributed as dist

from .._binding import Tensor
from .pieces import cut, empty_like, join, pad_rows, spans, zeros_like


def all_gather(gathered: Tensor, tensor: Tensor, group: Any) -> None:
    """Waits for the other ranks, but not for ever. Paddle's own timeout, if on, only logs."""
    task = dist.stream.all_gather(gathered, tensor, group=group, sync_op=False)
    start, limit = time.monotonic(), dist.ParallelEnv().pg_timeout / 1000
    while not task.is_completed():
        if (waited := time.monotonic() - start) > limit:
            raise RuntimeError(
                f"another rank did not answer within {limit:g} s, so it may have died. "
                "PADDLE_PG_TIMEOUT sets this limit, in milliseconds"
            )
        if waited > 0.01:  # the shortest sleep takes longer than a healthy collective
            time.sleep(0.001)
    task.wait()


def reduce_scatter_rows(tensor: Tensor, counts: Sequence[int], rank: int, group: Any) -> Tensor:
    """Sums `tensor` over ranks, and returns the `counts[rank]` rows that belong to this one."""
    longest = max(counts)
    if min(counts) < longest:  # NCCL needs equal parts
        tensor = join([pad_rows(cut(tensor, span), longest) for span in spans(counts)])
    mine = empty_like(tensor, [longest, *tensor.shape[1:]])
    dist.stream.reduce_scatter(mine, tensor.contiguous(), group=group)
    return cut(mine, range(counts[rank]))


def all_to_all(
    blocks: Sequence[Tensor], incoming: list[int], rank: int, group: Any
) -> list[Tensor]:
    """Sends rank r the vector `blocks[r]`, and gets one of length `incoming[r]` from it."""
    # A rank's own block need not travel. One element stands in for it, so no buffer is empty.
    own = blocks[rank]
    sent = [*blocks[:rank], zeros_like(own, [1]), *blocks[rank + 1 :]]
    incoming = [*incoming[:rank], 1, *incoming[rank + 1 :]]
    received = empty_like(own, [sum(incoming)])
    outgoing = [block.shape[0] for block in sent]
    dist.stream.alltoall_single(received, join(sent), incoming, outgoing, group=group)
    return [own if r == rank else cut(received, span) for r, span in enumerate(spans(incoming))]
