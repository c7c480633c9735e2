"""Embeddings and sampling over the ranks of `paddle.distributed`."""

from fastdeploy.distributed._shard_parameter import shard_parameter
from fastdeploy.distributed._sharded_tensor import ChunkShardingSpec, ShardedTensor
from fastdeploy.distributed.sampling import sample

__all__ = ["ChunkShardingSpec", "ShardedTensor", "sample", "shard_parameter"]
