"""The benchmarks' own logic. Nothing here depends on how long anything takes."""

import argparse
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from benchmarks import cpu_cases, gpu, harness, profiling, sweep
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
        mark, flush = ("fd::(anonymous namespace)::update_kernel(fd::UpdateParams)", 2), ("max", 80)
        trace = [
            flush,
            mark,
            ("bitwise_not", 3),
            ("max", 4),
            mark,
            flush,
            mark,
            ("sample", 5),
            mark,
        ]
        self.assertEqual(profiling.sum_between_marks(trace), [7, 5])

    def test_a_run_keeps_what_it_finished_and_resumes(self):
        def good():
            return [harness.Trial({harness.OURS: lambda _: torch.zeros(1)}, lambda *_: True)]

        def stopped():
            raise KeyboardInterrupt

        with tempfile.TemporaryDirectory() as folder:
            args = argparse.Namespace(out=Path(folder), resume=True, device="cpu", title="")
            with self.assertRaises(KeyboardInterrupt):
                gpu.measure_all({"a": good, "b": lambda: 1 / 0, "c": stopped}, args, "x", str)
            self.assertRegex(Path(folder, "x.md").read_text(), "(?s)'a': .*Failed: b")
            times, failed = gpu.measure_all({"a": stopped, "b": good, "c": good}, args, "x", str)
        self.assertEqual((list(times), failed), (["a", "b", "c"], []))

    def test_resumed_tests_skip_only_those_that_passed(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "test_two.py").write_text(
                "import unittest\n"
                "class Two(unittest.TestCase):\n"
                "    def test_good(self): print('ran good')\n"
                "    def test_bad(self):\n"
                "        with self.subTest(): self.fail()\n"
            )
            command = [
                sys.executable,
                "-m",
                "pytest",
                "-s",
                "-p",
                "tests.resume",
                "--passed-file=x",
            ]
            runs = [subprocess.run(command, cwd=folder, capture_output=True) for _ in range(2)]
        self.assertEqual(
            [(run.returncode, b"ran good" in run.stdout) for run in runs], [(1, True), (1, False)]
        )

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
            cpu_cases.their_buffers,
            cpu_cases.decode_step,
            cpu_cases.between_matmuls,
        ]:
            times = harness.measure(make(inputs), lambda runs: harness.wall_times(runs, 1, 0))
            self.assertIn("| ours | floor |", harness.table(times))
