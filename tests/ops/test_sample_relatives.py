"""The ops that stand on the sampler's phases, and those that feed it."""

import numpy as np

from benchmarks.logits import flat_rows, real_rows
from fastdeploy import reference
from fastdeploy.ops.gpu import (
    banned_next_ids,
    sample,
    sample_with_logprobs,
    token_logprobs,
    verify_drafts,
)
from tests.ops.test_sample import pack_mask
from tests.parity import FLOATS, OpTest, f32, i32, i64, on_backends, on_kernels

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

    @on_backends("numpy")
    def test_a_bad_count_is_refused_before_a_seed_is_drawn(self):
        before = np.random.get_state()
        for error, count in [(ValueError, 1025), (ValueError, -1), (TypeError, 2.0)]:
            message = "sample_with_logprobs: num_logprobs must"
            self.assert_refused(error, message, sample_with_logprobs, flat_rows(1, 9), count)
        np.testing.assert_equal(np.random.get_state(), before)


class ProcessedLogprobs(OpTest):
    def described(self, logits, count, **options):
        return self.check(
            sample_with_logprobs, logits, count, processed=True, seed=1, tolerance=CLOSE, **options
        )

    @on_backends()
    def test_they_describe_what_was_drawn_from(self):
        logits = np.log(f32([[0.1, 0.4, 0.2, 0.3]]))
        result = self.described(logits, 3, bitmask=i32([0b1101]), top_p=0.6)
        self.assertEqual(result.top_ids.tolist(), [[3, 2, -1]])
        np.testing.assert_allclose(np.exp(result.top_logprobs), [[0.6, 0.4, 0]], rtol=1e-6)
        history = dict(token_ids=i64([[0, 1]]), prompt_lens=1, output_lens=1)
        result = self.described(logits, 2, temperature=0, presence_penalty=9.0, **history)
        self.assertEqual((result.top_ids.tolist(), result.logprob.item()), ([[3, -1]], 0))

    @on_kernels
    def test_real_rows(self):
        rows = real_rows()[1::3]
        edits = dict(repetition_penalty=1.3, output_ids=np.argsort(-rows)[:, :30:3])
        for options in [dict(top_p=0.9), dict(top_k=50, top_p=0.9), dict(top_k=3000, min_p=1e-3)]:
            self.described(rows, 20, temperature=0.8, **options, **edits)

    @on_kernels
    def test_extreme_options(self):
        for temperature in [3e38, 1e-39]:
            result = self.described(f32([[1, 0, -1]]) * temperature, 3, temperature=temperature)
            np.testing.assert_allclose(result.top_logprobs + 0.407606, [[0, -1, -2]], atol=1e-5)
        result = self.described(f32([[0, -92, -93]]), 3, min_p=1e-40)  # e^-92.1
        self.assertEqual(result.top_ids.tolist(), [[0, 1, -1]])

    @on_kernels
    def test_a_cut_among_ties(self):
        result = self.described(np.zeros((1, 1000), np.float32), 400, top_p=0.3005)
        self.assertEqual((result.top_ids >= 0).sum(), 301)
        self.described(flat_rows(2, 3000).round(), 1, top_p=f32([0.01, 0.7777]))

    @on_backends()
    def test_infinity_wins_and_dead_rows_give_nothing(self):
        result = self.described(f32([[0, np.inf, np.inf], [np.nan, 0, 0]]), 2)
        self.assertEqual(result.rank.tolist(), [1, 0])


class TokenLogprobs(OpTest):
    @on_backends()
    def test_real_rows(self):
        ids = np.hstack([np.argsort(-real_rows())[::3, [0, 7, 40_000]], i64([[-100]] * 3)])
        for dtype, temperature in zip(FLOATS, [1.0, 0.7, f32([0, 1, 3])], strict=True):
            rows = real_rows()[::3].astype(dtype)
            result = self.check(token_logprobs, rows, ids, temperature=temperature, tolerance=CLOSE)
            self.assertFalse(result.logprob[:, 3].any() or result.rank[:, 3].any())

    @on_backends()
    def test_banned_tokens_padded_heads_and_dead_rows(self):
        logits = f32([[-np.inf, 0, -np.inf, 9], [0, 0, 0, 9], [np.nan, 0, 0, 0], [np.inf, 0, 0, 0]])
        result = self.check(
            token_logprobs, logits, i32([2, 3, 1, 0]), vocab_size=3, tolerance=CLOSE
        )
        np.testing.assert_array_equal(result.logprob, [-np.inf, 0, np.nan, np.nan])
        self.assertEqual(result.rank.tolist(), [3, 0, 0, 0])

    @on_backends()
    def test_it_agrees_with_sample_with_logprobs_bit_for_bit(self):
        rows = real_rows()[-2:]
        drawn = self.call(sample_with_logprobs, rows, 0, seed=5)
        self.assert_same(self.call(token_logprobs, rows, drawn.ids), drawn[1:3])

    @on_backends()
    def test_refusals(self):
        logits = flat_rows(2, 9)
        self.assert_refused(
            ValueError, r"ids .* \[2\], got \[3\]", token_logprobs, logits, i64([1] * 3)
        )
        self.assert_refused(
            ValueError, "temperature must", token_logprobs, logits, i64([1, 1]), temperature=-1
        )


