"""Trains an embedding whose rows are split over ranks, and checks it against a dense one.

python -m paddle.distributed.launch --nproc_per_node=4 examples/sharded_embedding.py
"""

import paddle
import paddle.distributed as dist

from fastdeploy.distributed import ChunkShardingSpec, shard_parameter
from fastdeploy.layers import Embedding

VOCAB, WIDTH, STEPS = 1001, 64, 5


def new_layer() -> Embedding:
    paddle.seed(0)
    return Embedding(VOCAB, WIDTH, padding_idx=0, max_norm=8.0)


def train(layer: Embedding, ids: paddle.Tensor) -> None:
    optimizer = paddle.optimizer.SGD(0.01, parameters=layer.parameters())
    for _ in range(STEPS):
        layer(ids).square().sum().backward()
        optimizer.step()
        optimizer.clear_grad()


def main() -> None:
    dist.init_parallel_env()
    rank, ranks = dist.get_rank(), dist.get_world_size()

    dense, sharded = new_layer(), new_layer()
    shard_parameter(sharded, "weight", ChunkShardingSpec(dim=0, placements=range(ranks)))

    # Each rank brings its own ids, and need not bring as many as the others.
    batches = [paddle.randint(VOCAB, shape=[100 + 20 * r]) for r in range(ranks)]
    train(sharded, batches[rank])
    train(dense, paddle.concat(batches))

    (shard,) = sharded.weight.local_shards()
    start, end = shard.offsets[0], shard.offsets[0] + len(shard.tensor)
    if shard.tensor.tolist() != dense.weight[start:end].tolist():
        raise SystemExit(f"rank {rank}: the shard differs from the dense table")
    print(f"rank {rank} holds rows {start} to {end - 1}, equal to the dense table's")


if __name__ == "__main__":
    main()
