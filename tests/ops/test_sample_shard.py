"""The kernel under `fastdeploy.distributed.sample`, on every back end, with ranks taking turns."""

import itertools

import numpy as np

from benchmarks.logits import flat_rows
from fastdeploy import _dispatch, reference
from fastdeploy.ops.gpu.sampling import all_options
from tests.ops.test_sample import pack_mask
from tests.parity import FLOATS, OpTest, f32, i64, on_backends


class Shards(OpTest):
    @on_backends()
    def test_the_tokens_are_those_of_the_whole_row(self):
        edges = [0, 67, 67, 1000, 2500]
        logits = flat_rows(4, edges[-1]).astype(FLOATS[2])
        options = dict(
            top_k=i64([0, 8, 1200, 0]),
            top_p=f32([0.2, 0.7, 0.9, 1]),
            seed=5,
            frequency_penalty=0.5,
            output_ids=self.rng.integers(edges[-1], size=(4, 200)),
            bitmask=pack_mask(self.rng.random(logits.shape) < 0.8),
            vocab_size=edges[-1],
        )

        def step(top_keys=None, messages=None):
            values = all_options("test", options).values()
            return [
                self.call(
                    _dispatch.call,
                    "sample_shard",
                    logits[:, a:b],
                    *values,
                    a,
                    8,
                    top_keys,
                    messages,
                    4,
                )[0]
                for a, b in itertools.pairwise(edges)
            ]

        top_keys = -np.sort(-np.hstack([reply[:, 1:] for reply in step()]))[:, :8]
        messages = np.zeros((0, 8), np.int64)
        while (replies := step(top_keys, messages))[0][:, 0].min() == -2:
            messages = np.vstack([messages, *replies])
        for reply in replies:
            self.assert_same(reply[:, 0], reference.sample(logits, **options))
