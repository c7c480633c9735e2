"""What `sample` costs on a GPU, by the emulator's counts, and that its launch changes no token."""

import os
from unittest import mock

import numpy as np

from benchmarks.logits import flat_rows, real_rows
from fastdeploy import reference
from fastdeploy.ops.gpu import (
    rejection_top_p_sampling,
    sample,
    sample_with_logprobs,
    top_p_sampling,
    verify_drafts,
)
from tests.parity import FLOATS, OpTest, f32, i32, i64, on_backends

WIDTH = 128256


def every_option(rows):
    """The history holds each row's likeliest ids, so that the penalties change the draw."""
    rng, (count, width) = np.random.default_rng(0), rows.shape
    allowed = rng.random((count, -(-width // 32) * 32), np.float32) < 0.9
    history = rng.integers(width, size=(count, 2048))
    history[:, ::32] = np.argsort(-f32(rows))[:, :64]
    return (
        dict(bitmask=np.packbits(allowed, axis=1, bitorder="little").view(np.int32))
        | dict(prompt_ids=history[:, :1024].copy(), output_ids=history[:, 1024:].copy())
        | dict(repetition_penalty=1.01, frequency_penalty=0.1, presence_penalty=0.1)
        | dict(bias_ids=i64([[1, 2]] * count), bias_values=f32([[1, -np.inf]] * count))
        | dict(temperature=0.8, top_k=50, top_p=0.9, min_p=0.01)
    )


class Launch(OpTest):
    def counts(self, op, *args, **options):
        with self.backend.emulator.counting() as counts:
            self.call(op, *args, **options)
        return counts

    @on_backends("emulator")
    def test_one_launch_and_no_sync(self):
        rows = real_rows()[:2]
        options = every_option(rows) | dict(seed=i64([1, 2]), position=i32([3, 4]))
        for op, args, launches in [
            (sample, [], 1),
            (sample_with_logprobs, [3], 2),
            (verify_drafts, [i64([[5], [6]]), i32([2, 0])], 3),
        ]:
            with self.backend.emulator.capturing():
                counts = self.counts(op, rows, *args, **options)
            self.assertEqual((counts["launches"], counts["syncs"]), (launches, 0))

    @on_backends("emulator")
    def test_a_graph_without_a_seed_draws_anew_at_each_replay(self):
        rows, probs = np.zeros((4, 2112), np.float32), np.full((4, 256), 2**-8, np.float32)
        for op, args, options in [
            (sample, [rows], {}),
            (sample, [rows], {"top_k": 8}),
            (verify_drafts, [rows, i64([[5]] * 4), i32([1] * 4)], {}),
            (rejection_top_p_sampling, [probs, f32([1] * 4)], {}),
            (top_p_sampling, [probs, f32([1] * 4)], {}),
        ]:
            placed, seen = [self.put(each) for each in args], set()
            np.random.seed(0)
            first_seed = int(np.random.randint(2**31))
            np.random.seed(0)
            with self.backend.emulator.graph(self.backend.card) as replay:
                result = op(*placed, **options)
            for count in range(3):
                replay()
                drawn = self.get(result)
                self.assert_same(drawn, self.call(op, *args, seed=first_seed + count, **options))
                seen.add(repr(drawn))
            self.assertEqual(len(seen), 3)

    @on_backends("emulator")
    def test_real_rows_are_read_about_once(self):
        rows = real_rows(WIDTH).astype(FLOATS[2])
        for options, most in [(dict(top_k=50, top_p=0.9), 1.3), (dict(top_p=0.9), 2.5)]:
            counts = self.counts(sample, rows, temperature=0.8, seed=0, **options)
            self.assertLessEqual(counts["loaded_bytes"] / rows.nbytes, most)

    @on_backends("emulator-hopper")
    def test_small_batches_fill_an_h100_in_one_wave(self):
        for batch, blocks in [(1, 8), (8, 64), (9, 36), (32, 128), (64, 128), (128, 128)]:
            rows = np.zeros((batch, WIDTH), FLOATS[2])
            counts = self.counts(sample, rows, temperature=f32([-1] * batch), seed=0)
            self.assertEqual((counts["blocks"], counts["waves"]), (blocks, 1))

    @on_backends("emulator-hopper")
    def test_top_k_takes_ten_barriers(self):
        rows = np.vstack([real_rows(WIDTH)[[0, 3, 7]], flat_rows(1, WIDTH)]).astype(FLOATS[2])
        for k in [2, 50, 128, 129, 1024]:
            counts = self.counts(sample, rows, temperature=0.8, top_k=k, top_p=0.5, seed=k)
            self.assertLessEqual(counts["barriers"], 10, k)

    @on_backends("emulator-hopper")
    def test_mass_ties_are_read_once(self):
        rows = np.zeros((1, WIDTH), FLOATS[2])
        counts = self.counts(sample, rows, top_k=50, top_p=0.9, seed=0)
        self.assertLessEqual(counts["loaded_bytes"] / rows.nbytes, 1.3)
        self.assertLessEqual(counts["barriers"], 15)

    @on_backends("emulator-small")
    def test_a_huge_batch_spills_by_turns(self):
        rows = self.rng.standard_normal((130, 22_000), np.float32)
        options = dict(output_ids=np.tile(np.arange(22_000), (130, 1)), presence_penalty=1, top_k=2)
        options |= dict(
            seed=np.arange(130), temperature=f32([1, *[-1] * 127, 1, 1])
        )  # -1 ends early
        with self.backend.emulator.counting() as counts:
            ids = self.call(sample, rows, **options)
        live = {name: x[[0, 128, 129]] if np.ndim(x) else x for name, x in options.items()}
        self.assert_same(ids[ids >= 0], reference.sample(rows[[0, 128, 129]], **live))
        self.assertEqual(counts["launches"], 2)

    @on_backends("emulator", "torch-gpu")
    def test_any_launch_shape_gives_the_same_tokens(self):
        rows = real_rows(9000)[4:6]
        for shape in ["32,8", "128,2", "512,1", "256,4"]:
            with mock.patch.dict(os.environ, FASTDEPLOY_SAMPLE_LAUNCH=shape):
                self.check(sample, rows, seed=1, **every_option(rows) | dict(top_k=i32([0, 70])))
        with mock.patch.dict(os.environ, FASTDEPLOY_SAMPLE_LAUNCH="100,3"):
            self.assert_refused(ValueError, "FASTDEPLOY_SAMPLE_LAUNCH must be", sample, rows)
