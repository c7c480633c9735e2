import itertools

import numpy as np

from fastdeploy.ops.gpu import set_stop_value_multi_ends, set_value_by_flags_and_idx, update_inputs
from tests.parity import LAYOUTS, OnCpu, OpTest, i32, i64, on_backends

BATCHES = [0, 1, 37, 1500]


def flags(values):
    return np.array(values, bool)


class InPlaceTest(OpTest):
    def after(self, op, arguments, **options):
        """Checks the call against the reference, and returns its tensors afterwards, as lists."""
        self.check(op, *arguments.values(), **options)
        return self.unchecked(op, arguments, **options)

    def unchecked(self, op, arguments, **options):
        placed = {name: self.put(value) for name, value in arguments.items()}
        self.assertIsNone(op(**placed, **options))
        return {
            name: self.get(value).tolist()
            for name, value in placed.items()
            if not isinstance(value, int)
        }

    def assert_counts(self, op, arguments, syncs=0):
        with self.backend.emulator.counting() as counts:
            self.call(op, **arguments)
        self.assertEqual((counts["launches"], counts["syncs"]), (1, syncs))

    def assert_other_form(self, op, *arguments):
        self.assert_refused(TypeError, rf"We take the form {op.__name__}\(", op, *arguments)

    def assert_needs_every_row(self, op, arguments, names):
        for name in names:
            short = arguments | {name: arguments[name][:-1]}
            self.assert_refused(ValueError, rf"{name} must have shape \[\d or more", op, **short)


def history_example(**changes):
    return {
        "pre_ids_all": np.full((3, 3), -1),
        "input_ids": i64([[11, 12, 13, 0], [0, 0, 0, 0], [21, 22, 0, 0]]),
        "seq_lens_this_time": i32([3, 0, 2]),
        "seq_lens_encoder": i32([3, 0, 0]),
        "seq_lens_decoder": i32([0, 0, 5]),
        "step_idx": i64([0, 0, 2]),
        "stop_flags": flags([0, 0, 0]),
    } | changes


def stop_example(**changes):
    return {
        "topk_ids": i64([9, 5, 7, 6]),
        "stop_flags": flags([0, 1, 1, 0]),
        "seq_lens": i32([1, 0, 1, 1]),
        "end_ids": i64([2, 9]),
        "next_tokens": i64([0, 0, 0, 0]),
        "pre_ids": i64([[-1, 3, 4, 5]] * 4),
        "step_idx": i64([4, 4, 4, 4]),
        "stop_seqs": np.full((4, 1, 2), -1),
        "stop_seqs_len": np.zeros((4, 1), np.int32),
        "beam_search": False,
    } | changes


def update_example(**changes):
    return {
        "stop_flags": flags([0, 0, 1]),
        "not_need_stop": flags([0]),
        "seq_lens_this_time": i32([3, 1, 1]),
        "seq_lens_encoder": i32([3, 0, 0]),
        "seq_lens_decoder": i32([0, 5, 7]),
        "input_ids": np.ones((3, 2), np.int64),
        "stop_nums": i64([3]),
        "next_tokens": i64([7, 8, 2]),
        "is_block_step": flags([0, 0, 0]),
    } | changes


class SetValueTest(InPlaceTest):
    def history(self, **changes):
        return self.after(set_value_by_flags_and_idx, history_example(**changes))["pre_ids_all"]

    @on_backends()
    def test_worked_example_writes_nothing_at_step_zero(self):
        self.assertEqual(self.history(), [[-1] * 3, [-1] * 3, [-1, -1, 21]])

    @on_backends()
    def test_a_resumed_prefill_records_its_last_token_and_an_idle_row_none(self):
        out = self.history(step_idx=i64([1, 1, 1]), stop_flags=flags([0, 0, 1]))
        self.assertEqual(out, [[-1, 13, -1], [-1] * 3, [-1] * 3])

    @on_backends()
    def test_random_batches(self):
        draw = self.rng.integers
        for batch, layout in itertools.product(BATCHES, LAYOUTS):
            column = (batch + 2, 1)
            arguments = (
                draw(0, 99, (batch + 2, 6)),
                draw(100, 199, (batch + 2, 3)),
                i32(draw(0, 2, (batch, 1))),
                i32(draw(0, 4, column)),
                i32(draw(0, 2, column)),
                draw(-1, 6, column),
                draw(0, 4, column) == 0,
            )
            self.check(set_value_by_flags_and_idx, *map(layout, arguments))

    @on_backends()
    def test_contents_that_lead_outside(self):
        for message, changes in [
            ("step_idx is 3 in row 0, but pre_ids_all has 3", {"step_idx": i64([3, 0, 2])}),
            (
                "seq_lens_encoder is 5 in row 0, but input_ids has 4",
                {"step_idx": i64([1, 0, 2]), "seq_lens_encoder": i32([5, 0, 0])},
            ),
        ]:
            arguments = history_example(**changes)
            self.assert_refused(ValueError, message, set_value_by_flags_and_idx, **arguments)
            if self.backend.is_gpu:
                with self.assert_reported(message.split()[0]):
                    out = self.unchecked(set_value_by_flags_and_idx, arguments)
                self.assertEqual(out["pre_ids_all"], self.history())

    @on_backends()
    def test_a_stopped_row_may_have_filled_its_history(self):
        out = self.history(step_idx=i64([3, 3, 3]), stop_flags=flags([1, 0, 1]))
        self.assertEqual(out, [[-1] * 3] * 3)

    @on_backends()
    def test_bad_arguments(self):
        arguments = history_example()
        names = arguments.keys() - {"seq_lens_this_time"}
        self.assert_needs_every_row(set_value_by_flags_and_idx, arguments, names)
        history, *rest = arguments.values()
        self.assert_other_form(set_value_by_flags_and_idx, history, i64([3, 0, 5]), *rest)

    @on_backends("emulator")
    def test_one_launch(self):
        self.assert_counts(set_value_by_flags_and_idx, history_example())


