"""One step of a ragged batch along the token path, with each op checked against its reference."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from fastdeploy import reference
from fastdeploy.ops import gpu as ops

VOCAB, WIDTH, MAX_LENGTH = 50_257, 256, 64
# Each row's kind, its tokens in this step, and the tokens that it had before.
ROWS = [
    ("prefill", 41, 0),
    ("decode", 1, 17),
    ("idle", 0, 0),
    ("prefill", 7, 0),
    ("decode", 1, 230),
]


def to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    return value.numpy() if isinstance(value, paddle.Tensor) else value


def median_microseconds(step: Callable[[], Any]) -> float:
    times = []
    for _ in range(25):
        start = time.perf_counter()
        result = step()
        if paddle.get_device() != "cpu":
            paddle.device.synchronize()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times) * 1e6


def report(stage: str, name: str, result: Any, check: str, step: Callable[[], Any]) -> None:
    shape = list((result[0] if isinstance(result, list) else result).shape)
    print(f"{stage:9}{name:21}{shape!s:13}{median_microseconds(step):9.1f}  {check}")


def run_op(stage: str, name: str, *args: Any, **options: Any) -> Any:
    op = getattr(ops, name)
    result = op(*args, **options)
    expected = getattr(reference, name)(
        *map(to_numpy, args), **{key: to_numpy(value) for key, value in options.items()}
    )
    np.testing.assert_equal(to_numpy(result), expected, err_msg=name)
    report(stage, name, result, "equal", lambda: op(*args, **options))
    return result


def run_head(hidden: Any, table: Any) -> Any:
    def head() -> Any:
        return paddle.matmul(hidden, table, transpose_y=True)

    logits = head()
    expected = hidden.numpy().astype(np.float64) @ table.numpy().T
    # Wide enough for a GPU's TF32 products.
    np.testing.assert_allclose(logits.numpy(), expected, atol=1e-2)
    report("head", "paddle.matmul", logits, "within 0.01", head)
    return logits


def main() -> None:
    rng = np.random.default_rng(0)
    table = paddle.to_tensor(rng.standard_normal((VOCAB, WIDTH), np.float32) * 0.2)
    input_ids = paddle.to_tensor(rng.integers(0, VOCAB, (len(ROWS), MAX_LENGTH)))
    this_time = paddle.to_tensor([now for _, now, _ in ROWS], "int32")
    encoder = paddle.to_tensor([now * (kind == "prefill") for kind, now, _ in ROWS], "int32")
    decoder = paddle.to_tensor([before for _, _, before in ROWS], "int32")
    padding = paddle.cumsum(MAX_LENGTH - this_time).astype("int32")

    print(f"Paddle {paddle.__version__} on {paddle.get_device()}, with a random table\n")
    print(f"{'stage':9}{'op':21}{'output':13}{'median µs':>9}  against NumPy")
    packed, _, boundaries, _ = run_op(
        "pack", "get_padding_offset", input_ids, padding, this_time.sum(), this_time
    )
    hidden = run_op("embed", "embedding_gather", packed, table)
    lengths = (boundaries, this_time, decoder, encoder)
    last = run_op("rebuild", "rebuild_padding", hidden, *lengths, None, max_input_length=MAX_LENGTH)
    logits = run_head(last, table)
    tokens = run_op("sample", "sample", logits, temperature=2.0, top_k=50, top_p=0.9, seed=7)

    print()
    for row, ((kind, now, _), token) in enumerate(zip(ROWS, tokens.tolist(), strict=True)):
        print(f"row {row}: {kind}" + (f" of {now}, next token {token}" if now else ""))


if __name__ == "__main__":
    main()
