import tempfile
import types
import unittest
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from safetensors.numpy import save_file

from fastdeploy import reference
from fastdeploy.layers import TensorParallelEmbedding, Weights
from tests.backends import Paddle
from tests.distributed.launch import new_group, on_ranks
from tests.parity import FLOATS

tensors = Paddle("cpu")


def counting_table(rows, width):
    return np.arange(1, rows * width + 1, dtype=np.float32).reshape(rows, width)


def stand_in(table, rank, ranks):
    """The least that the layer asks of its weights."""
    block = -(-len(table) // ranks)
    return types.SimpleNamespace(
        process_group=types.SimpleNamespace(rank=lambda: rank, size=lambda: ranks),
        get_shape=lambda name: table.shape,
        get_partial_sharded=lambda name, dim: tensors.put(table[rank * block : (rank + 1) * block]),
    )


class FilesTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def save(self, arrays, name="model.safetensors"):
        save_file(arrays, self.folder / name)
        return self.folder / name


class WithoutALaunchTest(unittest.TestCase):
    def test_blocks_their_zero_row_and_their_sum(self):
        for rows, bounds in [(17, [0, 17]), (17, [0, 9, 17]), (5, [0, 3, 5]), (5, [0, 2, 4, 5, 5])]:
            table, ids, ranks = counting_table(rows, 256), np.arange(-2, rows + 2), len(bounds) - 1
            total = 0
            for rank in range(ranks):
                layer = TensorParallelEmbedding("", stand_in(table, rank, ranks), reduce=ranks == 1)
                low, high = bounds[rank : rank + 2]
                self.assertEqual((layer.min_id, layer.max_id), (low, high))
                self.assertEqual(layer.null_idx, high - low)
                self.assertEqual(layer.weight.tolist(), [*table[low:high].tolist(), [0] * 256])
                total += layer.forward(paddle.to_tensor(ids)).numpy()
            np.testing.assert_array_equal(total, np.pad(table, [(2, 2), (0, 0)]))

    def test_the_zero_row_stays_zero_under_training(self):
        layer = TensorParallelEmbedding("", stand_in(counting_table(4, 1), 0, 2), reduce=False)
        optimizer = paddle.optimizer.SGD(1.0, parameters=layer.parameters())
        layer(paddle.to_tensor([-1, 0, 1, 1, 2, 3])).sum().backward()
        optimizer.step()
        self.assertEqual(layer.weight.tolist(), [[0], [0], [0]])
        self.assertEqual(layer.weight.grad.tolist(), [[1], [2], [0]])

    def test_a_sum_needs_its_ranks(self):
        with self.assertRaisesRegex(ValueError, "cannot sum over 2 ranks, since .* has 1"):
            TensorParallelEmbedding("", stand_in(counting_table(4, 1), 0, 2))


class WeightsTest(FilesTest):
    def test_several_files_and_conversion(self):
        table = counting_table(3, 2)
        paths = [self.save({"a": table}), self.save({"steps": np.arange(2)}, "rest.safetensors")]
        weights = Weights(paths, dtype="float16")
        self.assertEqual(weights.get_shape("a"), [3, 2])
        np.testing.assert_array_equal(weights.get_tensor("a"), table.astype("f2"), strict=True)
        self.assertEqual(weights.get_tensor("steps").dtype, paddle.int64)

    def test_bad_files_and_names(self):
        path = self.save({"a.weight": np.zeros(3, np.float32)})
        self.assertRaisesRegex(ValueError, "'a.weight' is in both", Weights, [path, path])
        self.assertRaisesRegex(FileNotFoundError, "missing", Weights, self.folder / "missing")
        weights = Weights(path)
        self.assertRaisesRegex(ValueError, "no tensor is named 'b'", weights.get_shape, "b")
        self.assertRaisesRegex(ValueError, "dim 1", weights.get_partial_sharded, "a.weight", 1)
        self.assertRaisesRegex(ValueError, r"be \[V, D\]", TensorParallelEmbedding, "a", weights)
        path.write_bytes(path.read_bytes()[:-1])
        self.assertRaisesRegex(ValueError, "is not a safetensors file", Weights, path)

    @on_ranks
    def test_each_rank_reads_its_block(self):
        rank = dist.get_rank()
        for dtype in FLOATS:
            table = counting_table(5, 9).astype(dtype)
            weights = Weights(self.save({"table": table}))
            for dim, block in enumerate([table[2 * rank :][:2], table[:, 3 * rank :][:, :3]]):
                read = tensors.get(weights.get_partial_sharded("table", dim))
                np.testing.assert_array_equal(read, block, strict=True)


class OnRanksTest(FilesTest):
    def layer(self, table, group=None):
        weights = Weights(self.save({"wte.weight": table}), process_group=group)
        return TensorParallelEmbedding("wte", weights)

    @on_ranks
    def test_every_rank_gets_whole_rows_and_its_own_gradient(self):
        for dtype, rows in zip(FLOATS, [17, 5, 2], strict=True):
            table, ids = (
                counting_table(rows, 3).astype(dtype),
                np.arange(-2, 20).reshape(2, 11) % 19,
            )
            ids[0, 0] = -1
            layer = self.layer(table)
            out = layer(paddle.to_tensor(ids))
            expected = reference.embedding_gather(ids, table)
            np.testing.assert_array_equal(tensors.get(out), expected, strict=True)

            out_grad = counting_table(22, 3).reshape(2, 11, 3).astype(dtype)
            out.backward(tensors.put(out_grad))
            grad = reference.embedding_gather_backward(ids, out_grad, rows)[
                layer.min_id : layer.max_id
            ]
            self.assertEqual(tensors.get(layer.weight.grad).tolist(), [*grad.tolist(), [0] * 3])
            self.assertEqual(layer(paddle.zeros([0], "int64")).shape, [0, 3])

    @on_ranks
    def test_gradients_of_gradients(self):
        """Each rank adds the squares of its own gradient, and the loss mixes the ranks' rows."""
        layer = self.layer(counting_table(4, 1))
        loss = layer(paddle.to_tensor([0, 3, 3])).sum().square()
        (gradient,) = paddle.grad(loss, layer.weight, create_graph=True)
        gradient.square().sum().backward()
        # With s = w0 + 2 w3 = 9, the gradient is 2 s [1, 0, 0, 2], whose squares sum to 20 s^2.
        self.assertEqual(layer.weight.grad.tolist(), [[360 * [1, 0, 0, 2][dist.get_rank()]], [0]])

    @on_ranks
    def test_within_a_group_and_with_a_stand_in(self):
        table, ids = counting_table(5, 1), paddle.to_tensor([4, 2, 0])
        layers = [TensorParallelEmbedding("", stand_in(table, dist.get_rank(), 4))]
        for group in [new_group([0, 3]), new_group([1, 2])]:
            layers += [self.layer(table, group)] if dist.get_rank() in group.ranks else []
        self.assertEqual([layer(ids).tolist() for layer in layers], [[[5], [3], [1]]] * 2)

    @on_ranks
    def test_a_fault_on_one_rank_raises_on_all(self):
        stray, table = dist.get_rank() == 1, counting_table(8, 2)
        layer = self.layer(table)
        for error, message, bad in [
            (TypeError, "ids must have dtype", [1.0, 2.0]),
            (ValueError, "ids must be the same on every rank", [1, 2, 3]),
            (ValueError, "ids must be the same on every rank", [2, 1]),
        ]:
            self.assertRaisesRegex(
                error, message, layer, paddle.to_tensor(bad if stray else [1, 2])
            )
        with self.assertRaisesRegex(ValueError, "shape must be the same on every rank"):
            self.layer(table[: 8 - stray])
        with self.assertRaisesRegex(ValueError, "no tensor is named 'lm.weight'"):
            weights = Weights(self.save({"wte.weight": table}))
            TensorParallelEmbedding("lm" if stray else "wte", weights)
