"""The CPU kernels round to nearest in any mode of the caller, and leave that mode as it was."""

import ctypes
import platform

import numpy as np

from fastdeploy.ops.gpu import token_logprobs
from tests.parity import OpTest, i64, on_backends

TO_NEAREST, UPWARD = 0, {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]


class RoundingMode(OpTest):
    @on_backends("numpy")
    def test_the_callers_mode_changes_no_bit(self):
        libm = ctypes.CDLL("libm.so.6")
        logits, ids = self.rng.normal(size=(16, 300)).astype(np.float32), i64(range(16))
        expected, third = token_logprobs(logits, ids), float(ids[1]) / 3
        libm.fesetround(UPWARD)
        try:
            actual = token_logprobs(logits, ids)
            third_afterwards = float(ids[1]) / 3
        finally:
            libm.fesetround(TO_NEAREST)
        self.assert_same(actual, expected)
        self.assertGreater(third_afterwards, third)
