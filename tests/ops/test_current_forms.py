"""FastDeploy's current forms on cases worked out by hand. tests/fuzz holds them to references."""

import numpy as np
from scipy.stats import chisquare

from benchmarks.logits import real_rows
from fastdeploy.ops import gpu as ops
from tests.fuzz.current_calls import AllCalls
from tests.parity import OpTest, f32, i32, i64, on_backends, on_kernels

# A prefill of three tokens, an idle row, and a decode of two after five.
IDS, DRAFTS = i64([[11, 12, 13, 0], [0] * 4, [21, 22, 0, 0]]), i64([[0, 0], [0, 0], [31, 32]])
THIS, ENCODER, DECODER = i32([3, 0, 2]), i32([3, 0, 0]), i32([0, 0, 5])


def flags(*values):
    return np.array(values, bool)


class Case(OpTest):
    def results(self, op, *args):
        return [result.tolist() for result in self.check(op, *args)]

    def written(self, op, *args):
        """The arguments after the call, flattened. The reference of that name must agree."""
        self.check(op, *(np.copy(x) if np.ndim(x) else x for x in args))
        placed = [self.put(np.copy(x) if np.ndim(x) else x) for x in args]
        op(*placed)
        given = zip(args, placed, strict=True)
        return [self.get(x).ravel().tolist() if np.ndim(old) else old for old, x in given]


