"""The kernel under `fastdeploy.distributed.sample`, on every back end, with ranks taking turns."""

import itertools

import numpy as np

from benchmarks.logits import flat_rows
from fastdeploy import reference
from fastdeploy.ops.gpu.sampling import all_options, call_sampler
from tests.ops.test_sample import pack_mask
from tests.parity import FLOATS, OpTest, f32, i64, on_backends


class Shards(OpTest):
    @on_backends()
    def test_with_lists(self):
        self.check_whole_rows(output_ids=self.rng.integers(2500, size=(4, 200)))

    @on_backends()
    def test_with_one_buffer(self):
        buffer = self.rng.integers(2500, size=(4, 200))
        self.check_whole_rows(token_ids=buffer, prompt_lens=9, output_lens=i64([0, 5, 99, 191]))

    def check_whole_rows(self, **history):
        edges = [0, 67, 67, 1000, 3300]
        logits = flat_rows(4, edges[-1]).astype(FLOATS[2])
        options = dict(
            top_k=i64([0, 8, 1200, 0]),
            top_p=f32([0.2, 0.7, 0.9, 1]),
            seed=5,
            frequency_penalty=0.5,
            bitmask=pack_mask(self.rng.random(logits.shape) < 0.8),
            vocab_size=edges[-1],
            **history,
        )

        def step(top_keys=None, messages=None):
            def run(logits, *known, **options):
                return call_sampler("sample_shard", logits, all_options("test", options), *known)

            return [
                self.call(run, logits[:, a:b], a, 8, top_keys, messages, 4, **options)[0]
                for a, b in itertools.pairwise(edges)
            ]

        top_keys = -np.sort(-np.hstack([reply[:, 1:] for reply in step()]))[:, :8]
        messages = np.zeros((0, 8), np.int64)
        while (replies := step(top_keys, messages))[0][:, 0].min() == -2:
            messages = np.vstack([messages, *replies])
        for reply in replies:
            self.assert_same(reply[:, 0], reference.sample(logits, **options))
