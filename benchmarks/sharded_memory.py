"""What GPT-2's embedding table adds to a rank's resident memory, on four CPU ranks under Linux.

python -m benchmarks.sharded_memory
"""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from safetensors.numpy import save_file

from benchmarks.processes import growth, launch
from fastdeploy.distributed import ChunkShardingSpec, shard_parameter
from fastdeploy.layers import Embedding, TensorParallelEmbedding, Weights

VOCAB, WIDTH, RANKS = 50_257, 768, 4
TABLE_BYTES = VOCAB * WIDTH * 4
WARM_UP_VOCAB = 16

Build = Callable[[Path, int], paddle.nn.Layer]


def from_file(folder: Path, vocab: int) -> paddle.nn.Layer:
    return TensorParallelEmbedding("wte", Weights(folder / f"{vocab}.safetensors"))


def dense(folder: Path, vocab: int) -> paddle.nn.Layer:
    return Embedding(vocab, WIDTH)


def chunked(dim: int, folder: Path, vocab: int) -> paddle.nn.Layer:
    layer = Embedding(vocab, WIDTH)
    shard_parameter(layer, "weight", ChunkShardingSpec(dim, range(RANKS)))
    return layer


CASES: dict[str, Build] = {
    "`Embedding`, dense": dense,
    "`TensorParallelEmbedding`": from_file,
    "`shard_parameter`, by row": functools.partial(chunked, 0),
    "`shard_parameter`, by column": functools.partial(chunked, 1),
}


def table_growth(build: Build, folder: Path) -> list[int]:
    """The bytes added by building the layer and a lookup: afterwards, and at the peak."""

    def look_up(vocab: int) -> paddle.nn.Layer:
        layer = build(folder, vocab)
        layer(paddle.arange(WARM_UP_VOCAB))
        return layer

    look_up(WARM_UP_VOCAB)  # code that is paged in on first use is not the table's
    return list(growth(lambda: look_up(VOCAB))[1:])


def run_rank(folder: Path) -> None:
    dist.init_parallel_env()
    lines = ["| Layer | Resident | Of the table | Peak while building |", "|---|--:|--:|--:|"]
    for name, build in CASES.items():
        most = paddle.to_tensor(table_growth(build, folder))
        dist.all_reduce(most, dist.ReduceOp.MAX)
        held, peak = most.tolist()
        lines.append(
            f"| {name} | {held / 1e6:.1f} MB | {held / TABLE_BYTES:.1%} | {peak / 1e6:.0f} MB |"
        )
    if dist.get_rank() == 0:
        (folder / "report").write_text("\n".join(lines))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for vocab in (WARM_UP_VOCAB, VOCAB):
            table = np.random.default_rng(0).standard_normal((vocab, WIDTH), np.float32)
            save_file({"wte.weight": table}, folder / f"{vocab}.safetensors")
        launch(RANKS, folder, "benchmarks.sharded_memory", name)
        print(f"The table is {TABLE_BYTES / 1e6:.1f} MB. Each figure is the most of any rank.\n")
        print((folder / "report").read_text())


if __name__ == "__main__":
    run_rank(Path(sys.argv[1])) if sys.argv[1:] else main()
