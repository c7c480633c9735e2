"""A call runs on its tensors' GPU and stream, and leaves the thread's device as it was."""

import threading

import numpy as np

from fastdeploy.ops.gpu import (
    embedding_gather,
    get_token_penalty_multi_scores,
    sample,
    update_inputs,
)
from tests.parity import OpTest, f32, i32, i64, on_backends

IDS, TABLE = i64([2, 0]), np.arange(12, dtype=np.float32).reshape(3, 4)


class EmulatedDevices(OpTest):
    def on(self, card, array):
        return self.backend.emulator.EmulatedArray.of(array, card)

    @on_backends("emulator")
    def test_any_device_and_stream_may_be_current(self):
        emulator = self.backend.emulator
        own = emulator.CARDS.index(self.backend.card)
        for context in [None, 0, 1]:
            for stream in range(3):
                with emulator.settings(context=context, stream=stream), emulator.counting() as seen:
                    self.check(embedding_gather, IDS, TABLE)
                    self.assertEqual(emulator.native.settings.context, context)
                self.assertEqual(seen["contexts"], 0 if context == own else 1 << own)

    @on_backends("emulator")
    def test_a_refused_call_restores_the_device(self):
        with self.backend.emulator.settings(context=None):
            self.assert_refused(TypeError, "must have dtype", embedding_gather, TABLE, TABLE)
            self.assertIsNone(self.backend.emulator.native.settings.context)

    @on_backends("emulator")
    def test_tensors_out_of_reach_are_refused(self):
        for card, place in [("small", "GPU 1"), (None, "the CPU")]:
            message = f"weight must be on GPU 0 with ids, or in pinned memory, but is on {place}"
            with self.assertRaisesRegex(ValueError, message):
                embedding_gather(self.on("hopper", IDS), self.on(card, TABLE))

    @on_backends("emulator")
    def test_pinned_tensors_go_with_either_device(self):
        card = self.backend.card
        for places, expected, syncs in [
            (["pinned", card], card, 1),
            ([card, "pinned"], card, 1),
            (["pinned", None], "pinned", 0),
        ]:
            with self.backend.emulator.counting() as counts:
                out = embedding_gather(*map(self.on, places, [IDS, TABLE]))
            self.assert_same(out.array, TABLE[IDS])
            self.assertEqual((out.card, counts["syncs"]), (expected, syncs))
        with self.backend.emulator.capturing():
            self.assert_same(
                embedding_gather(self.on("pinned", IDS), self.put(TABLE)).array, out.array
            )

    @on_backends("emulator")
    def test_a_pinned_first_tensor_with_a_flag_on_the_cpu(self):
        going = self.on(None, np.array([False]))
        rest = [i32([1]), i32([0]), i32([3]), i64([[0]]), i64([1]), i64([7]), np.array([False])]
        update_inputs(self.on("pinned", np.array([False])), going, *map(self.put, rest))
        self.assertTrue(going.array[0])

    @on_backends("emulator")
    def test_a_card_with_no_room_for_large_clusters(self):
        logits = self.rng.standard_normal((1, 70_000), np.float32)
        history = [i64([[5, 69_000]]), i64([[9]]), i64([1]), logits]
        scores = [f32([x]) for x in [1.5, 0.25, 0.5, 1]] + [i64([x]) for x in [-1, 2, 0, 0]]
        done = []

        def run():
            self.check(sample, logits, top_k=50, seed=1)
            done.append(self.check(get_token_penalty_multi_scores, *history, *scores))

        with self.backend.emulator.settings(largest_cluster=2):
            thread = threading.Thread(target=run)  # a new one has yet to ask what fits
            thread.start()
            thread.join()
        self.assertEqual(len(done), 1)