class BannedNextIds(OpTest):
    @on_backends()
    def test_they_steer_sample(self):
        tokens, bad = i64([[0, 1, 0, 2, 0], [3, 3, 0, 9, 9]]), i64([[3, 0, 1], [0, 3, -1]])
        banned = self.check(
            banned_next_ids, tokens, i32([5, 3]), no_repeat_ngram_size=2, bad_sequences=bad
        )
        self.assertEqual([set(row) - {-1} for row in banned.tolist()], [{1, 2, 3}, {1, 3}])
        logits, ban = f32([[0, 3, 2, 1]] * 2), dict(bias_ids=banned, bias_values=f32(-np.inf))
        self.assertEqual(self.check(sample, logits, temperature=0, **ban).tolist(), [0, 2])

    @on_backends()
    def test_a_length_past_the_buffer(self):
        tokens = i64([[1, 1]])
        self.assert_refused(ValueError, "lens is 3 in row 0", banned_next_ids, tokens, i32([3]))
        self.assert_refused(ValueError, "lens must be 0 to 2", banned_next_ids, tokens, 3)


class FormsThatCallersHold(OpTest):
    @on_backends()
    def test_each_gives_the_tokens_of_its_full_form(self):
        logits, allowed = flat_rows(5, 300), self.rng.random((1, 300)) < 0.5
        allowed[:, 64:] = False
        ids, values = i64([3, 8, 200]), f32([2, 1, 50])
        full = dict(bias_ids=ids, bias_values=values, bitmask=pack_mask(allowed))
        expected = self.call(
            sample, logits, seed=1, **{k: np.tile(v, (5, 1)) for k, v in full.items()}
        )
        for mask in full["bitmask"], full["bitmask"][:, :2], full["bitmask"][0, :2]:
            given = dict(bias_ids=ids, bias_values=values[None], bitmask=mask, top_k=None)
            self.assert_same(self.check(sample, logits, seed=1, **given), expected)


class VerifyDrafts(OpTest):
    @on_backends()
    def test_a_mask_for_each_position(self):
        wanted = i64([[4, 1, 3], [0, 0, 0], [2, 5, 0]])
        masks, lengths = i32(1 << wanted)[..., None], i32([3, 0, 2])
        for mask in masks, masks[np.arange(3) < lengths[:, None]]:
            result = self.check(
                verify_drafts, flat_rows(5, 6), wanted[:, :2], lengths, bitmask=mask, seed=0
            )
            self.assertEqual(result.ids.tolist(), [[4, 1, 3], [-1, -1, -1], [2, 5, -1]])

    @on_backends("numpy")
    def test_drafts_drawn_with_the_targets_seed_are_accepted_most_often(self):
        target = np.tile(2 * flat_rows(1, 50), (2000, 1))
        draft = target + self.rng.normal(0, 0.7, 50).astype(np.float32)
        draws = dict(seed=np.arange(2000), position=7)

        def accepted(drafts):
            result = verify_drafts(target.repeat(2, 0), drafts[:, None], i32([2] * 2000), **draws)
            self.assert_same(result.ids[:, 0], sample(target, **draws))
            return (result.counts == 2).mean()

        p, q = (reference.sampling_distribution(rows[:1]) for rows in (target, draft))
        best_possible = np.minimum(p, q).sum()
        self.assertGreater(accepted(sample(draft, **draws)), 0.9 * best_possible)
        self.assertLess(accepted(sample(draft, seed=1)), 0.5 * best_possible)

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
                with self.assert_reported("seq_lens_output"):
                    self.call(verify_drafts, logits, drafts, i32(lengths), top_k=1)
        if self.backend.is_gpu:
            with self.assert_reported("seq_lens_output"):
                result = self.call(verify_drafts, logits, drafts, i32([2, 2]), top_k=1)
            self.assertEqual(result.counts.tolist(), [2, 0])