class PlainStep(Case):
    @on_backends()
    def test_packing_with_spare_slots(self):
        packed = self.results(ops.get_padding_offset, IDS, THIS, None, None, 6)
        starts = [0, 3, 3, 5]
        self.assertEqual(packed, [[11, 12, 13, 21, 22, 2], [0, 0, 0, 2, 2, -1], starts, starts])
        self.assertEqual(self.results(ops.get_padding_offset, IDS, THIS, None, None, 0)[2], [0] * 4)
        self.assert_refused(
            ValueError, "token_num is 4", ops.get_padding_offset, IDS, THIS, None, None, 4
        )

    @on_backends()
    def test_packing_that_counts_the_past_among_the_keys(self):
        for past, keys in [(DECODER, [0, 3, 3, 10]), (None, [0, 3, 3, 5])]:
            packed = self.results(ops.get_padding_offset, IDS, THIS, DRAFTS, ENCODER, past, 5)
            self.assertEqual(packed, [[11, 12, 13, 31, 32], [0, 0, 0, 2, 2], [0, 3, 3, 5], keys])

    @on_backends()
    def test_rebuilding(self):
        first = f32([[1], [2], [3], [4], [5]]), i32([0, 3, 3, 5]), THIS, DECODER, ENCODER
        for layout, rows in [
            ((None, None), [3, 0, 4]),
            ((i32([0, 2, 2]), i32([0, 1, 1, 3])), [3, 4, 5]),
        ]:
            self.assertEqual(
                self.check(ops.rebuild_padding, *first, *layout, None, False).ravel().tolist(), rows
            )

    @on_backends()
    def test_history(self):
        rest = IDS, THIS, ENCODER, DECODER, i64([3, 0, 4]), i64([0, 0, 2]), flags(0, 0, 0)
        history = self.written(ops.set_value_by_flags_and_idx, np.full((3, 7), -1), *rest)[0]
        self.assertEqual(history, [-1] * 20 + [21])

    @on_backends()
    def test_penalties(self):
        logits, scores = f32([[2, -1, 4, 1, 3]]), [f32([x]) for x in (2, 0.5, 0.25, 0.5)]
        bans, lengths = (i64([[4, 3]]), i64([1])), (i64([2]), i64([3]), i64([2]))
        args = i64([[1, -1, 0, 0, -1]]), logits, *scores, *bans, i64([1]), *lengths
        out = self.check(ops.get_token_penalty_multi_scores, args[0], logits.copy(), *args[2:])
        self.assert_same(out, f32([[-0.5, -4, -2e10, 2, -1e10]]))

        args = i64([[1, 0, 0, -1]]), i64([1]), f32([[2, -1, 4, 1, 3]] * 2), *scores, *bans, *lengths
        layout = i32([2]), i32([0, 0]), i32([0, 2]), 0
        out = self.call(ops.speculate_get_token_penalty_multi_scores, *args, *layout)
        self.assert_same(out, f32([[-0.5, -2, -2e10, 2, -1e10], [-0.5, -2, 8, 2, -1e10]]))

    @on_backends()
    def test_stopping(self):
        first = i64([[9], [9], [7]]), flags(0, 0, 0), i32([1] * 3), i64([2, 9]), i64([0] * 3)
        history = i64([[0] * 4, [0] * 4, [8, -1, 5, 6]]), i64([1] * 3), i64([1, 3, 3])
        sequences = i64([[[5, 6]]] * 3), i32([[2]] * 3), i64([2, 0, 0]), False
        after = self.written(ops.set_stop_value_multi_ends, *first, *history, *sequences)
        self.assertEqual([after[i] for i in (0, 4, 1)], [[9, 2, 2], [9, 2, 2], [0, 1, 1]])
        pre_ids = history[0][:, 1:].copy(), history[2]
        after = self.written(ops.set_stop_value_multi_ends, *first, *pre_ids, *sequences)
        self.assertEqual([after[i] for i in (0, 4, 1)], [[9, 2, 2], [9, 2, 2], [0, 1, 1]])

    @on_backends()
    def test_updating(self):
        lengths = i32([3, 1, 1]), ENCODER, i32([0, 5, 7])
        args = flags(0, 0, 1), flags(0), *lengths, 0 * IDS, i64([7, 8, 2]), flags(0, 0, 0)
        after = self.written(ops.update_inputs, *args)
        self.assertEqual(
            [*after[1:5], after[5][::4]], [[1], [1, 1, 0], [0] * 3, [3, 6, 0], [7, 8, 2]]
        )

    @on_backends()
    def test_updating_with_blocks(self):
        lengths = i32([3, 1, 2, 1]), i32([3, 0, 2, 0]), i32([0, 3, 0, 6]), i32([0] * 4)
        rest = i64([3, 2, 5, 2]), i64([7, 8, 9, 2]), i64([[0]] * 4), i32([[0, -1]] * 4)
        args = flags(0, 0, 0, 1), flags(0), *lengths, *rest, i64([7, 8, 9, 2]), flags(0, 0, 0, 0), 4
        after = self.written(ops.update_inputs_v1, *args)
        self.assertEqual(
            after[:6], [[0, 1, 1, 1], [1], [1, 0, 0, 0], [0] * 4, [3, 0, 0, 0], [0, 4, 0, 0]]
        )
        self.assertEqual(
            [after[i] for i in (7, 8, 11)], [[7, 8, -1, 2], [7, 8, 0, 0], [0, 1, 0, 0]]
        )

    @on_backends("numpy")
    def test_another_form_is_told_those_that_we_take(self):
        message = r"form get_padding_offset\(input_ids, cum_offsets.* and the form .*token_num\)$"
        self.assert_refused(
            TypeError, message, ops.get_padding_offset, IDS, THIS, ENCODER, DECODER, None, 5
        )

    @on_backends("numpy")
    def test_a_current_form_by_keyword(self):
        given = dict(draft_tokens=DRAFTS, seq_lens_encoder=ENCODER, token_num=5)
        self.assertEqual(
            ops.get_padding_offset(IDS, THIS, **given)[0].tolist(), [11, 12, 13, 31, 32]
        )

    @on_kernels
    def test_more_than_1024_rows(self):
        this = self.rng.integers(0, 3, 3000, np.int32)
        ids = self.rng.integers(0, 99, (3000, 2))
        self.check(ops.speculate_pre_process, int(this.sum()), ids, this, -ids, this % 2, this)


