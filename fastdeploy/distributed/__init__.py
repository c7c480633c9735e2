"""Embeddings and sampling over the ranks of `paddle.distributed`."""

from ._shard_parameter import shard_parameter
from .sampling import sample
from .sharded_tensor import ChunkShardingSpec, ShardedTensor

__all__ = ["ChunkShardingSpec", "ShardedTensor", "sample", "shard_parameter"]
