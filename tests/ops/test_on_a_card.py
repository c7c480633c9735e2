"""What the emulator cannot show: real streams, CUDA graphs, and CuPy's arrays."""

import importlib.util
import os
import unittest

import numpy as np

from benchmarks.logits import real_rows
from fastdeploy.ops.gpu import embedding_gather, sample
from tests.ops.test_sample_launch import every_option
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

    @unittest.skipIf("PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, "a capture needs the cache")
    @on_backends("torch-gpu")
    def test_a_graph_draws_anew_as_positions_advance(self):
        torch, rows = self.backend.torch, real_rows()
        options = every_option(rows) | dict(seed=np.arange(len(rows)))
        logits, position = self.put(rows), self.put(np.zeros(len(rows), np.int64))
        placed = {name: self.put(value) for name, value in options.items()}
        sample(logits, position=position, **placed)  # loads the kernel, which a capture may not
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ids = sample(logits, position=position, **placed)
            position += 1
        for step in range(8):
            graph.replay()
            self.assert_same(self.get(ids), self.check(sample, rows, position=step, **options))

    @unittest.skipIf("PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ, "a capture needs the cache")
    @on_backends("torch-gpu")
    def test_a_graph_without_a_seed_draws_anew(self):
        torch, logits = self.backend.torch, self.put(self.logits())
        sample(logits, **OPTIONS)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ids = sample(logits, **OPTIONS)
        drawn = {(graph.replay(), *ids.tolist()) for _ in range(8)}
        self.assertGreater(len(drawn), 6)

    @on_backends("torch-gpu")
    def test_a_kernel_that_starts_early_sees_what_a_frameworks_kernel_wrote(self):
        torch, ids = self.backend.torch, self.put(i64([0, 2**14 - 1]))
        table, rows = torch.zeros(2**14, 1024, device=ids.device), []
        for _ in range(200):
            rows.append(embedding_gather(ids, table.add_(1)))
        expected = np.broadcast_to(np.arange(1, 201, dtype="f4")[:, None, None], (200, 2, 1024))
        self.assert_same(self.get(torch.stack(rows)), expected)

    @on_backends("torch-gpu")
    def test_pinned_tensors_and_the_last_card(self):
        torch = self.backend.torch
        table = torch.arange(6.0, device=f"cuda:{torch.cuda.device_count() - 1}").view(3, 2)
        out = embedding_gather(torch.tensor([2]).pin_memory(), table)
        self.assertEqual((out.device, out.tolist()), (table.device, [[4, 5]]))
        self.assertEqual(torch.cuda.current_device(), 0)

    @unittest.skipUnless(importlib.util.find_spec("cupy"), "needs CuPy")
    @on_backends("torch-gpu")
    def test_cupy_arrays(self):
        import cupy

        logits = self.logits()
        with cupy.cuda.Stream():
            tokens = sample(cupy.asarray(logits)[:, ::2], seed=1, **OPTIONS)
            self.assertIsInstance(tokens, cupy.ndarray)
            self.assert_same(tokens.get(), sample(logits[:, ::2], seed=1, **OPTIONS))