class TopP(Case):
    @on_backends()
    def test_a_top_p_of_zero_and_dead_rows(self):
        probs = f32([[0.25, 0.5, 0.25], [0, 0, 0], [np.nan, 1, 0]])
        scores, ids = self.results(ops.top_p_sampling, probs, f32([0, 1, 1]), None, i64([1, 2, 3]))
        self.assertEqual((scores, ids), ([[0.5], [0], [0]], [[1], [-1], [-1]]))

    @on_backends()
    def test_real_rows(self):
        probs = np.exp(real_rows() - real_rows().max(axis=1, keepdims=True))
        probs /= probs.sum(axis=1, keepdims=True)
        self.check(ops.top_p_sampling, probs, f32([0.9] * 9), None, i64(range(9)))
        self.check(ops.top_p_candidates, probs, f32([0.5, 0.9]), i32([0, 1] * 4), 10, 0)

    @on_backends("numpy")
    def test_frequencies(self):
        """The token at the cut has a part of its mass, and the first gets what a row lacks."""
        for probs, top_p, masses in [
            ([0.5, 0.3, 0.1, 0.1], 0.6, [0.5, 0.1]),
            ([0.3, 0.3, 0.2, 0.2], 0.85, [0.3, 0.3, 0.2, 0.05]),
            ([0.4, 0.2, 0, 0], 0.9, [0.7, 0.2]),
        ]:
            count = 40_000
            ids = self.call(ops.top_p_sampling, f32([probs] * count), f32([top_p] * count), seed=1)[
                1
            ]
            expected = np.array(masses) / top_p * count
            self.assertGreater(chisquare(np.bincount(ids.ravel()), expected).pvalue, 1e-3)

    @on_backends("numpy")
    def test_paddles_other_modes_are_refused(self):
        self.assert_refused(
            ValueError, "must have their defaults", ops.top_p_sampling, f32([[1]]), f32([1]), k=5
        )


