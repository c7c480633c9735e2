"""Paddle's collectives, made safe for any shape, layout and dtype.

A group of None means every rank of the launch, or this process alone where
`paddle.distributed.init_parallel_env` has not run. Ranks are counted within the group. Nothing
here is tracked by autograd. Empty tensors are never sent: Gloo would end the process with a
division by zero.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeAlias

import paddle
import paddle.distributed as dist

from .._binding import Tensor
from . import _nccl
from .pieces import (
    copy,
    cut,
    empty_like,
    is_empty,
    join,
    pad_rows,
    reshape,
    spans,
)

# A group from `paddle.distributed.new_group`, or None.
Group: TypeAlias = Any


def size(group: Group = None) -> int:
    if group is None:
        return dist.get_group().nranks if dist.is_initialized() else 1
    return group.nranks


def rank(group: Group = None) -> int:
    if group is None:
        return dist.get_rank() if dist.is_initialized() else 0
    # A group of one has no back end, and Paddle gives even its member a rank of -1.
    if dist.get_rank() not in group.ranks:
        raise ValueError(f"rank {dist.get_rank()} is not in the group of ranks {group.ranks}")
    return group.ranks.index(dist.get_rank())


def members(group: Group = None) -> list[int]:
    """The group's ranks, as the launch counts them."""
    return list(range(size())) if group is None else group.ranks


def place(group: Group = None) -> Any:
    """Where a tensor must be for the group to send it."""
    return paddle.CUDAPlace(dist.ParallelEnv().device_id) if _is_nccl(group) else paddle.CPUPlace()


@contextlib.contextmanager
def _explaining_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo/transport" not in str(error):
            raise
        raise RuntimeError(
            f"another rank has died, or did not make this call within Gloo's 30 seconds: {error}"
        ) from None


@_explaining_losses()
def all_gather(tensor: Tensor, group: Group = None) -> Tensor:
    """Every rank's `tensor`, stacked as [ranks, ...]. Shapes and dtypes must agree."""
    tensor = tensor.detach().contiguous()
    if size(group) == 1:
        return tensor.unsqueeze(0)
    gathered = empty_like(tensor, [size(group), *tensor.shape])
    if not is_empty(tensor):
        gather = _nccl.all_gather if _is_nccl(group) else dist.stream.all_gather
        gather(gathered, tensor, group=group)
    return gathered


def all_gather_rows(tensor: Tensor, counts: Sequence[int], group: Group = None) -> Tensor:
    """Every rank's rows, joined in the order of ranks. Rank r holds `counts[r]` of them."""
    longest = max(counts)
    gathered = all_gather(pad_rows(tensor.detach(), longest), group)
    if min(counts) == longest:
        return reshape(gathered, [sum(counts), *tensor.shape[1:]])
    return join([gathered[r, :count] for r, count in enumerate(counts) if count])


@_explaining_losses()
def all_reduce(tensor: Tensor, group: Group = None, op: Literal["sum", "max"] = "sum") -> Tensor:
    """The sum or maximum over ranks. It may overwrite `tensor`, and a maximum may drop a NaN."""
    tensor = tensor.detach().contiguous()
    if size(group) == 1 or is_empty(tensor):
        return tensor
    # Paddle's Gloo back end gets sums of float16 wrong: 1 + 2 + 3 + 4 comes out infinite.
    if tensor.dtype == paddle.float16 and not _is_nccl(group):
        return all_reduce(tensor.astype("float32"), group, op).astype("float16")
    dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, group)
    return tensor


def sum_in_order(tensor: Tensor, group: Group = None) -> Tensor:
    """The sum over ranks. On Gloo, each element's terms are added in the order of the ranks.

    Gloo's all-reduce starts each part of a tensor at another rank, so how it rounds a row depends
    on where the row lies.
    """
    if _is_nccl(group) or is_empty(tensor):
        return all_reduce(tensor, group)
    total, *others = all_gather(tensor, group).unbind()
    return sum(others, total)


@_explaining_losses()
def broadcast(tensor: Tensor, source: int, group: Group = None) -> Tensor:
    """The `tensor` of rank `source`. It may overwrite the others', which have the same shape."""
    tensor = tensor.detach().contiguous()
    if size(group) > 1 and not is_empty(tensor):
        dist.broadcast(tensor, source if group is None else group.ranks[source], group)
    return tensor


def reduce_scatter_rows(tensor: Tensor, counts: Sequence[int], group: Group = None) -> Tensor:
    """This rank's rows of the sum over ranks of `tensor`, which has `sum(counts)` rows."""
    me = rank(group)
    if _is_nccl(group) and not is_empty(tensor):
        return _nccl.reduce_scatter_rows(tensor.detach(), counts, me, group)
    # A copy, since a view would keep every rank's rows alive.
    return copy(cut(all_reduce(tensor, group), spans(counts)[me]))


def all_to_all(
    blocks: Sequence[Tensor], shape_of: Callable[[int, int], list[int]], group: Group = None
) -> list[Tensor]:
    """Sends `blocks[r]` to rank r, and returns the block from each rank.

    `shape_of(sender, receiver)` gives any block's shape.
    """
    me, ranks = rank(group), range(size(group))
    sizes = [[math.prod(shape_of(sender, receiver)) for receiver in ranks] for sender in ranks]
    flat = [reshape(blocks[r].detach(), [sizes[me][r]]) for r in ranks]
    if _is_nccl(group):
        received = _nccl.all_to_all(flat, [row[me] for row in sizes], me, group)
    else:
        everything = all_gather_rows(join(flat), [sum(row) for row in sizes], group)
        places = spans([length for row in sizes for length in row])
        received = [cut(everything, span) for span in places[me :: len(ranks)]]
    return [reshape(block, shape_of(sender, me)) for sender, block in enumerate(received)]


def _is_nccl(group: Group) -> bool:
    return size(group) > 1 and (group or dist.get_group()).backend == "NCCL"
