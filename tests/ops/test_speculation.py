import itertools

import numpy as np

from fastdeploy.ops.gpu import (
    ngram_match,
    rebuild_padding,
    speculate_get_output_padding_offset,
    speculate_get_seq_lens_output,
)
from tests.parity import LAYOUTS, OnCpu, OpTest, f32, i32, i64, on_backends

# A prefill of three, an idle row, and a decode of two, in rows of four.
THIS, ENCODER, DECODER = i32([3, 0, 2]), i32([3, 0, 0]), i32([0, 0, 5])
SUMS, LENGTHS = i32([3, 7, 9]), i32([1, 0, 2])


class OutputLayoutTest(OpTest):
    @on_backends()
    def test_worked_example_feeds_rebuild_padding(self):
        lengths = self.call(speculate_get_seq_lens_output, THIS, ENCODER, DECODER)
        self.assert_same(lengths, LENGTHS)
        for count in (i64([3]), i32(3), OnCpu(i64([3]))):
            out = self.call(speculate_get_output_padding_offset, SUMS, count, lengths, 4)
            self.assert_same(out, [i32([0, 7, 7]), i32([0, 3, 7])])
        packed, starts = f32(np.arange(5)[:, None]), i32([0, 3, 3, 5])
        rows = self.call(rebuild_padding, packed, starts, THIS, DECODER, ENCODER, out[0], 4)
        self.assertEqual(rows.ravel().tolist(), [2, 3, 4])

    @on_backends()
    def test_random_batches(self):
        for batch, layout in itertools.product([0, 1, 37, 1500], LAYOUTS):
            this, *rest = (layout(i32(self.rng.integers(0, 4, (batch + n, 1)))) for n in (0, 2, 2))
            lengths = self.check(speculate_get_seq_lens_output, this, *rest)
            sums, count = i32(np.cumsum([*(5 - lengths), 9])), i64([lengths.sum() + 2])
            self.check(speculate_get_output_padding_offset, layout(sums), count, layout(lengths), 5)

    @on_backends()
    def test_rows_start_where_the_offsets_say(self):
        out = self.check(speculate_get_output_padding_offset, i32([2, 5, 7]), i64([6]), LENGTHS, 4)
        self.assertEqual(out[0].tolist(), [0, 0, 0, 5, 5, 0])

    @on_backends()
    def test_empty_step(self):
        out = self.check(speculate_get_output_padding_offset, i32([4, 8]), i64([0]), i32([0, 0]), 4)
        self.assertEqual([array.tolist() for array in out], [[], [0, 4]])

    @on_backends()
    def test_contents_that_lead_outside(self):
        op = speculate_get_output_padding_offset
        for message, arguments in [
            ("out_token_num is 2, but row 2 ends at token 3", (SUMS, i64([2]), LENGTHS)),
            (
                "output_cum_offsets_tmp makes row 1 run from token 1 to -1",
                (i32([3, 9, 9]), i64([3]), LENGTHS),
            ),
            ("seq_lens_output is -1 in row 1", (SUMS, i64([3]), i32([1, -1, 2]))),
        ]:
            self.assert_refused(ValueError, message, op, *arguments, 4)
            if self.backend.is_gpu:
                with self.assert_reported(message.split()[0]):
                    self.assertEqual(len(self.call(op, *arguments, 4)[0]), arguments[1][0])

    @on_backends()
    def test_bad_arguments(self):
        op = speculate_get_output_padding_offset
        self.assert_refused(ValueError, "max_seq_len must be 0 to", op, SUMS, i64([3]), LENGTHS, -1)
        self.assert_refused(ValueError, r"_tmp .*\[3 or more", op, SUMS[:2], i64([3]), LENGTHS, 4)
        self.assert_refused(TypeError, "We take the form", op, SUMS, 3, LENGTHS, 4)
        op = speculate_get_seq_lens_output
        self.assert_refused(ValueError, r"encoder .*\[3 or more", op, THIS, ENCODER[:2], DECODER)
        self.assert_refused(TypeError, "int32, got int64. We take", op, i64(THIS), ENCODER, DECODER)

    @on_backends("emulator")
    def test_a_stated_size_needs_no_sync(self):
        with self.backend.emulator.counting() as counts, self.backend.emulator.capturing():
            lengths = self.call(speculate_get_seq_lens_output, THIS, ENCODER, DECODER)
            out = self.call(
                speculate_get_output_padding_offset, SUMS, i64([0]), lengths, 4, num_tokens=3
            )
        self.assertEqual(out[0].tolist(), [0, 7, 7])
        self.assertEqual((counts["launches"], counts["syncs"]), (2, 0))


