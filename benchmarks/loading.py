"""A model's memory, loading time and traffic, on one rank and two: python -m benchmarks.loading."""

from __future__ import annotations

import argparse
import json
import math
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest import mock

import paddle

from benchmarks.harness import Row, seconds, table_of_rows
from benchmarks.models import MODELS, folder_of
from benchmarks.processes import growth, launch
from fastdeploy import LLM, SamplingParams
from fastdeploy._binding import dlpack
from fastdeploy.distributed import collectives
from fastdeploy.ops.gpu import QuantizedWeight

PARAMS = SamplingParams(temperature=0.8, top_k=50, top_p=0.9, max_tokens=64, ignore_eos=True)


def measure(folder: Path, ranks: int) -> Row:
    """Each rank has one thread. The figures for memory are the most of any rank."""
    dlpack.set_num_threads(1)
    if ranks > 1:
        paddle.distributed.init_parallel_env()
    start = time.perf_counter()
    llm, *added = growth(lambda: LLM(folder, tensor_parallel_size=ranks))
    loading = time.perf_counter() - start
    held, peak = collectives.all_reduce(paddle.to_tensor(added), op="max").tolist()

    news = llm.stream(list(range(100, 132)), PARAMS)
    next(news)
    step = median(seconds(news.__next__) for _ in range(32))
    with mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as gather:
        next(news)
    sent = [call.args[0] for call in gather.call_args_list]
    size = (folder / "model.safetensors").stat().st_size
    return {
        "Ranks": str(ranks),
        "Loading, s": f"{loading:.1f}",
        "Added, MB": f"{held / 1e6:,.0f}",
        "At the peak": f"{peak / 1e6:,.0f}",
        "Peak over the file's size": f"{peak / size:.2f}",
        "Goal": {1: "1.2", 2: "0.55"}.get(ranks, ""),
        "Tokens a second": f"{1 / step:.1f}",
        "Exchanges a step": str(len(sent)),
        "Bytes that a rank sends": f"{sum(map(_bytes_of, sent)):,}",
    }


def measure_quantizing(folder: Path, quantization: str) -> Row:
    """With all threads, since each may hold a matrix."""
    start = time.perf_counter()
    llm, _, peak = growth(lambda: LLM(folder, quantization=quantization))
    loading = time.perf_counter() - start
    result = largest = 0
    for _, part, leaf, weight in llm._weights.current().named_weights():
        held, count = getattr(getattr(part, leaf), "stored", None), math.prod(weight.shape)
        tensors = (held.words, held.scales) if isinstance(held, QuantizedWeight) else ()
        result += sum(map(_bytes_of, tensors))
        largest = max(largest, 2 * count)  # both models' files have 16 bits a weight
    return {
        "Quantization": quantization,
        "Loading, s": f"{loading:.1f}",
        "The result, MB": f"{result / 1e6:,.0f}",
        "At the peak": f"{peak / 1e6:,.0f}",
        "Goal: the result and the largest matrix twice": f"{(result + 2 * largest) / 1e6:,.0f}",
    }


def _bytes_of(tensor: paddle.Tensor) -> int:
    return math.prod(tensor.shape) * tensor.element_size()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="1b", help="1b is random")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--quantization", nargs="*", default=["wint8", "wint4"])
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--row", type=Path, help=argparse.SUPPRESS)  # a rank's report
    args = parser.parse_args()
    paddle.set_device("cpu")
    folder = folder_of(args.model, args.out)
    if args.row:
        kinds = args.quantization
        row = measure_quantizing(folder, *kinds) if kinds else measure(folder, *args.ranks)
        if collectives.rank() == 0:
            args.row.write_text(json.dumps(row))
        return

    def row_of(ranks: int, *quantization: str) -> Row:
        with tempfile.TemporaryDirectory() as logs:
            report = Path(logs, "row.json")
            options = [f"--model={args.model}", f"--out={args.out}", f"--ranks={ranks}"]
            options += [f"--row={report}", "--quantization", *quantization]
            launch(ranks, Path(logs), "benchmarks.loading", *options)
            return json.loads(report.read_text())

    print(table_of_rows([row_of(ranks) for ranks in args.ranks]))
    if args.quantization:
        print(table_of_rows([row_of(1, each) for each in args.quantization]))


if __name__ == "__main__":
    main()
