"""A CUDA kernel reports bad contents through a flag, and a later call raises the error.

The older forms' own tests show what their kernels write in such a case.
"""

import subprocess
import sys

import numpy as np

from fastdeploy._binding.program import record
from fastdeploy.ops.gpu import banned_next_ids, get_padding_offset, set_value_by_flags_and_idx
from tests.fuzz.current_calls import AllCalls
from tests.fuzz.oracle import WRAPPERS, map_arrays
from tests.ops.test_decode import history_example
from tests.parity import OpTest, i64, on_backends

on_gpus = on_backends("emulator", "paddle-gpu", "torch-gpu")
TOKENS = i64([[1, 2, 1], [3, 3, 3]])
GOOD, BAD = i64([3, 3]), i64([3, 4])
HUGE = 2**30 + 1

# An op, an argument, and a value that is bad in every row that is in use.
FAULTS = [
    ("get_padding_offset_2026", "seq_lens_this_time", -1),
    ("speculate_pre_process", "seq_lens_this_time", -1),
    ("rebuild_padding_2026", "cu_seqlens_q", HUGE),
    ("rebuild_padding_2026", "batch_id_per_token_output", -2),
    ("set_value_by_flags_and_idx_2026", "prompt_lens", -1),
    ("set_value_by_flags_and_idx_2026", "step_idx", HUGE),
    ("get_token_penalty_multi_scores_2026", "prompt_lens", HUGE),
    ("speculate_get_token_penalty_multi_scores", "prompt_lens", -1),
    ("speculate_get_token_penalty_multi_scores", "cur_len", 17),
    ("speculate_set_stop_value_multi_seqs", "step_idx", 17),
    ("speculate_set_stop_value_multi_seqs", "step_idx", -1),
    ("unified_update_model_status", "step_idx", 15),
    ("set_stop_value_multi_ends_2026", "prompt_lens", -1),
    ("set_stop_value_multi_ends_2026", "step_idx", HUGE),
    ("update_inputs_v1", "seq_lens_this_time", -1),
    ("update_inputs_v1", "seq_lens_decoder", HUGE),
    ("build_sampling_params", "cu_seqlens_q_output", 1),
    ("verify_draft_tokens", "cu_seqlens_q_output", HUGE),
    ("speculate_set_stop_value_multi_seqs", "accept_num", HUGE),
    ("speculate_set_stop_value_multi_seqs", "prompt_lens", HUGE),
    ("unified_update_model_status", "step_output_len", HUGE),
    ("unified_update_model_status", "step_idx", -1),
    ("unified_update_model_status", "seq_lens_encoder", -1),
    ("unified_update_model_status", "seq_lens_decoder", HUGE),
    ("unified_update_model_status", "prompt_lens", -1),
    ("ngram_match_2026", "prompt_lens", -1),
    ("ngram_match_2026", "step_idx", HUGE),
    ("ngram_match_2026", "draft_token_num", HUGE),
    ("banned_next_ids", "no_repeat_ngram_size", -1),
]

FIRST_CALLS = """
import numpy as np, pytest
from fastdeploy.ops.gpu import banned_next_ids
from tests.emulator.arrays import EmulatedArray, native, settings

def allocations():
    arguments = [EmulatedArray.of(np.int64(each), "hopper") for each in ([[1]], [1])]
    native.take_counts()
    banned_next_ids(*arguments)
    return native.take_counts()["allocations"]

with settings(is_capturing=True), pytest.raises(RuntimeError, match="once before the capture"):
    allocations()
assert [allocations(), allocations()] == [2, 1]  # the flags, and the result
with settings(is_capturing=True):
    assert allocations() == 1
"""


def bans(tokens, lens):
    return (banned_next_ids(tokens, lens, no_repeat_ngram_size=2),)


