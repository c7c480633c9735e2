"""Offsets past 32 bits. FASTDEPLOY_TEST_LONG=1 adds the tests that need up to 10 GB of memory."""

import mmap
import os
import unittest

import numpy as np

from fastdeploy.ops import gpu
from tests.fuzz.current_calls import OPS, AllCalls
from tests.fuzz.oracle import OracleTest, is_panels
from tests.parity import BFLOAT16, FLOATS, i32, i64, on_backends

huge = unittest.skipUnless(
    os.environ.get("FASTDEPLOY_TEST_LONG") == "1", "set FASTDEPLOY_TEST_LONG=1"
)

FAR = 2**31 + 64
_MAP_NORESERVE = 0x4000


def untouched_bytes(count):
    """Zeros that take memory only where they are written."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    return np.frombuffer(mmap.mmap(-1, count, flags), np.uint8)


def spread_over(memory, array):
    """The same values, with the last row FAR elements or more from the first."""
    row_stride = -(-FAR // (len(array) - 1) // 64) * 64 * array.itemsize
    view = np.ndarray(array.shape, array.dtype, memory, 0, (row_stride, *array.strides[1:]))
    view[...] = array
    return view


class FarRows(OracleTest):
    """Each argument of each op in turn has its rows spread over more than 2^31 elements."""

    def check_every_argument(self, place, is_wanted):
        for name in OPS:
            for seed in range(6):
                call = getattr(AllCalls(np.random.default_rng(seed)), name)()
                for key, array in call.items():
                    has_rows = np.ndim(array) and len(array) > 1 and array.size
                    if has_rows and is_wanted(array) and not is_panels(name, array):
                        placed = {other: self.put(value) for other, value in call.items()}
                        placed[key] = place(np.ascontiguousarray(array))
                        self.check_call(name, call, placed, may_refuse=False)

    @on_backends("numpy")
    def test_on_the_cpu(self):
        self.check_every_argument(
            lambda array: spread_over(untouched_bytes(array.itemsize * (FAR + 2**20)), array),
            lambda array: True,
        )

    @huge
    @on_backends("emulator-small")
    def test_in_the_emulator(self):
        """Floats only: checking integers would copy their whole span to the host."""
        card, Array = self.backend.card, self.backend.emulator.EmulatedArray
        memory = Array.empty([4 * (FAR + 2**20)], np.uint8, card).array
        self.check_every_argument(
            lambda array: Array(spread_over(memory, array), card),
            lambda array: array.dtype in FLOATS,
        )


class Dense(unittest.TestCase):
    ROWS, WIDTH = 8193, 262144

    def setUp(self):
        self.x = untouched_bytes(2 * self.ROWS * self.WIDTH).view(BFLOAT16).reshape(self.ROWS, -1)
        self.x[-1, 77] = 9

    def assert_only_the_last_row(self, out):
        self.assertEqual(out.shape, self.x.shape)
        self.assertEqual(np.flatnonzero(out.view(np.int16)).tolist(), [out.size - self.WIDTH + 77])

    def test_sample(self):
        self.assertEqual(gpu.sample(self.x, temperature=0).tolist(), [0] * (self.ROWS - 1) + [77])

    @huge
    def test_embedding_gather(self):
        self.assert_only_the_last_row(gpu.embedding_gather(np.arange(self.ROWS), self.x))

    @huge
    def test_embedding_gather_backward(self):
        ids = i64([self.ROWS - 1])
        self.assert_only_the_last_row(gpu.embedding_gather_backward(ids, self.x[-1:], self.ROWS))

    @huge
    def test_rebuild_padding(self):
        ones, ends = i32([1] * self.ROWS), i32(range(self.ROWS + 1))
        self.assert_only_the_last_row(gpu.rebuild_padding(self.x, ends, ones, ones, ones, None, 1))

    @huge
    def test_gated_rms_norm(self):
        weight = np.ones(self.WIDTH, FLOATS[0])
        self.assert_only_the_last_row(gpu.gated_rms_norm(self.x, None, weight))

    @huge
    def test_causal_conv1d(self):
        weight, state = np.ones((self.WIDTH, 2), BFLOAT16), np.ones((1, self.WIDTH, 1), BFLOAT16)
        out = gpu.causal_conv1d(
            self.x, weight, None, state, i32([0, self.ROWS]), i32([0]), i32([0])
        )
        self.assert_only_the_last_row(out)
