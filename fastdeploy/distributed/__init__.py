"""Embeddings and sampling over the ranks of `paddle.distributed`."""

from ._shard_parameter import shard_parameter
from .sampling import sample
from .sharded_tensor import ChunkShardingSpec, ShardedTensor
from .state_dicts import join_state_dicts

__all__ = ["ChunkShardingSpec", "ShardedTensor", "join_state_dicts", "sample", "shard_parameter"]
