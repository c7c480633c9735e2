import itertools
import math
import os
import time
import unittest
import warnings

import numpy as np
import paddle
import paddle.distributed as dist

from fastdeploy import reference
from fastdeploy.distributed import ChunkShardingSpec, shard_parameter
from fastdeploy.layers import Embedding, embedding
from tests.backends import Paddle
from tests.distributed.launch import new_group, on_ranks
from tests.parity import FLOATS

ORDERS = [[0, 1, 2, 3], [2, 3, 0, 1], [3, 0, 1, 2]]

# The configurations that PyTorch tests its sharded embedding with: ids' shape, V, D, options.
BY_COLUMN = [
    ([5, 4], 17, 12, {}),
    ([6, 7, 6], 21, 11, {}),
    ([8, 6, 5, 4], 23, 13, {}),
    ([8, 6, 5, 4, 7], 23, 16, {}),
    ([4], 15, 14, {}),
    ([34], 15, 14, {"padding_idx": 10}),
    ([8, 6, 5, 4], 23, 13, {"padding_idx": 12}),
    ([4, 5, 6], 23, 13, {"max_norm": 2.5}),
    ([12, 7, 16], 23, 13, {"max_norm": 2.5}),
    ([8, 16, 20], 12, 12, {"max_norm": 1.25, "norm_type": 1.0}),
    ([30], 15, 14, {"max_norm": 2.0}),
]
BY_ROW = [
    ([5, 12], 16, 22, {}),
    ([5, 4], 32, 12, {}),
    ([6, 7, 6], 64, 11, {}),
    ([5, 12], 16, 22, {"max_norm": 2.5}),
    ([6, 7, 6], 64, 11, {"padding_idx": 30}),
    ([6, 5, 3], 26, 11, {"max_norm": 2.0}),
    ([8, 6, 5, 4], 19, 11, {}),
    ([6, 7, 6], 21, 11, {}),
    ([4], 21, 11, {}),
    ([8, 6, 5, 4], 21, 11, {"padding_idx": 10}),
    ([6, 5, 8], 28, 5, {"max_norm": 2.0}),
    ([4], 14, 11, {"max_norm": 2.5}),
]

tensors = Paddle("cpu")


def random_ids(shapes, rows):
    return [np.asarray(np.random.default_rng(r).integers(0, rows, s)) for r, s in enumerate(shapes)]


def random_table(rows, width, dtype=np.float32):
    return np.random.default_rng(0).standard_normal((rows, width)).astype(dtype)


def holding(table, layer):
    layer.weight = paddle.base.framework.EagerParamBase.from_tensor(tensors.put(table))
    return layer


def sharded(dim, rows=8, width=4, **options):
    layer = holding(random_table(rows, width), Embedding(rows, width, **options))
    shard_parameter(layer, "weight", ChunkShardingSpec(dim, ORDERS[1]))
    return layer


def my_chunk(table, dim, order):
    length = math.ceil(table.shape[dim] / len(order))
    start = length * (order.index(dist.get_rank()) if dist.get_rank() in order else len(order))
    return np.take(table, range(table.shape[dim])[start : start + length], dim)


def assert_close(tensor, expected, rtol=0.0):
    actual = tensors.get(tensor)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (actual, expected)
    np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), rtol=rtol, atol=0)


def check_against_dense(dim, order, ids_by_rank, table, group=None, **options):
    """Outputs of the layer and the function, the stored chunk, and its gradient."""
    members = list(range(dist.get_world_size())) if group is None else group.ranks
    me, (rows, width) = members.index(dist.get_rank()), table.shape
    # Only the first rank's values may survive.
    layer = holding(table if me == 0 else table[::-1].copy(), Embedding(rows, width, **options))
    shard_parameter(layer, "weight", ChunkShardingSpec(dim, order), members[0], group)

    everyones = np.concatenate([ids.ravel() for ids in ids_by_rank])
    table, ids, rtol = table.copy(), tensors.put(ids_by_rank[me]), 0.0
    for lookup in [lambda: embedding(ids, layer.weight, **options), lambda: layer(ids)]:
        if "max_norm" in options:
            rtol = 3e-6
            reference.embedding_renorm(
                everyones, table, options["max_norm"], options.get("norm_type", 2.0)
            )
        out = lookup()
        assert_close(out, table[ids_by_rank[me]], rtol)
        assert_close(layer.weight.local, my_chunk(table, dim, order), rtol)

    out_grads = random_table(len(everyones), width, table.dtype)
    mine = np.split(out_grads, np.cumsum([ids.size for ids in ids_by_rank]))[me]
    out.backward(tensors.put(mine.reshape(out.shape)))
    padding_idx = options["padding_idx"] % rows if "padding_idx" in options else None
    grad = reference.embedding_gather_backward(everyones, out_grads, rows, 0, padding_idx)
    if my_chunk(grad, dim, order).size:
        assert_close(layer.weight.local.grad, my_chunk(grad, dim, order))


