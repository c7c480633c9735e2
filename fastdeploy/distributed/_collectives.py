"""Paddle's collectives, made safe for any shape, layout and dtype.

A group of None means every rank of the launch, or this process alone where
`paddle.distributed.init_parallel_env` has not run. Ranks are counted within the group. Nothing
here is tracked by autograd.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import paddle
import paddle.distributed as dist

from fastdeploy._dispatch import Tensor
from fastdeploy.distributed import _nccl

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


def place(group: Group = None) -> Any:
    """Where a tensor must be for the group to send it."""
    return paddle.CUDAPlace(dist.ParallelEnv().device_id) if _is_nccl(group) else paddle.CPUPlace()


def all_gather(tensor: Tensor, group: Group = None) -> Tensor:
    """Every rank's `tensor`, stacked as [ranks, ...]. Shapes and dtypes must agree."""
    tensor = tensor.detach().contiguous()
    if size(group) == 1:
        return tensor.unsqueeze(0)
    gathered = paddle.empty([size(group), *tensor.shape], tensor.dtype)
    if not _is_empty(tensor):
        dist.stream.all_gather(gathered, tensor, group=group)
    return gathered


def all_gather_rows(tensor: Tensor, counts: Sequence[int], group: Group = None) -> Tensor:
    """Every rank's rows, joined in the order of ranks. Rank r holds `counts[r]` of them."""
    longest = max(counts)
    gathered = all_gather(_nccl.pad_rows(tensor.detach(), longest), group)
    if min(counts) == longest:
        return gathered.reshape([sum(counts), *tensor.shape[1:]])
    return paddle.concat([gathered[r, :count] for r, count in enumerate(counts) if count])


def all_reduce(tensor: Tensor, group: Group = None, op: Literal["sum", "max"] = "sum") -> Tensor:
    """The sum or maximum over ranks. It may overwrite `tensor`, and a maximum may drop a NaN."""
    tensor = tensor.detach().contiguous()
    if size(group) == 1 or _is_empty(tensor):
        return tensor
    # Paddle's Gloo back end gets sums of float16 wrong: 1 + 2 + 3 + 4 comes out infinite.
    if tensor.dtype == paddle.float16 and not _is_nccl(group):
        return all_reduce(tensor.astype("float32"), group, op).astype("float16")
    dist.all_reduce(tensor, dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX, group)
    return tensor


def broadcast(tensor: Tensor, source: int, group: Group = None) -> Tensor:
    """The `tensor` of rank `source`. It may overwrite the others', which have the same shape."""
    tensor = tensor.detach().contiguous()
    if size(group) > 1 and not _is_empty(tensor):
        dist.broadcast(tensor, source if group is None else group.ranks[source], group)
    return tensor


def reduce_scatter_rows(tensor: Tensor, counts: Sequence[int], group: Group = None) -> Tensor:
    """This rank's rows of the sum over ranks of `tensor`, which is [sum(counts), width]."""
    me = rank(group)
    if _is_nccl(group) and not _is_empty(tensor):
        return _nccl.reduce_scatter_rows(tensor.detach(), counts, me, group)
    return _own_rows(all_reduce(tensor, group), counts, me)


def exchange_columns(
    tensor: Tensor, counts: Sequence[int], widths: Sequence[int], group: Group = None
) -> list[Tensor]:
    """Sends each rank its rows of `tensor`, which is [sum(counts), widths[this rank]].

    Returns what came from each rank r, as [counts[this rank], widths[r]].
    """
    me = rank(group)
    if _is_nccl(group) and sum(counts) * sum(widths) > 0:
        return _nccl.exchange_blocks(
            tensor.detach(),
            [count * widths[me] for count in counts],
            [[counts[me], width] for width in widths],
            group,
        )
    columns = all_gather_rows(tensor.detach().transpose([1, 0]), widths, group)
    mine = _own_rows(columns.transpose([1, 0]), counts, me).transpose([1, 0])
    return [_own_rows(mine, widths, r).transpose([1, 0]) for r in range(len(widths))]


def _own_rows(tensor: Tensor, counts: Sequence[int], owner: int) -> Tensor:
    if counts[owner] == 0 or _is_empty(tensor):
        return paddle.empty([counts[owner], *tensor.shape[1:]], tensor.dtype)
    start = sum(counts[:owner])
    return tensor[start : start + counts[owner]].clone()


def _is_empty(tensor: Tensor) -> bool:
    """Gloo ends the process with a division by zero if it is handed such a tensor."""
    return 0 in tensor.shape


def _is_nccl(group: Group) -> bool:
    return size(group) > 1 and (group or dist.get_group()).backend == "NCCL"
