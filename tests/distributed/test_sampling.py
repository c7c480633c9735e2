import unittest

import numpy as np
import paddle
import paddle.distributed as dist

from benchmarks.logits import flat_rows, real_rows
from fastdeploy import distributed
from fastdeploy.ops.gpu import sample
from tests.distributed.launch import on_ranks
from tests.ops.test_sample import pack_mask


def even_edges(width):
    return [width * rank // 4 for rank in range(5)]


class SampleTest(unittest.TestCase):
    def check(self, logits, edges=None, order=(0, 1, 2, 3), vocab_size=None, **options):
        """Asserts that rank r, holding part order[r] of the columns, gets `sample`'s tokens."""
        part = order[dist.get_rank()]
        start, end = (edges or even_edges(logits.shape[1]))[part : part + 2]
        options["vocab_size"] = vocab_size or logits.shape[1]
        tensors = {k: paddle.to_tensor(v) if np.ndim(v) else v for k, v in options.items()}
        ids = distributed.sample(
            paddle.to_tensor(logits[:, start:end]), vocab_start=start, **tensors
        )
        np.testing.assert_array_equal(ids.numpy(), sample(logits, **options), strict=True)
        return ids.tolist()

    @on_ranks
    def test_real_rows_at_any_split(self):
        rows = real_rows()
        for edges, order in [(None, (0, 1, 2, 3)), ([0, 13, 13, 300, 50257], (2, 0, 3, 1))]:
            for options in [
                dict(temperature=0),
                dict(top_k=50, top_p=0.9),
                dict(top_p=0.9),
                dict(top_k=3000, top_p=0.95, temperature=2.0),
                dict(min_p=0.05),
            ]:
                self.check(rows, edges, order, seed=3, position=2, **options)

    @on_ranks
    def test_every_option_by_row(self):
        rng = np.random.default_rng(0)
        logits = flat_rows(6, 1500).round(1)
        self.check(
            logits,
            [0, 100, 777, 778, 1500],
            temperature=np.float32([1, 0, 0.5, 2, -1, 1]),
            top_k=np.int64([0, 5, 200, 700, 3, 1499]),
            top_p=np.float32([0.05, 1, 0.9, 0.3, 1, 1]),
            seed=np.arange(6),
            repetition_penalty=1.3,
            presence_penalty=0.4,
            prompt_ids=rng.integers(-5, 1600, (6, 300)),
            output_ids=rng.integers(-5, 1600, (6, 300)),
            bias_ids=rng.integers(1500, size=(6, 40)),
            bias_values=rng.normal(size=(6, 40)).astype(np.float32),
            bitmask=pack_mask(rng.random(logits.shape) < 0.6),
        )

    @on_ranks
    def test_one_buffer_and_the_forms_that_callers_hold(self):
        rng = np.random.default_rng(0)
        self.check(
            flat_rows(3, 1500),
            top_k=None,
            seed=1,
            presence_penalty=5.0,
            token_ids=rng.integers(600, size=(3, 900)),
            prompt_lens=np.int64([0, 5, 300]),
            output_lens=600,
            bias_ids=np.arange(0, 1500, 3),
            bias_values=np.full((1, 500), 2, np.float32),
            bitmask=pack_mask(rng.random((1, 600)) < 0.6),
        )

    @on_ranks
    def test_ties_across_ranks(self):
        for options in [dict(top_k=3), dict(top_k=700), dict(top_p=0.3)]:
            self.check(np.zeros((9, 1000), np.float32), seed=1, **options)

    @on_ranks
    def test_dead_rows_and_padding(self):
        logits = np.full((3, 12), -np.inf, np.float32)
        logits[0, [1, 7]], logits[1, 4], logits[:, 8:] = [0, np.nan], 0, np.nan
        self.assertEqual(self.check(logits, vocab_size=8, top_k=2, top_p=0.9, seed=1), [-1, 4, -1])
        self.check(logits[:0], seed=1)

    @on_ranks
    def test_no_seed_is_the_first_ranks(self):
        rank, logits = dist.get_rank(), paddle.zeros([8, 1000])
        paddle.seed(0)
        expected = sample(logits).tolist()
        paddle.seed(rank)
        ids = distributed.sample(logits[:, :250], vocab_start=250 * rank, vocab_size=1000)
        self.assertEqual(ids.tolist(), expected)

    @on_ranks
    def test_buffers_may_differ_only_after_their_tokens(self):
        rank = dist.get_rank()

        def draw(prompt_lens):
            return distributed.sample(
                paddle.ones([2, 1]),
                vocab_start=rank,
                vocab_size=4,
                temperature=0,
                repetition_penalty=2.0,
                token_ids=paddle.to_tensor([[0, rank, rank], [0, 1, rank]]),
                prompt_lens=paddle.to_tensor(prompt_lens),
                output_lens=1,
            )

        self.assertEqual(draw([0, 1]).tolist(), [1, 2])
        self.assertRaisesRegex(ValueError, "token_ids must be the same", draw, [1, 1])

    @on_ranks
    def test_a_fault_on_one_rank_raises_on_all(self):
        rank, ids, bias = dist.get_rank(), paddle.to_tensor([[3]]), paddle.ones([1, 1])
        for error, pattern, fault in [
            (ValueError, "top_p must be from 0 to 1", dict(top_p=2.0)),
            (TypeError, "topk", dict(topk=2)),
            (
                ValueError,
                "seed must be the same on every rank",
                dict(seed=paddle.to_tensor([1, 2])),
            ),
            (ValueError, "output_ids must be the same", dict(output_ids=ids.tile([2, 1]))),
            (ValueError, "bias_values must be the same", dict(bias_values=bias + 0.25)),
            (ValueError, "bitmask must be the same", dict(bitmask=ids.astype("int32"))),
            (ValueError, "rows must be the same", dict(local_logits=paddle.zeros([3, 5]))),
            (ValueError, r"once, but hold .* \[11, 16\)", dict(vocab_start=11)),
        ]:
            good = dict(local_logits=paddle.zeros([2, 5]), vocab_start=5 * rank, vocab_size=20)
            good |= dict(bias_ids=ids, bias_values=bias)
            with self.assertRaisesRegex(error, pattern):
                distributed.sample(**good | (fault if rank == 2 else {}))
