"""The benchmarks' own logic. Nothing here depends on how long anything takes."""

import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import cpu_cases, gpu, harness, sweep
from benchmarks.logits import GPT2_LOGITS
from benchmarks.samplers import token_check


class Benchmarks(unittest.TestCase):
    def test_a_wrong_result_is_not_timed(self):
        check = token_check(np.float32([[0, 50, 1]]), top_p=0.9)
        for name in [harness.OURS, "peer"]:
            trial = harness.Trial({name: lambda _: np.array([2])}, check)
            with self.assertRaisesRegex(AssertionError, f"{name} gave a wrong result"):
                harness.measure([("case", [trial])], self.fail)

    def test_kernels_are_summed_by_call(self):
        flush = ("vectorized_kernel<bitwise_not_kernel_cuda>", 80)
        trace = [flush, ("softmax", 3), ("draw", 4), flush, ("sample", 5)]
        self.assertEqual(gpu.sum_between_flushes(trace), [7, 5])

    def test_the_gpu_benchmarks_run_on_the_cpu(self):
        for module, report, case in [
            (gpu, "gpu.md", "selective_scan"),
            (sweep, "sweep.md", "512,8"),
        ]:
            with tempfile.TemporaryDirectory() as folder:
                with mock.patch.object(sys, "argv", ["", "--rehearse", "--out", folder]):
                    module.main()
                self.assertIn(case, Path(folder, report).read_text(encoding="utf-8"))

    def test_the_cpu_cases_give_right_results(self):
        inputs = cpu_cases.Inputs(GPT2_LOGITS, None)
        for make in [
            cpu_cases.tiny,
            cpu_cases.penalties,
            cpu_cases.decode_step,
            cpu_cases.between_matmuls,
        ]:
            times = harness.measure(make(inputs), gpu.rehearsal_times)
            self.assertIn("| ours | floor |", harness.table(times))
