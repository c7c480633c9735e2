"""Replaces a layer's table with this rank's chunk of it."""

from __future__ import annotations

import types
import warnings

import paddle
import paddle.distributed as dist

from .._binding import Tensor
from . import collectives
from .agreement import Agreement
from .holders import other_holder
from .lookup_checks import read_integer
from .pieces import copy, cut, is_empty
from .sharded_lookup import sharded_lookup
from .sharded_tensor import (
    ChunkShardingSpec,
    Layout,
    ShardedTensor,
    read_placement,
)
from .shares import holding_of
from .split_layer import require_hooks


def shard_parameter(
    module: paddle.nn.Layer,
    param_name: str,
    sharding_spec: ChunkShardingSpec,
    src_rank: int = 0,
    process_group: collectives.Group = None,
) -> None:
    """Splits an embedding table over ranks. Every rank of the group calls this.

    Afterwards the attribute is a `ShardedTensor`, and the module gives what it gave before, for
    each rank's own ids. A table that another layer, an optimiser or a traced program holds is
    refused. On an error no rank's module changes.

    Args:
        module: A `fastdeploy.layers.Embedding`, a `paddle.nn.Embedding`, or any layer that passes
            the parameter to `fastdeploy.layers.embedding`.
        param_name: The name of a [V, D] parameter in float32, float16 or bfloat16.
        sharding_spec: How to cut it, and who gets each chunk.
        src_rank: The rank of the launch whose values are kept.
        process_group: A group from `paddle.distributed.new_group`, or None for all ranks.
    """
    group = process_group
    with Agreement("shard_parameter", group) as agreement:
        weight = _read_table(module, param_name)
        layout = _read_layout(weight, sharding_spec, group)
        source = _rank_in(group, "src_rank", read_integer("shard_parameter: src_rank", src_rank))
        require_hooks(collectives.size(group), not weight.stop_gradient)
        _check_unshared(module, param_name, weight)
        agreement.require_same(sharding=layout, dtype=weight.dtype, src_rank=source)

    local = _scatter(weight.detach(), layout, source, group)
    delattr(module, param_name)
    setattr(module, param_name, ShardedTensor(local, weight, layout, group))
    if _is_paddles_embedding(module):
        module.forward = types.MethodType(_forward_as_paddle, module)
    _warn_of_other_device(sharding_spec, local)


def _read_table(module: paddle.nn.Layer, name: str) -> Tensor:
    if not isinstance(module, paddle.nn.Layer):
        raise TypeError(f"shard_parameter: module must be a Layer, got {type(module).__name__}")
    if isinstance(getattr(module, name, None), ShardedTensor):
        raise ValueError(f"shard_parameter: {name} is sharded already")
    weight = dict(module.named_parameters(include_sublayers=False)).get(name)
    if weight is None:
        raise ValueError(f"shard_parameter: {type(module).__name__} has no parameter {name!r}")
    if holding_of(weight):
        raise ValueError(f"shard_parameter: {name} is sharded already")
    if weight.ndim != 2:
        raise ValueError(f"shard_parameter: {name} must be [V, D], got {list(weight.shape)}")
    if weight.dtype not in (paddle.float32, paddle.float16, paddle.bfloat16):
        raise TypeError(
            f"shard_parameter: {name} must have dtype float32, float16 or bfloat16, "
            f"got {weight.dtype}"
        )
    for option in ("sparse", "scale_grad_by_freq"):
        if _is_paddles_embedding(module) and getattr(module, f"_{option}", False):
            raise ValueError(f"shard_parameter: an embedding with {option}=True cannot be sharded")
    return weight


def _check_unshared(module: paddle.nn.Layer, name: str, weight: Tensor) -> None:
    """Any other holder would be left with the whole table, which no lookup uses or trains."""
    if (holder := other_holder(weight, module)) is None:
        return
    kind = type(holder).__name__
    if isinstance(holder, paddle.optimizer.Optimizer):
        raise ValueError(
            f"shard_parameter: an optimiser {kind} holds {name}, and would never train its shard. "
            "Make the optimiser after sharding, and delete any earlier one first"
        )
    if isinstance(holder, paddle.DataParallel):
        raise ValueError(f"shard_parameter: {name} is inside a {kind} already. Shard it first")
    if isinstance(holder, paddle.nn.Layer):
        raise ValueError(
            f"shard_parameter: {name} is tied to a tensor of a layer {kind}, and sharding would "
            "untie them. Give that layer a copy, or use this one layer for both lookups"
        )
    raise ValueError(f"shard_parameter: a traced program holds {name} already. Shard it first")


def _read_layout(weight: Tensor, spec: ChunkShardingSpec, group: collectives.Group) -> Layout:
    if not isinstance(spec, ChunkShardingSpec):
        raise TypeError(
            f"shard_parameter: sharding_spec must be a ChunkShardingSpec, got {type(spec).__name__}"
        )
    owners = tuple(_rank_in(group, "a placement", read_placement(p).rank) for p in spec.placements)
    return Layout((weight.shape[0], weight.shape[1]), int(spec.dim) % 2, owners)


def _rank_in(group: collectives.Group, what: str, rank: int) -> int:
    members = collectives.members(group)
    if rank not in members:
        hint = "" if dist.is_initialized() else ". Call paddle.distributed.init_parallel_env first"
        raise ValueError(
            f"shard_parameter: {what} is rank {rank}, but the ranks are {members}{hint}"
        )
    return members.index(rank)


def _scatter(weight: Tensor, layout: Layout, source: int, group: collectives.Group) -> Tensor:
    """This rank's chunk. Chunks go one at a time, so a GPU never needs room for the whole."""
    me = collectives.rank(group)
    for rank in range(collectives.size(group)):
        piece = copy(cut(weight, layout.span(rank), layout.dim))
        if collectives.size(group) > 1 and not is_empty(piece):
            piece = piece.to(collectives.place(group))
        if rank != source:
            piece = collectives.broadcast(piece, source, group)
        if rank == me:
            local = piece
    return local


def _warn_of_other_device(spec: ChunkShardingSpec, local: Tensor) -> None:
    device = f"gpu:{local.place.gpu_device_id()}" if local.place.is_gpu_place() else "cpu"
    for rank, asked in map(read_placement, spec.placements):
        if rank == dist.get_rank() and asked not in (None, device):
            warnings.warn(
                f"shard_parameter: rank {rank} runs on {device}, so its chunk is there, "
                f"not on {asked}",
                stacklevel=3,
            )


def _is_paddles_embedding(module: paddle.nn.Layer) -> bool:
    return type(module).forward is paddle.nn.Embedding.forward


def _forward_as_paddle(module: paddle.nn.Embedding, x: Tensor) -> Tensor:
    # Paddle 2 has no max_norm, and to Paddle 3 a max_norm of 0 means none.
    max_norm = getattr(module, "_max_norm", None) or None
    norm_type = getattr(module, "_norm_type", 2.0)
    return sharded_lookup(
        x, module.weight, module._padding_idx, max_norm, norm_type, zero_padding=True
    )