class SpeculativeStep(Case):
    @on_backends()
    def test_packing(self):
        results = self.results(ops.speculate_pre_process, 5, IDS, THIS, DRAFTS, ENCODER, DECODER)
        self.assertEqual(results[:2], [[11, 12, 13, 31, 32], [0, 0, 0, 2, 2]])
        self.assertEqual(results[4:], [[0, 1, 1, 3], [0, 2, 2, -1, -1, -1], [3]])

    @on_backends()
    def test_seeds_wrap(self):
        args = f32([0.5, 1]), i64([5, 0]), i64([10, 2**63 - 4]), i32([1, 2]), i32([0, 1, 3]), 3, 8
        self.assertEqual(
            self.check(ops.build_sampling_params, *args)[2].ravel().tolist(), [10, 2**63 - 4, 2]
        )
        self.assertEqual(self.written(ops.build_sampling_params, *args)[2], [18, 6])

    @on_backends()
    def test_candidates_that_fall_short_all_count(self):
        args = f32([[0.5, 0.25, 0.125, 0.125]]), f32([0.99]), i32([0]), 3, 0
        self.assertEqual(self.results(ops.top_p_candidates, *args)[1:], [[[0, 1, 2]], [3]])

    @on_backends()
    def test_candidates_refuse_the_offsets_of_an_earlier_form(self):
        args = f32([[0.5, 0.5]] * 2), f32([0.9, 0.9]), i32([0, 7]), 2, 8
        self.assert_refused(ValueError, "output is 7 in row 1", ops.top_p_candidates, *args)
        if self.backend.is_gpu:
            with self.assert_reported("batch_id_per_token_output"):
                self.call(ops.top_p_candidates, *args)

    @on_backends()
    def test_verifying(self):
        zero, no = i32([0]), flags(0)
        for end, expected in [(2, [[4, 5, 9, -1], [3]]), (5, [[4, 5, -1, -1], [2]])]:
            first = i64([[0] * 4]), zero, i64([[7, 4, 5, 6]]), i64([4, 5, 9, 1]), None, None, None
            rest = f32([1]), no, zero, i32([4]), i64([end]), no, zero, zero, i64([99]), i64([0])
            args = *first, *rest, 0, 0, 2, False, False
            self.assertEqual(self.written(ops.verify_draft_tokens, *args)[:2], expected)

    @on_backends()
    def test_verifying_has_no_window(self):
        """An earlier kernel of FastDeploy's took a second choice if first choices followed it."""
        zero, no = i32([0]), flags(0)
        first = i64([[0] * 3]), zero, i64([[7, 4, 5]]), None, i64([[3, 4], [5, 0], [6, 0]])
        rest = f32([[1, 0]] * 3), i32([1] * 3), f32([1]), no, zero, i32([3]), i64([2]), no, zero
        args = *first, *rest, zero, i64([99]), i64([0]), 0, 1, 0, False, False
        self.assertEqual(self.written(ops.verify_draft_tokens, *args)[:2], [[3, -1, -1], [1]])

    @on_backends()
    def test_a_count_past_the_history_is_refused(self):
        for op, count in [
            (ops.speculate_get_token_penalty_multi_scores, "cur_len"),
            (ops.speculate_set_stop_value_multi_seqs, "step_idx"),
            (ops.unified_update_model_status, "step_idx"),
        ]:
            call = getattr(AllCalls(np.random.default_rng(4)), op.__name__)()
            call |= {name: call[name] & False for name in {"stop_flags", "is_paused"} & set(call)}
            room = call["token_ids_all"].shape[1] - call["prompt_lens"]
            room = room.ravel()[: len(call["token_ids_all"])]
            message = rf"{count} is \d+ in row \d+, but token_ids_all has \d+ columns"
            self.assert_refused(ValueError, message, op, **call | {count: room + 1})
            self.call(op, **call | {count: room})

    @on_backends()
    def test_a_stop_sequence_across_steps(self):
        first = i64([[6, 7, 3]]), i32([3]), i64([[1, 8, 5]]), i64([1]), i64([2]), flags(0), i32([3])
        rest = i64([[[5, 6]]]), i32([[2]]), i64([2]), i64([0])
        after = self.written(ops.speculate_set_stop_value_multi_seqs, *first, *rest)
        self.assertEqual(after[:2], [[6, 2, 3], [2]])

    @on_backends()
    def test_an_output_that_fits_exactly_is_recorded(self):
        first = (
            i32([0]),
            i32([2]),
            flags(1),
            i64([[7]]),
            i64([[4, 2, 9]]),
            i32([3]),
            flags(0),
            i32([3]),
        )
        rest = flags(0), i64([[8, 8, 7, -1, -1]]), i64([2]), i64([1]), i64([2]), i64([99])
        after = self.written(ops.unified_update_model_status, *first, *rest)
        self.assertEqual(
            [after[i] for i in (1, 2, 3, 5, 6, 9, 11)],
            [[4], [0], [2], [2], [1], [8, 8, 7, 4, 2], [3]],
        )

    @on_backends()
    def test_drafting(self):
        first = i64([[1, 2, 3, 4, 5, 9, 2, 3]]), i64([5]), i64([3]), i32([3]), i64([[3, 0, 0, 0]])
        after = self.written(ops.ngram_match, *first, i32([1]), i32([0]), i32([7]), i64([99]), 2, 3)
        self.assertEqual(after[4:6], [[3, 4, 5, 0], [3]])

    @on_backends()
    def test_drafts_padded_for_a_graph(self):
        """A row with one draft, a row with none, a prefill and an idle row."""
        texts = i64([[1, 2, 3, 2]] * 4), i64([3, 1, 3, 3]), i64([1] * 4), i32([3] * 4)
        rest = i32([1, 1, 3, 1]), i32([0, 0, 3, 0]), i32([3, 1, 0, 0]), i64([99] * 4), 2
        args = *texts, i64([[2, 0, 0, 0]] * 4), *rest
        for pads, drafts, lengths in [
            (True, [2, 3, 3, 0, 2, 2, 2, 0], [3, 3, 3, 0]),
            (False, [2, 3, 0, 0, 2, 0, 0, 0], [2, 1, 3, 0]),
        ]:
            after = self.written(ops.ngram_match, *args, 2, pads)
            self.assertEqual(after[4:6], [drafts + [2, 0, 0, 0] * 2, lengths])
        message = "max_draft_tokens must be 0 to 3, got 4"
        self.assert_refused(ValueError, message, ops.ngram_match, *args, 4, True)
