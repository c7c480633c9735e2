import itertools
import math
import os
import unittest
from unittest import mock

import numpy as np
import paddle
import torch

from fastdeploy.layers import Embedding, embedding
from fastdeploy.ops.gpu import embedding_gather

OPTIONS = [
    {},
    {"padding_idx": 3},
    {"padding_idx": -2, "max_norm": 2.5},
    {"max_norm": 0.0},
    *({"max_norm": 1.25, "norm_type": p} for p in [1.0, 0.0, 0.5, 3.0, math.inf]),
    *({"max_norm": 0.02, "norm_type": p} for p in [-1.0, -math.inf]),
]


class AgainstPyTorchTest(unittest.TestCase):
    def test_outputs_stored_weights_and_gradients(self):
        rng = np.random.default_rng(0)
        for options, shape in itertools.product(OPTIONS, [(), (0,), (9,), (3, 4, 5)]):
            with self.subTest(shape=shape, **options):
                table = rng.standard_normal((11, 13)).astype(np.float32)
                ids = np.asarray(rng.integers(0, 11, shape))
                out_grad = rng.standard_normal((*shape, 13)).astype(np.float32)
                ours, theirs = Embedding(11, 13, **options), torch.nn.Embedding(11, 13, **options)
                ours.weight.set_value(table)
                theirs.weight.data = torch.tensor(table)

                out, expected = ours(paddle.to_tensor(ids)), theirs(torch.tensor(ids))
                out.backward(paddle.to_tensor(out_grad))
                expected.backward(torch.tensor(out_grad))
                for a, b in [(out, expected), (ours.weight, theirs.weight)]:
                    self.assertEqual((a.shape, a.dtype), (list(b.shape), paddle.float32))
                    np.testing.assert_allclose(a.numpy(), b.detach(), rtol=3e-6)
                np.testing.assert_array_equal(ours.weight.grad.numpy(), theirs.weight.grad)

    def test_gradients_of_gradients(self):
        for padding_idx, expected in (None, [10, 0, 108]), (2, [10, 0, 0]):
            layer = Embedding(3, 1, padding_idx)
            layer.weight.set_value(np.float32([[1], [2], [3]]))
            loss = layer(paddle.to_tensor([0, 2, 2])).square().sum()
            (gradient,) = paddle.grad(loss, layer.weight, create_graph=True)
            (loss + gradient.square().sum()).backward()
            self.assertEqual(layer.weight.grad.flatten().tolist(), expected)

    def test_three_orders_of_gradient_of_rows_that_mix(self):
        """The padding row's gradient is dropped at each order, and does not leak to other rows."""
        table = np.float32([[0.5], [-1], [0.25]])
        ours, theirs = Embedding(3, 1, 1), torch.nn.Embedding(3, 1, 1)
        ours.weight.set_value(table)
        theirs.weight.data = torch.tensor(table)

        def third(layer, tensor, grad):
            value = layer(tensor([0, 1, 2, 2])) * layer(tensor([1, 2, 0, 0]))
            for _ in range(3):
                (value,) = grad(((value + 1) * value).sum(), layer.weight, create_graph=True)
            return value.tolist()

        expected = third(theirs, torch.tensor, torch.autograd.grad)
        np.testing.assert_allclose(third(ours, paddle.to_tensor, paddle.grad), expected, rtol=1e-5)

    def test_a_new_table_is_standard_normal_but_for_its_padding_row(self):
        paddle.seed(0)
        layer = Embedding(200, 100, padding_idx=-1)
        table = layer.weight.numpy()
        self.assertEqual(layer.padding_idx, 199)
        self.assertFalse(table[199].any())
        np.testing.assert_allclose([table[:199].mean(), table[:199].std()], [0, 1], atol=0.03)
        self.assertTrue(layer.weight.is_leaf and not layer.weight.stop_gradient)


