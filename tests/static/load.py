"""Runs the programs exported to a folder, as another process would, and saves what they give."""

import pickle
import sys
from pathlib import Path

# Before Paddle, which is the order that the test's own process does not have.
import fastdeploy.ops.gpu  # noqa: F401

# isort: split
import paddle
from paddle.base.core import create_predictor  # unhooked, as one that was imported before us is


def run_layer(path, arrays):
    layer = paddle.jit.load(str(path))
    tensors = [paddle.to_tensor(array) for array in arrays]
    paddle.seed(0)
    calls = [[out.numpy() for out in paddle.utils.flatten(layer(*tensors))] for _ in range(2)]
    return calls, [tensor.numpy() for tensor in tensors]


def run_predictor(path, arrays):
    program = next(
        p for p in (path.with_suffix(".json"), path.with_suffix(".pdmodel")) if p.exists()
    )
    config = paddle.inference.Config(str(program), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    predictor = create_predictor(config)
    tensors = [paddle.to_tensor(array) for array in arrays]
    paddle.seed(0)
    calls = [[out.numpy() for out in predictor.run(tensors)] for _ in range(2)]
    return calls, [tensor.numpy() for tensor in tensors]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    inputs = pickle.loads((folder / "inputs").read_bytes())
    results = {
        (run.__name__, name): run(folder / name, arrays)
        for name, arrays in inputs.items()
        for run in (run_layer, run_predictor)
    }
    (folder / "results").write_bytes(pickle.dumps(results))
