"""Recorded programs, graphs and copies, on each framework's device."""

import numpy as np

from fastdeploy._binding.program import columns, record
from fastdeploy.devices import find_device
from fastdeploy.engine._staging import Staging
from fastdeploy.ops.gpu import linear
from fastdeploy.ops.gpu.for_layers import rescale
from tests.parity import FLOATS, OpTest, on_backends


class ProgramTest(OpTest):
    def device(self):
        if hasattr(self.backend, "emulator"):
            from tests.emulator.device import CARDS, EmulatedDevice

            return EmulatedDevice(CARDS.index(self.backend.card))
        framework = type(self.backend).__name__.lower()
        return find_device(framework, "cuda" if self.backend.is_gpu else "cpu")

    def whole(self, *shape):
        return self.rng.integers(-3, 4, shape).astype(np.float32)

    def program_of(self, device, weight):
        """Its dead values have one size, so each reuses another's memory."""
        kept = device.upload(weight)

        def function(x):
            first = linear(columns(columns(x, 1, 5), 1, 4), kept)
            return first, rescale(linear(rescale(linear(first, kept), None), kept), None)

        return record(device.runtime, function, ["x"])

    def assert_results(self, device, results, x, weight):
        expected = [x[:, 2:6] @ weight, x[:, 2:6] @ weight @ weight @ weight]
        self.assert_same(list(map(device.download, results)), expected)

    @on_backends()
    def test_a_program_takes_any_number_of_rows(self):
        device, weight = self.device(), self.whole(4, 4)
        program = self.program_of(device, weight)
        for x in self.whole(1, 7), self.whole(9, 6):
            self.assert_results(device, device.runtime.run(program, (device.upload(x),)), x, weight)
        with self.assertRaisesRegex(ValueError, "columns that its tensor does not have"):
            device.runtime.run(program, (device.upload(self.whole(2, 5)),))

    @on_backends("emulator", "paddle-gpu", "torch-gpu")
    def test_a_graph_reads_what_is_staged_for_each_replay(self):
        device, weight = self.device(), self.whole(4, 4)
        staging, program = Staging(device), self.program_of(device, weight)
        graph = device.runtime.prepare(program, (staging.send(fields(self.whole(3, 7)))["x"],))
        results = graph.run()
        graph.capture()
        for x in self.whole(2, 3, 7):
            staging.send(fields(x))
            graph.replay()
            self.assert_results(device, results, x, weight)

    @on_backends()
    def test_staged_fields_are_views_of_one_buffer_that_grows(self):
        device = self.device()
        staging = Staging(device)
        for rows in 3, 20_000, 3:
            x = self.whole(rows, 7)
            tensors = staging.send(fields(x))
            self.assert_same(device.download(tensors["x"]), x)
            self.assertEqual(staging.fetch(tensors["ids"], 2), [2**40, -1])

    @on_backends()
    def test_copies(self):
        device = self.device()
        for dtype in FLOATS:
            x = self.whole(3, 5).astype(dtype)
            self.assert_same(device.download(device.upload(x.T)), x.T.copy())
        with self.assertRaisesRegex(ValueError, "8 bytes do not fit in 4"):
            device.runtime.copy(device.empty([1], "int32"), np.zeros(2, np.int32))


def fields(x):
    return {"ids": ("q", (3,), np.int64([2**40, -1, 5])), "x": ("f", x.shape, x)}
