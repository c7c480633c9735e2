"""The NCCL-only path, with its two collectives played by an all-gather over Gloo.

That proves the buffers, split sizes and order that we hand to Paddle, but not NCCL itself.
"""

import contextlib
import inspect
import os
import unittest
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist

from fastdeploy.distributed import _nccl, collectives
from tests.distributed import test_collectives, test_sharded_embedding
from tests.distributed.launch import WORLD_SIZE, on_ranks


def from_every_rank(value):
    values = []
    dist.all_gather_object(values, value)
    return values


def reduce_scatter(tensor, tensor_or_tensor_list, group):
    parts = np.split(sum(from_every_rank(tensor_or_tensor_list.numpy())), WORLD_SIZE)
    tensor.set_value(parts[dist.get_rank()])


def alltoall_single(out_tensor, in_tensor, out_split_sizes, in_split_sizes, group):
    assert sum(in_split_sizes) == len(in_tensor) > 0 and len(out_tensor) > 0
    everything = from_every_rank(np.split(in_tensor.numpy(), np.cumsum(in_split_sizes)[:-1]))
    parts = [sent[dist.get_rank()] for sent in everything]
    assert [len(part) for part in parts] == out_split_sizes
    out_tensor.set_value(np.concatenate(parts))


@contextlib.contextmanager
def as_if_on_nccl():
    with (
        mock.patch.object(collectives, "_is_nccl", return_value=True),
        mock.patch.object(collectives, "place", return_value=paddle.CPUPlace()),
        mock.patch.object(dist.stream, "reduce_scatter", side_effect=reduce_scatter) as first,
        mock.patch.object(dist.stream, "alltoall_single", side_effect=alltoall_single) as second,
    ):
        yield
    assert first.called and second.called


@contextlib.contextmanager
def another_device_current():
    """Plays a current device that the CPU tensors are not on, where nothing may be made."""
    refusing = dict.fromkeys(
        ["empty", "zeros", "set_device"], mock.Mock(side_effect=AssertionError)
    )
    with mock.patch("fastdeploy.distributed.pieces.paddle", wraps=paddle, **refusing):
        yield


class NcclPathTest(unittest.TestCase):
    def test_the_stand_ins_take_arguments_in_paddles_order(self):
        for stand_in in [reduce_scatter, alltoall_single]:
            *ours, group = inspect.signature(stand_in).parameters
            paddles = list(inspect.signature(getattr(dist.stream, stand_in.__name__)).parameters)
            self.assertEqual(paddles[: len(ours)], ours)
            self.assertIn(group, paddles)

    def test_a_rank_that_never_answers(self):
        task = mock.Mock(is_completed=lambda: False)
        with (
            mock.patch.object(dist.stream, "all_gather", return_value=task),
            mock.patch.dict(os.environ, PADDLE_PG_TIMEOUT="20"),
            self.assertRaisesRegex(RuntimeError, r"did not answer within 0\.02 s"),
        ):
            _nccl.all_gather(None, None, None)

    @on_ranks
    def test_buffers_are_made_on_the_inputs_device(self):
        with as_if_on_nccl(), another_device_current():
            test_collectives.check_uneven_collectives(dist.get_rank())

    @on_ranks
    def test_split_sizes_and_order(self):
        with as_if_on_nccl():
            test_collectives.check_uneven_collectives(dist.get_rank())

    @on_ranks
    def test_whole_lookups(self):
        cases = test_sharded_embedding
        ids, table = cases.random_ids([(3, 2), (0,), (), (7,)], 5), cases.random_table(5, 9)
        with as_if_on_nccl():
            for dim in [0, 1]:
                for order in cases.ORDERS:
                    cases.check_against_dense(dim, order, ids, table, max_norm=2.0)