class SameAsDenseTest(unittest.TestCase):
    def check_configurations(self, dim, configurations):
        for order, (shape, rows, width, options) in itertools.product(ORDERS, configurations):
            with self.subTest(order=order, shape=shape, rows=rows, **options):
                ids = random_ids([shape] * 4, rows)
                check_against_dense(dim, order, ids, random_table(rows, width), **options)

    @on_ranks
    def test_by_column(self):
        self.check_configurations(1, BY_COLUMN)

    @on_ranks
    def test_by_row(self):
        self.check_configurations(0, BY_ROW)

    @on_ranks
    def test_each_rank_has_its_own_shape_and_dtype_of_ids(self):
        uneven = random_ids([(3, 2), (0,), (), (1, 1, 1, 1, 1, 1, 5)], 9)
        uneven[0] = uneven[0].astype(np.int32).T
        for dim, ids in itertools.product([0, 1], [uneven, random_ids([(2, 0)] * 4, 9)]):
            check_against_dense(dim, ORDERS[2], ids, random_table(9, 7), max_norm=2.0)

    @on_ranks
    def test_empty_chunks_and_ranks_without_one(self):
        for dim, order, size in itertools.product([0, 1], [ORDERS[1], [3, 1]], [5, 1]):
            ids, table = random_ids([[3]] * 4, size), random_table(size, size)
            check_against_dense(dim, order, ids, table, max_norm=0.1, padding_idx=0)

    @on_ranks
    def test_every_norm_type(self):
        table, ids = random_table(40, 5), random_ids([[6]] * 4, 40)
        table[::2, 3] = 0
        for dim, p in itertools.product([0, 1], [0.0, 0.5, 3.0, -2.0, math.inf, -math.inf]):
            limit = float(np.unique(reference.embedding_norms(np.arange(40), table, p)).mean())
            check_against_dense(dim, ORDERS[1], ids, table, max_norm=limit, norm_type=p)

    @on_ranks
    def test_halves(self):
        for dim, dtype in itertools.product([0, 1], FLOATS[1:]):
            ids, table = random_ids([[20]] * 4, 9), random_table(9, 7, dtype)
            check_against_dense(dim, ORDERS[2], ids, table, padding_idx=3)

    @on_ranks
    def test_cases_where_pytorch_departs_from_dense(self):
        for dim in [0, 1]:
            ids, table = random_ids([[30]] * 4, 8), random_table(8, 6)
            check_against_dense(dim, ORDERS[0], ids, table * np.float32(1e-7), max_norm=1e-7)
            check_against_dense(dim, ORDERS[0], ids, table, padding_idx=-2)
            check_against_dense(dim, ORDERS[0], [np.array([0, 1])] * 4, table, max_norm=0.5)

    @on_ranks
    def test_groups_work_apart(self):
        for group in [new_group(ranks) for ranks in ([0, 2], [1, 3], [2])]:
            for dim in [0, 1] if dist.get_rank() in group.ranks else []:
                ids, order = random_ids([[4]] * group.nranks, 7), group.ranks[::-1]
                check_against_dense(dim, order, ids, random_table(7, 5), group, max_norm=1.0)

    @on_ranks
    def test_a_group_clips_together_and_data_parallel_may_not_span_groups(self):
        groups = [new_group(ranks) for ranks in ([0, 2], [1, 3])]
        group, layer = groups[dist.get_rank() % 2], Embedding(4, 2)
        shard_parameter(layer, "weight", ChunkShardingSpec(0, group.ranks), group.ranks[0], group)
        layer(paddle.to_tensor([dist.get_rank()])).sum().backward()
        self.assertAlmostEqual(paddle.nn.utils.clip_grad_norm_(layer.parameters(), 1).item(), 2, 5)
        with self.assertRaisesRegex(ValueError, "cannot train weight.local, which is split"):
            paddle.DataParallel(layer)

    def test_one_process_needs_no_launch(self):
        for dim in [0, -1]:
            check_against_dense(dim, [0], random_ids([[4]], 7), random_table(7, 5), max_norm=1.0)

    @on_ranks
    def test_paddles_own_layer_keeps_its_meaning(self):
        ids = [paddle.to_tensor([[rank, 8], [7, 2]]) for rank in range(4)]
        options = {"padding_idx": -1} | ({"max_norm": 1.5} if paddle.__version__ >= "3" else {})
        for dim in [0, 1]:
            dense, split = (
                holding(random_table(9, 6), paddle.nn.Embedding(9, 6, **options)) for _ in range(2)
            )
            shard_parameter(split, "weight", ChunkShardingSpec(dim, ORDERS[1]))
            expected, out = dense(paddle.stack(ids)), split(ids[dist.get_rank()])
            self.assertEqual(out[0, 1].tolist(), [0] * 6)
            for result in (expected, out):
                (result**2).sum().backward()
            assert_close(out, expected.numpy()[dist.get_rank()], 3e-6)
            assert_close(split.weight.local, my_chunk(dense.weight.numpy(), dim, ORDERS[1]), 3e-6)
            grad = my_chunk(dense.weight.grad.numpy(), dim, ORDERS[1])
            if grad.size:
                assert_close(split.weight.local.grad, grad, 3e-6)

    @on_ranks
    def test_training_follows_the_dense_layer(self):
        for dim in [0, 1]:
            dense, split = holding(random_table(5, 5), Embedding(5, 5)), sharded(dim, 5, 5)
            ids = paddle.to_tensor(np.stack(random_ids([[6]] * 4, 5)))
            for layer, given in [(dense, ids), (split, ids[dist.get_rank()])]:
                optimizer = paddle.optimizer.AdamW(0.1, parameters=layer.parameters())
                for _ in range(3):
                    (layer(given) ** 2).sum().backward()
                    optimizer.step()
                    optimizer.clear_grad()
            assert_close(split.weight.local, my_chunk(dense.weight.numpy(), dim, ORDERS[1]), 3e-6)