class GatherLayer(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.weight = self.create_parameter([3, 2])

    def forward(self, ids):
        return embedding_gather(ids, self.weight, 1)


class EmbeddingTest(unittest.TestCase):
    def test_the_op_itself_has_a_gradient(self):
        layer, ids = GatherLayer(), paddle.to_tensor([1, 3, 1, 0, 4])
        out = layer(ids)
        ids[:] = 2  # a loader may refill its buffer before the backward pass
        out.sum().backward()
        self.assertEqual(layer.weight.grad.tolist(), [[2, 2], [0, 0], [1, 1]])
        with paddle.no_grad():
            self.assertTrue(layer(ids).stop_gradient)

    def test_gradients_reach_a_table_that_was_computed(self):
        source = paddle.to_tensor([[1.0], [2.0]], stop_gradient=False)
        embedding(paddle.to_tensor([1, 1]), source * 3).sum().backward()
        self.assertEqual(source.grad.tolist(), [[0], [6]])

    @unittest.skipIf(paddle.version.major == "2", "its traced programs keep no write in place")
    @mock.patch.dict(os.environ, MIN_GRAPH_SIZE="0")  # or the bytecode tracer skips so small a step
    def test_traced_layers_train_and_check_their_ids(self):
        # On seeing a second size, the bytecode tracer makes sizes symbolic.
        for full_graph, rows in itertools.product([True, False], [4, 6, 8]):
            layer = Embedding(rows, 2, padding_idx=1, max_norm=5.0)
            layer.weight.set_value(np.float32([[6, 8]] * rows))
            traced = paddle.jit.to_static(layer, full_graph=full_graph)
            out = traced(paddle.to_tensor([3, 1, 3]))
            out.sum().backward()
            self.assertEqual(out.tolist(), [[3, 4]] * 3)
            self.assertEqual(layer.weight.tolist(), [[6, 8], [3, 4]] * 2 + [[6, 8]] * (rows - 4))
            self.assertEqual(layer.weight.grad.tolist(), [[2 * (i == 3)] * 2 for i in range(rows)])
            self.assertRaises(ValueError, traced, paddle.to_tensor([3, 1, rows]))

    def test_bad_arguments_write_nothing(self):
        weight = paddle.to_tensor([[6.0, 8.0], [1.0, 0.0]])
        good = {"ids": paddle.to_tensor([0]), "weight": weight, "max_norm": 1.0}
        for error, message, bad in [
            (ValueError, r"0 to 1, got 2 at \[1, 0\]", {"ids": paddle.to_tensor([[0], [2]])}),
            (ValueError, r"0 to 1, got -1 at \[\]", {"ids": paddle.to_tensor(-1)}),
            (ValueError, "at most 7 dimensions", {"ids": paddle.zeros([1] * 8, "int64")}),
            (TypeError, "ids must have dtype int32 or int64", {"ids": weight}),
            (TypeError, "ids must be a Paddle tensor, got ndarray", {"ids": np.array([0])}),
            (TypeError, "weight must be a Paddle tensor, got list", {"weight": [[1.0]]}),
            (TypeError, "weight must have dtype", {"weight": weight.astype("float64")}),
            (ValueError, r"weight must be \[V, D\], got \[2\]", {"weight": weight[0]}),
            (ValueError, "padding_idx must be -2 to 1, got -3", {"padding_idx": -3}),
            (TypeError, "padding_idx must be an int, got float", {"padding_idx": 1.0}),
            (ValueError, "max_norm must be a number, got nan", {"max_norm": math.nan}),
            (TypeError, "norm_type must be a number, got str", {"norm_type": "fro"}),
        ]:
            self.assertRaisesRegex(error, message, embedding, **good | bad)
            self.assertEqual(weight.tolist(), [[6, 8], [1, 0]])
        self.assertRaisesRegex(ValueError, "embedding_dim must be 1 or more", Embedding, 2, 0)
        self.assertRaisesRegex(ValueError, "padding_idx must be -2 to 1", Embedding, 2, 2, 2)
