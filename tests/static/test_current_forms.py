"""FastDeploy's current forms, called by their public names, in traced and exported programs."""

import inspect
import tempfile
import unittest

import numpy as np
import paddle

from fastdeploy.ops import gpu
from tests.backends import Paddle
from tests.fuzz.current_calls import AllCalls
from tests.fuzz.oracle import WRAPPERS


def example(name):
    """The values of a call with no empty tensor, in order."""
    for seed in range(100):
        call = getattr(AllCalls(np.random.default_rng(seed)), name)()
        arrays = [value for value in call.values() if isinstance(value, np.ndarray)]
        is_ordinary = all(array.size and array.itemsize != 2 for array in arrays)
        if is_ordinary and call.get("verify_strategy") != 0:  # which would draw a seed
            bound = inspect.signature(WRAPPERS[name]).bind(**call)
            bound.apply_defaults()
            return bound.args


@unittest.skipIf(paddle.version.major == "2", "it traces no write")
class CurrentForms(unittest.TestCase):
    def check(self, op, values):
        places = [at for at, value in enumerate(values) if isinstance(value, np.ndarray)]

        def arguments(tensors):
            return [tensors[places.index(i)] if i in places else v for i, v in enumerate(values)]

        paddle.jit.not_to_static(arguments)

        class Step(paddle.nn.Layer):
            def forward(self, tensors):
                results = paddle.utils.flatten([op(*arguments(tensors)), tensors])
                return [paddle.concat([x, x]) for x in results if x is not None]

        def inputs():
            return [Paddle("cpu").put(values[at].copy()) for at in places]

        expected = [x.numpy() for x in Step()(inputs())]
        specs = [paddle.static.InputSpec(x.shape, x.dtype) for x in inputs()]
        traced = paddle.jit.to_static(Step(), [specs], full_graph=True)
        np.testing.assert_equal([x.numpy() for x in traced(inputs())], expected)
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(traced, f"{folder}/step")
            loaded = paddle.jit.load(f"{folder}/step")
            np.testing.assert_equal([x.numpy() for x in loaded(*inputs())], expected)

    def test_traced_and_exported(self):
        for name in vars(AllCalls):
            if not name.startswith("_"):
                with self.subTest(name):
                    public = max(filter(name.startswith, gpu.__all__), key=len)
                    self.check(getattr(gpu, public), example(name))
