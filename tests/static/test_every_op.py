"""Every op gives in a traced program what it gives in eager mode, on calls from its own tests."""

import copy
import functools
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

from fastdeploy._binding import call, dlpack, paddle_gradients, parameters_of
from tests import parity
from tests.backends import NumPy, Paddle
from tests.first_calls import stop_early

ROOT = Path(__file__).parents[2]


@functools.cache
def example_calls():
    """A valid call for each op and each set of places that its tests fill with tensors."""
    calls = {}

    def record(binding, op, values):
        places = tuple(at for at, value in enumerate(values) if isinstance(value, np.ndarray))
        if (op, places) in calls or not all(0 < values[at].size < 10**5 for at in places):
            return binding(op, values)
        before = copy.deepcopy(values)
        outputs = binding(op, values)
        calls[op, places] = before
        return outputs

    backend = NumPy()
    stop_early(backend, 4, record)
    tests = unittest.TestLoader().discover(ROOT / "tests" / "ops", top_level_dir=ROOT)
    with mock.patch.object(parity, "all_backends", lambda: {"numpy": backend}):
        tests.run(unittest.TestResult())
    return calls


@unittest.skipIf(paddle.version.major == "2", "it traces no write")
class EveryOpTest(unittest.TestCase):
    def check(self, op, places, values, size_of):
        def inputs():
            return [Paddle("cpu").put(values[at].copy()) for at in places]

        def step(tensors):
            given = [tensors[places.index(i)] if i in places else v for i, v in enumerate(values)]
            return call(op, *given)

        def run(function):
            tensors = inputs()
            paddle.seed(0)
            outputs = paddle.utils.flatten(function(tensors) or [])
            return [tensor.numpy() for tensor in outputs + tensors]

        specs = [paddle.static.InputSpec([*map(size_of, x.shape)], x.dtype) for x in inputs()]
        traced = paddle.jit.to_static(step, [specs], full_graph=True)
        np.testing.assert_equal(run(traced), run(step))

        inferred = paddle.utils.flatten(traced.concrete_program.outputs)
        for output, actual in zip(inferred, step(inputs()), strict=True):
            self.assertEqual(output.dtype, actual.dtype)
            for known, size in zip(output.shape, actual.shape, strict=True):
                self.assertIn(known, (-1, size))

    def test_with_known_and_unknown_sizes(self):
        calls = example_calls()
        self.assertEqual({op for op, _ in calls}, set(dlpack.op_names()))
        for (op, places), values in calls.items():
            with self.subTest(op, places=places):
                self.check(op, places, values, lambda size: size)
                self.check(op, places, values, lambda size: None)

    def test_a_backward_pass_that_reaches_the_op_raises(self):
        for (op, places), values in example_calls().items():
            if op in ("embedding_gather", "embedding_renorm"):  # which a table trains through
                continue
            with self.subTest(op, places=places):
                given = [
                    Paddle("cpu").put(v.copy()) if isinstance(v, np.ndarray) else v for v in values
                ]
                reals = [at for at in places if paddle.is_floating_point(given[at])]
                for at in reals:
                    given[at].stop_gradient = False
                    given[at] = given[at].clone()
                results = call(op, *given)
                results += [given[at] for at in reals if parameters_of(op)[at].is_written]
                results = list(filter(paddle.is_floating_point, results))
                if not paddle_gradients.PLACES[op]:
                    self.assertEqual(results, [])
                for result in results if reals else ():
                    with self.assertRaisesRegex(OSError, f"{op} has no"):
                        result.backward(retain_graph=True)
