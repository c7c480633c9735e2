"""The bytes and rounds that `fastdeploy.distributed.sample` exchanges, on real rows.

python -m paddle.distributed.launch --nproc_per_node=4 python -m benchmarks.sampling_traffic
"""

from __future__ import annotations

import math
import statistics
from typing import Any
from unittest import mock

import paddle
import paddle.distributed as dist

from benchmarks.logits import real_rows
from fastdeploy import distributed
from fastdeploy.distributed import collectives
from fastdeploy.ops.gpu import sample

WIDTH = 151_936
SEEDS = 10
CASES: dict[str, dict[str, Any]] = {
    "k = 50, p = 0.9": {"top_k": 50, "top_p": 0.9},
    "p = 0.9": {"top_p": 0.9},
    "k = 5,000, p = 0.9": {"top_k": 5000, "top_p": 0.9},
}


def measure(logits: Any, **options: Any) -> tuple[float, int]:
    """The bytes that a rank receives for each row, its own among them, and the rounds."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    start, end = WIDTH * rank // ranks, WIDTH * (rank + 1) // ranks
    with mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gather:
        ids = distributed.sample(
            logits[:, start:end], vocab_start=start, vocab_size=WIDTH, **options
        )
    if ids.tolist() != sample(logits, **options).tolist():
        raise AssertionError("the tokens differ from one device's")
    sent = [call.args[0] for call in gather.call_args_list]
    total = ranks * sum(math.prod(tensor.shape) * tensor.element_size() for tensor in sent)
    return total / len(logits), len(sent)


def main() -> None:
    dist.init_parallel_env()
    logits = paddle.to_tensor(real_rows(WIDTH))
    lines = ["| Options | Bytes a row | Of the float32 row | Rounds |", "|---|--:|--:|--:|"]
    for name, options in CASES.items():
        runs = [measure(logits, temperature=0.8, seed=seed, **options) for seed in range(SEEDS)]
        size, rounds = map(statistics.mean, zip(*runs, strict=True))
        lines.append(f"| {name} | {size:,.0f} | {size / (4 * WIDTH):.2%} | {rounds:.1f} |")
    if dist.get_rank() == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    main()
