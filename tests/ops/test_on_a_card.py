"""What the emulator cannot show: real streams, CUDA graphs, and CuPy's arrays."""

import importlib.util
import unittest

import numpy as np

from fastdeploy.ops.gpu import embedding_gather, sample
from tests.parity import OpTest, i64, on_backends

OPTIONS = {"top_k": 50, "top_p": 0.9}


class CardTest(OpTest):
    def logits(self):
        return self.rng.standard_normal((4, 50_000), np.float32)

    @on_backends("torch-gpu")
    def test_ops_run_on_the_current_stream(self):
        torch = self.backend.torch
        table, ids = self.put(np.zeros((2, 8), np.float32)), self.put(i64([1]))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)  # a kernel on any other stream would run before the fill
            table.fill_(3)
            self.assertEqual(self.get(embedding_gather(ids, table)).tolist(), [[3] * 8])

    @on_backends("torch-gpu")
    def test_a_graph_draws_anew_as_positions_advance(self):
        torch = self.backend.torch
        arrays = self.logits(), i64([5, 6, 7, 8]), i64([0] * 4)
        logits, seeds, positions = map(self.put, arrays)
        sample(logits, seed=seeds, position=positions, **OPTIONS)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens = sample(logits, seed=seeds, position=positions, **OPTIONS)
            positions += 1
        for position in range(3):
            graph.replay()
            expected = sample(arrays[0], seed=arrays[1], position=position, **OPTIONS)
            self.assert_same(self.get(tokens), expected)

    @unittest.skipUnless(importlib.util.find_spec("cupy"), "needs CuPy")
    @on_backends("torch-gpu")
    def test_cupy_arrays(self):
        import cupy

        logits = self.logits()
        with cupy.cuda.Stream():
            tokens = sample(cupy.asarray(logits)[:, ::2], seed=1, **OPTIONS)
            self.assertIsInstance(tokens, cupy.ndarray)
            self.assert_same(tokens.get(), sample(logits[:, ::2], seed=1, **OPTIONS))
