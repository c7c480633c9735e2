"""Paddle's backward pass raises when it reaches an op without a gradient, and only then."""

import gc
import os
import tempfile
import unittest
from unittest import mock

import numpy as np
import paddle

from fastdeploy.layers import embedding
from fastdeploy.ops.gpu import (
    gated_rms_norm,
    get_token_penalty_multi_scores,
    sample,
    token_logprobs,
)

IS_PADDLE_2 = paddle.version.major == "2"


def leaf():
    return paddle.to_tensor([[1.0, 2.0, 3.0, 4.0]], stop_gradient=False)


def penalise(logits):
    """Halves the logits in place."""
    ids, zero, one = paddle.full([1, 1], -1, "int64"), paddle.zeros([1], "int64"), paddle.ones([1])
    scores = one, 0 * one, 0 * one, 2 * one
    get_token_penalty_multi_scores(ids, logits, *scores, ids, zero, zero, zero, zero, zero)


def losses(x):
    """Those that need a missing gradient, and those whose gradient is 2."""
    normed = gated_rms_norm(x * 3, x, x[0])
    logprob = token_logprobs(x, paddle.zeros([1], "int64")).logprob
    with paddle.no_grad():
        constant = gated_rms_norm(x, x, x[0])
    if IS_PADDLE_2:  # whose tracer ignores no_grad
        constant = constant.detach()
    others = normed.detach(), constant, sample(x).astype("float32"), paddle.zeros_like(normed)
    return [(normed + x).sum(), logprob.sum() + x.sum()], [(x * 2 + y).sum() for y in others]


def overwritten(x):
    logits = x * 2
    before = logits.sum()
    penalise(logits)
    return [logits.sum()], [before]


def in_a_loop(x):
    total, last, count = x.sum() * 0, x * 0, paddle.zeros([], "int32")
    normed = gated_rms_norm(x, x, x[0])
    while count < 2:
        total = total + last.sum()
        last = last + normed
        count += 1
    return [total], []


class Scorer(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([4])

    def forward(self, x):
        return (gated_rms_norm(x, x, self.weight) + self.weight).sum()


class GradientTest(unittest.TestCase):
    def collect_after(self, function):
        """Paddle 3.3 leaves pointers to freed values in a cycle when it builds a backward program.

        If they live until the next trace, that may crash, with or without our ops.
        """
        function(leaf())
        gc.collect()
        return function

    def check(self, function):
        refused, allowed = map(len, function(leaf()))
        for at in range(refused):
            with self.assertRaisesRegex(OSError, "has no gradient"):
                function(leaf())[0][at].backward()
        for at in range(allowed):
            function(x := leaf())[1][at].backward()
            self.assertEqual(x.grad.tolist(), [[2] * 4])

    def test_in_eager_mode(self):
        for function in losses, overwritten, in_a_loop:
            with self.subTest(function.__name__):
                self.check(function)

    def test_the_gradient_of_one_tensor_is_refused_too(self):
        x = leaf()
        with self.assertRaisesRegex(OSError, "gated_rms_norm has no"):
            paddle.grad(losses(x)[0][0], x)

    def test_max_norm_leaves_the_gradient_of_a_computed_table(self):
        x = leaf()
        embedding(paddle.zeros([1], "int64"), x * 2, max_norm=1.0).sum().backward()
        self.assertEqual(x.grad.tolist(), [[2] * 4])

    def test_inference_needs_no_no_grad(self):
        x = leaf()
        normed = gated_rms_norm(x, x, x[0])
        expected = normed.numpy() / 2
        normed[0, 0], expected[0, 0] = 4, 2
        penalise(normed)
        np.testing.assert_equal(normed.numpy(), expected)

    def test_traced_from_source(self):
        for function in [losses] if IS_PADDLE_2 else [losses, overwritten, in_a_loop]:
            with self.subTest(function.__name__):
                self.check(self.collect_after(paddle.jit.to_static(function, full_graph=True)))

    @unittest.skipIf(IS_PADDLE_2, "its bytecode tracer takes no custom op")
    @mock.patch.dict(os.environ, MIN_GRAPH_SIZE="0")
    def test_traced_from_bytecode(self):
        self.check(self.collect_after(paddle.jit.to_static(losses, full_graph=False)))

    def test_training_a_loaded_program(self):
        with tempfile.TemporaryDirectory() as folder:
            spec = [paddle.static.InputSpec([1, 4])]
            traced = paddle.jit.to_static(Scorer(), spec, full_graph=True)
            paddle.jit.save(traced, f"{folder}/scorer")
            loaded = paddle.jit.load(f"{folder}/scorer")
        loaded.train()
        # Paddle 2 raises its own error, at the call.
        with self.assertRaisesRegex((RuntimeError, OSError), "gated_rms_norm.* (has no|GradOp)"):
            self.collect_after(loaded)(paddle.ones([1, 4])).backward()
