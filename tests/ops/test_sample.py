"""`sample`, step by step against the contract's rules."""

import numpy as np

from benchmarks.logits import flat_rows, real_rows
from fastdeploy.ops.gpu import sample, top_k_renorm_probs, verify_drafts
from fastdeploy.reference._clocks import clocks, philox
from tests.parity import FLOATS, LAYOUTS, OpTest, f32, i32, i64, on_backends, on_kernels

INF, NAN = np.inf, np.nan


def pack_mask(allowed):
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)])
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


class SampleTest(OpTest):
    def drawn(self, logits, **options):
        """The set of tokens that one row gives over many seeds."""
        return set(self.check(sample, np.tile(f32(logits), (120, 1)), seed=1, **options).tolist())

    def greedy(self, logits, **options):
        return self.check(sample, f32(logits), temperature=0, seed=0, **options).tolist()


class Cuts(SampleTest):
    @on_backends()
    def test_real_rows(self):
        rows = real_rows()
        for dtype, options in [
            (FLOATS[0], dict(top_k=50, top_p=0.9)),
            (FLOATS[2], dict(top_k=50, top_p=0.9)),
            (FLOATS[1], dict(top_p=0.9)),
            (FLOATS[0], dict(min_p=0.05)),
            (FLOATS[2], dict()),
        ]:
            self.check(sample, rows.astype(dtype), temperature=0.8, seed=7, position=3, **options)

    def assert_top_k_ends_at(self, rows, tokens, ranks, seeds):
        """Each token has its seed's least clock, so at a huge temperature it wins if it is kept."""
        options = dict(temperature=1e30, seed=seeds)
        self.assert_same(self.check(sample, rows, top_k=ranks, **options), tokens)
        self.assertFalse((self.check(sample, rows, top_k=ranks - 1, **options) == tokens).any())

    @on_kernels
    def test_every_k_keeps_exactly_k(self):
        ranks = i64([2, 3, 4, 50, 51, 64, 65, 66, 140, 141, 142, 1024, 1025, 1026, 2048, 2049])
        ranks = np.append(ranks, [2050, 5000, 5001, 8999, 9000])
        seeds = np.arange(len(ranks))
        tokens = i64([clocks(np.arange(9000), int(seed), 0, 0).argmin() for seed in seeds])
        rows = -f32([self.rng.permutation(9000) + 1 for _ in ranks])
        for row, token, rank in zip(rows, tokens, ranks, strict=True):
            row[row == -rank], row[token] = row[token], -rank
        self.assert_top_k_ends_at(rows, tokens, ranks, seeds)

    @on_kernels
    def test_a_k_among_ties_keeps_exactly_k(self):
        seeds = np.arange(12)
        tokens = i64([clocks(np.arange(9000), int(seed), 0, 0).argmin() for seed in seeds])
        rows = np.repeat(flat_rows(1, 9000).round(1), 12, axis=0)
        rows[::3] = 0
        ranks = np.argsort(np.argsort(-rows, kind="stable"))[seeds, tokens] + 1
        self.assert_top_k_ends_at(rows, tokens, ranks, seeds)
        self.check(sample, rows, top_k=ranks, top_p=0.7, seed=3)

    @on_kernels
    def test_a_large_k_in_rows_that_mislead_a_sample(self):
        """Every 16th key is no fair sample of a row that repeats."""
        ids = np.arange(20000)
        rows = f32([ids % 16, -(ids % 16), ids % 64 == 0, ids % 1024 / 64, ids // 5000]) / 8
        for k in [1100, 2049, 9000, 19990]:
            self.check(sample, rows, top_k=k, top_p=0.5, seed=k)
            self.check(
                top_k_renorm_probs,
                f32(np.exp(rows + ids / 2**17)),
                i64([k] * 5),
                tolerance=dict(rtol=1e-6),
            )

    @on_backends("numpy", "emulator-hopper", "torch-gpu")
    def test_top_p_at_a_tokens_very_edge(self):
        """Estimates of the mass are off by up to 6%, and must not decide these."""
        logits = np.log([0.3, 0.27, 0.23, 0.2])
        for edge, kept in [(0.3, 1), (0.57, 2), (0.8, 3)]:
            self.assertEqual(self.drawn(logits, top_p=edge - 1e-5), set(range(kept)))
            self.assertEqual(self.drawn(logits, top_p=edge + 1e-5), set(range(kept + 1)))

    @on_kernels
    def test_ties_rank_by_lower_id(self):
        self.assertEqual(self.drawn([1, 2, 2, 2, 2], top_k=2), {1, 2})
        self.assertEqual(self.drawn([0, -0.0, 0, -0.0], top_p=0.75), {0, 1, 2})
        self.assertEqual(self.greedy([[-0.0, 0], [0, -0.0]]), [0, 0])

    @on_kernels
    def test_mass_ties(self):
        for options in [dict(top_k=3), dict(top_k=3000), dict(top_p=0.01), dict(top_p=1e-9)]:
            self.check(sample, np.zeros((3, 20000), np.float32), seed=5, **options)

    @on_kernels
    def test_a_close_race_is_not_cut_short(self):
        """In a flat row the best tiles' bounds are tight, so a wrong bound loses winners."""
        self.check(sample, np.zeros((150, 8192), np.float32), seed=6)

    @on_kernels
    def test_sorted_rows(self):
        rising = np.linspace(-5, 5, 20000, dtype=np.float32)
        for options in [dict(top_k=50), dict(top_k=1000, top_p=0.5), dict(top_p=0.2)]:
            self.check(sample, np.stack([rising, rising[::-1]]), seed=5, **options)

    @on_kernels
    def test_top_p_is_of_the_mass_that_top_k_left(self):
        logits = np.log([0.4, 0.3, 0.2, 0.1])
        self.assertEqual(self.drawn(logits, top_p=0.55), {0, 1})
        self.assertEqual(self.drawn(logits, top_k=2, top_p=0.55), {0})

    @on_kernels
    def test_top_p_near_zero(self):
        for top_p in [0, 1e-9]:
            self.assertEqual(self.drawn(np.log([0.2, 0.5, 0.3]), top_p=top_p), {1})

    @on_kernels
    def test_min_p(self):
        self.assertEqual(self.drawn(np.log([0.15, 0.5, 0.35]), min_p=0.5), {1, 2})
        self.assertEqual(self.drawn([3, 1, 3], min_p=1), {0, 2})

    @on_kernels
    def test_extreme_values(self):
        self.assertEqual(self.drawn([1, INF, 2, INF]), {1})
        self.assertEqual(self.drawn([-3e38, 3e38, 0], top_p=0.5), {1})
        self.assertEqual(self.drawn([1, 2, 1.99], temperature=1e-44), {1})
        self.assertEqual(self.drawn([1, -INF, 900], temperature=3e38), {0, 2})
        self.assertEqual(self.greedy([[1e-45, 3e-45, -1e-45]]), [1])

    @on_kernels
    def test_only_logits_over_temperature_matter(self):
        """Scaling by a power of two is exact, down to the least float and up to the largest."""
        rows = np.tile(f32([-3, 1, 3, 0, 2, -INF]), (60, 1))
        for cuts in [{}, dict(top_p=0.8), dict(top_k=4), dict(min_p=0.3)]:
            expected = self.check(sample, rows, temperature=3, seed=1, **cuts)
            for scale in [2.0**-149, 2.0**-131, 2.0**-127, 2.0**120, 2.0**126]:
                ids = self.call(sample, rows * scale, temperature=3 * scale, seed=1, **cuts)
                self.assert_same(ids, expected, f"{scale} and {cuts}")


class Edits(SampleTest):
    @on_backends()
    def test_mask(self):
        allowed = self.rng.random((4, 1000)) < f32([[0.5], [0.01], [1], [0]])
        logits = np.where(allowed, flat_rows(4, 1000), NAN).astype(np.float32)
        ids = self.check(sample, logits, bitmask=pack_mask(allowed), top_p=0.9, seed=1)
        self.assertTrue(allowed[np.arange(3), ids[:3]].all())
        self.assertEqual(ids[3], -1)

    @on_backends()
    def test_each_row_has_its_own_bans(self):
        bans = dict(bias_ids=i64([[0], [1]]), bias_values=f32([[-INF], [-INF]]))
        self.assertEqual(self.greedy([[3, 2, 1]] * 2, **bans), [1, 0])

    @on_backends()
    def test_biases_add_up_in_list_order(self):
        values = f32([[1e9, 3, -1e9], [1e9, -1e9, 3]])
        ids = self.greedy([[1, 0]] * 2, bias_ids=i32([[1] * 3] * 2), bias_values=values)
        self.assertEqual(ids, [0, 1])

    @on_backends()
    def test_nothing_undoes_a_ban_or_a_mask(self):
        bias = dict(bias_ids=i64([[0, 0, 1, 2]]), bias_values=f32([[-INF, INF, -INF, INF]]))
        self.assertEqual(self.greedy([[9, NAN, 9, 0]], bitmask=i32([[0b1011]]), **bias), [3])

    @on_backends()
    def test_repetition_counts_once(self):
        history = dict(prompt_ids=i64([[0, -1, 0]] * 3), output_ids=i64([[9, 0]] * 3))
        logits = [[4, 1.9], [4, 2.1], [-1, -1.9]]
        self.assertEqual(self.greedy(logits, repetition_penalty=2, **history), [0, 1, 1])

    @on_backends()
    def test_frequency_and_presence_ignore_the_prompt(self):
        history = dict(prompt_ids=i64([[0, 1]] * 2), output_ids=i64([[0, 0, 0]] * 2))
        ids = self.greedy(
            [[4, 0.4], [4, 0.6]], frequency_penalty=1, presence_penalty=0.5, **history
        )
        self.assertEqual(ids, [0, 1])

    @on_backends()
    def test_every_option_on_real_rows(self):
        rows = real_rows()[2:6]
        likely = np.argsort(-rows)[:, :300]
        pick = lambda count: self.rng.permuted(np.tile(likely, 8), axis=1)[:, :count]  # noqa: E731
        for top_k in [0, 50]:
            self.check(
                sample,
                rows,
                top_k=top_k,
                top_p=0.9,
                seed=4,
                repetition_penalty=1.01,
                frequency_penalty=0.2,
                presence_penalty=-0.5,
                prompt_ids=pick(100),
                output_ids=np.hstack([pick(500), self.rng.integers(-9, 60000, (4, 1500))]),
                bias_ids=pick(200),
                bias_values=self.rng.normal(size=(4, 200)).astype(np.float32),
                bitmask=pack_mask(self.rng.random(rows.shape) < 0.7),
            )

    @on_backends("numpy", "emulator", "torch-gpu")
    def test_a_history_longer_than_shared_memory(self):
        history = self.rng.integers(50257, size=(1, 131072))
        self.check(sample, real_rows()[4:5], output_ids=history, frequency_penalty=2.0, seed=1)


class OneBuffer(SampleTest):
    @on_backends()
    def test_the_prompt_and_then_the_output(self):
        history = dict(token_ids=i64([[0, 1, 2]] * 4), prompt_lens=i64([1, 0, 0, 2]))
        history |= dict(output_lens=i32([1, 2, 3, 2]), presence_penalty=9)
        self.assertEqual(self.greedy([[4, 3, 2, 1]] * 4, **history), [0, 2, 3, -1])

    @on_backends()
    def test_drafts_count_after_the_output(self):
        history = dict(token_ids=i64([[3, 0, 2]]), prompt_lens=1, output_lens=1, presence_penalty=9)
        args = f32([[4, 3, 2, 1]] * 2), i64([[1]]), i32([2])
        self.assertEqual(
            self.check(verify_drafts, *args, temperature=0, seed=0, **history).ids.tolist(),
            [[1, 2]],
        )

    @on_backends("emulator-hopper")
    def test_the_rest_of_the_buffer_is_not_read(self):
        history = dict(token_ids=np.zeros((1, 50_000), np.int64), prompt_lens=5, output_lens=5)
        with self.backend.emulator.counting() as counts:
            self.greedy([[4, 3]], repetition_penalty=2, **history)
        self.assertEqual(counts["launches"], 1)
        self.assertLess(counts["loaded_bytes"], 1000)

    @on_backends("numpy")
    def test_refusals(self):
        ids = i64([[0, 1]])
        for error, message, history in [
            (TypeError, "output_lens must be an int or a tensor", dict(prompt_lens=1)),
            (ValueError, "output_lens must be 0 to 1, got 2", dict(prompt_lens=1, output_lens=2)),
            (ValueError, "takes the place of", dict(prompt_lens=1, output_lens=1, output_ids=ids)),
        ]:
            self.assert_refused(error, message, sample, f32([[1]]), token_ids=ids, **history)


class Seeds(SampleTest):
    @on_backends()
    def test_golden_tokens(self):
        """A change here changes the text of every seed that users have stored."""
        logits = np.tile(np.arange(1000, dtype=np.float32) % 7, (6, 1))
        seeds, positions = i64([0, 1, 1, -5, 2**40, 2**63 - 1]), i64([0, 0, 1, 9, 2**35, 77])
        ids = self.check(sample, logits, seed=seeds, position=positions)
        self.assertEqual(ids.tolist(), [166, 867, 466, 293, 811, 335])
        ids = self.check(sample, logits, seed=42, top_p=0.8)
        self.assertEqual(ids.tolist(), [426, 391, 426, 902, 573, 846])

    def test_philox_is_the_published_one(self):
        """The known answer that Salmon and others give with Random123."""
        words = philox([0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], 0x299F31D0A4093822)
        self.assertEqual(words, [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1])

    @on_backends()
    def test_the_batch_slot_does_not_matter(self):
        def text(seeds):
            logits = np.zeros((len(seeds), 1000), np.float32)
            return np.stack(
                [self.call(sample, logits, seed=i64(seeds), position=i) for i in range(32)]
            )

        together = text([5, 9, 5])
        np.testing.assert_array_equal(together, np.hstack([text([5]), text([9]), text([5])]))
        self.assertNotEqual(together[:, 0].tolist(), together[:, 1].tolist())

    @on_backends()
    def test_one_seed_gives_each_row_a_stream(self):
        logits = np.zeros((8, 1000), np.float32)
        ids = self.check(sample, logits, seed=3)
        self.assertGreater(len(set(ids.tolist())), 6)
        self.assert_same(self.check(sample, logits, seed=np.array(3)), ids)

    @on_backends()
    def test_no_seed_draws_anew(self):
        logits = np.zeros((8, 1000), np.float32)
        self.assertNotEqual(self.call(sample, logits).tolist(), self.call(sample, logits).tolist())

    @on_backends()
    def test_an_extreme_clock_picks_no_masked_token(self):
        for position, word in [(748582185, 0), (5306765133, 2**32 - 1)]:
            self.assertEqual(philox([0, 0, position % 2**32, position >> 32], 0)[0], word)
            ids = self.check(sample, f32([[-INF, 0, -INF]]), seed=0, position=position)
            self.assertEqual(ids.tolist(), [1])


class Inputs(SampleTest):
    @on_backends()
    def test_widths_and_layouts(self):
        for index, width in enumerate([1, 2, 63, 64, 65, 111, 989, 1024, 1025, 4099]):
            for layout in LAYOUTS:
                logits = layout((3 * flat_rows(3, width)).astype(FLOATS[index % 3]))
                self.check(
                    sample, logits, top_k=i32([0, 7, 0]), top_p=f32([[1], [0.9], [0.6]]), seed=1
                )

    @on_backends()
    def test_vocab_size_hides_the_padding(self):
        logits = np.hstack([flat_rows(5, 70), np.full((5, 58), NAN, np.float32)])
        self.assertGreaterEqual(self.check(sample, logits, vocab_size=70, seed=1).min(), 0)

    @on_backends("numpy", "emulator", "torch-gpu")
    def test_the_largest_vocabulary(self):
        logits = np.zeros((1, 2**22), FLOATS[2])
        logits[0, -1] = 40
        self.assertEqual(self.call(sample, logits, top_k=2, seed=1).tolist(), [2**22 - 1])

    @on_backends()
    def test_an_empty_batch(self):
        self.check(sample, np.zeros((0, 5), np.float32), temperature=f32([]), seed=1)

    @on_backends()
    def test_dead_rows_harm_no_other(self):
        logits = f32([[NAN] * 3, [-INF, 0, -INF], [-INF] * 3, [1, -NAN, INF]])
        self.assertEqual(self.check(sample, logits, top_p=0.9, seed=1).tolist(), [-1, 1, -1, -1])

    @on_backends()
    def test_a_nan_anywhere_is_seen(self):
        logits = flat_rows(40, 2100)
        logits[np.arange(40), np.arange(40) * 53] = NAN
        for dtype in FLOATS:
            self.assertEqual(set(self.call(sample, logits.astype(dtype)).tolist()), {-1})

    @on_backends()
    def test_a_nan_under_a_bias_is_seen(self):
        logits = flat_rows(3, 3000)
        logits[0, 700] = NAN
        bias = dict(bias_ids=i64([[700]] * 3), bias_values=f32([[1], [NAN], [99]]))
        self.assertEqual(self.greedy(logits, **bias), [-1, -1, 700])

    @on_backends()
    def test_options_out_of_range(self):
        for name, bad in [
            *[("temperature", value) for value in (-1, INF, NAN)],
            *[(name, value) for name in ("top_p", "min_p") for value in (-0.1, 1.1, NAN)],
            *[("repetition_penalty", value) for value in (0, INF)],
            ("frequency_penalty", NAN),
            ("presence_penalty", -INF),
            ("position", -1),
        ]:
            logits = f32([[0, 99]] * 2)
            self.assert_refused(
                ValueError, f"sample: {name} must be", sample, logits, **{name: bad}
            )
            per_row = (i64 if name == "position" else f32)([bad, 1])
            self.assertEqual(
                self.check(sample, logits, seed=0, **{name: per_row}).tolist(), [-1, 1]
            )

    @on_backends("numpy")
    def test_a_message_gives_the_number_that_was_refused(self):
        for name, value, shown in [
            ("top_p", 1.0000001, "1.0000001"),
            ("min_p", -0.1, "-0.1"),
            ("temperature", -1234567.5, "-1234567.5"),
            ("temperature", 1e39, r"inf \(as a float32\)"),
            ("repetition_penalty", 1e-50, r"0 \(as a float32\)"),
        ]:
            self.assert_refused(ValueError, f"got {shown}$", sample, f32([[0]]), **{name: value})

    @on_backends()
    def test_refusals(self):
        logits = np.zeros((2, 40), np.float32)
        for error, pattern, options in [
            (ValueError, r"top_p must have shape \[2\], got \[3\]", dict(top_p=f32([1, 1, 1]))),
            (TypeError, "top_k must be an int", dict(top_k=2.5)),
            (TypeError, "seed must have dtype int32 or int64", dict(seed=f32([1, 2]))),
            (ValueError, "vocab_size must be 1 to 40, got 41", dict(vocab_size=41)),
            (ValueError, r"shape \[2, 1 to 2\], got \[2, 3\]", dict(bitmask=i32([[1] * 3] * 2))),
            (ValueError, "must be given together", dict(bias_ids=i64([[1], [1]]))),
            (
                ValueError,
                "bias_values must have",
                dict(bias_ids=i64([[1], [1]]), bias_values=logits),
            ),
            (ValueError, "output_ids must have shape", dict(output_ids=i64([1, 2]))),
        ]:
            self.assert_refused(error, pattern, sample, logits, **options)
        self.assert_refused(TypeError, "logits must have dtype", sample, i64([[1]]))
        self.assert_refused(ValueError, "logits must have shape", sample, logits[0])
        self.assert_refused(
            ValueError, "1 to 4194304", sample, np.zeros((1, 2**22 + 1), np.float16)
        )
