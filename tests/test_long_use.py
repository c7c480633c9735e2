"""The ops inside a server: many calls, several threads, forks."""

import ctypes
import gc
import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.logits import flat_rows
from fastdeploy._binding import dlpack
from fastdeploy.ops import gpu
from tests.fuzz.current_calls import AllCalls
from tests.fuzz.oracle import WRAPPERS
from tests.parity import OpTest, on_backends


class MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def memory():
    """Resident bytes, bytes that malloc has given out, and Python's own small blocks."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    _, _, _, _, mapped, _, _, in_arenas, _, _ = mallinfo().counts
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return np.array(
        [pages * os.sysconf("SC_PAGE_SIZE"), mapped + in_arenas, sys.getallocatedblocks()]
    )


def peaked(peak):
    logits = np.zeros((4, 262144), np.float32)
    logits[:, peak] = 1
    return logits


class LongUse(OpTest):
    def setUp(self):
        self.addCleanup(dlpack.set_num_threads, dlpack.num_threads())
        dlpack.set_num_threads(3)

    @on_backends("numpy-avx2", "paddle")
    def test_no_op_leaks(self):
        calls = []
        for name in filter(str.islower, gpu.__all__):
            call = getattr(AllCalls(np.random.default_rng(2)), name)()  # a seed with tiny shapes
            arguments = {key: self.put(value) for key, value in call.items()}
            calls.append((WRAPPERS[name], arguments))

        def run(rounds):
            for _ in range(rounds):
                for op, arguments in calls:
                    op(**arguments)
                with self.assertRaises(ValueError):
                    gpu.sample(**sample_arguments | dict(top_p=2.0))

        sample_arguments = dict(calls)[gpu.sample]
        run(500)
        before = memory()
        run(2000)
        # In one op, the smallest leak of each kind would be 8 MB, 64 KB or 2,000 blocks.
        np.testing.assert_array_less(memory() - before, [1 << 20, 32 << 10, 1000])

    @on_backends("numpy", "paddle", "torch")
    def test_threads_share_no_workspace(self):
        def draws(peak):
            logits = self.put(peaked(peak))
            return {id for _ in range(50) for id in self.get(gpu.sample(logits, top_k=1)).tolist()}

        with ThreadPoolExecutor(4) as pool:
            self.assertEqual(list(pool.map(draws, [3, 200000] * 2)), [{3}, {200000}] * 2)

    @on_backends("torch-gpu")
    def test_streams_share_no_workspace(self):
        cuda, results = self.backend.torch.cuda, {3: [], 200000: []}
        work = [(peak, self.put(peaked(peak)), cuda.Stream()) for peak in results]
        cuda.synchronize()
        for peak, logits, stream in work * 50:
            with cuda.stream(stream):
                results[peak].append(gpu.sample(logits, top_k=1))
        cuda.synchronize()
        for peak, draws in results.items():
            self.assertEqual({id for ids in draws for id in ids.tolist()}, {peak})

    @on_backends("numpy", "paddle", "torch")
    def test_a_long_kernel_releases_the_interpreter(self):
        if self.backend.is_gpu:
            self.skipTest("a launch does not wait")
        logits, gate, passed = self.put(flat_rows(8, 262144)), threading.Lock(), []
        gpu.sample(logits, seed=0)  # any lazy import has happened
        gate.acquire()
        other = threading.Thread(target=lambda: passed.append(gate.acquire()))
        # With so long an interval, another thread runs only when this one lets go.
        self.addCleanup(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1000)
        other.start()
        gate.release()
        for _ in range(500):
            if not passed:
                gpu.sample(logits, top_p=0.9, seed=0)
        self.assertTrue(passed)
        other.join()

    def test_a_forked_child_has_threads_of_its_own(self):
        logits = flat_rows(8, 262144)
        expected = gpu.sample(logits, top_p=0.9, seed=1).tolist()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: self.assertEqual(
                gpu.sample(logits, top_p=0.9, seed=1).tolist(), expected
            )
        )
        child.start()
        self.addCleanup(child.kill)
        child.join(120)
        self.assertEqual(child.exitcode, 0)

    def test_the_thread_count_changes_no_token(self):
        logits, results = flat_rows(16, 100000), []
        for threads in [1, 2, 7]:
            dlpack.set_num_threads(threads)
            results.append(gpu.sample(logits, top_p=0.5, seed=1).tolist())
        self.assertEqual(results, results[:1] * 3)