def decoding(prompt, generated, rows=1, **changes):
    """Arguments, in order, for equal rows that may draft three tokens from a match of two."""
    return {
        "input_ids": i64([prompt] * rows),
        "input_ids_len": i64([len(prompt)] * rows),
        "pre_ids": i64([[-1, *generated]] * rows),
        "step_idx": i64([len(generated)] * rows),
        "draft_token_num": i32([3] * rows),
        "draft_tokens": np.full((rows, 4), -1),
        "seq_lens_this_time": i32([9] * rows),
        "seq_lens_encoder": i32([0] * rows),
        "seq_lens_decoder": i32([1] * rows),
        "max_dec_len": i64([2**63 - 1] * rows),
        "max_ngram_size": 2,
        "max_draft_tokens": 0,
    } | changes


def random_rows(rng, batch, width, vocab):
    column = (batch + 1, 1)
    return (
        rng.integers(0, vocab, (batch + 1, width)),
        rng.integers(-1, width + 1, column),
        rng.integers(0, vocab, (batch + 1, width)),
        rng.integers(-1, width, column),
        i32(rng.integers(-1, 6, column)),
        np.full((batch + 1, 6), -1),
        i32(rng.integers(0, 4, (batch, 1))),
        i32(rng.random(column) < 0.15),
        i32(rng.random(column) < 0.85),
        rng.integers(width // 2, 2 * width, column),
    )


class NgramMatchTest(OpTest):
    def run_in_place(self, arguments, **options):
        placed = {name: self.put(value) for name, value in arguments.items()}
        self.assertIsNone(ngram_match(**placed, **options))
        return [self.get(placed[name]).tolist() for name in ("draft_tokens", "seq_lens_this_time")]

    def drafts(self, *args, **changes):
        arguments = decoding(*args, **changes)
        self.check(ngram_match, *arguments.values())
        (tokens,), (length,) = self.run_in_place(arguments)
        self.assertEqual([tokens[0], *tokens[length:]], [-1] * (5 - length))
        return tokens[1:length]

    @on_backends()
    def test_worked_example(self):
        self.assertEqual(self.drafts([1, 2, 3, 4, 5], [2, 3], pre_ids=i64([[9, 2, 3]])), [4, 5])

    @on_backends()
    def test_order_of_preference(self):
        for why, prompt, generated, expected in [
            ("longer", [2, 7, 1, 2, 8], [1, 2], [8]),
            ("longer, though in the history", [2, 7], [1, 2, 8, 1, 2], [8, 1]),
            ("the prompt", [0, 0, 0, 1, 2, 7], [1, 2, 8, 1, 2], [7]),
            ("earliest", [1, 2, 7, 1, 2, 8], [1, 2], [7, 1, 2]),
            ("no longer than asked", [1, 2, 7, 0, 1, 2, 8], [0, 1, 2], [7, 0, 1]),
            ("has a successor", [2, 7, 1, 2], [1, 2], [7, 1, 2]),
            ("slot 0 is no part of the pattern", [2, 7, -1, 2, 8], [2], [7, -1, 2]),
            ("no match", [5, 6], [1, 2], []),
            ("nothing generated", [-1, 5], [], []),
            ("no prompt", [], [1, 7, 7, 1], [7, 7]),
        ]:
            self.assertEqual(self.drafts(prompt, generated), expected, why)

    @on_backends()
    def test_limits_on_a_row(self):
        text = [1, 2, 3, 4, 5, 6], [1, 2]
        for changes, expected in [
            ({}, [3, 4, 5]),
            ({"draft_token_num": i32([1])}, [3]),
            ({"max_dec_len": i64([5])}, [3, 4]),
            ({"max_dec_len": i64([-(2**63)])}, []),
            ({"input_ids_len": i64([3])}, [3]),
            ({"max_ngram_size": 0}, []),
        ]:
            self.assertEqual(self.drafts(*text, **changes), expected, changes)

    @on_backends()
    def test_rows_share_the_budget_in_order(self):
        arguments = decoding(
            [1, 2, 3, 4, 5],
            [1, 2],
            rows=5,
            seq_lens_this_time=i32([9, 4, 9, 9, 9]),
            seq_lens_encoder=i32([0, 4, 0, 0, 0]),
            seq_lens_decoder=i32([1, 0, 0, 1, 1]),
        )
        for budget, lengths in [
            (5, [1, 4, 0, 1, 1]),
            (6, [3, 4, 0, 1, 1]),
            (12, [4, 4, 0, 1, 1]),
            (13, [4, 4, 0, 3, 1]),
            (16, [4, 4, 0, 4, 3]),
        ]:
            self.check(ngram_match, *arguments.values(), token_budget=budget)
            self.assertEqual(self.run_in_place(arguments, token_budget=budget)[1], lengths)

    @on_backends()
    def test_the_default_budget_is_128_tokens(self):
        _, lengths = self.run_in_place(decoding([1, 2, 3, 4, 5], [1, 2], rows=120))
        self.assertEqual(lengths, [4, 4, 3] + [1] * 117)

    @on_backends()
    def test_random_batches(self):
        for (batch, width), layout in itertools.product([(0, 4), (9, 12), (9, 300)], LAYOUTS):
            tensors = map(layout, random_rows(self.rng, batch, width, 4))
            size, budget = (int(self.rng.integers(*span)) for span in [(1, 7), (10, 40)])
            self.check(ngram_match, *tensors, size, 0, token_budget=budget)

    @on_backends()
    def test_the_budget_runs_out_late_in_a_large_batch(self):
        tensors = random_rows(self.rng, 1100, 6, 2)
        for budget in (1500, 5000):
            self.check(ngram_match, *tensors, 3, 0, token_budget=budget)

    @on_backends()
    def test_long_rows(self):
        self.check(ngram_match, *random_rows(self.rng, 6, 20_000, 12), 5, 0)

    @on_backends()
    def test_a_match_is_found_at_any_position(self):
        for end in [1, 63, 64, 65, 127, 128, 255, 256, 1023, 1024, 2047, 2048, 8191, 8192, 16_998]:
            prompt = np.zeros(17_000, np.int64)
            prompt[0] = 2  # a shorter match comes first
            prompt[end - 1 : end + 2] = 1, 2, 7
            self.assertEqual(self.run_in_place(decoding(prompt, [1, 2]))[0][0][1], 7, end)

    @on_backends()
    def test_contents_that_lead_outside(self):
        for message, changes in [
            ("input_ids_len is 4 in row 0, but input_ids has 3", {"input_ids_len": i64([4, 3])}),
            ("step_idx is 3 in row 0, but pre_ids has 3", {"step_idx": i64([3, 2])}),
            ("draft_token_num is 4 in row 0, but draft_tokens", {"draft_token_num": i32([4, 3])}),
        ]:
            arguments = decoding([1, 2, 3], [1, 2], rows=2, **changes)
            self.assert_refused(ValueError, message, ngram_match, **arguments)
            if self.backend.is_gpu:
                with self.assert_reported(*changes):
                    self.assertEqual(self.run_in_place(arguments)[1], [1, 2])
            idle = arguments | {"seq_lens_decoder": i32([0, 1])}
            self.assertEqual(self.run_in_place(idle)[1], [0, 2])

    @on_backends()
    def test_bad_arguments(self):
        arguments = decoding([1, 2, 3], [1, 2], rows=2)
        for name in list(arguments)[:10]:
            if name != "seq_lens_this_time":
                short = arguments | {name: arguments[name][:1]}
                self.assert_refused(ValueError, rf"{name} .*\[2 or more", ngram_match, **short)
        for name, value in [("max_ngram_size", 1025), ("token_budget", -1)]:
            bad = arguments | {name: value}
            self.assert_refused(ValueError, f"{name} must be 0 to", ngram_match, **bad)
        ids, lengths, history, *rest = arguments.values()
        later_form = ids, lengths, history, lengths, *rest
        self.assert_refused(TypeError, r"We take the form ngram_match\(", ngram_match, *later_form)

    @on_backends("emulator")
    def test_needs_no_sync(self):
        with self.backend.emulator.counting() as counts, self.backend.emulator.capturing():
            self.run_in_place(decoding([1, 2, 3], [1, 2]))
        self.assertEqual((counts["launches"], counts["syncs"]), (2, 0))
