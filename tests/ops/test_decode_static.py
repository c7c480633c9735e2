"""The decode and speculation ops keep their effects in traced and in exported Paddle programs."""

import tempfile
from pathlib import Path

import numpy as np

from fastdeploy import reference
from fastdeploy.ops import gpu as ops
from tests.ops.test_decode import history_example, stop_example, update_example
from tests.ops.test_penalty import random_arguments
from tests.ops.test_speculation import DECODER, ENCODER, LENGTHS, SUMS, THIS, decoding
from tests.parity import OpTest, i64, on_backends

CALLS = {
    "get_token_penalty_multi_scores": random_arguments(np.random.default_rng(0), 3, 9, 4).values(),
    "set_value_by_flags_and_idx": history_example().values(),
    "set_stop_value_multi_ends": stop_example().values(),
    "update_inputs": update_example().values(),
    "ngram_match": decoding([1, 2, 3, 4, 5], [2, 3]).values(),
    "speculate_get_seq_lens_output": (THIS, ENCODER, DECODER),
    "speculate_get_output_padding_offset": (SUMS, i64([3]), LENGTHS, 4),
}


def as_list(results):
    return [] if results is None else results if isinstance(results, list) else [results]


class StaticTest(OpTest):
    def traced(self, op, arrays, numbers):
        """A program that returns the op's results, then a copy of each tensor made after it ran."""
        paddle = self.backend.paddle

        class Step(paddle.nn.Layer):
            def forward(self, tensors):
                results = as_list(op(*tensors, *numbers))
                return [paddle.concat([tensor, tensor]) for tensor in [*results, *tensors]]

        specs = [paddle.static.InputSpec([None] * a.ndim, a.dtype.name) for a in arrays]
        return paddle.jit.to_static(Step(), [specs], full_graph=True)

    def assert_as_the_reference(self, run):
        if self.backend.paddle.version.major == "2":
            self.skipTest("Paddle 2 traces no write")
        for name, values in CALLS.items():
            arrays = [value.copy() for value in values if isinstance(value, np.ndarray)]
            numbers = list(values)[len(arrays) :]
            program = self.traced(getattr(ops, name), arrays, numbers)
            tensors = [self.put(array) for array in arrays]
            actual = self.get(list(run(program, tensors)))

            results = as_list(getattr(reference, name)(*arrays, *numbers))
            expected = [np.concatenate([array, array]) for array in [*results, *arrays]]
            self.assert_same(actual, expected, f"{name}: seen by later ops, tensor")
            self.assert_same(self.get(tensors), arrays, f"{name}: seen by the caller, tensor")

    @on_backends("paddle")
    def test_traced(self):
        self.assert_as_the_reference(lambda program, tensors: program(tensors))

    @on_backends("paddle")
    def test_saved_and_loaded(self):
        def run(program, tensors):
            jit = self.backend.paddle.jit
            with tempfile.TemporaryDirectory() as folder:
                path = str(Path(folder, "step"))
                jit.save(program, path)
                return jit.load(path)(*tensors)

        self.assert_as_the_reference(run)
