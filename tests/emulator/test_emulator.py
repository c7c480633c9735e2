"""The emulator catches each kind of fault that it claims to."""

import numpy as np

from fastdeploy._binding import call
from tests.parity import OpTest, on_backends

FAULTS = [
    "nothing",
    "missing barrier",
    "misaligned load",
    "stray write",
    "skipped barrier",
    "missing write",
    "huge block",
    "host read",
    "block past bounds",
    "wrong device",
    "wrong stream",
    "foreign stream",
    "huge static shared",
    "shared without opt-in",
    "load before wait",
    "missing wait",
]
VALUES = np.arange(128, dtype=np.int32)


class EmulatorTest(OpTest):
    def reverse(self, fault):
        return self.call(call, "faulty_reverse", VALUES, FAULTS.index(fault))[0].tolist()

    @on_backends("emulator")
    def test_faults_that_change_the_result(self):
        for _ in range(20):
            self.assertEqual(self.reverse("nothing"), VALUES[::-1].tolist())
            self.assertNotEqual(self.reverse("missing barrier"), VALUES[::-1].tolist())
        self.assertEqual(self.reverse("missing write")[0], 0x7B7B7B7B)

    @on_backends("emulator")
    def test_faults_that_stop_the_launch(self):
        for fault, message in {
            "misaligned load": "misaligned 16-byte load in thread 0",
            "stray write": "out-of-bounds 4-byte store in thread 127",
            "skipped barrier": "never reach a barrier",
            "huge block": "invalid block size",
            "host read": "host code touched device memory",
            "block past bounds": "more threads than the kernel's launch bounds",
            "wrong device": "load in another device's memory",
            "wrong stream": "load in another stream's memory",
            "foreign stream": "the stream is not of the current device",
            "huge static shared": "48 KB of static shared memory",
            "shared without opt-in": "no room for both",
        }.items():
            with self.assertRaisesRegex(RuntimeError, message):
                self.reverse(fault)
            self.assertEqual(self.reverse("nothing"), VALUES[::-1].tolist())

    @on_backends("emulator")
    def test_a_kernel_that_starts_early_must_wait(self):
        for fault, message in {
            "load before wait": "16-byte load while the kernel before may be running",
            "missing wait": "no wait for the kernel before",
        }.items():
            expected = message if self.backend.card == "hopper" else "sm_80 cannot wait"
            with self.assertRaisesRegex(RuntimeError, expected):
                self.reverse(fault)

    @on_backends("emulator")
    def test_counts(self):
        with self.backend.emulator.counting() as counts:
            self.reverse("nothing")
        expected = {
            "launches": 1,
            "graph_launches": 0,
            "copies": 0,
            "allocations": 2,
            "syncs": 0,
            "contexts": 0 if self.backend.card == "hopper" else 0b10,
            "blocks": 1,
            "waves": 1,
            "barriers": 1,
            "loaded_bytes": 2048,
            "stored_bytes": 512,
            "products": 0,
            "bank_conflicts": 0,
        }
        self.assertEqual({name: counts[name] for name in expected}, expected)