class SetStopValueTest(InPlaceTest):
    def outcome(self, prefill_one_step_stop=False, **changes):
        out = self.after(
            set_stop_value_multi_ends,
            stop_example(**changes),
            prefill_one_step_stop=prefill_one_step_stop,
        )
        return out["topk_ids"], out["stop_flags"], out["next_tokens"]

    def running(self, **changes):
        return stop_example(topk_ids=i64([6] * 4), stop_flags=flags([0] * 4), **changes)

    @on_backends()
    def test_worked_example(self):
        self.assertEqual(self.outcome(), ([2, -1, 2, 6], [1, 1, 1, 0], [2, 0, 2, 6]))

    @on_backends()
    def test_beam_search_passes_end_tokens_on(self):
        out = self.outcome(beam_search=True)
        self.assertEqual(out, ([9, -1, 2, 6], [0, 1, 1, 0], [9, 0, 2, 6]))

    @on_backends()
    def test_one_step_stop_flags_every_row(self):
        out = self.outcome(prefill_one_step_stop=True)
        self.assertEqual(out, ([2, -1, 7, 6], [1, 1, 1, 1], [2, -1, 7, 6]))

    @on_backends()
    def test_each_row_has_its_own_stop_sequences(self):
        sequences = i64([[[3, 4], [5, 6]], [[0, 0], [4, 5]], [[6, 0], [4, 0]], [[5, 0], [4, 5]]])
        lengths = i32([[2, 2], [2, 2], [1, 1], [1, 2]])
        arguments = self.running(stop_seqs=sequences, stop_seqs_len=lengths)
        out = self.after(set_stop_value_multi_ends, arguments)
        self.assertEqual(out["stop_flags"], [0, 1, 0, 1])
        self.assertEqual((out["topk_ids"], out["next_tokens"]), ([6, 2, 6, 2],) * 2)

    @on_backends()
    def test_a_sequence_longer_than_its_buffer_or_the_history_never_matches(self):
        arguments = self.running(
            step_idx=i64([4, 4, 1, 4]),
            stop_seqs=i64([[[3, 4]], [[5, 0]], [[5, -1]], [[4, 5]]]),
            stop_seqs_len=i32([[3], [2**31 - 1], [2], [-1]]),
        )
        self.assertEqual(self.after(set_stop_value_multi_ends, arguments)["stop_flags"], [0] * 4)

    @on_backends()
    def test_random_batches(self):
        draw = self.rng.integers
        modes = itertools.cycle(itertools.product([False, True], repeat=2))
        for batch, layout in itertools.product(BATCHES, LAYOUTS):
            rows = batch + 2
            arguments = (
                draw(0, 6, (batch, 1)),
                draw(0, 3, (rows, 1)) == 0,
                i32(draw(0, 3, (rows, 1))),
                i64([[4], [1]]),
                draw(10, 20, (rows, 1)),
                draw(0, 3, (rows, 5)),
                draw(-1, 6, (rows, 1)),
                draw(0, 3, (rows, 2, 3)),
                i32(draw(-1, 5, (rows, 2))),
            )
            for beam_search, one_step in itertools.islice(modes, 3):
                self.check(
                    set_stop_value_multi_ends,
                    *map(layout, arguments),
                    beam_search,
                    prefill_one_step_stop=one_step,
                )

    @on_backends()
    def test_no_stop_sequences(self):
        for count, width in [(0, 0), (0, 2), (2, 0)]:
            out = self.outcome(
                stop_seqs=np.zeros((4, count, width), np.int64),
                stop_seqs_len=np.ones((4, count), np.int32),
            )
            self.assertEqual(out, self.outcome())

    @on_backends()
    def test_step_past_the_history(self):
        arguments = self.running(step_idx=i64([5, 4, 4, 4]))
        self.assertEqual(self.after(set_stop_value_multi_ends, arguments)["stop_flags"], [0] * 4)
        arguments["stop_seqs_len"][0] = 1  # would match the first slot of row 1
        message = "step_idx is 5 in row 0, but pre_ids has 4"
        self.assert_refused(ValueError, message, set_stop_value_multi_ends, **arguments)
        if self.backend.is_gpu:
            with self.assert_reported("step_idx"):
                out = self.unchecked(set_stop_value_multi_ends, arguments)
            self.assertEqual(out["stop_flags"], [0] * 4)

    @on_backends()
    def test_bad_arguments(self):
        op, arguments = set_stop_value_multi_ends, stop_example()
        self.assert_needs_every_row(
            op, arguments, arguments.keys() - {"topk_ids", "end_ids", "beam_search"}
        )
        self.assert_refused(ValueError, r"end_ids .*\[1 or", op, **stop_example(end_ids=i64([])))
        wide = stop_example(stop_seqs_len=np.zeros((4, 2), np.int32))
        self.assert_refused(ValueError, r"stop_seqs_len .*\[4 or more, 1\]", op, **wide)
        *first, _, _, _, _, beam = arguments.values()
        self.assert_other_form(op, *first, beam)

    @on_backends("emulator")
    def test_one_launch(self):
        self.assert_counts(set_stop_value_multi_ends, stop_example())


