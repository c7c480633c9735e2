"""What the hooks into Paddle add around a program. test_programs.py covers export and slices."""

import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import paddle

from fastdeploy._binding import paddle_hooks
from fastdeploy.ops.gpu import gated_rms_norm, sample
from tests.static import steps
from tests.static.steps import increment
from tests.static.test_programs import COUNTS, IS_PADDLE_2, export, run_twice

needs_writes = unittest.skipIf(IS_PADDLE_2, "it traces no write")


def grid():
    return paddle.arange(12, dtype="int32").reshape([6, 2])


def write_and_read(written, read):
    before = read * 2
    increment(written)
    return before + 1, read * 2 + 1


class HookTest(unittest.TestCase):
    def test_this_paddle_has_every_function_that_is_hooked(self):
        self.assertEqual(paddle_hooks.missing, [])

    def test_a_paddle_that_lacks_one_refuses_what_relies_on_it(self):
        def pure(x):
            return gated_rms_norm(x, x, x[0])

        def draw(x):
            return sample(x)

        def trace(function, x):
            traced = paddle.jit.to_static(function, full_graph=True)
            traced.eval()
            return traced(x)

        with mock.patch.object(paddle_hooks, "missing", []):
            paddle_hooks.wrap("paddle.static", "moved_away", print)
            x = paddle.ones([1, 4])
            self.assertEqual(trace(pure, x).tolist(), pure(x).tolist())
            x.stop_gradient = False
            for function, tensor in (pure, x), (increment, grid()[0]), (draw, x):
                with self.assertRaisesRegex(RuntimeError, "has no paddle.static.moved_away"):
                    trace(function, tensor)

    @needs_writes
    @mock.patch.dict(os.environ, MIN_GRAPH_SIZE="0")
    def test_an_input_that_is_not_contiguous_is_written(self):
        for step in steps.WriteThroughSlices, steps.WriteInABranch:
            with tempfile.TemporaryDirectory() as folder:
                export(step, Path(folder))
                loaded = paddle.jit.load(f"{folder}/{step.__name__}")
            step()((expected := grid())[:, 0])
            traced = [paddle.jit.to_static(step(), full_graph=is_full) for is_full in (True, False)]
            for at, layer in enumerate([loaded, *traced]):
                with self.subTest(step.__name__, layer=at):
                    layer((actual := grid())[:, 0])
                    self.assertEqual(actual.tolist(), expected.tolist())

    @needs_writes
    def test_inputs_in_the_same_memory(self):
        traced = paddle.jit.to_static(write_and_read, full_graph=True)
        for split in lambda x: (x[:, 0], x[:, 1]), lambda x: (x.flatten()[:6], x.flatten()[3:9]):
            results = [(f(*split(x := grid())), x) for f in (traced, write_and_read)]
            np.testing.assert_equal(*paddle.utils.map_structure(paddle.Tensor.numpy, results))
        for order in 1, -1:
            x = grid()
            with self.assertRaisesRegex(ValueError, "seq_lens_decoder .* overlaps another input"):
                traced(*[x[:, 0], x.flatten()[:6]][::order])
            self.assertEqual(x.tolist(), grid().tolist())

    @needs_writes
    def test_a_buffer_that_is_not_contiguous_is_refused(self):
        layer = steps.WriteToABuffer()
        layer.calls = grid()[:, 0]
        with self.assertRaisesRegex(ValueError, "a buffer that is not contiguous"):
            run_twice(paddle.jit.to_static(layer, full_graph=True))

    @needs_writes
    def test_a_returned_slice_holds_what_was_written(self):
        def step(counts):
            head = counts[:2]
            increment(counts)
            return {"head": head}

        traced = paddle.jit.to_static(step, full_graph=True)
        self.assertEqual(traced(paddle.to_tensor(COUNTS))["head"].tolist(), [1, 2])

    @needs_writes
    def test_a_write_to_a_slice_is_refused_outside_to_static(self):
        with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
            counts = paddle.static.data("counts", [6], "int32")
            with self.assertRaisesRegex(ValueError, "Build the program with paddle.jit.to_static"):
                increment(counts[:2])

    @needs_writes
    @mock.patch.dict(os.environ, MIN_GRAPH_SIZE="0")
    def test_views_from_before_a_break_in_the_graph(self):
        def sliced(counts):
            odd, first = counts[1:][::2], counts[0]
            if counts[0] == 0:
                increment(odd)
            return first * 2

        def reshaped(counts):
            rows = counts.reshape([-1, 2])
            if counts[0] == 0:
                increment(counts)
            return rows * 2

        counts = paddle.to_tensor(COUNTS)
        with self.assertRaisesRegex(Exception, "view from before a break"):
            paddle.jit.to_static(reshaped, full_graph=False)(counts)
        paddle.jit.to_static(sliced, full_graph=False)(counts)
        self.assertEqual(counts.tolist(), [0, 2, 2, 4, 4, 6])

    @unittest.skipUnless(IS_PADDLE_2, "Paddle 3 traces writes")
    def test_the_bytecode_tracer_of_paddle_2_refuses_a_write(self):
        counts = paddle.to_tensor(COUNTS)
        with self.assertRaisesRegex(Exception, "written in place.* use Paddle 3"):
            paddle.jit.to_static(steps.WriteThroughSlices(), full_graph=False)(counts)
        self.assertEqual(counts.tolist(), COUNTS.tolist())
        increment(counts)

    def test_draws_keep_their_order(self):
        with tempfile.TemporaryDirectory() as folder:
            export(steps.Draws, Path(folder))
            loaded = paddle.jit.load(f"{folder}/Draws")
        expected, flag = run_twice(steps.Draws()), "FLAGS_new_executor_sequential_run"
        for layer in loaded, paddle.jit.to_static(steps.Draws(), full_graph=True):
            for _ in range(10):
                np.testing.assert_equal(run_twice(layer), expected)
        self.assertEqual(paddle.get_flags(flag), {flag: False})

    def test_each_way_of_naming_a_program_to_the_predictor(self):
        def by_set_model(program, weights):
            config = paddle.inference.Config()
            config.set_model(str(program), str(weights))
            return config

        def before_it_exists(program, weights):
            program.rename(hidden := program.with_suffix(".later"))
            config = by_set_model(program, weights)
            hidden.rename(program)
            return config

        with tempfile.TemporaryDirectory() as name:
            export(steps.DrawOfConstants, Path(name))
            program = Path(
                name, "DrawOfConstants.pdmodel" if IS_PADDLE_2 else "DrawOfConstants.json"
            )
            for make, create in (
                (by_set_model, paddle.base.core.create_predictor),
                (before_it_exists, paddle.inference.create_predictor),
            ):
                config = make(program, program.with_suffix(".pdiparams"))
                config.disable_glog_info()
                predictor, counts = create(config), paddle.to_tensor(COUNTS)
                self.assertNotEqual(*(predictor.run([counts])[0].tolist() for _ in range(2)))
