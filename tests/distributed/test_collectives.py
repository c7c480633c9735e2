import unittest

import numpy as np
import paddle
import paddle.distributed as dist

from fastdeploy.distributed import collectives
from fastdeploy.distributed.agreement import Agreement
from tests.distributed.launch import new_group, on_ranks

UNEVEN = [([2, 0, 3, 1], [3, 3, 1, 0]), ([2, 2, 2, 2], [1, 1, 1, 1]), ([0, 0, 0, 0], [2, 2, 1, 0])]


def block(rank, rows, width):
    """Values that say which rank, row and column they came from."""
    return (100 * rank + 10 * np.arange(rows)[:, None] + np.arange(width)).astype(np.float32)


def check_uneven_collectives(rank, group=None):
    for counts, widths in UNEVEN:
        total, mine = sum(counts), slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        sent = paddle.to_tensor(block(rank, total, 3))
        summed = collectives.reduce_scatter_rows(sent, counts, group)
        expected = sum(block(r, total, 3) for r in range(4))[mine]
        np.testing.assert_array_equal(summed.numpy(), expected, strict=True)

        def shape_of(sender, receiver, counts=counts, widths=widths):
            return [counts[receiver], widths[sender]]

        blocks = [paddle.to_tensor(block(4 * rank + r, *shape_of(rank, r))) for r in range(4)]
        for r, part in enumerate(collectives.all_to_all(blocks, shape_of, group)):
            expected = block(4 * r + rank, *shape_of(r, rank))
            np.testing.assert_array_equal(part.numpy(), expected, strict=True)


class CollectivesTest(unittest.TestCase):
    @on_ranks
    def test_every_dtype(self):
        for dtype in ["float32", "float16", "bfloat16", "float64", "int32", "int64"]:

            def mine(dtype=dtype):
                return paddle.to_tensor([dist.get_rank() + 1.0]).astype(dtype)

            for result, expected in [
                (collectives.all_gather(mine()), [[1], [2], [3], [4]]),
                (collectives.all_reduce(mine()), [10]),
                (collectives.all_reduce(mine(), op="max"), [4]),
                (collectives.broadcast(mine(), 2), [3]),
            ]:
                self.assertEqual(result.dtype, mine().dtype)
                self.assertEqual(result.astype("float32").tolist(), expected, dtype)

    @on_ranks
    def test_strided_and_empty_tensors(self):
        strided = (paddle.arange(4) + 10 * dist.get_rank())[::2]
        self.assertEqual(collectives.all_gather(strided)[3].tolist(), [30, 32])
        self.assertEqual(collectives.all_reduce(strided).tolist(), [60, 68])
        empty = paddle.zeros([0, 3])
        self.assertEqual(collectives.all_gather(empty).shape, [4, 0, 3])
        self.assertEqual(collectives.all_reduce(empty).shape, [0, 3])
        self.assertEqual(collectives.broadcast(empty, 0).shape, [0, 3])

    @on_ranks
    def test_uneven_parts(self):
        rank = dist.get_rank()
        for counts, _ in UNEVEN:
            rows = collectives.all_gather_rows(
                paddle.to_tensor(block(rank, counts[rank], 2)), counts
            )
            expected = np.concatenate([block(r, count, 2) for r, count in enumerate(counts)])
            np.testing.assert_array_equal(rows.numpy(), expected, strict=True)
        check_uneven_collectives(rank)

    @on_ranks
    def test_ranks_count_within_a_group(self):
        rank = dist.get_rank()
        odd, alone = new_group([1, 3]), new_group([3])
        if rank % 2:
            self.assertEqual((collectives.rank(odd), collectives.size(odd)), (rank // 2, 2))
            self.assertEqual(collectives.broadcast(paddle.to_tensor([rank]), 1, odd).item(), 3)
        if rank == 3:
            self.assertEqual((collectives.rank(alone), collectives.size(alone)), (0, 1))
        else:
            self.assertRaisesRegex(ValueError, "not in the group", collectives.rank, alone)

    def test_a_process_outside_a_launch_is_a_group_of_one(self):
        self.assertEqual((collectives.rank(), collectives.size()), (0, 1))
        self.assertEqual(collectives.all_gather(paddle.to_tensor([5])).tolist(), [[5]])
        with Agreement("op") as agreement:
            agreement.share(7)
        self.assertEqual(agreement.shared, [(7,)])


class AgreementTest(unittest.TestCase):
    @on_ranks
    def test_shared_values(self):
        with Agreement("op") as agreement:
            agreement.require_same(width=3)
            agreement.share(dist.get_rank(), -(2**40))
        self.assertEqual(agreement.shared, [(rank, -(2**40)) for rank in range(4)])

    @on_ranks
    def test_an_error_on_one_rank_is_raised_on_all(self):
        for error, seen, message in [
            (TypeError("op: bad é"), TypeError, r"^op: bad é \(on rank 2\)$"),
            (KeyError("x"), RuntimeError, r"^KeyError: 'x' \(on rank 2\)$"),
        ]:
            guilty = dist.get_rank() == 2
            expected = (type(error), str(error)) if guilty else (seen, message)
            with self.assertRaisesRegex(*expected), Agreement("op"):
                if guilty:
                    raise error

    @on_ranks
    def test_the_same_error_on_all_ranks(self):
        with self.assertRaisesRegex(ValueError, "^bad$"), Agreement("op"):
            raise ValueError("bad")

    @on_ranks
    def test_settings_that_differ(self):
        odd_one_out = dist.get_rank() == 3
        message = "op: k must be the same on every rank, but is 5 on rank 0 and None on rank 3"
        with self.assertRaisesRegex(ValueError, message), Agreement("op") as agreement:
            agreement.require_same(p=0.5, k=None if odd_one_out else 5)
        name = "other" if odd_one_out else "op"
        with self.assertRaisesRegex(ValueError, "the call must be the same"), Agreement(name):
            pass
