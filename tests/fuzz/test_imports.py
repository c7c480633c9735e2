"""The op tests and the fuzzer load no framework unless a back end asks for it.

scripts/check_gpu may have no Paddle, and AddressSanitizer fails at exit on Paddle's own faults.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_framework_is_imported():
    files = [*ROOT.glob("tests/ops/test_*.py"), ROOT / "tests/fuzz/test_fuzz.py"]
    modules = ", ".join(f"tests.{file.parent.name}.{file.stem}" for file in files)
    script = f"import sys, {modules}; print(*sys.modules.keys() & {{'paddle', 'torch'}})"
    environment = os.environ | {"FASTDEPLOY_TEST_BACKENDS": "numpy"}
    command = [sys.executable, "-c", script]
    assert subprocess.check_output(command, cwd=ROOT, env=environment, text=True).split() == []


def test_the_gpu_benchmarks_import_no_paddle():
    script = "import sys, benchmarks.gpu_models, benchmarks.sweep; "
    script += "print(bool({'paddle', 'tokenizers', 'jinja2', 'safetensors'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "False\n"
