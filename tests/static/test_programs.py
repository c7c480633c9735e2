"""Traced and exported programs give what eager mode gives, and leave their inputs the same."""

import functools
import os
import pickle
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

from fastdeploy.ops.gpu import sample_with_logprobs, verify_drafts
from tests.static import steps

COUNTS = np.arange(6, dtype=np.int32)
IS_PADDLE_2 = paddle.version.major == "2"
STEPS = steps.PURE if IS_PADDLE_2 else steps.PURE + steps.WRITING


def run_twice(layer):
    counts = paddle.to_tensor(COUNTS)
    paddle.seed(0)
    calls = [[out.numpy() for out in paddle.utils.flatten(layer(counts))] for _ in range(2)]
    return calls, [counts.numpy()]


def export(step, folder):
    spec = [paddle.static.InputSpec([None], "int32")]
    traced = paddle.jit.to_static(step(), spec, full_graph=True)
    paddle.jit.save(traced, str(folder / step.__name__))


@functools.cache
def run_exported():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for step in STEPS:
            export(step, folder)
        (folder / "inputs").write_bytes(pickle.dumps({step.__name__: [COUNTS] for step in STEPS}))
        subprocess.run([sys.executable, "-m", "tests.static.load", folder], check=True)
        return pickle.loads((folder / "results").read_bytes())


class ProgramTest(unittest.TestCase):
    def assert_as_in_eager_mode(self, run):
        for step in STEPS:
            with self.subTest(step.__name__):
                np.testing.assert_equal(run(step), run_twice(step()))

    def test_traced_from_source(self):
        self.assert_as_in_eager_mode(
            lambda step: run_twice(paddle.jit.to_static(step(), full_graph=True))
        )

    @unittest.skipIf(IS_PADDLE_2, "its bytecode tracer takes no custom op")
    @mock.patch.dict(os.environ, MIN_GRAPH_SIZE="0")
    def test_traced_from_bytecode(self):
        self.assert_as_in_eager_mode(
            lambda step: run_twice(paddle.jit.to_static(step(), full_graph=False))
        )

    @unittest.skipIf(IS_PADDLE_2, "its bytecode tracer takes no custom op")
    @mock.patch.dict(os.environ, MIN_GRAPH_SIZE="0")
    def test_results_keep_their_names_when_they_leave_a_graph(self):
        def step(logits, drafts, counts):
            drawn = sample_with_logprobs(logits * 2, 1, temperature=0)
            return drawn, verify_drafts(logits * 2, drafts, counts, temperature=0)

        inputs = paddle.eye(2), paddle.to_tensor([[0]]), paddle.to_tensor([2])
        drawn, verified = paddle.jit.to_static(step, full_graph=False)(*inputs)
        self.assertEqual((drawn.ids.tolist(), verified.ids.tolist()), ([0, 1], [[0, 1]]))

    def test_loaded_in_another_process(self):
        self.assert_as_in_eager_mode(lambda step: run_exported()["run_layer", step.__name__])

    def test_run_by_the_predictor(self):
        self.assert_as_in_eager_mode(lambda step: run_exported()["run_predictor", step.__name__])

    def test_each_run_of_an_exported_program_draws_anew(self):
        (first, second), _ = run_exported()["run_layer", "Draws"]
        self.assertNotEqual(first[0].tolist(), second[0].tolist())

    @unittest.skipUnless(IS_PADDLE_2, "Paddle 3 traces writes")
    def test_paddle_2_refuses_a_write(self):
        with self.assertRaisesRegex(ValueError, "update_inputs: not_need_stop, .* use Paddle 3"):
            run_twice(paddle.jit.to_static(steps.WriteToABuffer(), full_graph=True))

    @unittest.skipIf(IS_PADDLE_2, "it traces no write")
    def test_a_write_through_another_view_is_refused(self):
        with self.assertRaisesRegex(ValueError, "seq_lens_decoder is written .* reshape is a copy"):
            run_twice(paddle.jit.to_static(steps.WriteThroughAReshape(), full_graph=True))

    @unittest.skipIf(IS_PADDLE_2, "it traces no write")
    def test_a_program_without_writes_is_still_pruned(self):
        run_exported()
        with tempfile.TemporaryDirectory() as folder:
            export(steps.UnusedLookup, Path(folder))
            self.assertNotIn("embedding_gather", Path(folder, "UnusedLookup.json").read_text())

    def test_bad_contents_raise_when_the_program_runs(self):
        with self.assertRaisesRegex(ValueError, "seq_lens_this_time is 3 in row 3"):
            run_twice(paddle.jit.to_static(steps.RowsTooLong(), full_graph=True))