class UpdateInputsTest(InPlaceTest):
    @on_backends()
    def test_worked_example(self):
        for busy in (flags([0]), OnCpu(flags([0]))):
            out = self.after(update_inputs, update_example(not_need_stop=busy))
            self.assertEqual(out["seq_lens_this_time"], [1, 1, 0])
            self.assertEqual(out["seq_lens_encoder"], [0, 0, 0])
            self.assertEqual(out["seq_lens_decoder"], [3, 6, 0])
            self.assertEqual(out["input_ids"], [[7, 1], [8, 1], [2, 1]])
            self.assertEqual(out["not_need_stop"], [True])

    @on_backends()
    def test_spare_slots_are_done_and_blocked_rows_are_not(self):
        for blocked in (False, True):
            arguments = update_example(
                stop_flags=flags([1, 1, 1, 0]),
                not_need_stop=OnCpu(flags([not blocked])),
                stop_nums=i64([4]),
                is_block_step=flags([0, blocked, 0, 1]),
            )
            self.assertEqual(self.after(update_inputs, arguments)["not_need_stop"], [blocked])

    @on_backends()
    def test_random_batches_count_every_row(self):
        draw = self.rng.integers
        for batch, layout, to_go in itertools.product(BATCHES, LAYOUTS, [0, 1]):
            column = (batch + 2, 1)
            stopped, blocked = draw(0, 2, column) == 0, draw(0, 3, column) == 0
            arguments = (
                stopped,
                flags([1 - to_go]),
                i32(draw(0, 4, (batch, 1))),
                i32(draw(0, 4, column)),
                i32(draw(0, 9, column)),
                draw(0, 99, (batch + 2, 3)),
                i64([(stopped & ~blocked)[:batch].sum() + 2 + to_go]),
                draw(100, 199, column),
                blocked,
            )
            self.check(update_inputs, *map(layout, arguments))

    @on_backends()
    def test_bad_arguments(self):
        arguments = update_example()
        names = arguments.keys() - {"seq_lens_this_time", "not_need_stop", "stop_nums"}
        self.assert_needs_every_row(update_inputs, arguments, names)
        no_columns = update_example(input_ids=np.zeros((3, 0), np.int64))
        self.assert_refused(ValueError, r"input_ids .*1 or more\]", update_inputs, **no_columns)
        self.assert_other_form(update_inputs, *arguments.values(), 64)

    @on_backends("emulator")
    def test_syncs_only_for_a_flag_on_the_cpu(self):
        on_cpu = update_example(not_need_stop=OnCpu(flags([0])))
        self.assert_counts(update_inputs, on_cpu, syncs=1)
        with self.backend.emulator.capturing():
            self.assert_counts(update_inputs, update_example())
            self.assert_refused(ValueError, "not_need_stop .* CUDA graph", update_inputs, **on_cpu)
