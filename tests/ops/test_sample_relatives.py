"""`sample_with_logprobs` and `verify_drafts`."""

import numpy as np

from benchmarks.logits import flat_rows, real_rows
from fastdeploy import reference
from fastdeploy.ops.gpu import sample, sample_with_logprobs, verify_drafts
from tests.parity import FLOATS, OpTest, f32, i32, i64, on_backends

CLOSE = dict(rtol=1e-6, atol=2e-6)


class Logprobs(OpTest):
    @on_backends()
    def test_real_rows(self):
        for dtype, count in zip(FLOATS, [5, 0, 1024], strict=True):
            rows = real_rows()[::3].astype(dtype)
            self.check(sample_with_logprobs, rows, count, top_p=0.9, seed=1, tolerance=CLOSE)

    @on_backends()
    def test_they_describe_the_raw_logits(self):
        logits = np.log(f32([[0.5, 0.2, 0.3, np.nan]]))
        options = dict(bitmask=i32([[0b10]]), temperature=3.0, vocab_size=3, seed=0)
        result = self.check(sample_with_logprobs, logits, 2, **options, tolerance=CLOSE)
        self.assertEqual([result.ids.item(), result.rank.item()], [1, 3])
        np.testing.assert_allclose(np.exp(result.logprob), [0.2], rtol=1e-6)
        self.assertEqual(result.top_ids.tolist(), [[0, 2]])

    @on_backends()
    def test_short_and_dead_rows(self):
        logits = f32([[0, -np.inf, 0], [np.nan, 1, 2], [np.inf, 0, 0], [-np.inf] * 3, [1, 2, 3]])
        mask = i32([[7], [6], [7], [7], [0]])
        result = self.check(sample_with_logprobs, logits, 4, bitmask=mask, seed=0, tolerance=CLOSE)
        self.assertEqual(result.top_ids[0].tolist(), [0, 2, -1, -1])
        self.assertEqual(result.rank[1:].tolist(), [0] * 4)

    @on_backends()
    def test_mass_ties(self):
        self.check(sample_with_logprobs, np.ones((2, 5000), np.float32), 9, seed=1, tolerance=CLOSE)

    @on_backends()
    def test_refusals(self):
        logits = flat_rows(1, 9)
        self.assert_refused(ValueError, "0 to 1024, got 1025", sample_with_logprobs, logits, 1025)
        self.assert_refused(TypeError, "'topk'", sample_with_logprobs, logits, 1, topk=3)


class VerifyDrafts(OpTest):
    @on_backends()
    def test_speculation_does_not_change_the_text(self):
        batch, steps = 40, 4
        logits = 2 * flat_rows(batch * steps, 12).reshape(batch, steps, -1)
        history = self.rng.integers(12, size=(batch, 3))
        options = dict(seed=self.rng.integers(99, size=batch), top_p=0.9, frequency_penalty=1.5)
        text = history
        for step in range(steps):
            ids = reference.sample(logits[:, step], output_ids=text, position=7 + step, **options)
            text = np.hstack([text, ids[:, None]])
        text = text[:, 3:]

        first_wrong = self.rng.integers(steps, size=(batch, 1))
        drafts = text[:, :-1] + (np.arange(steps - 1) == first_wrong)
        lengths = self.rng.integers(steps + 1, size=batch).astype(np.int32)
        rows = logits[np.arange(steps) < lengths[:, None]]
        ids, counts = self.check(
            verify_drafts, rows, drafts, lengths, output_ids=history, position=7, **options
        )
        np.testing.assert_array_equal(counts, np.minimum(lengths, first_wrong[:, 0] + 1))
        np.testing.assert_array_equal(ids, np.where(np.arange(steps) < counts[:, None], text, -1))

    @on_backends()
    def test_without_drafts_it_is_sample(self):
        rows = real_rows()[4:7]
        result = self.check(verify_drafts, rows, np.zeros((3, 0), np.int64), i32([1, 1, 1]), seed=3)
        self.assert_same(result.ids[:, 0], self.call(sample, rows, seed=3))

    @on_backends()
    def test_a_dead_row_matches_no_padding(self):
        logits = f32([[0, 9], [np.nan, 0], [9, 0]])
        ids, counts = self.check(verify_drafts, logits, i64([[1, -1]]), i32([3]), top_k=1, seed=0)
        self.assertEqual((ids.tolist(), counts.tolist()), ([[1, -1, -1]], [1]))

    @on_backends()
    def test_empty_steps(self):
        logits = np.zeros((0, 5), np.float32)
        self.check(verify_drafts, logits, i64([[1], [1]]), i32([0, 0]), seed=0)
        self.check(verify_drafts, logits, np.zeros((0, 2), np.int64), i32([]), seed=0)

    @on_backends()
    def test_bad_lengths(self):
        logits, drafts = f32([[0, 9]] * 2), i64([[1], [1]])
        for lengths, pattern in [
            ([1, 3], "got 3 in row 1"),
            ([-1, 1], "got -1"),
            ([2, 1], "sums to 3"),
        ]:
            self.assert_refused(ValueError, pattern, verify_drafts, logits, drafts, i32(lengths))
        if self.backend.is_gpu:
            result = self.call(verify_drafts, logits, drafts, i32([2, 2]), top_k=1)
            self.assertEqual(result.counts.tolist(), [2, 0])
