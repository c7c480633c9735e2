"""Traced and exported programs give what eager mode gives, and leave their inputs the same."""

import functools
import gzip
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

from fastdeploy.layers import Embedding
from fastdeploy.ops.gpu import cached_attention, sample_with_logprobs, verify_drafts
from tests import released_step
from tests.static import steps

COUNTS = np.arange(6, dtype=np.int32)
IS_PADDLE_2 = paddle.version.major == "2"
STEPS = steps.PURE if IS_PADDLE_2 else steps.PURE + steps.WRITING


def run_twice(layer):
    counts = paddle.to_tensor(COUNTS)
    paddle.seed(0)
    calls = [[out.numpy() for out in paddle.utils.flatten(layer(counts))] for _ in range(2)]
    return calls, [counts.numpy()]


def export(step, folder, **options):
    spec = [paddle.static.InputSpec([None], "int32")]
    traced = paddle.jit.to_static(step(), spec, full_graph=True)
    paddle.jit.save(traced, str(folder / step.__name__), **options)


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

    @unittest.skipIf(IS_PADDLE_2, "it traces no write")
    def test_results_and_writes_in_bfloat16(self):
        class Attend(paddle.nn.Layer):
            def forward(self, x, keys, values):
                before, zero = values[0].astype("float32"), paddle.zeros([1], "int32")
                starts = paddle.arange(2, dtype="int32")
                out = cached_attention(x, x, x, keys, values, starts, zero, zero)
                return before, out, values[0].astype("float32")

        def inputs():
            caches = (paddle.zeros([1, 1, 1, 1], "bfloat16") for _ in range(2))
            return [paddle.full([1, 1, 1], 3, "bfloat16"), *caches]

        specs = [paddle.static.InputSpec(x.shape, x.dtype) for x in inputs()]
        traced = paddle.jit.to_static(Attend(), specs, full_graph=True)
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(traced, f"{folder}/attend")
            for layer in traced, paddle.jit.load(f"{folder}/attend"):
                self.assertEqual([x.astype("float32").item() for x in layer(*inputs())], [0, 3, 3])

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
    def test_views_that_cannot_be_kept_up_to_date_are_refused(self):
        for step, message in {
            steps.WriteThroughAReshape: "seq_lens_decoder is written .* reshape is a copy",
            steps.WriteToASliceFromABranch: "seq_lens_decoder is written .* slice is a copy",
            steps.ReshapeReadAfterAWrite: "reshape is read after a write",
        }.items():
            with self.subTest(step.__name__), self.assertRaisesRegex(ValueError, message):
                run_twice(paddle.jit.to_static(step(), full_graph=True))

    @unittest.skipIf(IS_PADDLE_2, "it traces no write")
    def test_a_program_without_writes_is_still_pruned(self):
        run_exported()
        with tempfile.TemporaryDirectory() as folder:
            export(steps.UnusedLookup, Path(folder))
            self.assertNotIn("embedding_gather", Path(folder, "UnusedLookup.json").read_text())

    @unittest.skipIf(IS_PADDLE_2, "it is in Paddle 3's format")
    def test_a_released_program_still_runs(self):
        text = gzip.decompress(Path(__file__).with_name("released.json.gz").read_bytes())
        for op in released_step.OPS:
            self.assertRegex(text.decode(), f'fdops_{op}_?"')
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step.json").write_bytes(text)
            released_step.check(paddle.jit.load(f"{folder}/step"), paddle.to_tensor)

    def test_bad_contents_raise_when_the_program_runs(self):
        with self.assertRaisesRegex(ValueError, "seq_lens_this_time is 3 in row 3"):
            run_twice(paddle.jit.to_static(steps.RowsTooLong(), full_graph=True))

    def test_an_exported_embedding_checks_its_ids(self):
        layer, spec = Embedding(4, 2), [paddle.static.InputSpec([None], "int64")]
        layer.eval()
        layer.weight.stop_gradient = True
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(paddle.jit.to_static(layer, spec, full_graph=True), f"{folder}/layer")
            loaded = paddle.jit.load(f"{folder}/layer")
        loaded.eval()
        self.assertEqual(loaded(paddle.to_tensor([3])).tolist(), layer.weight[3:].tolist())
        with self.assertRaisesRegex(ValueError, "ids must be 0 to 3, got 4"):
            loaded(paddle.to_tensor([1, 4]))

    @unittest.skipIf(IS_PADDLE_2, "it has no such pass")
    def test_the_check_of_ids_outlives_the_pass_that_cinn_runs_first(self):
        """The CPU build of Paddle has no CINN, but it has the pass that deletes assertions."""
        programs = paddle.jit.dy2static.pir_partial_program
        apply = programs.apply_general_passes
        as_under_cinn = mock.Mock(
            side_effect=lambda program, **_: apply(program, enable_delete_assert_op=True)
        )
        traced = paddle.jit.to_static(Embedding(4, 2, max_norm=0.0), full_graph=True)
        before = traced.weight.tolist()
        with (
            mock.patch.object(programs, "apply_general_passes", as_under_cinn),
            self.assertRaisesRegex(ValueError, "ids must be 0 to 3, got -1"),
        ):
            traced(paddle.to_tensor([1, -1]))
        as_under_cinn.assert_called()
        self.assertEqual(traced.weight.tolist(), before)