class ReportTest(OpTest):
    def report_of(self, name, call):
        WRAPPERS[name](**map_arrays(call, self.put))
        return self.take_report()

    def emulated_device(self):
        from tests.emulator.device import CARDS, EmulatedDevice

        return EmulatedDevice(CARDS.index(self.backend.card))

    @on_gpus
    def test_each_op_names_itself_and_the_argument(self):
        for name, argument, value in FAULTS:
            reports = set()
            for seed in range(6):  # a random call may have no row in use
                call = getattr(AllCalls(np.random.default_rng(seed)), name)()
                if isinstance(call.get(argument), np.ndarray):
                    call[argument] = np.full_like(call[argument], value)
                    reports.add(self.report_of(name, call))
            reports.discard("")
            self.assertEqual(len(reports), 1, (name, argument, reports))
            self.assertRegex(*reports, f"call of {name} on GPU . had a bad value in {argument},")

    @on_gpus
    def test_rows_that_do_not_fit_their_source_or_the_result(self):
        ids, drafts, decoding = TOKENS, TOKENS[:, :2], np.int32([0, 0])
        for argument, this, sources, tokens in [
            ("seq_lens_this_time", [1, 4], (None, None), 5),
            ("seq_lens_this_time", [1, -1], (None, None), 1),
            ("seq_lens_this_time", [1, 3], (drafts, decoding), 4),
            ("token_num", [1, 3], (None, None), 3),
        ]:
            with self.assert_reported(argument):
                self.call(get_padding_offset, ids, np.int32(this), *sources, tokens)

    @on_gpus
    def test_the_later_call_raises_once_and_writes_nothing(self):
        given = history_example()
        later = {name: self.put(value) for name, value in given.items()}
        self.call(bans, TOKENS, BAD)
        message = (
            "^set_value_by_flags_and_idx: an earlier call of banned_next_ids on GPU . had a bad "
            "value in lens, .* FASTDEPLOY_CHECK_INPUTS=1"
        )
        with self.assertRaisesRegex(ValueError, message):
            set_value_by_flags_and_idx(**later)
        self.assert_same(self.get(later["pre_ids_all"]), given["pre_ids_all"])
        set_value_by_flags_and_idx(**later)
        self.assertNotEqual(self.get(later["pre_ids_all"]).tolist(), given["pre_ids_all"].tolist())

    @on_backends("emulator")
    def test_a_report_costs_no_sync_launch_or_allocation(self):
        emulator, seen = self.backend.emulator, []
        for lens in GOOD, BAD:
            arguments = self.put(TOKENS), self.put(lens)
            with emulator.counting() as counts:
                bans(*arguments)
            seen.append([counts[name] for name in ("syncs", "copies", "launches", "allocations")])
        self.assertEqual(seen, [[0, 0, 1, 1]] * 2)  # the one allocation is the result
        self.assertIn("lens", self.take_report())

    @on_backends("emulator")
    def test_it_passes_over_captures_the_cpu_and_other_gpus(self):
        emulator = self.backend.emulator
        (other,) = set(emulator.CARDS) - {self.backend.card}
        emulator.warm_up()
        with self.assert_reported("lens"):
            self.call(bans, TOKENS, BAD)
            bans(TOKENS, GOOD)
            bans(*(emulator.EmulatedArray.of(each, other) for each in (TOKENS, GOOD)))
            with emulator.capturing():
                self.call(bans, TOKENS, GOOD)

    @on_backends("emulator")
    def test_a_replayed_graph_reports_to_whatever_comes_next(self):
        runtime = self.emulated_device().runtime
        tokens, lens = self.put(TOKENS), self.put(GOOD)
        graph = runtime.prepare(record(runtime, bans, ["tokens", "lens"]), (tokens, lens))
        (result,) = graph.run()
        graph.capture()
        for later in [
            lambda: runtime.wait(result),
            lambda: runtime.copy(np.empty(result.shape, np.int64), result),
            graph.replay,
        ]:
            runtime.copy(lens, BAD)
            graph.replay()
            runtime.copy(lens, GOOD)
            with self.assertRaisesRegex(ValueError, "earlier call of banned_next_ids .* lens"):
                later()
            later()

    @on_backends("emulator-small")
    def test_the_flags_are_made_once_and_never_in_a_capture(self):
        subprocess.run([sys.executable, "-c", FIRST_CALLS], check=True)