class ShardParameterTest(unittest.TestCase):
    @on_ranks
    def test_what_a_rank_holds(self):
        layer, rank = Embedding(13, 2), dist.get_rank()
        layer.weight.stop_gradient = True
        spec = ChunkShardingSpec(0, ["rank:3/cpu", "rank:0", 1, np.int64(2)])
        shard_parameter(layer, "weight", spec)
        (shard,) = layer.weight.local_shards()
        self.assertEqual(layer.weight.shape, [13, 2])
        self.assertEqual(shard.tensor.shape, [[4, 4, 1, 4][rank], 2])
        self.assertEqual(shard.offsets, ([4, 8, 12, 0][rank], 0))
        self.assertEqual(list(layer.state_dict()), ["weight.local", "weight.local@part"])
        self.assertIs(layer.parameters()[0], shard.tensor)
        self.assertTrue(layer(paddle.to_tensor([1])).stop_gradient)

        layer = Embedding(13, 2)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            shard_parameter(layer, "weight", ChunkShardingSpec(1, ["rank:2/gpu:2"]))
        self.assertEqual(len(layer.weight.local_shards()), rank == 2)
        self.assertEqual(sum("not on gpu:2" in str(w.message) for w in caught), rank == 2)

    def test_bad_specs(self):
        for error, message, arguments in [
            (ValueError, "dim must be -2 to 1, got 2", (2, [0])),
            (TypeError, "dim must be an int, got str", ("0", [0])),
            (ValueError, r"distinct ranks, got \[\]", (0, [])),
            (ValueError, r"distinct ranks, got \[1, 1\]", (0, [1, "rank:1/gpu:0"])),
            (ValueError, 'must be like 0 or "rank:0/gpu:0", got "gpu:0"', (0, ["gpu:0"])),
            (ValueError, 'got "rank:-1"', (0, [-1])),
            (TypeError, "a placement must be an int, got float", (0, [0.0])),
        ]:
            self.assertRaisesRegex(error, message, ChunkShardingSpec, *arguments)


