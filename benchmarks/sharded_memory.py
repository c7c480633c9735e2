"""What GPT-2's embedding table adds to a rank's resident memory, on four CPU ranks under Linux.

python -m benchmarks.sharded_memory
"""

from __future__ import annotations

import functools
import gc
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from safetensors.numpy import save_file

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


def memory(field: str) -> int:
    kibibytes = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes[0]) * 1024


def growth(build: Build, folder: Path) -> list[int]:
    """The bytes added by building the layer and a lookup: afterwards, and at the peak."""
    ids = paddle.arange(WARM_UP_VOCAB)
    build(folder, WARM_UP_VOCAB)(ids)  # code that is paged in on first use is not the table's
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = memory("VmRSS")
    layer = build(folder, VOCAB)
    layer(ids)
    return [memory("VmRSS") - before, memory("VmHWM") - before]


def run_rank(folder: Path) -> None:
    dist.init_parallel_env()
    lines = ["| Layer | Resident | Of the table | Peak while building |", "|---|--:|--:|--:|"]
    for name, build in CASES.items():
        most = paddle.to_tensor(growth(build, folder))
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
        launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"]
        options = [f"--nproc_per_node={RANKS}", f"--log_dir={folder}"]
        launch = subprocess.run(
            [*launcher, *options, sys.executable, "-m", "benchmarks.sharded_memory", name],
            env=os.environ | {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if launch.returncode:
            raise SystemExit(launch.stdout + launch.stderr)
        print(f"The table is {TABLE_BYTES / 1e6:.1f} MB. Each figure is the most of any rank.\n")
        print((folder / "report").read_text())


if __name__ == "__main__":
    run_rank(Path(sys.argv[1])) if sys.argv[1:] else main()
