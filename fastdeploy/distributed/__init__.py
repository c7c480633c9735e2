"""Embeddings and sampling over the ranks of `paddle.distributed`."""

from ._shard_parameter import shard_parameter
from ._sharded_tensor import ChunkShardingSpec, ShardedTensor
from .sampling import sample

__all__ = ["ChunkShardingSpec", "ShardedTensor", "sample", "shard_parameter"]