class FaultTest(unittest.TestCase):
    @on_ranks
    def test_a_bad_lookup_on_one_rank_raises_on_all(self):
        good = {"ids": paddle.to_tensor([1, 7]), "max_norm": 0.5}
        for dim in [0, 1]:
            layer = sharded(dim)
            before = layer.weight.local.numpy().copy()
            for error, message, bad in [
                (ValueError, r"0 to 7, got 8 at \[1\]", {"ids": paddle.to_tensor([0, 8])}),
                (ValueError, r"0 to 7, got -1 at \[0\]", {"ids": paddle.to_tensor([-1])}),
                (TypeError, "ids must have dtype int32", {"ids": paddle.to_tensor([1.0])}),
                (TypeError, "ids must be a Paddle tensor, got list", {"ids": [1]}),
                (ValueError, "padding_idx must be -8 to 7, got 8", {"padding_idx": 8}),
                (ValueError, "max_norm must be 0 or more", {"max_norm": -1}),
                (ValueError, "max_norm must be the same on every rank", {"max_norm": None}),
            ]:
                with self.assertRaisesRegex(error, message):
                    embedding(weight=layer.weight, **good | (bad if dist.get_rank() == 2 else {}))
            assert_close(layer.weight.local, before)
            assert_close(layer(good["ids"]), random_table(8, 4)[[1, 7]])

    @on_ranks
    def test_bad_sharding_on_one_rank_raises_on_all(self):
        layer = Embedding(8, 4)
        good = {
            "module": layer,
            "param_name": "weight",
            "sharding_spec": ChunkShardingSpec(0, ORDERS[0]),
        }
        for error, message, bad in [
            (ValueError, "has no parameter 'bias'", {"param_name": "bias"}),
            (TypeError, "must be a ChunkShardingSpec", {"sharding_spec": 0}),
            (ValueError, "a placement is rank 4", {"sharding_spec": ChunkShardingSpec(0, [4])}),
            (ValueError, "must be the same", {"sharding_spec": ChunkShardingSpec(0, ORDERS[1])}),
            (ValueError, "must be the same", {"module": Embedding(9, 4)}),
            (ValueError, "src_rank must be the same", {"src_rank": 1}),
            (ValueError, "sharded already", {"module": sharded(0)}),
            (ValueError, "sparse=True", {"module": paddle.nn.Embedding(8, 4, sparse=True)}),
            (ValueError, r"must be \[V, D\]", {"module": paddle.nn.LayerNorm(4)}),
        ]:
            with self.assertRaisesRegex(error, message):
                shard_parameter(**good | (bad if dist.get_rank() == 1 else {}))
            self.assertIsInstance(layer.weight, paddle.Tensor)

    @on_ranks
    def test_ranks_out_of_step_raise(self):
        layer, ids, stray = sharded(0), paddle.to_tensor([1]), dist.get_rank() == 3
        with (
            self.assertRaisesRegex(ValueError, "training must be the same"),
            paddle.set_grad_enabled(not stray),
        ):
            layer(ids)
        out = layer(ids)
        # Paddle gives an error in a backward pass a type of its own choosing.
        with self.assertRaisesRegex(Exception, "the call must be the same on every rank"):
            layer(ids) if stray else out.sum().backward()

    @on_ranks
    def test_gradients_of_gradients(self):
        ids = random_ids([(3, 2), (2,), (1,), (7,)], 8)

        def gradient(layer, table, batch):
            loss = layer(tensors.put(batch)).pow(3).sum()
            (first,) = paddle.grad(loss, table, create_graph=True)
            (loss + (first + 1).square().sum()).backward()
            return table.grad.numpy()

        dense = holding(random_table(8, 4), Embedding(8, 4, padding_idx=5))
        expected = gradient(dense, dense.weight, np.concatenate([x.ravel() for x in ids]))
        for dim in [0, 1]:
            layer = sharded(dim, padding_idx=5)
            actual = gradient(layer, layer.weight.local, ids[dist.get_rank()])
            np.testing.assert_allclose(actual, my_chunk(expected, dim, ORDERS[1]), rtol=1e-5)

    @on_ranks(dying=2)
    def test_a_dead_rank_ends_the_others_with_an_error(self):
        layer, start = sharded(1), time.monotonic()
        if dist.get_rank() == 2:
            os._exit(0)  # on any other status the launcher itself would end the rest
        with self.assertRaisesRegex(RuntimeError, "(?i)gloo"):
            layer(paddle.to_tensor([1]))
        self.assertLess(time.monotonic() - start, 60)
